//! Records operations and waits for the inspector, on every route. While that is off, each costs two uniform
//! branches on a kernel parameter.

use core::mem::offset_of;
use core::panic::Location;

use warpwire_abi::{CommHeader, Deed, Event, Inspection, NO_PEER, OpCounters, OpKind};
use warpwire_simt::thread;

use crate::caller::Caller;
use crate::{Atomic, Coop, DevComm, Gin, Notify, Ordering, Peer, Scope};

/// An operation or a wait that has begun, to be recorded when it ends.
#[derive(Clone, Copy)]
#[must_use = "end it"]
pub(crate) struct TraceSpan {
    on: bool,
    caller: Caller,
    deed: Deed,
    context: u32,
    peer: u32,
    detail: u64,
    began_ns: u64,
}

impl DevComm {
    #[inline(always)]
    pub(crate) fn is_inspected(self) -> bool {
        self.header.inspection != 0
    }

    /// Records the host's call that this launch belongs to: a collective, a send or a receive, by `which`. Not part
    /// of the API.
    #[doc(hidden)]
    #[inline(always)]
    pub fn __note_call(self, which: u32, peer: u32, bytes: u64, began_ns: u64) {
        if self.is_inspected() {
            let Deed(first) = Deed::new(OpKind::Collective, self.header.call as u32);
            note(self.caller, Deed(first + which.min(2)), 0, peer, bytes, began_ns);
        }
    }
}

impl TraceSpan {
    #[inline(always)]
    #[track_caller]
    pub(crate) fn begin(Gin { comm, context, .. }: Gin, kind_of_op: OpKind, detail: u64) -> Self {
        let (on, deed) = (comm.is_inspected(), Deed::new(kind_of_op, Location::caller().line()));
        let began_ns = if on { thread::now_ns() } else { 0 };
        Self { on, caller: comm.caller, deed, context, peer: NO_PEER, detail, began_ns }
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn transfer(
        gin: Gin,
        kind_of_op: OpKind,
        peer: Peer,
        bytes: usize,
        then: impl Notify,
    ) -> Self {
        let begun = Self::begin(gin, kind_of_op, bytes as u64).towards(peer.0);
        Self { deed: begun.deed.with(Deed::SIGNALS, then.split().0.is_some()), ..begun }
    }

    /// Sets the peer. A number that is not a rank means that there is none.
    #[inline(always)]
    pub(crate) fn towards(self, peer: u32) -> Self {
        Self { peer, ..self }
    }

    /// Marks a failure that has not been raised as a fault.
    #[inline(always)]
    pub(crate) fn failed(self, failed: bool) -> Self {
        Self { deed: self.deed.with(Deed::FAILED, failed), ..self }
    }

    /// Records the span from the group's leader, and returns `outcome` unchanged.
    #[inline(always)]
    pub(crate) fn end<T>(self, coop: impl Coop, outcome: T) -> T {
        if self.on {
            core::hint::cold_path();
            if coop.is_leader() {
                note(self.caller, self.deed, self.context, self.peer, self.detail, self.began_ns);
            }
        }
        outcome
    }
}

/// Takes scalars only, or every kernel would have a stack frame.
#[cold]
#[inline(never)]
fn note(caller: Caller, deed: Deed, context: u32, peer: u32, detail: u64, began_ns: u64) {
    let ended_ns = thread::now_ns();
    let CommHeader { inspection, contexts, size, .. } = caller.comm().header;
    let deed = caller.site().map_or(deed, |site| deed.at(site.line as u32));
    let (deed, peer) = (deed.with(Deed::FAILED, caller.faulted()), peer.min(size));
    let word = |offset: usize| -> Atomic<u64> {
        // SAFETY: contexts were checked, so the offsets below lie in the block, which outlives the launch.
        unsafe { Atomic::global(inspection + offset as u64, Scope::Gpu) }
    };
    let add = |kind_of_op: u32, field: usize, value: u64| {
        word(Inspection::op_counters(context, peer, kind_of_op, size) + field)
            .add(value, Ordering::Relaxed);
    };
    let (kind_of_op, failed) = (deed.kind_of_op(), deed.has(Deed::FAILED));
    add(kind_of_op, offset_of!(OpCounters, count), 1);
    if failed {
        add(kind_of_op, offset_of!(OpCounters, failures), 1);
    } else if deed.has(Deed::SIGNALS) {
        add(OpKind::Signal as u32, offset_of!(OpCounters, count), 1);
    }
    if kind_of_op >= OpKind::Stall as u32 {
        add(kind_of_op, offset_of!(OpCounters, amount), ended_ns.saturating_sub(began_ns));
    } else if !failed {
        add(kind_of_op, offset_of!(OpCounters, amount), detail);
    }

    let capacity = word(offset_of!(Inspection, capacity)).load(Ordering::Relaxed);
    if capacity == 0 {
        return;
    }
    let position = word(offset_of!(Inspection, cursor)).fetch_add(1, Ordering::Relaxed);
    let at = Inspection::ring(contexts, size)
        + (position & (capacity - 1)) as usize * size_of::<Event>();
    let store = |field: usize, value: u64| word(at + field).store(value, Ordering::Relaxed);
    let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    store(offset_of!(Event, began_ns), began_ns);
    store(offset_of!(Event, ended_ns), ended_ns);
    store(offset_of!(Event, detail), detail);
    store(offset_of!(Event, deed), pair(deed.0, context | peer << 16));
    store(offset_of!(Event, block), pair(thread::block_idx(), thread::thread_idx()));
    // Released to the host's `Probe::read`.
    word(at + offset_of!(Event, tag)).store(position + 1, Ordering::Release);
}
