//! Keeps a program from using the result of a kernel that has failed.
//!
//! Other libraries know nothing of our faults, and would go on to read the result. So once a devcomm has run on a
//! stream that they can use, its failed kernels *hold* the stream: they do not exit, which blocks all work behind
//! them. One of our own waits releases them, since it then returns the error. If none does, the watchdog ends the
//! process.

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

/// How many watchdog ticks a program is given to synchronise a held stream and get the error: one second.
const GRACE_TICKS: u32 = 10;
/// The full report asks the peers, who may not answer.
const PATIENCE_FOR_REPORT: Duration = Duration::from_millis(500);
/// Under MPS, the end of one process can end the others' kernels. They get this long to report first.
const LINGER: Duration = Duration::from_millis(300);

fn this_thread() -> u64 {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() }
}

impl StatusPage {
    /// Makes kernels that fail hold their streams from now on. Call it before a launch.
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

    /// The flag orders no other memory, so the store is relaxed.
    fn set_hold(&self, holds: bool) {
        self.word(offset_of!(Status, hold)).store(holds.into(), Ordering::Relaxed);
    }

    fn held(&self) -> &AtomicU32 {
        self.word(offset_of!(Status, held))
    }
}

/// A guard that lets the failed kernels of some devcomms exit, for as long as it lives.
#[derive(Default)]
pub(crate) struct Released {
    devcomms: Vec<Arc<StatusPage>>,
    /// Whether the program knows of the failure. If so, only the caller's own graphs can still launch on these
    /// devcomms.
    known: bool,
}

impl Released {
    /// Releases all of a rank's devcomms, for a program that is recovering.
    pub(crate) fn all(control: &Control) -> Self {
        let devcomms = control.statuses();
        devcomms.iter().for_each(|status| status.set_hold(false));
        Self { devcomms, known: true }
    }

    /// Releases the rank's devcomms that hold a stream now, if this thread launched them or their numbers are
    /// `awaited`. The result of any other may be meant for another thread, which would not get the error.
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

    /// Returns the first error among the released devcomms, to be passed to the program.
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

/// Runs at each watchdog tick, and ends the process if a kernel has held its stream for too long.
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
    // SAFETY: `_exit` has no preconditions. It skips the exit handlers, which would wait for the GPU or save the
    // program's state.
    unsafe { libc::_exit(1) }
}
