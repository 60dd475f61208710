//! The emulator's stream: a thread that runs tasks in order.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use warpwire_abi::{Details, FaultKind, NO_PEER};
use warpwire_bootstrap::{OrCannot, Result, ensure};
use warpwire_device::__private::{Origin, record};
use warpwire_simt::emulator::{self, Failure, FailureKind};
use warpwire_simt::launcher::Call;
use warpwire_simt::racy;
use warpwire_task::fork::Process;

use crate::memory::Buffer;
use crate::queue::{Emulation, Grid, Resources};

pub(crate) type Task = Arc<dyn Fn() + Send + Sync>;

pub(crate) struct CpuQueue {
    tasks: Sender<Task>,
    process: Process,
    captured: RefCell<Option<Vec<Task>>>,
    /// Gives each launch its own schedule.
    launches: Cell<u64>,
}

impl CpuQueue {
    pub(crate) fn new() -> Result<Self> {
        let (tasks, queued) = mpsc::channel::<Task>();
        let thread = std::thread::Builder::new().name("warpwire-stream".into());
        thread
            .spawn(move || queued.into_iter().for_each(|task| task()))
            .cannot("start a stream's thread")?;
        Ok(Self {
            tasks,
            process: Process::current(),
            captured: RefCell::new(None),
            launches: Cell::new(0),
        })
    }

    fn push(&self, task: Task) -> Result<()> {
        warpwire_bootstrap::refuse_child(self.process)?;
        match &mut *self.captured.borrow_mut() {
            Some(tasks) => tasks.push(task),
            None => self.tasks.send(task).cannot("reach the stream's thread")?,
        }
        Ok(())
    }

    pub(crate) fn launch(&self, resources: &Arc<Resources>, grid: Grid, call: &Call) -> Result<()> {
        let (kernel, Emulation { workers, lanes, seed }) = (call.kernel(), resources.emulation);
        let header = resources.header_of(grid);
        let room = lanes / grid.threads;
        let launch = self.launches.replace(self.launches.get() + 1);
        let grid = emulator::Grid {
            blocks: grid.blocks as u32,
            threads: grid.threads as u32,
            shared_bytes: grid.shared_bytes,
            resident: if kernel.limits.never_waits { room.min(2 * workers) } else { room } as u32,
            workers: workers as u32,
            seed: seed.wrapping_mul(0x9e37_79b9_7f4a_7c15)
                ^ launch << 12
                ^ u64::from(resources.header.rank),
        };
        let (resources, holds) = (resources.clone(), call.holds().clone());
        let params = call.params(header);
        self.push(Arc::new(move || {
            let _keep_alive = &holds;
            let report = |Failure { kind, block, thread, file, line, message }| {
                let kind = match kind {
                    FailureKind::Panic => FaultKind::Panic,
                    FailureKind::Divergence => FaultKind::Divergence,
                    FailureKind::OutOfStacks => FaultKind::Invalid,
                };
                let origin = Origin {
                    file: &file,
                    line,
                    block,
                    thread,
                    call: header.call as u32,
                    names: None,
                };
                // SAFETY: this task holds the resource block, which is host memory.
                unsafe {
                    record(
                        resources.header.resources,
                        kind,
                        NO_PEER,
                        origin,
                        &message,
                        Details::default(),
                    )
                };
            };
            // SAFETY: these are the kernel's own parameters, and this task holds all that they point to.
            unsafe { kernel.run(grid, params.as_ptr().cast(), resources.routes, &report) };
        }))
    }

    pub(crate) fn copy(&self, to: Buffer<u8>, from: Buffer<u8>) -> Result<()> {
        // SAFETY: the task holds both buffers, which have one length.
        self.push(Arc::new(move || unsafe { racy::copy(to.as_ptr(), from.as_ptr(), to.len()) }))
    }

    /// Drops `held` when the stream gets this far.
    pub(crate) fn keep(&self, held: impl Send + Sync + 'static) -> Result<()> {
        self.push(Arc::new(move || {
            let _keep_alive = &held;
        }))
    }

    /// Holds the stream up until `end` is disconnected.
    pub(crate) fn wait_for(&self, end: Receiver<()>) -> Result<()> {
        let end = Mutex::new(end);
        self.push(Arc::new(move || _ = end.lock().recv()))
    }

    /// Returns a channel that receives the time at which the stream gets this far.
    pub(crate) fn mark(&self) -> Result<Receiver<Instant>> {
        ensure!(
            self.captured.borrow().is_none(),
            "a stream cannot be waited for while it is being captured"
        );
        let (sender, receiver) = mpsc::channel();
        self.push(Arc::new(move || {
            let _ = sender.send(Instant::now());
        }))?;
        Ok(receiver)
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.mark()?.recv().map(drop).cannot("wait for the stream's thread")
    }

    pub(crate) fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let start = self.mark()?;
        work()?;
        self.mark()?
            .recv()
            .and_then(|end| Ok(end - start.recv()?))
            .cannot("wait for the stream's thread")
    }

    pub(crate) fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Vec<Task>> {
        ensure!(self.captured.borrow().is_none(), "the stream is already being captured");
        self.captured.replace(Some(Vec::new()));
        let outcome = work();
        let tasks = self.captured.take().unwrap_or_default();
        outcome.map(|()| tasks)
    }

    pub(crate) fn replay(&self, tasks: &[Task]) -> Result<()> {
        ensure!(self.captured.borrow().is_none(), "a graph cannot be replayed into a capture");
        tasks.iter().try_for_each(|task| self.push(task.clone()))
    }
}
