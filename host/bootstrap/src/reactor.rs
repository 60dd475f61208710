//! A thread that serves the control connections of all of a process's communicators.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use warpwire_task::fork::PerProcess;

use crate::{OrCannot, Result};

/// Serves every bootstrap root. It is not the links' thread, since that sometimes blocks until a root reads.
pub(super) static ROOT_SERVERS: Reactor =
    Reactor { name: "warpwire-roots", inlet: PerProcess::new() };
pub(super) static LINKS: Reactor = Reactor { name: "warpwire-links", inlet: PerProcess::new() };

/// Work that shares a thread, and so must not block.
pub(super) trait Task: Send {
    /// Adds the descriptors that it waits for, and says how long it may sleep, if not for ever.
    fn watch<'a>(&'a self, watched: &mut Vec<PollFd<'a>>) -> Option<Duration>;

    /// Handles the `events` of the descriptors that `watch` added, and says whether the task goes on. A task that
    /// has limited its sleep can be called before that time is up.
    fn turn(&mut self, events: &[PollFlags]) -> bool;
}

/// An event loop, whose thread runs only while it has tasks.
pub(super) struct Reactor {
    name: &'static str,
    inlet: PerProcess<Mutex<Option<Inlet>>>,
}

struct Inlet {
    new: Vec<Box<dyn Task>>,
    bell: Arc<OwnedFd>,
}

impl Reactor {
    pub(super) fn spawn(&'static self, task: impl Task + 'static) -> Result<()> {
        let mut inlet = self.inlet.get().lock();
        let Inlet { new, bell } = match &mut *inlet {
            Some(running) => running,
            None => inlet.insert(self.start().cannot("start the thread for control links")?),
        };
        new.push(Box::new(task));
        let _ = rustix::io::write(bell, &1_u64.to_ne_bytes());
        Ok(())
    }

    fn start(&'static self) -> std::io::Result<Inlet> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (thread, heard) = (std::thread::Builder::new().name(self.name.into()), bell.clone());
        thread.spawn(move || self.run(&heard))?;
        Ok(Inlet { new: Vec::new(), bell })
    }

    fn run(&'static self, bell: &OwnedFd) {
        let mut tasks = Vec::new();
        while self.admit(&mut tasks) {
            let mut watched = vec![PollFd::new(bell, PollFlags::IN)];
            let wishes = tasks.iter().map(|task| {
                let (first, sleep) = (watched.len(), task.watch(&mut watched));
                (first..watched.len(), sleep)
            });
            let wishes: Vec<_> = wishes.collect();
            let sleep = wishes.iter().filter_map(|(_, sleep)| *sleep).min();
            let sleep = sleep.and_then(|sleep| Timespec::try_from(sleep).ok());
            if poll(&mut watched, sleep.as_ref()).is_err() {
                // A signal has come, or the system is short of memory.
                std::thread::sleep(Duration::from_millis(1));
            }
            let events: Vec<_> = watched.iter().map(PollFd::revents).collect();
            if !events[0].is_empty() {
                let _ = rustix::io::read(bell, &mut [0; 8]);
            }
            let mut wishes = wishes.into_iter();
            tasks.retain_mut(|task| {
                let (own, sleep) = wishes.next().expect("each task has made one");
                let events = &events[own];
                (sleep.is_none() && events.iter().all(PollFlags::is_empty)) || task.turn(events)
            });
        }
    }

    /// Adds the new tasks, and says whether the thread is still needed.
    fn admit(&'static self, tasks: &mut Vec<Box<dyn Task>>) -> bool {
        let mut inlet = self.inlet.get().lock();
        tasks.extend(inlet.iter_mut().flat_map(|inlet| inlet.new.drain(..)));
        inlet.take_if(|_| tasks.is_empty()).is_none()
    }
}
