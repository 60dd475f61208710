//! What the watchdog does for each devcomm: it tells the peers of a fault that the program has not looked at,
//! ends a process whose failed kernel [holds](crate::hold) a stream, and looks for [stalls](crate::stall).

use std::sync::{Arc, Once, Weak};

use warpwire_abi::FaultRecord;

use crate::control::Control;
use crate::stall::Detector;
use crate::status::StatusPage;
use crate::{hold, report, watchdog};

pub(super) fn start(
    status: &Arc<StatusPage>,
    control: &Arc<Control>,
    stalls: Option<Arc<Detector>>,
) {
    control.adopt(status);
    let (control, told) = (Arc::downgrade(control), Once::new());
    watchdog::watch(status, move |status, _| {
        if let (Some(record), false) = (status.fault(), status.aborted()) {
            told.call_once(|| tell_peers(control.clone(), status.clone(), record));
        }
        hold::tick(status, &control);
        stalls.iter().for_each(|stalls| stalls.tick(status, &control));
    });
}

/// Reports a fault to the peers from a new thread, since the link blocks while rank 0 is stopped.
fn tell_peers(control: Weak<Control>, status: Arc<StatusPage>, record: FaultRecord) {
    let tell = move || {
        if let Some(control) = control.upgrade() {
            report::tell_peers(&control, &status, &record);
        }
    };
    if let Err(cause) = std::thread::Builder::new().name("warpwire-fault".into()).spawn(tell) {
        tracing::warn!(%cause, "cannot tell the peers of a kernel's fault");
    }
}
