//! Turns a devcomm's failure into words.

use std::fmt::Write;
use std::time::Duration;

use warpwire_abi::mlx5::Syndrome;
use warpwire_abi::{FaultKind, FaultRecord, RankList};

use crate::bootstrap::Departure;
use crate::error::{error, name_some_ranks};
use crate::{DevComm, Error, ErrorKind};

/// A peer's kernel tells ours of its fault at once, but the reason comes through its host.
const PATIENCE_FOR_REASON: Duration = Duration::from_millis(250);
const MOST_NOTES: usize = 4;

/// A fault record in words.
struct Account {
    kind: ErrorKind,
    /// "timed out after 10 s at moe.rs:88"
    event: String,
    detail: String,
}

impl Account {
    fn new(record: &FaultRecord) -> Self {
        let FaultRecord { cause, line, details, .. } = *record;
        let (kind, mut event) = match FaultKind::decode(record.kind) {
            Some(FaultKind::Timeout) => {
                (ErrorKind::Timeout, format!("timed out after {} s", f64::from(cause) / 1e3))
            }
            Some(FaultKind::Aborted) => (ErrorKind::Aborted, "was aborted".into()),
            Some(FaultKind::PeerFailed) => {
                (ErrorKind::PeerFailed, format!("gave up on rank {cause}"))
            }
            Some(FaultKind::Nic) => {
                (ErrorKind::System, format!("was told by its NIC of {}", Syndrome(cause as u16)))
            }
            Some(FaultKind::Panic) => (ErrorKind::Kernel, "panicked".into()),
            Some(FaultKind::Divergence) => (ErrorKind::Kernel, "diverged".into()),
            Some(FaultKind::Invalid) | None => (ErrorKind::Kernel, "faulted".into()),
        };
        let file = String::from_utf8_lossy(record.file.bytes());
        if !file.is_empty() {
            let _ = write!(event, " at {file}:{line}");
        }
        let mut detail = String::new();
        let _ = details.render(&String::from_utf8_lossy(record.message.bytes()), &mut detail);
        if let (Some(start), Some(last)) =
            (detail.strip_suffix(RankList::PLACEHOLDER), details.last())
        {
            let ranks = RankList(last);
            detail = format!(
                "{start}{}",
                name_some_ranks(&ranks.ranks().collect::<Vec<_>>(), ranks.count())
            );
        } else if detail.is_empty() {
            detail =
                "(only a plain string survives a panic on a GPU; the emulator shows any message)"
                    .into();
        }
        match crate::collectives::explain_disagreement(record) {
            Some(detail) => Self { kind: ErrorKind::Mismatch, event, detail },
            None => Self { kind, event, detail },
        }
    }
}

/// A fault in one line, for the peers.
pub(crate) fn summary(record: &FaultRecord) -> String {
    let Account { event, detail, .. } = Account::new(record);
    format!("it {event}: {detail}")
}

/// Describes a kernel's fault, and tells the peers of it.
pub(crate) fn fault(devcomm: &DevComm, record: &FaultRecord) -> Error {
    let (control, me) = (&devcomm.comm.0.control, devcomm.comm.rank());
    let (Account { kind, event, detail }, FaultRecord { block, thread, .. }) =
        (Account::new(record), record);
    devcomm.abort(&summary(record));

    let mut message = format!("rank {me} {event} (block {block}, thread {thread})\n  {detail}");
    let blamed = (kind == ErrorKind::PeerFailed).then_some(record.cause as usize);
    let notes = departures(devcomm, blamed).into_iter().filter(|who| match kind {
        ErrorKind::Kernel | ErrorKind::Mismatch => false,
        ErrorKind::Aborted => who.rank == me,
        _ => who.rank != me,
    });
    // A peer that gave up may have been waiting for the same rank.
    let stalled = matches!(kind, ErrorKind::Timeout | ErrorKind::PeerFailed);
    let silent = stalled.then(|| control.describe_silent()).into_iter().flatten();
    for note in
        silent.take(MOST_NOTES).chain(notes.take(MOST_NOTES).map(|who| control.describe(&who)))
    {
        let _ = write!(message, "\n  {note}");
    }
    if let (true, Some((peer, syndrome))) = (stalled, devcomm.resources.status.refused()) {
        let _ = write!(message, "\n  a request to rank {peer} had ended with {syndrome}");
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
