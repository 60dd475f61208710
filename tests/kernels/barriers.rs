//! Kernels that meet at barriers among ranks.
//!
//! A comment in angle brackets marks a line that a test expects in an error.

use core::time::Duration;

use warpwire_device::prelude::*;

use crate::support::{dawdle, in_groups, observe, pattern};

/// How many rounds [`barrier_rounds`] has.
pub const ROUNDS: usize = 6;

/// The ranks that are equal modulo `stride` form a team. In each round one member is late; each
/// puts a value to all the others without a signal; and they meet at a barrier, and note what they
/// have. Only the block's last group takes part.
///
/// `inbox` and `seen` are `[ROUNDS, ranks]`.
#[kernel]
pub fn barrier_rounds(
    block: Block,
    comm: DevComm,
    [width, stride, salt]: [usize; 3],
    inbox: View<u32>,
    seen: Span<u32>,
) -> Result<()> {
    let (world, gin) = (comm.world(), comm.gin(0)?);
    let (me, ranks) = (world.me().rank(), world.size());
    let team = world.strided(me % stride, stride, (ranks - me % stride).div_ceil(stride))?;
    in_groups!(block, width, |coop, group| {
        if (group + 1) * width < block.size() {
            return Ok(());
        }
        for round in 0..ROUNDS {
            let (inbox, value) = (inbox.row(round, ranks), pattern(me, salt, round));
            if team.peer(round % team.size())? == team.me() {
                dawdle(comm)?;
            }
            for peer in team.peers() {
                gin.put_value(coop, peer, inbox.at(me), value, ())?;
            }
            comm.barrier(coop, team, 0)?.sync()?;
            observe(coop, seen.row(round, ranks), inbox.local());
        }
        gin.flush(coop)
    })
}

/// Meets all ranks at barrier `index`.
#[kernel]
pub fn meet(block: Block, comm: DevComm, index: usize) -> Result<()> {
    comm.barrier(block, comm.world(), index)?.sync() // <meet>
}

/// Arrives at barrier 1, as `present` ranks do in all. Rank 0 makes sure that their arrivals have
/// landed, and then waits for the rest, for `millis`.
#[kernel]
pub fn meet_in_vain(block: Block, comm: DevComm, present: u64, millis: u64) -> Result<()> {
    let (world, gin, here) = (comm.world(), comm.gin(0)?, comm.signal(0)?);
    let hasty = comm.with_timeout(Duration::from_millis(millis));
    let arrival = hasty.barrier(block, world, 1)?.arrive();
    gin.signal(block, world.peer(0)?, here.add(1))?;
    if world.me().rank() != 0 {
        return Ok(());
    }
    gin.wait(block, here, present)?;
    arrival.wait() // <in vain>
}
