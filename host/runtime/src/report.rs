//! Turns a devcomm's failure into words.

use std::fmt::Write;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::RwLock;
use warpwire_abi::mlx5::Syndrome;
use warpwire_abi::{ANY_PEER, FaultKind, FaultRecord, NO_PEER, RankList};
use warpwire_bootstrap::{
    Departure, DepartureKind, Error, ErrorKind, Result, error, name_ranks, name_some_ranks,
};
use warpwire_bootstrap::{ErrorCode, new_error, reword, with_code};

use crate::control::Control;
use crate::deadline::Deadline;
use crate::status::StatusPage;

/// A peer's kernel tells ours of its fault at once, but the reason comes through its host.
const PATIENCE_FOR_REASON: Duration = Duration::from_millis(250);
const MOST_NOTES: usize = 4;
const GAVE_UP: &str = "gave up on rank";

/// The names of the library's calls that have launched a kernel. Each one's number is its index plus one.
static CALLS: RwLock<Vec<&str>> = RwLock::new(Vec::new());

/// The number by which a fault's record will name this call.
pub(crate) fn number_call(name: &'static str) -> u32 {
    let known = CALLS.read().iter().position(|other| *other == name);
    known.map_or_else(
        || {
            let mut calls = CALLS.write();
            calls.push(name);
            calls.len()
        },
        |index| index + 1,
    ) as u32
}

/// Undoes [`number_call`].
pub(crate) fn call_name(number: u32) -> Option<&'static str> {
    CALLS.read().get((number as usize).checked_sub(1)?).copied()
}

/// A fault record in words.
struct Account {
    kind: ErrorKind,
    /// "timed out after 10 s at moe.rs:88", or for the library's kernels "timed out after 10 s in `all_reduce`"
    event: String,
    /// The source line, if the event names a call instead.
    source: Option<String>,
    detail: String,
}

impl Account {
    fn new(status: &StatusPage, record: &FaultRecord) -> Self {
        let FaultRecord { cause, line, details, .. } = *record;
        let (kind, mut event) = match FaultKind::decode(record.kind) {
            Some(FaultKind::Timeout) => {
                (ErrorKind::Timeout, format!("timed out after {} s", f64::from(cause) / 1e3))
            }
            Some(FaultKind::Aborted) => (ErrorKind::Aborted, "was aborted".into()),
            Some(FaultKind::PeerFailed) => (ErrorKind::PeerFailed, format!("{GAVE_UP} {cause}")),
            Some(FaultKind::Nic) => {
                (ErrorKind::System, format!("was told by its NIC of {}", Syndrome(cause as u16)))
            }
            Some(FaultKind::Panic) => (ErrorKind::Kernel, "panicked".into()),
            Some(FaultKind::Divergence) => (ErrorKind::Kernel, "diverged".into()),
            Some(FaultKind::Invalid | FaultKind::Race) | None => {
                (ErrorKind::Kernel, "faulted".into())
            }
        };
        let file = String::from_utf8_lossy(record.file.bytes());
        let place = match file.split_once('\0') {
            Some((file, kernel)) => format!(" in `{kernel}` at {file}:{line}"),
            None if file.is_empty() => String::new(),
            None => format!(" at {file}:{line}"),
        };
        let call = call_name(record.call);
        event += &call.map_or(place.clone(), |call| format!(" in `{call}`"));
        let source = call.map(|_| place);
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
        match status.explain.get().and_then(|explain| explain(record)) {
            Some(detail) => Self { kind: ErrorKind::Mismatch, event, source, detail },
            None => Self { kind, event, source, detail },
        }
    }
}

/// The race checker's report, if that is the fault.
fn finding<'a>(status: &'a StatusPage, record: &FaultRecord) -> Option<&'a String> {
    status.finding.get().filter(|_| FaultKind::decode(record.kind) == Some(FaultKind::Race))
}

/// A fault in brief, for the peers.
pub(crate) fn summary(status: &StatusPage, record: &FaultRecord) -> String {
    if let Some(finding) = finding(status, record) {
        return format!("it {finding}");
    }
    match Account::new(status, record) {
        Account { kind: ErrorKind::Timeout, event, detail, .. } => {
            format!("it {event}: {detail}; {}", advice(status, record))
        }
        Account { event, detail, .. } => format!("it {event}: {detail}"),
    }
}

