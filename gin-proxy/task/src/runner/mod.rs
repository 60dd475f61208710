//! Polling loops that have a thread only while they have work.
//!
//! A busy task has a thread to itself, so that no other task adds to its latency. One that has been
//! idle for a while becomes *dormant*: its thread ends, and the process's one [`monitor`] thread waits
//! in its place. That starts a new thread for it at the first sign of work.

mod idle;
mod monitor;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use parking_lot::Mutex;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub use self::idle::{Idler, Waker};

/// What came of one round of a [`Task`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It made progress.
    Worked,
    /// It found nothing to do.
    Idle {
        /// Whether work can come through memory, with no event to tell of it.
        watching: bool,
        /// When it next has something to do by the clock.
        timer: Option<Duration>,
    },
    /// It is over, and is to be dropped.
    Finished,
}

/// A polling loop. Its calls come one at a time, though not always from the same thread.
pub trait Task: Send + 'static {
    /// The name of its threads.
    fn name(&self) -> &'static str;

    /// One round.
    fn step(&mut self) -> Step;

    /// Becomes readable when it has something to do.
    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// While it is watching: whether the memory holds work, or work is under way. All dormant tasks
    /// are asked on one thread, every few milliseconds, so this is cheap and never blocks.
    fn has_work(&mut self) -> bool {
        false
    }
}

/// Runs a [`Task`]. Dropping it wakes the task and waits until that has finished and been dropped,
/// so its owner first tells it to end.
pub struct Runner {
    waker: Waker,
    /// Disconnected once the task has been dropped.
    ended: Receiver<()>,
    thread: Arc<Mutex<Option<JoinHandle<()>>>>,
    process: u32,
}

impl Runner {
    /// Starts the task's first thread.
    pub fn start(task: impl Task, idler: Idler) -> io::Result<Self> {
        let (waker, (alive, ended)) = (idler.waker(), crossbeam_channel::bounded(0));
        let (task, thread) = (Box::new(task), Arc::<Mutex<_>>::default());
        let running = Running { task, idler, cpus: None, thread: thread.clone(), _alive: alive };
        running.spawn().map_err(|(cause, _)| cause)?;
        Ok(Self { waker, ended, thread, process: std::process::id() })
    }

    /// Makes the task look for work at once.
    pub fn wake(&self) {
        self.waker.wake();
    }

    /// Whether the task has finished.
    pub fn is_finished(&self) -> bool {
        self.ended.try_recv() == Err(TryRecvError::Disconnected)
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        // A forked child has none of its parent's threads.
        if self.process != std::process::id() {
            return;
        }
        self.wake();
        let _ = self.ended.recv();
        let thread = self.thread.lock().take();
        thread.map(JoinHandle::join);
    }
}

/// Gives each type of task a loop of its own, in which no call is dynamic.
trait Loop: Task {
    /// Runs until the task has finished, or may become dormant. Then it says whether that is watching.
    fn run(&mut self, idler: &mut Idler) -> Option<bool>;
}

impl<T: Task> Loop for T {
    fn run(&mut self, idler: &mut Idler) -> Option<bool> {
        loop {
            match self.step() {
                Step::Worked => idler.worked(),
                Step::Idle { watching, timer } => {
                    if idler.rest(self.readiness(), watching, timer)
                        && !(watching && self.has_work())
                    {
                        return Some(watching);
                    }
                }
                Step::Finished => return None,
            }
        }
    }
}

/// A task that has not finished. It belongs to its thread, or to the monitor.
struct Running {
    task: Box<dyn Loop>,
    idler: Idler,
    /// Where its last thread could run. A new one would otherwise inherit the monitor's CPUs.
    cpus: Option<Box<CpuSet>>,
    /// Its latest thread.
    thread: Arc<Mutex<Option<JoinHandle<()>>>>,
    /// Dropped after the task.
    _alive: Sender<()>,
}

impl Running {
    /// Moves to a new thread, or else comes back with the error.
    fn spawn(self) -> Result<(), (io::Error, Self)> {
        let (sender, receiver) = crossbeam_channel::bounded(1);
        let (thread, unclaimed) = (self.thread.clone(), receiver.clone());
        let builder = std::thread::Builder::new().name(self.task.name().into());
        let _ = sender.send(self);
        // Held until the handle is in place, since the task may finish at once.
        let mut thread = thread.lock();
        match builder.spawn(move || receiver.try_recv().into_iter().for_each(Self::serve)) {
            Ok(started) => *thread = Some(started),
            Err(cause) => return Err((cause, unclaimed.try_recv().expect("no thread took it"))),
        }
        Ok(())
    }

    fn serve(mut self) {
        if let Some(cpus) = &self.cpus {
            let _ = sched_setaffinity(None, cpus);
        }
        while let Some(watching) = self.task.run(&mut self.idler) {
            self.cpus = sched_getaffinity(None).ok().map(Box::new);
            // Without a monitor, it keeps its thread.
            match monitor::adopt(self, watching) {
                Ok(()) => return,
                Err(refused) => self = refused,
            }
        }
    }
}
