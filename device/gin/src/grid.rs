//! The barrier among the blocks of one launch.

use crate::fault::{Number, outcome_of};
use crate::wait::{self, Watch};
use crate::{Block, Coop, DevComm, Ordering, Part, Result, Scope, check};

/// The blocks' adds sum to this, however many they are. So the last arrival flips the bit, and leaves the word ready for
/// any grid.
const ROUND: u32 = 1 << 31;

#[inline(always)]
#[track_caller]
pub(crate) fn sync(comm: DevComm, block: Block, index: u32) -> Result<()> {
    let word = comm.word::<u32>(comm.header.layout.grid_barrier(index), Scope::Gpu);
    block.sync();
    // After a fault some of the block's stores may be missing, so it must not let the others pass.
    outcome_of(block.all(!comm.faulted()))?;
    check::grid(block, index, false);
    let share = if block.index() == 0 { ROUND - (block.count() as u32 - 1) } else { 1 };
    // Released to the other blocks' loads.
    let before = if block.is_leader() { word.fetch_add(share, Ordering::Release) } else { 0 };
    let flipped = || (word.load(Ordering::Acquire) ^ before) & ROUND != 0;
    if let Err(why) = wait::leader_until(comm, block, Watch::NO_PEER, flipped) {
        why.raise("waiting for the other blocks of the grid at barrier {}", [index.encode()]);
    }
    check::grid(block, index, true);
    block.sync();
    outcome_of(block.all(!comm.faulted()))
}