/// Tells the peers of a fault. If that is the loss of a connection, only this rank knows the cause.
pub(crate) fn tell_peers(control: &Control, status: &StatusPage, record: &FaultRecord) {
    let mut reason = summary(status, record);
    if FaultKind::decode(record.kind) == Some(FaultKind::PeerFailed)
        && let Some(cause) = control.link.why_lost(record.cause as usize)
    {
        let _ = write!(reason, " ({cause})");
    }
    control.link.fail(Some(status.devcomm), &reason);
}

/// The rank that `who` gave up on, if its [`summary`] says that it failed for that.
fn gave_up_on(who: &Departure) -> Option<usize> {
    let DepartureKind::Failed(why) = &who.how else { return None };
    why.strip_prefix("it ")?.strip_prefix(GAVE_UP)?.split_whitespace().next()?.parse().ok()
}

/// How to lengthen the deadline that a kernel has missed.
fn advice(status: &StatusPage, record: &FaultRecord) -> String {
    // A named barrier takes twice the devcomm's deadline. A kernel rounds to an `f32`, and to milliseconds.
    let doubled = record.message.bytes().starts_with(b"waiting for the other warps");
    let usual = status.deadline.span.as_secs_f64() * if doubled { 2e3 } else { 1e3 };
    if (f64::from(record.cause) - usual).abs() <= 0.5 + usual * 1e-6 {
        return status.deadline.advice();
    }
    let is_reset =
        u128::from(status.timeout_ns.load(Ordering::Relaxed)) != status.deadline.span.as_nanos();
    let origin = match is_reset {
        true => "what was given to `set_timeout`",
        false => "what the kernel gives to `with_timeout`",
    };
    Deadline::new(Duration::from_millis(record.cause.into()), origin).advice()
}

/// What a timeout's own `detail` leaves out about the ranks that could have prevented it.
fn awaited(
    control: &Control,
    status: &StatusPage,
    record: &FaultRecord,
    detail: &str,
) -> Option<String> {
    let (me, everyone) = (control.link.rank, 0..control.link.size);
    let known: Vec<_> = everyone.clone().filter(|&rank| status.awaited(rank as u32)).collect();
    let named = String::from_utf8_lossy(record.message.bytes());
    if named.ends_with(RankList::PLACEHOLDER) {
        None
    } else if !known.is_empty() {
        let known = name_ranks(&known);
        (!detail.contains(&known)).then(|| format!("in all, its kernels were waiting for {known}"))
    } else if named.contains("rank {}") {
        None
    } else if status.awaited(NO_PEER) {
        let far = control.far_ranks.get().filter(|far| !far.is_empty())?;
        Some(format!("that depends on what it has sent across the network, to {}", name_ranks(far)))
    } else {
        let peers: Vec<_> = everyone.filter(|&rank| rank != me).collect();
        (status.awaited(ANY_PEER) && !peers.is_empty()).then(|| {
            let peers = name_ranks(&peers);
            format!("the kernel does not say for whom: it can be this rank, or {peers}")
        })
    }
}

/// The fault or abort that has poisoned a devcomm, if any.
pub(crate) fn check(control: &Control, status: &StatusPage) -> Result<()> {
    let error = match status.fault() {
        Some(record) => fault(control, status, &record),
        None if status.aborted() => abort(control, status),
        None => return Ok(()),
    };
    status.noticed.store(true, Ordering::Relaxed);
    Err(error)
}

