//! Turns a devcomm's failure into words.

use std::fmt::Write;
use std::time::Duration;

use warpwire_abi::{FaultKind, FaultRecord};

use crate::bootstrap::Departure;
use crate::error::error;
use crate::{DevComm, Error, ErrorKind};

/// A peer's kernel tells ours of its fault at once, but the reason comes through its host.
const PATIENCE_FOR_REASON: Duration = Duration::from_millis(250);
const MOST_NOTES: usize = 4;

/// Describes a kernel's fault, and tells the peers of it.
pub(crate) fn fault(devcomm: &DevComm, record: &FaultRecord) -> Error {
    let (control, me) = (&devcomm.comm.0.control, devcomm.comm.rank());
    let FaultRecord { peer, block, thread, line, .. } = *record;
    let deadline = Duration::from_nanos(devcomm.resources.header.timeout_ns).as_secs_f64();
    let (kind, event) = match FaultKind::decode(record.kind) {
        Some(FaultKind::Timeout) => (ErrorKind::Timeout, format!("timed out after {deadline} s")),
        Some(FaultKind::Aborted) => (ErrorKind::Aborted, "was aborted".into()),
        Some(FaultKind::PeerFailed) => (ErrorKind::PeerFailed, format!("gave up on rank {peer}")),
        Some(FaultKind::Panic) => (ErrorKind::Kernel, "panicked".into()),
        Some(FaultKind::Divergence) => (ErrorKind::Kernel, "diverged".into()),
        Some(FaultKind::Invalid) | None => (ErrorKind::Kernel, "faulted".into()),
    };
    let file = String::from_utf8_lossy(record.file.bytes());
    let place = if file.is_empty() { String::new() } else { format!(" at {file}:{line}") };
    let mut detail = String::new();
    let _ = record.details.render(&String::from_utf8_lossy(record.message.bytes()), &mut detail);
    if detail.is_empty() {
        detail = "(only a plain string survives a panic on a GPU; the emulator shows any message)"
            .into();
    }
    devcomm.abort(&format!("it {event}{place}: {detail}"));

    let mut message =
        format!("rank {me} {event}{place} (block {block}, thread {thread})\n  {detail}");
    let blamed = (kind == ErrorKind::PeerFailed).then_some(peer as usize);
    let notes = departures(devcomm, blamed).into_iter().filter(|who| match kind {
        ErrorKind::Kernel => false,
        ErrorKind::Aborted => who.rank == me,
        _ => who.rank != me,
    });
    for departure in notes.take(MOST_NOTES) {
        let _ = write!(message, "\n  {}", control.describe(&departure));
    }
    if blamed.is_some() { control.blame_a_peer(message) } else { Error::new(kind, message) }
}

/// Describes an abort that no kernel has noticed.
pub(crate) fn abort(devcomm: &DevComm) -> Error {
    let own = departures(devcomm, None).into_iter().find(|who| who.rank == devcomm.comm.rank());
    let reason = own.map(|own| devcomm.comm.0.control.describe(&own)).unwrap_or_default();
    error!(Aborted, "the devcomm was aborted: {reason}")
}

/// What has happened to this devcomm's ranks, the `blamed` one first and then by time.
fn departures(devcomm: &DevComm, blamed: Option<usize>) -> Vec<Departure> {
    let status = &devcomm.resources.status;
    let patience = if blamed.is_some() { PATIENCE_FOR_REASON } else { Duration::ZERO };
    let mut all = devcomm
        .comm
        .0
        .control
        .link
        .departures(patience, |who| Some(who.rank) == blamed && status.concerns(who));
    let mut seen = std::collections::HashSet::new();
    all.retain(|who| status.concerns(who) && seen.insert(who.rank));
    all.sort_by_key(|who| Some(who.rank) != blamed);
    all
}
