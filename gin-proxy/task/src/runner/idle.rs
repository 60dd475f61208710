//! How a polling thread gives its core back.
//!
//! A GPU cannot make a system call, so it cannot wake anybody. A thread that waits on memory that a
//! GPU writes therefore never sleeps for good: it naps, for a small fraction of the time that it has
//! been idle. That bounds both the cost of idling and the delay of the first operation after it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

const SHORTEST_NAP: Duration = Duration::from_micros(20);
pub(super) const LONGEST_NAP: Duration = Duration::from_millis(8);
/// A task that has been idle for this long gives its thread up.
const DORMANT_AFTER: Duration = Duration::from_millis(500);

struct Bell {
    fd: OwnedFd,
    /// Rung since the sleeper last looked.
    rung: AtomicBool,
    asleep: AtomicBool,
}

impl Bell {
    fn make_readable(&self) {
        let _ = rustix::io::write(&self.fd, &1_u64.to_ne_bytes());
    }
}

/// Ends a task's nap, or its dormancy. It costs no system call while the task is awake.
#[derive(Clone)]
pub struct Waker(Arc<Bell>);

impl Waker {
    /// Makes the task look for work at once, and stay alert for a while.
    pub fn wake(&self) {
        // With the mirror image in `fall_asleep`, one side always sees the other's store.
        self.0.rung.store(true, SeqCst);
        if self.0.asleep.load(SeqCst) && self.0.asleep.swap(false, SeqCst) {
            self.0.make_readable();
        }
    }
}

/// Decides between polling and napping.
pub struct Idler {
    bell: Arc<Bell>,
    /// How long to poll without a nap after the last work.
    alert: Duration,
    since: Option<Instant>,
}

impl Idler {
    /// It polls without a nap for `alert` after any work.
    pub fn new(alert: Duration) -> io::Result<Self> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self {
            bell: Arc::new(Bell {
                fd,
                rung: AtomicBool::new(false),
                asleep: AtomicBool::new(false),
            }),
            alert,
            since: None,
        })
    }

    /// The means to end its naps.
    pub fn waker(&self) -> Waker {
        Waker(self.bell.clone())
    }

    /// After a round with work.
    #[inline]
    pub(super) fn worked(&mut self) {
        self.since = None;
    }

    /// After a round without work. A nap ends early when `events` is readable, and lasts at most
    /// `limit`. Says whether the task has been idle for long enough to become dormant.
    pub(super) fn rest(
        &mut self,
        events: Option<BorrowedFd<'_>>,
        watching: bool,
        limit: Option<Duration>,
    ) -> bool {
        if self.bell.rung.load(SeqCst) {
            self.bell.rung.store(false, SeqCst);
            self.worked();
            return false;
        }
        let idle = self.since.get_or_insert_with(Instant::now).elapsed();
        if idle < self.alert {
            // An answer comes within microseconds, and a system call would delay seeing it.
            if idle > self.alert / 256 {
                std::thread::yield_now();
            }
            return false;
        }
        let nap =
            if watching { (idle / 16).clamp(SHORTEST_NAP, LONGEST_NAP) } else { DORMANT_AFTER };
        let nap = limit.map_or(nap, |limit| limit.min(nap));
        let mut undisturbed = false;
        if self.fall_asleep() {
            let bell = self.bell();
            let mut fds = [bell, events.unwrap_or(bell)]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            undisturbed = poll(&mut fds, Timespec::try_from(nap).ok().as_ref()) == Ok(0);
            if !fds[0].revents().is_empty() {
                self.silence_bell();
            }
        }
        self.wake_up();
        undisturbed && limit.is_none() && idle + nap >= DORMANT_AFTER
    }

    /// Makes the next wake make the [`bell`](Self::bell) readable. Returns false if a wake has come already.
    pub(super) fn fall_asleep(&self) -> bool {
        self.bell.asleep.store(true, SeqCst);
        !self.bell.rung.load(SeqCst)
    }

    pub(super) fn wake_up(&self) {
        self.bell.asleep.store(false, SeqCst);
    }

    pub(super) fn bell(&self) -> BorrowedFd<'_> {
        self.bell.fd.as_fd()
    }

    /// Makes the bell readable, without waking the task.
    pub(super) fn touch_bell(&self) {
        self.bell.make_readable();
    }

    pub(super) fn silence_bell(&self) {
        let _ = rustix::io::read(self.bell(), &mut [0; 8]);
    }
}
