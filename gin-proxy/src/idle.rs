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
const LONGEST_NAP: Duration = Duration::from_millis(8);

struct Bell {
    fd: OwnedFd,
    /// Rung since the sleeper last looked.
    rung: AtomicBool,
    asleep: AtomicBool,
}

/// Ends a thread's nap. It costs no system call while the thread is awake.
#[derive(Clone)]
pub struct Waker(Arc<Bell>);

impl Waker {
    /// Makes the thread look for work at once, and stay alert for a while.
    pub fn wake(&self) {
        // With the mirror image in `rest`, one side always sees the other's store.
        self.0.rung.store(true, SeqCst);
        if self.0.asleep.load(SeqCst) {
            let _ = rustix::io::write(&self.0.fd, &1_u64.to_ne_bytes());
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
    pub fn worked(&mut self) {
        self.since = None;
    }

    /// After a round without work. A nap ends early when `events` is readable, and lasts at most
    /// `limit`. Without `watching` memory, it has no other end.
    pub fn rest(
        &mut self,
        events: Option<BorrowedFd<'_>>,
        watching: bool,
        limit: Option<Duration>,
    ) {
        if self.bell.rung.load(SeqCst) {
            self.bell.rung.store(false, SeqCst);
            return self.worked();
        }
        let idle = self.since.get_or_insert_with(Instant::now).elapsed();
        if idle < self.alert {
            // An answer comes within microseconds, and a system call would delay seeing it.
            if idle > self.alert / 256 {
                std::thread::yield_now();
            }
            return;
        }
        let nap = watching.then(|| (idle / 16).clamp(SHORTEST_NAP, LONGEST_NAP));
        let nap = nap.into_iter().chain(limit).min().and_then(|nap| Timespec::try_from(nap).ok());
        self.bell.asleep.store(true, SeqCst);
        if !self.bell.rung.load(SeqCst) {
            let bell = self.bell.fd.as_fd();
            let mut fds = [bell, events.unwrap_or(bell)]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            if poll(&mut fds, nap.as_ref()).is_ok() && !fds[0].revents().is_empty() {
                let _ = rustix::io::read(bell, &mut [0; 8]);
            }
        }
        self.bell.asleep.store(false, SeqCst);
    }
}
