//! Remote atomics. The NIC leaves the old value in a chunk of staging.

use warpwire_abi::AtomicUpdate;
use warpwire_abi::mlx5::{Keyed, Request};
use warpwire_simt::mem;

use super::batch::{ALONE, Batch, FAILED, URGENT, write};
use super::post::strict;
use super::queue::Queue;
use super::staging::{Pool, await_reads};
use crate::fault::outcome_of;
use crate::{Coop, Gin, Ordering, Peer, Result, View};

/// `update` is no swap. Only the leader gets the old value.
#[inline(always)]
#[track_caller]
pub(crate) fn atomic(
    gin: Gin,
    coop: impl Coop,
    peer: Peer,
    word: View<u64>,
    update: AtomicUpdate,
) -> Result<u64> {
    let mut old = 0;
    // After a fault some of the data may be missing, so no atomic may announce it.
    if coop.is_leader() && !gin.comm.faulted() {
        gin.check_sharing();
        let [value, expected, _] = update.encode();
        let (queue, adds) =
            (Queue::of(gin.comm, gin.context, peer.0), matches!(update, AtomicUpdate::Add(_)));
        let word = (word.table.remote_keys(gin.comm, peer), word.offset as u64);
        old = exchange(queue, gin.comm.header.timeout_ns, word, adds, (expected, value));
    }
    coop.sync();
    outcome_of(coop.all(!gin.comm.faulted())).map(|()| old)
}

#[inline(never)]
#[track_caller]
fn exchange(
    queue: Queue,
    timeout_ns: u64,
    word: (u64, u64),
    adds: bool,
    (expected, value): (u64, u64),
) -> u64 {
    let pool = Pool::of(queue);
    let ticket = pool.take(queue, timeout_ns);
    if queue.caller.faulted() {
        return 0;
    }
    let (word, sink) = (
        strict(queue, word),
        Keyed { address: pool.offset(ticket), key: queue.staging_key() as u32 },
    );
    let batch = Batch::form(queue, URGENT | ALONE, 1).reserve(queue, timeout_ns);
    if batch.mine == FAILED {
        return 0;
    }
    let request = if adds {
        Request::fetch_add(word, value, sink)
    } else {
        Request::compare_swap(word, expected, value, sink)
    };
    write(queue, batch.mine, request);
    queue.read().fetch_max(batch.mine + 1, Ordering::Relaxed);
    batch.submit(queue, 0, timeout_ns);
    await_reads(queue, timeout_ns, "waiting for an atomic of context {} on rank {}");
    // SAFETY: the chunk is this thread's, and is aligned.
    let old = unsafe { mem::load(pool.address(ticket) as *const u64) };
    pool.give(ticket, 0, 0);
    old
}
