//! The one thread that waits for all of a process's dormant tasks. It ends when there are none.
//!
//! It sleeps on their descriptors. A GPU cannot wake it, and the host does not see a kernel that the
//! application replays from a graph of its own, so it also looks at the memory that they watch.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::idle::LONGEST_NAP;
use super::{Running, Step};
use crate::fork::PerProcess;

/// An event's number is twice its task's, plus this if it is of the task's readiness and not its bell.
const READINESS: u64 = 1;

static MONITOR: PerProcess<Monitor> = PerProcess::new();

#[derive(Default)]
struct Monitor {
    /// `None` while there is no thread.
    tasks: Mutex<Option<Tasks>>,
}

struct Tasks {
    epoll: Arc<OwnedFd>,
    dormant: BTreeMap<u64, Dormant>,
    adopted: u64,
}

struct Dormant {
    running: Running,
    watching: bool,
}

/// Takes a task over from its thread, or gives it back if the system is out of something.
pub(super) fn adopt(running: Running, watching: bool) -> Result<(), Running> {
    let monitor = MONITOR.get();
    let mut tasks = monitor.tasks.lock();
    if tasks.is_none() {
        *tasks = monitor.start().ok();
    }
    let Some(Tasks { epoll, dormant, adopted }) = &mut *tasks else { return Err(running) };
    *adopted += 1;
    let registered = descriptors(&running).zip(2 * *adopted..).try_for_each(|(fd, number)| {
        epoll::add(&**epoll, fd, EventData::new_u64(number), EventFlags::IN)
    });
    if registered.is_err() {
        deregister(epoll, &running);
        return Err(running);
    }
    // The monitor may be asleep with no timeout.
    running.idler.touch_bell();
    dormant.insert(*adopted, Dormant { running, watching });
    Ok(())
}

fn descriptors(running: &Running) -> impl Iterator<Item = BorrowedFd<'_>> {
    [running.idler.bell()].into_iter().chain(running.task.readiness())
}

fn deregister(epoll: &OwnedFd, running: &Running) {
    for fd in descriptors(running) {
        let _ = epoll::delete(epoll, fd);
    }
}

impl Monitor {
    fn start(&'static self) -> io::Result<Tasks> {
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let (thread, polled) =
            (std::thread::Builder::new().name("warpwire-idle".into()), epoll.clone());
        thread.spawn(move || self.run(&polled))?;
        Ok(Tasks { epoll, dormant: BTreeMap::new(), adopted: 0 })
    }

    fn run(&self, epoll: &OwnedFd) {
        let (mut next_look, mut timed) = (Instant::now(), true);
        // The tasks that have work and no thread.
        let mut roused = Vec::new();
        loop {
            let nap = timed.then(|| next_look.saturating_duration_since(Instant::now()));
            let nap = nap.and_then(|nap| Timespec::try_from(nap).ok());
            let mut events = [MaybeUninit::uninit(); 64];
            let events = epoll::wait(epoll, &mut events, nap.as_ref()).map(|(events, _)| events);

            let mut guard = self.tasks.lock();
            let dormant = &mut guard.as_mut().expect("only this thread takes them").dormant;
            for number in events.unwrap_or_default().iter().map(|event| event.data.u64()) {
                let Some(Dormant { running, .. }) = dormant.get(&(number / 2)) else { continue };
                running.idler.silence_bell();
                if number % 2 == READINESS || !running.idler.fall_asleep() {
                    roused.extend(dormant.remove(&(number / 2)).map(|one| one.running));
                }
            }
            if Instant::now() >= next_look {
                next_look = Instant::now() + LONGEST_NAP;
                let busy = dormant.extract_if(.., |_, one| one.watching && one.has_work());
                roused.extend(busy.map(|(_, one)| one.running));
            }
            timed = dormant.is_empty() || dormant.values().any(|one| one.watching);
            if dormant.is_empty() && roused.is_empty() {
                *guard = None;
                return;
            }
            drop(guard);

            roused = roused.into_iter().filter_map(|running| rouse(epoll, running)).collect();
            timed |= !roused.is_empty();
        }
    }
}

impl Dormant {
    /// A plugin's code runs here too. If it panics, it does so again on the task's own thread.
    fn has_work(&mut self) -> bool {
        catch_unwind(AssertUnwindSafe(|| self.running.task.has_work())).unwrap_or(true)
    }
}

/// Gives a task a thread. If there is none to be had, it takes a step here, and comes back.
fn rouse(epoll: &OwnedFd, mut running: Running) -> Option<Running> {
    deregister(epoll, &running);
    running.idler.wake_up();
    running.idler.worked();
    let (cause, mut running) = running.spawn().err()?;
    tracing::debug!(%cause, "cannot start a thread for {}", running.task.name());
    let step = catch_unwind(AssertUnwindSafe(|| running.task.step()));
    step.is_ok_and(|step| step != Step::Finished).then_some(running)
}
