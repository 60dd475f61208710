//! The all-to-all example's kernel.

use warpwire_device::prelude::*;

/// Sends chunk `p` of `send` to rank `p`, where it becomes this rank's chunk of `recv`.
///
/// `round` counts the launches on this devcomm, from one. Block `b` of each rank works only with
/// block `b` of the others, through barrier `b` and signal `b`.
#[kernel(barriers_per_block = 1, signals_per_block = 1)]
pub fn all_to_all(
    block: Block,
    comm: DevComm,
    send: View<f32>,
    recv: View<f32>,
    round: u64,
) -> Result<()> {
    let (world, gin) = (comm.world(), comm.gin(0)?);
    let arrived = comm.signal(block.index())?;

    // A peer that has got this far has finished with the last round's `recv`.
    comm.barrier(block, world, block.index())?.sync()?;
    for peer in world.peers() {
        let from = send.chunk(peer, world).share_of(block);
        let to = recv.chunk(world.me(), world).share_of(block);
        gin.put(block, peer, to, from, arrived.add(1))?;
    }
    // Signals are never reset: each round adds one for each rank.
    gin.wait(block, arrived, round * world.size() as u64)?;
    // After this, the next round may overwrite `send`.
    gin.flush(block)
}
