//! The one thread that looks after every communicator of the process, ten times a second.
//!
//! It keeps the [`clock`] of the host's deadlines going, and calls whatever asked to be [`watch`]ed. A tick never
//! blocks: while one is late, no deadline passes.

use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use warpwire_bootstrap::{OrCannot, Result};
use warpwire_task::clock::{self, Instant};
use warpwire_task::fork::PerProcess;

use crate::cuda::retire::Quiet;

/// Half of the longest gap between ticks that the clock still counts in full, so that a late tick loses no time.
const PERIOD: Duration = Duration::from_nanos(warpwire_abi::LONGEST_GAP_NS / 2);

static WATCHDOG: PerProcess<Watchdog> = PerProcess::new();

#[derive(Default)]
struct Watchdog {
    state: Mutex<State>,
    unneeded: Condvar,
}

#[derive(Default)]
struct State {
    leases: usize,
    running: bool,
    watched: Vec<(Weak<dyn Send + Sync>, Tick)>,
}

type Tick = Arc<dyn Fn(Instant) + Send + Sync>;

/// Keeps the thread running. It ends with the last of these.
pub(crate) struct Lease(&'static Watchdog);

impl Lease {
    pub(crate) fn new() -> Result<Self> {
        let watchdog = Watchdog::current();
        let mut state = watchdog.state.lock();
        if !state.running {
            let thread = std::thread::Builder::new().name("warpwire-watchdog".into());
            thread.spawn(|| watchdog.run()).cannot("start the watchdog's thread")?;
            state.running = true;
            clock::tick();
        }
        state.leases += 1;
        Ok(Self(watchdog))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if std::ptr::eq(self.0, WATCHDOG.get()) {
            let mut state = self.0.state.lock();
            state.leases -= 1;
            if state.leases == 0 {
                self.0.unneeded.notify_one();
            }
        }
    }
}

/// Calls `tick` ten times a second, until `subject` is dropped.
pub(crate) fn watch<T: Send + Sync + 'static>(
    subject: &Arc<T>,
    tick: impl Fn(&Arc<T>, Instant) + Send + Sync + 'static,
) {
    let weak = Arc::downgrade(subject);
    // Freeing GPU memory here could wait for a kernel, whose deadline depends on this thread.
    let tick =
        move |now| weak.upgrade().map(Quiet::new).into_iter().for_each(|one| tick(&one, now));
    Watchdog::current().state.lock().watched.push((Arc::<T>::downgrade(subject), Arc::new(tick)));
}

impl Watchdog {
    fn current() -> &'static Self {
        extern "C" fn forked() {
            clock::stop_ticking();
        }
        static HOOKED: Once = Once::new();
        // SAFETY: the handler only reads the system's clock and stores to atomics.
        HOOKED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forked)) });
        WATCHDOG.get()
    }

    fn run(&self) {
        let mut state = self.state.lock();
        while state.leases > 0 {
            let now = clock::tick();
            state.watched.retain(|(subject, _)| subject.strong_count() > 0);
            let watched = state.watched.clone();
            parking_lot::MutexGuard::unlocked(&mut state, || {
                watched.into_iter().for_each(|(_, tick)| tick(now));
            });
            if state.leases > 0 {
                self.unneeded.wait_for(&mut state, PERIOD);
            }
        }
        clock::stop_ticking();
        state.running = false;
    }
}
