//! A context: put, get and signal.

mod atomics;
mod compare;
mod flush;
mod promises;
mod set;
mod signals;

use bytemuck::Pod;
use warpwire_abi::OpKind;

pub use self::atomics::AtomicCell;
pub use self::compare::Compare;
pub use self::flush::Ticket;
pub use self::promises::Sharing;
pub(crate) use self::promises::check_sharers;
use crate::inspect::TraceSpan;
use crate::route::{direct, gdaki, proxy};
use crate::{
    Coop, DevComm, LocalMemory, Notify, Peer, RemoteMemory, Result, SignalUpdate, check, fault,
};

/// One of a devcomm's contexts, through which a kernel puts, gets, signals and waits. Like NCCL's `ncclGin`.
/// [`DevComm::gin`] returns one.
///
/// Ordering holds only within a context, from one sender to one peer. Puts and gets are unordered among
/// themselves. A visible signal implies that its own put is visible, and so is every earlier put and signal of
/// that sender on that context to that peer, so there is no `nvshmem_fence`.
///
/// # Errors
/// A put, get or signal to a network peer may have to wait for room in a queue or in a staging buffer, so it
/// can fail with a [wait fault](crate::Fault#wait-faults). To any peer, it fails and sends no signal if a
/// thread of the block has faulted.
#[derive(Clone, Copy)]
pub struct Gin {
    pub(crate) comm: DevComm,
    pub(crate) context: u32,
    pub(crate) sharing: Sharing,
    /// Not `bool`s: a `Result` would keep its tag in one, and the compiler would lose sight of its value.
    options: u32,
}

pub(crate) const DEFERRED: u32 = 1;
pub(crate) const RELEASED: u32 = 2;

impl Gin {
    #[inline(always)]
    pub(crate) fn new(comm: DevComm, context: u32) -> Self {
        Self { comm, context, sharing: Sharing::Gpu, options: 0 }
    }

    #[inline(always)]
    pub(crate) fn has(self, option: u32) -> bool {
        self.options & option != 0
    }

    /// Returns this context with its doorbell deferred, so that the route may send several operations together.
    /// Like NCCL's `ncclGinOptFlagsAggregateRequests`.
    ///
    /// The next operation that is not deferred rings the doorbell. If none comes, the proxy sends them after a
    /// short timer; with GDAKI, the block's next wait or its end rings it.
    #[inline(always)]
    #[must_use]
    pub fn deferred(self) -> Self {
        Self { options: self.options | DEFERRED, ..self }
    }

    /// Starts to copy `from`, on this rank, into `to` on `peer`. The two must have the same length, which may
    /// be zero. `then` can add to or set a signal on the peer, tick a local counter, or both; pass `()` for neither.
    ///
    /// Like NCCL's `ncclGin::put`, and NVSHMEM's `nvshmem_putmem_nbi` and `nvshmem_putmem_signal_nbi`.
    ///
    /// It sends what the group stored before the call. `from` must stay unchanged until a
    /// [`flush`](Self::flush) or this put's counter tick.
    ///
    /// # Errors
    /// Faults if the lengths differ, and otherwise as [every operation can](Gin#errors). Stops the thread if
    /// `to` is an [`UnevenView`](crate::UnevenView) with elements that `peer` lacks.
    #[inline(always)]
    #[track_caller]
    pub fn put<T: Pod>(
        self,
        coop: impl Coop,
        peer: Peer,
        to: impl RemoteMemory<T>,
        from: impl LocalMemory<T>,
        then: impl Notify,
    ) -> Result<()> {
        let (to, source) = (to.reach(peer).0, from.span());
        if to.len() != source.len() {
            return Err(fault!(
                "a put's source has {} elements and its target {}",
                source.len(),
                to.len()
            ));
        }
        let _quiet = check::put(self, coop, (peer, to), source, then);
        self.check_released(coop, source.bytes());
        let trace =
            TraceSpan::transfer(self, OpKind::Put, peer, source.len() * size_of::<T>(), then);
        let outcome = match to.table.is_direct(self.comm, peer) {
            true => direct::send(
                self,
                coop,
                peer,
                then,
                #[inline(always)]
                || direct::copy_share(coop, peer, to, source),
            ),
            false if self.comm.gdaki => gdaki::put(self, coop, peer, to, from, then),
            false => proxy::put(self, coop, peer, to, from, then),
        };
        self.then_set(coop, peer, then, trace.end(coop, outcome))
    }

