//! The emulator's stream: a thread that runs tasks in order.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use warpwire_abi::{Details, FaultKind, NO_PEER};
use warpwire_bootstrap::{OrCannot, Result, ensure, error};
use warpwire_check::{self as check, Event};
use warpwire_device::__private::{Origin, record};
use warpwire_simt::emulator::{self, Failure, FailureKind};
use warpwire_simt::launcher::Call;
use warpwire_simt::observer::Observed;
use warpwire_simt::racy;
use warpwire_task::fork::Process;

use crate::caller::Caller;
use crate::memory::Buffer;
use crate::queue::{Emulation, Grid, Resources};

/// It is given the race checker's state for the stream that runs it, which for a graph can be any.
pub(crate) type Task = Arc<dyn Fn(Option<&check::Stream>) + Send + Sync>;

/// A point in a queue.
pub(crate) struct CpuMark {
    /// Receives the time at which the stream gets this far.
    pub(crate) passed: Receiver<Instant>,
    checked: Option<(Arc<check::Stream>, Event)>,
}

impl CpuMark {
    /// Tells the race checker that the host has seen the stream get this far.
    pub(crate) fn note_reached(&self) {
        self.checked.iter().for_each(|(stream, event)| stream.wait_on_host(event));
    }

    /// Does that, and reports a race of the stream's copies.
    pub(crate) fn finish(&self) -> Result<()> {
        self.note_reached();
        let finding = self.checked.as_ref().and_then(|(stream, _)| stream.take_finding_on_host());
        finding.map_or(Ok(()), |finding| Err(error!(Kernel, "{finding}")))
    }

    fn wait(&self) -> Result<Instant> {
        let time = self.passed.recv().cannot("wait for the stream's thread")?;
        self.finish().map(|()| time)
    }
}

/// Counts the tasks that a queue has yet to finish.
#[derive(Default)]
pub(crate) struct Backlog(AtomicUsize);

impl Backlog {
    pub(crate) fn is_empty(&self) -> bool {
        // It acquires what the queue's thread released after each task.
        self.0.load(Ordering::Acquire) == 0
    }
}

pub(crate) struct CpuQueue {
    /// Each with the point at which the host was, if the stream is checked.
    tasks: Sender<(Task, Option<Event>)>,
    pub(crate) checked: Option<Arc<check::Stream>>,
    backlog: Arc<Backlog>,
    process: Process,
    captured: RefCell<Option<Vec<Task>>>,
    /// Gives each launch its own schedule.
    launches: Cell<u64>,
}

impl CpuQueue {
    pub(crate) fn new(checked: Option<check::Stream>) -> Result<Self> {
        let ((tasks, queued), checked) = (mpsc::channel(), checked.map(Arc::new));
        let thread = std::thread::Builder::new().name("warpwire-stream".into());
        let backlog = Arc::<Backlog>::default();
        let (left, stream) = (backlog.clone(), checked.clone());
        let run = move |(task, enqueued): (Task, Option<Event>)| {
            stream.iter().zip(&enqueued).for_each(|(stream, event)| stream.wait(event));
            task(stream.as_deref());
            left.0.fetch_sub(1, Ordering::Release);
        };
        thread.spawn(move || queued.into_iter().for_each(run)).cannot("start a stream's thread")?;
        Ok(Self {
            tasks,
            checked,
            backlog,
            process: Process::current(),
            captured: RefCell::new(None),
            launches: Cell::new(0),
        })
    }

    fn push(&self, task: Task) -> Result<()> {
        warpwire_bootstrap::refuse_child(self.process)?;
        match &mut *self.captured.borrow_mut() {
            Some(tasks) => tasks.push(task),
            None => {
                self.backlog.0.fetch_add(1, Ordering::Relaxed);
                let enqueued = self.checked.as_ref().map(|stream| stream.record_on_host());
                self.tasks.send((task, enqueued)).cannot("reach the stream's thread")?;
            }
        }
        Ok(())
    }

