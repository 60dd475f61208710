//! The direct route: the calling threads store into the peer's mapped memory.

use bytemuck::Pod;
use warpwire_abi::AtomicUpdate;
use warpwire_simt::mem;

use super::{one_writer, receive_ring};
use crate::fault::outcome_of;
use crate::{Atomic, Coop, Gin, Notify, Ordering, Peer, Result, Scope, Span, View};

/// Lets each thread do its share of a transfer, and then notifies.
///
/// The group synchronises before, which makes its stores part of a put, and after, which puts every
/// thread's share before the leader's release.
#[inline(always)]
#[track_caller]
pub(crate) fn send(
    gin: Gin,
    coop: impl Coop,
    peer: Peer,
    then: impl Notify,
    share: impl FnOnce(),
) -> Result<()> {
    let (add, tick) = then.split();
    let has_atomics = gin.comm.has_atomics_on(peer);
    let word = add.and_then(|add| add.direct(gin.comm, peer));
    coop.sync();
    if coop.is_leader() {
        // This route has no queue, but a kernel that is tried on it should be right on the others.
        gin.check_sharing();
    }
    let sound = !gin.comm.faulted();
    share();
    // The assembler then overlaps this lookup with the loads of the copy.
    let word = word.map(|(word, value)| (word.pinned(), value));
    let sound = coop.all(sound);
    if coop.is_leader() {
        if let (true, Some((word, value))) = (has_atomics, word) {
            // After a fault some of the data may be missing, so no signal may announce it. Adding zero needs no
            // branch, which would delay the fence. Released to `Words::acquire`.
            word.add(if sound { value } else { 0 }, Ordering::Release);
        }
        if let (true, Some(tick)) = (sound, tick) {
            tick.now();
        }
    }
    if let (false, true, Some(add)) = (has_atomics, sound, add) {
        core::hint::cold_path();
        if coop.is_leader() {
            one_writer::add(gin, peer, add);
        }
        return outcome_of(coop.all(!gin.comm.faulted()));
    }
    outcome_of(sound)
}

/// The calling thread's share of a put to a direct peer, between ranges of one length.
#[inline(always)]
pub(crate) fn copy_share<T: Pod>(coop: impl Coop, peer: Peer, to: View<T>, from: Span<T>) {
    let (like, bytes) = (to.local().as_ptr(), to.len().min(from.len()) * size_of::<T>());
    // SAFETY: the peer's part is mapped, both sides are aligned and hold `bytes`, and a window is
    // aligned alike on every rank.
    unsafe {
        // With this, the copy of a known number of elements needs no branch.
        core::hint::assert_unchecked(like.is_aligned() && from.as_ptr().is_aligned());
        mem::copy_to(
            #[inline(always)]
            || to.mapped_at(to.table.entry(peer)).as_ptr().cast(),
            like.addr(),
            from.as_ptr().cast(),
            bytes,
            coop.thread_rank(),
            coop.size(),
        );
    }
}

#[inline(always)]
pub(crate) fn store_value<T: Pod>(coop: impl Coop, to: Span<T>, value: T) {
    if !coop.is_leader() {
        return;
    }
    if let (8, Some(word)) = (align_of::<T>(), to.cast::<u64>()) {
        word.atomic(0, Scope::System).store(bytemuck::cast(value), Ordering::Relaxed);
    } else if let (4, 4, Some(word)) = (align_of::<T>(), size_of::<T>(), to.cast::<u32>()) {
        word.atomic(0, Scope::System).store(bytemuck::cast(value), Ordering::Relaxed);
    } else {
        to.store(0, value);
    }
}

/// Only the leader gets the old value.
#[inline(always)]
#[track_caller]
pub(crate) fn atomic(
    gin: Gin,
    coop: impl Coop,
    word: Span<u64>,
    update: AtomicUpdate,
) -> Result<u64> {
    coop.sync();
    outcome_of(coop.all(!gin.comm.faulted()))?;
    // The caller may be spinning on a lock, whose holder's update is in the ring.
    if gin.comm.has_receive_ring() {
        receive_ring::serve_whole(gin.comm, coop);
    }
    if !coop.is_leader() {
        return Ok(0);
    }
    gin.check_sharing();
    // A fence, since a comparison that fails would release nothing.
    crate::fence(Ordering::Release, Scope::System);
    Ok(apply(word.atomic(0, Scope::System), update))
}

/// Returns the old value. This acquires the word's earlier updates.
#[inline(always)]
pub(super) fn apply(word: Atomic<u64>, update: AtomicUpdate) -> u64 {
    match update {
        AtomicUpdate::Add(value) => word.fetch_add(value, Ordering::Acquire),
        AtomicUpdate::Swap(value) => word.swap(value, Ordering::Acquire),
        AtomicUpdate::CompareSwap(expected, value) => {
            word.compare_exchange(expected, value, Ordering::Acquire).unwrap_or_else(|old| old)
        }
    }
}