    /// Stores the leader's `value`, of up to 8 bytes, in the one element of `to` on `peer`, and then notifies
    /// as [`put`](Self::put) does. A `u32` or `u64` arrives in one atomic store.
    ///
    /// Like NCCL's `ncclGin::putValue` and NVSHMEM's `nvshmem_int_p`.
    ///
    /// # Errors
    /// Faults unless `to` has exactly one element, and otherwise as [`put`](Self::put) does.
    #[inline(always)]
    #[track_caller]
    pub fn put_value<T: Pod>(
        self,
        coop: impl Coop,
        peer: Peer,
        to: impl RemoteMemory<T>,
        value: T,
        then: impl Notify,
    ) -> Result<()> {
        const { assert!(size_of::<T>() <= 8, "put_value takes up to 8 bytes; use put") };
        let to = to.reach(peer).0;
        if to.len() != 1 {
            return Err(fault!("put_value needs a target of one element, not {}", to.len()));
        }
        let _quiet = check::put_value(self, coop, (peer, to), value, then);
        let trace = TraceSpan::transfer(self, OpKind::Put, peer, size_of::<T>(), then);
        let outcome = match to.direct(self.comm, peer) {
            Some(to) => direct::send(
                self,
                coop,
                peer,
                then,
                #[inline(always)]
                || direct::store_value(coop, to, value),
            ),
            None if self.comm.gdaki => gdaki::put_value(self, coop, peer, to, value, then),
            None => proxy::put_value(self, coop, peer, to, value, then),
        };
        self.then_set(coop, peer, then, trace.end(coop, outcome))
    }

    /// Starts to copy `from`, on `peer`, into `to` on this rank. The two must have the same length. The data
    /// can be read after a [`flush`](Self::flush).
    ///
    /// Like NCCL's `ncclGin::get` and NVSHMEM's `nvshmem_getmem_nbi`.
    ///
    /// Across a network, gets into a [`View`](crate::View) overlap; a get into a
    /// [`Span`](crate::Span) waits for its data, and holds up the context meanwhile.
    ///
    /// # Errors
    /// Faults if the lengths differ, if the peer does not answer a get into a span, and otherwise as
    /// [every operation can](Gin#errors). Stops the thread if `from` is an [`UnevenView`](crate::UnevenView)
    /// with elements that `peer` lacks.
    #[inline(always)]
    #[track_caller]
    pub fn get<T: Pod>(
        self,
        coop: impl Coop,
        peer: Peer,
        to: impl LocalMemory<T>,
        from: impl RemoteMemory<T>,
    ) -> Result<()> {
        let (target, from) = (to.span(), from.reach(peer).0);
        if target.len() != from.len() {
            return Err(fault!(
                "a get's source has {} elements and its target {}",
                from.len(),
                target.len()
            ));
        }
        let _quiet = check::get(self, coop, (peer, from), target);
        let trace = TraceSpan::transfer(self, OpKind::Get, peer, target.len() * size_of::<T>(), ());
        let outcome = match from.direct(self.comm, peer) {
            Some(from) => direct::send(
                self,
                coop,
                peer,
                (),
                #[inline(always)]
                || target.copy_share(coop, from),
            ),
            None if self.comm.gdaki => gdaki::get(self, coop, peer, to, from),
            None => proxy::get(self, coop, peer, to, from),
        };
        trace.end(coop, outcome)
    }

    /// Adds to or sets a signal on `peer`, once for the whole group. Unless the add is weak, the peer sees it only
    /// after this context's earlier puts to that peer.
    ///
    /// Like NCCL's `ncclGin::signal` and NVSHMEM's `nvshmemx_signal_op`.
    ///
    /// # Errors
    /// Only those that [every operation has](Gin#errors).
    #[inline(always)]
    #[track_caller]
    pub fn signal(self, coop: impl Coop, peer: Peer, update: impl SignalUpdate) -> Result<()> {
        let (Some(add), _) = update.split() else {
            return self.then_set(coop, peer, update, Ok(()));
        };
        let _quiet = check::signal(self, coop, peer, add);
        let trace = TraceSpan::transfer(self, OpKind::Signal, peer, 0, ());
        let outcome = match add.direct(self.comm, peer) {
            Some(_) => direct::send(self, coop, peer, add, || ()),
            None if self.comm.gdaki => gdaki::signal(self, coop, peer, add),
            None => proxy::signal(self, coop, peer, add),
        };
        trace.end(coop, outcome)
    }
}
