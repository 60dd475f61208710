//! The hooks through which lanes tell the race checker what they do. Until a process has made a checked launch, each
//! costs one load and a branch.

use std::cell::{Cell, OnceCell};
use std::panic::Location;
use std::sync::atomic::{AtomicBool, Ordering};

use super::emulator::lane::{self, Request};
use super::observer::{Attached, Site};
use crate::Scope;
use crate::event::{AtomicKind, Deferred, Effect, Event, Order};

static ON: AtomicBool = AtomicBool::new(false);

/// A checked block's link to the checker.
pub(crate) struct Probe {
    observer: Attached,
    /// For each thread, whether it is [`quiet`].
    quiet: Box<[Cell<bool>]>,
}

impl Probe {
    pub(crate) fn new(observer: Attached, threads: u32) -> Self {
        // The block's lanes run on this thread, so they see it.
        ON.store(true, Ordering::Relaxed);
        Self { observer, quiet: vec![Cell::new(false); threads as usize].into() }
    }

    /// Tells the checker of a meeting that has ended, unless its threads are quiet.
    pub(crate) fn met(&self, group: crate::event::Group, at: &'static Location<'static>) {
        if !self.quiet[group.leader as usize].get() {
            self.observer.observe(group.leader, Site::of(at), &Event::Meet(group));
        }
    }
}

/// A flush, as the checker knows it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticket(u64);

/// See [`quiet`]. It holds whether the thread was quiet before.
pub struct Quiet(bool);

/// Whether the running kernel is a checked one. All its threads get the same answer, so a barrier may depend on it.
#[inline(always)]
pub fn is_on() -> bool {
    #[cold]
    #[inline(never)]
    fn has_probe() -> bool {
        lane::running() && lane::with(|lane| lane.block.probe.is_some())
    }
    ON.load(Ordering::Relaxed) && has_probe()
}

/// Tells the checker of `event`, and returns its answer. If it finds a race, the block faults. The host uses some of the
/// same functions, and a block that has faulted keeps no rules, so neither is checked.
#[track_caller]
fn tell(event: &Event<'_>, even_if_quiet: bool) -> Option<u64> {
    let at = Location::caller();
    let answer = lane::running().then(|| {
        lane::with(|lane| {
            let probe = lane.block.probe.as_ref().filter(|_| !lane.block.faulted.get())?;
            (even_if_quiet || !probe.quiet[lane.index as usize].get())
                .then(|| probe.observer.observe(lane.index, Site::of(at), event))
        })
    })??;
    if answer.is_none() {
        lane::request(Request::Race(at));
    }
    answer
}

/// Tells the checker of a step of a call, even while the thread is [`quiet`].
#[cold]
#[inline(never)]
#[track_caller]
pub fn note(event: &Event<'_>) {
    tell(event, true);
}

/// Tells the checker of an access or a fence, unless the thread is [`quiet`].
#[cold]
#[inline(never)]
#[track_caller]
pub fn access(event: &Event<'_>) {
    tell(event, false);
}

#[cold]
#[inline(never)]
#[track_caller]
pub(super) fn plain(at: *const u8, bytes: usize, writes: bool) {
    tell(&Event::Access { at: at.addr() as u64, bytes: bytes as u64, writes }, false);
}

/// Makes an atomic `access` of `at`.
#[inline(always)]
#[track_caller]
pub(super) fn atomic<T>(
    at: *mut T,
    (kind, order, scope): (AtomicKind, Ordering, Scope),
    access: impl Fn() -> Effect,
) -> u64 {
    #[cold]
    #[inline(never)]
    #[track_caller]
    fn checked(
        at: u64,
        bytes: u64,
        kind: AtomicKind,
        order: Order,
        make: &dyn Fn() -> Effect,
    ) -> u64 {
        let made = OnceCell::new();
        let once = || *made.get_or_init(make);
        tell(&Event::Atomic { at, bytes, kind, order, access: Deferred::new(&once) }, false);
        once().seen
    }
    match is_on() {
        true => checked(
            at.addr() as u64,
            size_of::<T>() as u64,
            kind,
            order_of(kind, order, scope),
            &access,
        ),
        false => access().seen,
    }
}

/// An ordering that does not apply to an access counts as the strongest that does.
pub(super) fn order_of(kind: AtomicKind, order: Ordering, scope: Scope) -> Order {
    let orders = order != Ordering::Relaxed;
    let (acquires, releases) = match kind {
        AtomicKind::Load => (orders, false),
        AtomicKind::Store | AtomicKind::Add => (false, orders),
        AtomicKind::Update => {
            (orders && order != Ordering::Release, orders && order != Ordering::Acquire)
        }
    };
    Order { acquires, releases, scope }
}

/// A leader that has synchronised its group calls this as it begins a flush.
#[inline(always)]
#[track_caller]
pub fn begin_flush(context: u32) -> Ticket {
    Ticket(tell(&Event::BeginFlush { context }, true).unwrap_or(0))
}

/// It calls this when the flush is complete, and then synchronises its group.
#[inline(always)]
#[track_caller]
pub fn flushed(Ticket(ticket): Ticket) {
    note(&Event::Flushed { ticket });
}

/// Hides the thread's accesses, fences and meetings from the checker for as long as the result lives. A route works in
/// this way, since a program is checked against the contract, and not against what its route does.
#[inline(always)]
pub fn quiet() -> Quiet {
    Quiet(!is_on() || set_quiet(true))
}

impl Drop for Quiet {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.0 {
            set_quiet(false);
        }
    }
}

/// Returns the former state. A thread that is not checked is always quiet.
#[cold]
#[inline(never)]
fn set_quiet(quiet: bool) -> bool {
    lane::with(|lane| {
        let probe = lane.block.probe.as_ref();
        probe.is_none_or(|probe| probe.quiet[lane.index as usize].replace(quiet))
    })
}
