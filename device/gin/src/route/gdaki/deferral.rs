//! Doorbells that are held back.
//!
//! There is no thread with a timer here. Instead a block remembers the one queue that it has left unrung,
//! and rings that at its next operation that is not deferred, at its next wait, or as it ends. A foreign
//! kernel has no such end, so it defers nothing.

use warpwire_abi::gdaki::ReadyIndex;
use warpwire_simt::thread;

use super::batch::{bare, has_room};
use super::queue::Queue;
use crate::caller::Caller;
use crate::{Atomic, DevComm, Ordering, Scope};

/// The queue's address, or zero.
#[inline(always)]
fn held() -> Atomic<u64> {
    // SAFETY: the word is the block's.
    unsafe { Atomic::new(thread::block_word(), Scope::Block) }
}

/// Whether the block could remember `queue`.
#[inline(always)]
pub(super) fn is_open(queue: Queue) -> bool {
    [0, queue.address].contains(&thread::peek_block_word())
}

/// After a deferred operation. This is released to `ring_held`.
#[inline(never)]
#[track_caller]
pub(super) fn hold(queue: Queue, timeout_ns: u64) {
    match held().swap(queue.address, Ordering::AcqRel) {
        // Another thread got in since `is_open`.
        other if other != 0 && other != queue.address => {
            nudge(Queue { address: other, ..queue }, timeout_ns, true)
        }
        _ => {}
    }
}

/// Rings the queue that the block has left unrung, if any.
#[inline(always)]
#[track_caller]
pub(crate) fn release(comm: DevComm) {
    if comm.gdaki && thread::peek_block_word() != 0 {
        ring_held(comm.header.timeout_ns);
    }
}

#[cold]
#[inline(never)]
#[track_caller]
fn ring_held(timeout_ns: u64) {
    match held().swap(0, Ordering::Acquire) {
        0 => {}
        address => nudge(Queue { address, caller: Caller::OURS }, timeout_ns, true),
    }
}

/// Rings the doorbell for requests that no producer is due to ring for. Only the holder of the ready index may
/// ring, so this posts a NOP.
#[inline(always)]
#[track_caller]
pub(super) fn nudge(queue: Queue, timeout_ns: u64, insist: bool) {
    let ready_index = ReadyIndex::unpack(queue.ready_index().load(Ordering::Relaxed));
    if ready_index.unrung != 0 && !ready_index.owed && (insist || has_room(queue)) {
        bare(queue, timeout_ns, false);
    }
}
