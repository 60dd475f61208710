//! A kernel whose threads all use the queues at once.

use warpwire_device::Sharing;
use warpwire_device::prelude::*;

use crate::support::pattern;

/// Neighbouring threads take the contexts in turn.
pub const BY_ALL: usize = 0;
/// Each block has its own context.
pub const BY_BLOCK: usize = 1;
/// Each thread has its own context.
pub const BY_THREAD: usize = 2;

/// For `failing`: no thread does.
pub const NOBODY: usize = usize::MAX;

/// What `thread` adds in `round`. One in three is too large for a descriptor of one slot.
#[inline(always)]
pub fn weight(thread: usize, round: usize) -> u64 {
    if (thread + round).is_multiple_of(3) { 1 << 40 | 1 << 16 } else { 1 + round as u64 }
}

/// In each round, each thread puts a value to the next rank with an add to the signal of its own
/// number. Warp `failing` of the grid faults half way. `inbox` is `[rounds, threads]`.
#[kernel(max_threads = 128)]
pub fn storm(
    block: Block,
    comm: DevComm,
    [sharing, contexts, failing]: [usize; 3],
    inbox: View<u32>,
) -> Result<()> {
    let (world, threads) = (comm.world(), block.count() * block.size());
    let (me, rounds) = (block.index() * block.size() + block.thread_rank(), inbox.len() / threads);
    let gin = match sharing {
        BY_ALL => comm.gin(me % contexts)?,
        // SAFETY: no two blocks have one index, and the tests launch one kernel at a time.
        BY_BLOCK => unsafe { comm.gin(block.index())?.shared_by(Sharing::Block) },
        // SAFETY: the same for threads.
        _ => unsafe { comm.gin(me)?.shared_by(Sharing::Thread) },
    };
    for round in 0..rounds {
        if me / 32 == failing && round == rounds / 2 {
            return Err(fault!("warp {} has had enough", failing));
        }
        let (slot, add) = (round * threads + me, comm.signal(me)?.add(weight(me, round)));
        let value = pattern(world.me().rank(), 0, slot);
        gin.put_value(block.thread(), world.neighbour(1), inbox.at(slot), value, add)?;
    }
    Ok(())
}
