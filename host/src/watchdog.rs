//! The one thread that looks after every communicator of the process, ten times a second.
//!
//! It keeps the [`clock`] of the host's deadlines going, passes that time on to each devcomm's kernels,
//! and tells the peers of a fault that the program has not looked at. It also ends a process whose failed
//! kernel [holds](crate::hold) a stream, and looks for [stalls](crate::stall). A tick never blocks: while
//! one is late, no deadline passes.

use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use warpwire_proxy::clock::{self, Instant};
use warpwire_proxy::fork::PerProcess;

use crate::communicator::Control;
use crate::cuda::retire::Quiet;
use crate::error::Context;
use crate::stall::Detector;
use crate::status::StatusPage;
use crate::{Result, hold, report};

/// Half of the longest gap that the clock bears, so that a late tick costs no time.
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
    devcomms: Vec<Arc<Watched>>,
}

/// A devcomm, for as long as it lives.
struct Watched {
    status: Weak<StatusPage>,
    /// The relay's devcomm has no peers to tell.
    control: Weak<Control>,
    told: Once,
    stalls: Option<Arc<Detector>>,
}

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

/// Looks after a devcomm until its status page is dropped. Its kernels' deadlines depend on this.
pub(crate) fn watch(
    status: &Arc<StatusPage>,
    control: Weak<Control>,
    stalls: Option<Arc<Detector>>,
) {
    status.publish_time(Instant::now());
    let watched = Watched { status: Arc::downgrade(status), control, told: Once::new(), stalls };
    Watchdog::current().state.lock().devcomms.push(Arc::new(watched));
}

/// The status pages of a communicator's devcomms, the oldest first.
pub(crate) fn watched_for(control: &Control) -> Vec<Arc<StatusPage>> {
    let state = Watchdog::current().state.lock();
    let ours = state.devcomms.iter().filter(|one| std::ptr::eq(one.control.as_ptr(), control));
    ours.filter_map(|one| one.status.upgrade()).collect()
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
            state.devcomms.retain(|devcomm| devcomm.status.strong_count() > 0);
            let devcomms = state.devcomms.clone();
            parking_lot::MutexGuard::unlocked(&mut state, || {
                devcomms.into_iter().for_each(|devcomm| devcomm.tick(now));
            });
            if state.leases > 0 {
                self.unneeded.wait_for(&mut state, PERIOD);
            }
        }
        clock::stop_ticking();
        state.running = false;
    }
}

impl Watched {
    fn tick(&self, now: Instant) {
        // Freeing GPU memory here could wait for a kernel, whose deadline depends on this thread.
        let Some(status) = self.status.upgrade().map(Quiet::new) else { return };
        status.publish_time(now);
        if let (Some(record), false) = (status.fault(), status.aborted()) {
            self.told
                .call_once(|| self.tell_peers(status.devcomm, report::summary(&status, &record)));
        }
        hold::tick(&status, &self.control);
        self.stalls.iter().for_each(|stalls| stalls.tick(&status, &self.control));
    }

    /// From a thread of its own, since the link blocks while rank 0 is stopped.
    fn tell_peers(&self, devcomm: u64, reason: String) {
        let control = self.control.clone();
        let tell = move || {
            if let Some(control) = control.upgrade() {
                control.link.fail(Some(devcomm), &reason);
            }
        };
        if let Err(cause) = std::thread::Builder::new().name("warpwire-fault".into()).spawn(tell) {
            tracing::warn!(%cause, "cannot tell the peers of a kernel's fault");
        }
    }
}
