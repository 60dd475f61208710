//! Keeps a program from using the result of a kernel that has failed.
//!
//! Other libraries know nothing of our faults, and would read on. So once a devcomm has run on a stream
//! that they can reach, its kernels that fail do not end, and that holds up all work behind them. One of
//! our own waits lets them go, since it then returns the error. If none does, the process is ended.

use std::io::Write;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

use warpwire_abi::Status;
use warpwire_bootstrap::Result;

use crate::control::Control;
use crate::cuda::mps;
use crate::report;
use crate::status::{Hold, StatusPage};

/// How many of the watchdog's ticks a program has to wait for a stream that is held: a second.
const GRACE_TICKS: u32 = 10;
/// The full report asks the peers, who may not answer.
const PATIENCE_FOR_REPORT: Duration = Duration::from_millis(500);
/// Under MPS, the end of one process can end the others' kernels. They get this long to report first.
const LINGER: Duration = Duration::from_millis(300);

fn this_thread() -> u64 {
    // SAFETY: it has no conditions.
    unsafe { libc::pthread_self() }
}

impl StatusPage {
    /// Goes before a launch. From now on, kernels that fail hold their streams.
    pub(crate) fn arm_hold(&self) {
        self.hold.launcher.store(this_thread(), Ordering::Relaxed);
        if !self.is_armed() {
            self.set_hold(true);
            self.hold.armed.store(true, Ordering::Release);
        }
    }

    fn is_armed(&self) -> bool {
        // This acquires the store above.
        self.hold.armed.load(Ordering::Acquire)
    }

    pub(crate) fn note_callers_capture(&self) {
        self.hold.replayable.store(true, Ordering::Relaxed);
    }

    /// Nothing is published with this word.
    fn set_hold(&self, holds: bool) {
        self.word(offset_of!(Status, hold)).store(holds.into(), Ordering::Relaxed);
    }

    fn held(&self) -> &AtomicU32 {
        self.word(offset_of!(Status, held))
    }
}

/// Devcomms whose failed kernels may end, for as long as this lives.
#[derive(Default)]
pub(crate) struct Released {
    devcomms: Vec<Arc<StatusPage>>,
    /// The program knows of their failure, so only its own graphs can still launch them in vain.
    known: bool,
}

impl Released {
    /// All of a rank's, for a program that is recovering.
    pub(crate) fn all(control: &Control) -> Self {
        let devcomms = control.statuses();
        devcomms.iter().for_each(|status| status.set_hold(false));
        Self { devcomms, known: true }
    }

    /// Adds those of a rank that hold a stream now, if this thread launched them or their numbers are
    /// `awaited`. Any other's result may be for another thread, which would not get the error.
    pub(crate) fn add_holding(&mut self, control: &Control, awaited: &[u64]) {
        for status in control.statuses() {
            let ours = awaited.contains(&status.devcomm)
                || status.hold.launcher.load(Ordering::Relaxed) == this_thread();
            if ours && status.held().load(Ordering::Relaxed) != 0 && status.fault().is_some() {
                status.set_hold(false);
                if !self.devcomms.iter().any(|other| Arc::ptr_eq(other, &status)) {
                    self.devcomms.push(status);
                }
            }
        }
    }

    /// The first of their errors, for the program.
    pub(crate) fn report(mut self, control: &Control) -> Result<()> {
        self.known = true;
        self.devcomms.iter().try_for_each(|status| report::check(control, status))
    }
}

impl Drop for Released {
    fn drop(&mut self) {
        for status in self.devcomms.iter().filter(|status| status.is_armed()) {
            status.held().store(0, Ordering::Relaxed);
            status.hold.ticks.store(0, Ordering::Relaxed);
            status.set_hold(!self.known || status.hold.replayable.load(Ordering::Relaxed));
        }
    }
}

/// The watchdog's part: ends the process if a kernel has held its stream for too long.
pub(crate) fn tick(status: &Arc<StatusPage>, control: &Weak<Control>) {
    let (Hold { heartbeat, ticks, .. }, now) =
        (&status.hold, status.held().load(Ordering::Relaxed));
    if heartbeat.swap(now, Ordering::Relaxed) != now
        && now != 0
        && ticks.fetch_add(1, Ordering::Relaxed) >= GRACE_TICKS
        && let Some(record) = status.fault()
    {
        let (sender, full) = mpsc::channel();
        let (page, control) = (status.clone(), control.clone());
        let ask = move || Some(sender.send(report::check(&*control.upgrade()?, &page).err()?));
        drop(std::thread::Builder::new().spawn(ask));
        let report = full.recv_timeout(PATIENCE_FOR_REPORT).map_or_else(
            |_| format!("a kernel failed: {}", report::summary(status, &record)),
            |error| error.to_string(),
        );
        end_process(&report, status.device().gpu().is_some_and(|gpu| gpu.info.mps));
    }
}

fn end_process(report: &str, under_mps: bool) -> ! {
    let text = format!(
        "warpwire: {report}\nwarpwire: ending this process, which would otherwise use the result of that \
         call. A program that recovers by itself sets WARPWIRE_ON_FAULT=continue.\n"
    );
    let _ = std::io::stderr().write_all(text.as_bytes());
    std::thread::sleep(LINGER);
    if under_mps {
        mps::terminate_this_client();
    }
    // SAFETY: it runs no exit handler, which would wait for the GPU, or save the program's state.
    unsafe { libc::_exit(1) }
}