/// What to report for a collective call that failed with `symptom`. If a kernel has faulted, here or
/// on a peer, and the program has yet to hear of it, that comes first: it is why ranks are missing,
/// have left or have gone on to other calls.
pub(crate) fn root_cause(control: &Control, symptom: Error) -> Error {
    let mut unnoticed = control.statuses();
    unnoticed.retain(|status| !status.noticed.load(Ordering::Relaxed));
    let faulted = unnoticed.iter().filter(|status| status.fault().is_some());
    let own = faulted.filter_map(|status| check(control, status).err()).next();
    unnoticed.retain(|status| !status.dropped.load(Ordering::Relaxed));
    let cause = own.or_else(|| {
        // A rank that has died or aborted altogether is a cause in itself.
        let matters = |who: &Departure| match who.devcomm {
            Some(devcomm) => unnoticed.iter().any(|status| status.devcomm == devcomm),
            None => !matches!(who.how, DepartureKind::Left { .. }),
        };
        // One that only gave up on another can be heard of before that other.
        let is_cause = |who: &Departure| matters(who) && gave_up_on(who).is_none();
        let earliest =
            control.link.departures(Duration::ZERO, matters).into_iter().find(matters)?;
        let all = control.link.departures(PATIENCE_FOR_REASON, is_cause);
        let who = all.into_iter().find(is_cause).unwrap_or(earliest);
        (who.devcomm.is_some() && who.rank != control.link.rank)
            .then(|| control.blame_a_peer(control.describe(&who)))
    });
    match cause {
        Some(cause) => reword(cause, |cause| format!("{cause}\n  after that, {symptom}")),
        None => symptom,
    }
}

/// Describes a kernel's fault, and tells the peers of it.
fn fault(control: &Control, status: &StatusPage, record: &FaultRecord) -> Error {
    let me = control.link.rank;
    let (Account { kind, event, source, detail }, FaultRecord { block, thread, .. }) =
        (Account::new(status, record), record);
    tell_peers(control, status, record);

    if let Some(finding) = finding(status, record) {
        return error!(Kernel, "rank {me} {finding}");
    }
    let threads = format!("(block {block}, thread {thread})");
    let mut message = match source {
        Some(_) => format!("rank {me} {event}: {detail}"),
        None => format!("rank {me} {event} {threads}\n  {detail}"),
    };
    let timed_out = kind == ErrorKind::Timeout;
    if timed_out && let Some(note) = awaited(control, status, record, &detail) {
        let _ = write!(message, "\n  {note}");
    }
    let blamed = (kind == ErrorKind::PeerFailed).then_some(record.cause as usize);
    let notes = departures(control, status, blamed).into_iter().filter(|who| match kind {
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
    if let (true, Some((peer, syndrome))) = (stalled, status.refused()) {
        let _ = write!(message, "\n  a request to rank {peer} had ended with {syndrome}");
    }
    if timed_out {
        let _ = write!(message, "\n  {}", advice(status, record));
    }
    if let Some(source) = source {
        let _ = write!(message, "\n  warpwire's kernel stopped{source} {threads}");
    }
    match FaultKind::decode(record.kind) {
        Some(FaultKind::Nic) => {
            with_code(new_error(kind, message), ErrorCode::Nic(record.cause as u16))
        }
        _ if blamed.is_some() => control.blame_a_peer(message),
        _ => new_error(kind, message),
    }
}

/// Describes an abort that no kernel has noticed.
fn abort(control: &Control, status: &StatusPage) -> Error {
    let own =
        departures(control, status, None).into_iter().find(|who| who.rank == control.link.rank);
    let reason = own.map(|own| control.describe(&own)).unwrap_or_default();
    error!(Aborted, "the devcomm was aborted: {reason}")
}

/// What has happened to this devcomm's ranks, the `blamed` one first and then by time.
fn departures(control: &Control, status: &StatusPage, blamed: Option<usize>) -> Vec<Departure> {
    let patience = if blamed.is_some() { PATIENCE_FOR_REASON } else { Duration::ZERO };
    // That a peer gave up on this rank says nothing of why this one gave up on it.
    let is_echo = |who: &Departure| gave_up_on(who) == Some(control.link.rank);
    let explains =
        |who: &Departure| Some(who.rank) == blamed && status.concerns(who) && !is_echo(who);
    let mut all = control.link.departures(patience, explains);
    all.sort_by_key(is_echo);
    let mut seen = std::collections::HashSet::new();
    all.retain(|who| status.concerns(who) && seen.insert(who.rank));
    all.sort_by_key(|who| Some(who.rank) != blamed);
    all
}