    pub(crate) fn backlog(&self) -> Arc<Backlog> {
        self.backlog.clone()
    }

    pub(crate) fn launch(
        &self,
        resources: &Arc<Resources>,
        grid: Grid,
        call: &Call,
        checked: Option<check::Kernel>,
    ) -> Result<()> {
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
            observed: Observed::default(),
        };
        let (resources, holds) = (resources.clone(), call.holds().clone());
        let params = call.params(header);
        let run = move |launch: Option<&check::Launch<'_>>| {
            let _keep_alive = &holds;
            let report = |Failure { kind, block, thread, file, line, message }| {
                let kind = match kind {
                    FailureKind::Panic => FaultKind::Panic,
                    FailureKind::Divergence => FaultKind::Divergence,
                    FailureKind::OutOfStacks => FaultKind::Invalid,
                    FailureKind::Race => FaultKind::Race,
                };
                if let Some(finding) = launch.and_then(check::Launch::finding) {
                    resources.status.finding.get_or_init(|| finding.to_owned());
                }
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
            // SAFETY: these are the kernel's own parameters, and this task holds all that they point to. The checker's
            // launch outlives the run.
            unsafe {
                let observed = launch.map_or(grid.observed, |launch| Observed::by(launch));
                kernel.run(
                    emulator::Grid { observed, ..grid },
                    params.as_ptr().cast(),
                    resources.routes,
                    &report,
                );
            }
            if let Some(devcomm) = &resources.checked
                && (resources.status.fault().is_some() || resources.status.aborted())
            {
                devcomm.poison();
            }
        };
        self.push(Arc::new(move |stream| match stream.zip(checked.as_ref()) {
            Some((stream, kernel)) => {
                stream.launch(kernel, grid.threads, |launch| run(Some(launch)))
            }
            None => run(None),
        }))
    }

    pub(crate) fn copy(&self, to: Buffer<u8>, from: Buffer<u8>) -> Result<()> {
        let caller = Caller::site();
        self.push(Arc::new(move |stream| {
            stream.inspect(|stream| stream.copy(caller, to.shadow(), from.shadow()));
            // SAFETY: the task holds both buffers, which have one length.
            unsafe { racy::copy(to.as_ptr(), from.as_ptr(), to.len()) }
        }))
    }

    /// Drops `held` when the stream gets this far.
    pub(crate) fn keep(&self, held: impl Send + Sync + 'static) -> Result<()> {
        self.push(Arc::new(move |_| {
            let _keep_alive = &held;
        }))
    }

    /// Holds the stream up until `end` is disconnected, by when `point` has been recorded.
    pub(crate) fn wait_for(&self, end: Receiver<()>, point: Option<Event>) -> Result<()> {
        let end = Mutex::new(end);
        self.push(Arc::new(move |stream| {
            _ = end.lock().recv();
            stream.iter().zip(&point).for_each(|(stream, point)| stream.wait(point));
        }))
    }

    /// If the stream is checked, returns an event that it records when it gets this far.
    pub(crate) fn record(&self) -> Result<Option<Event>> {
        let Some(event) = self.checked.as_ref().map(|_| Event::default()) else { return Ok(None) };
        let recorded = event.clone();
        self.push(Arc::new(move |stream| {
            stream.iter().for_each(|stream| stream.record(&recorded))
        }))?;
        Ok(Some(event))
    }

    pub(crate) fn mark(&self) -> Result<CpuMark> {
        ensure!(
            self.captured.borrow().is_none(),
            "a stream cannot be waited for while it is being captured"
        );
        let ((sender, passed), checked) =
            (mpsc::channel(), self.checked.clone().zip(self.record()?));
        self.push(Arc::new(move |_| {
            let _ = sender.send(Instant::now());
        }))?;
        Ok(CpuMark { passed, checked })
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.mark()?.wait().map(drop)
    }

    pub(crate) fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let start = self.mark()?;
        work()?;
        Ok(self.mark()?.wait()? - start.wait()?)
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
