//! Remote atomics.

use bytemuck::{Pod, Zeroable};
use warpwire_abi::{AtomicUpdate, Atomics, OpKind};
use warpwire_simt::thread;

use crate::fault::{Number, outcome_of};
use crate::inspect::TraceSpan;
use crate::route::{direct, gdaki, proxy};
use crate::wait::{self, Interrupt};
use crate::{
    Coop, Gin, Ordering, Peer, RemoteMemory, Result, Scope, View, check, clock, fault, fence,
};

/// The element type of a window whose words take remote atomics: [`Gin::fetch_add`], [`swap`](Gin::swap) and
/// [`compare_swap`](Gin::compare_swap).
///
/// Those are atomic with each other, from any rank and through any devcomm of the window's communicator, and with nothing
/// else. So the owner uses them too, with itself as the peer. While none is under way, a cell is an ordinary `u64`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct AtomicCell(pub u64);

impl Gin {
    /// Adds the leader's `value` to the one element of `cell` on `peer`, wrapping around, and returns the old value to the
    /// whole group. Like NVSHMEM's `nvshmem_uint64_atomic_fetch_add`. It waits for the peer's answer.
    ///
    /// It takes effect after this context's earlier puts and signals to `peer`, as a signal does. Whoever makes a later
    /// atomic on the cell sees those, and all that the group saw or stored before this call. So a cell can be a lock.
    ///
    /// # Errors
    /// Faults if the devcomm was made without `Requirements::remote_atomics`, if `cell` does not have exactly one element,
    /// if the peer does not answer, and otherwise as [every operation can](Gin#errors).
    #[inline(always)]
    #[track_caller]
    pub fn fetch_add(
        self,
        coop: impl Coop,
        peer: Peer,
        cell: impl RemoteMemory<AtomicCell>,
        value: u64,
    ) -> Result<u64> {
        self.atomic(coop, peer, cell.reach(peer).0, AtomicUpdate::Add(value))
    }

    /// Stores the leader's `value` in `cell` on `peer`, and returns the old value, like `nvshmem_uint64_atomic_swap`. The
    /// rest is as for [`fetch_add`](Self::fetch_add).
    ///
    /// RDMA has no swap, so there it is a loop of [`compare_swap`](Self::compare_swap), under the deadline.
    ///
    /// # Errors
    /// The same as for [`fetch_add`](Self::fetch_add).
    #[inline(always)]
    #[track_caller]
    pub fn swap(
        self,
        coop: impl Coop,
        peer: Peer,
        cell: impl RemoteMemory<AtomicCell>,
        value: u64,
    ) -> Result<u64> {
        self.atomic(coop, peer, cell.reach(peer).0, AtomicUpdate::Swap(value))
    }

    /// Stores the leader's `value` in `cell` on `peer` if that holds `expected`, and either way returns the old value. Like
    /// `nvshmem_uint64_atomic_compare_swap`. The rest is as for [`fetch_add`](Self::fetch_add), even if it stores nothing.
    ///
    /// # Errors
    /// The same as for [`fetch_add`](Self::fetch_add). If it stores nothing, it also faults as a wait does on an abort or the
    /// failure of any rank. So a loop that takes a lock does not outlast the lock's holder, though it has no deadline.
    #[inline(always)]
    #[track_caller]
    pub fn compare_swap(
        self,
        coop: impl Coop,
        peer: Peer,
        cell: impl RemoteMemory<AtomicCell>,
        expected: u64,
        value: u64,
    ) -> Result<u64> {
        self.atomic(coop, peer, cell.reach(peer).0, AtomicUpdate::CompareSwap(expected, value))
    }

    #[inline(always)]
    #[track_caller]
    fn atomic(
        self,
        coop: impl Coop,
        peer: Peer,
        cell: View<AtomicCell>,
        update: AtomicUpdate,
    ) -> Result<u64> {
        if self.comm.header.atomics == Atomics::None {
            return Err(self.comm.caller.raise("this devcomm was made without remote atomics", []));
        }
        let Some(word) = cell.cast::<u64>().filter(|word| word.len() == 1) else {
            return Err(fault!("a remote atomic needs one element, not {}", cell.len()));
        };
        let _quiet = check::atomic(self, coop, (peer, word));
        let trace = TraceSpan::transfer(self, OpKind::Get, peer, 8, ());
        let by_nic = self.comm.network && self.comm.header.atomics == Atomics::ByNics;
        let outcome = match word
            .direct(self.comm, peer)
            .filter(|_| !by_nic && self.comm.has_atomics_on(peer))
        {
            Some(word) => direct::atomic(self, coop, word, update),
            None => self.update_across(coop, (peer, word), update, by_nic),
        };
        check::fetched(coop, (peer, word));
        let old = coop.broadcast(trace.end(coop, outcome)?);
        if matches!(update, AtomicUpdate::CompareSwap(expected, _) if old != expected)
            && coop.is_leader()
            && let Some(why) = wait::interruption(self.comm.caller)
        {
            why.raise("trying a compare-and-swap on rank {}", [peer.0.encode()]);
        }
        outcome_of(coop.all(!self.comm.faulted())).map(|()| old)
    }

    /// Only the leader gets the old value.
    #[inline(always)]
    #[track_caller]
    fn update_across(
        self,
        coop: impl Coop,
        at: (Peer, View<u64>),
        update: AtomicUpdate,
        by_nic: bool,
    ) -> Result<u64> {
        let (mut guess, mut since) = (0, 0);
        loop {
            thread::keep_rolled();
            let attempt = match update {
                AtomicUpdate::Swap(value) if by_nic => AtomicUpdate::CompareSwap(guess, value),
                other => other,
            };
            let old = self.ask(coop, at, attempt)?;
            if !matches!(update, AtomicUpdate::Swap(_))
                || !by_nic
                || coop.all(!coop.is_leader() || old == guess)
            {
                return Ok(old);
            }
            let limit_ns = self.comm.header.timeout_ns;
            if coop.is_leader() && clock::waited_ns(self.comm.caller, &mut since) >= limit_ns {
                Interrupt::timeout(self.comm.caller, limit_ns).raise(
                    "waiting for a swap on rank {} to win against other atomics",
                    [at.0.0.encode()],
                );
            }
            guess = old;
        }
    }

    /// One round trip over the network, which can lead to a direct peer. Only the leader gets the old value.
    #[inline(always)]
    #[track_caller]
    pub(super) fn ask(
        self,
        coop: impl Coop,
        (peer, word): (Peer, View<u64>),
        update: AtomicUpdate,
    ) -> Result<u64> {
        coop.sync();
        // These two order the direct stores and loads of all who take turns at the word.
        if coop.is_leader() {
            fence(Ordering::Release, Scope::System);
        }
        let old = match self.comm.gdaki {
            true => gdaki::atomic(self, coop, peer, word, update),
            false => proxy::atomic(self, coop, peer, word, update),
        };
        if coop.is_leader() {
            fence(Ordering::Acquire, Scope::System);
        }
        old
    }
}
