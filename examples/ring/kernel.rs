//! The ring example's kernel.

use warpwire_device::prelude::*;

/// Leaves every rank's chunk of `data` on every rank, by passing chunks around a ring.
///
/// Each block forwards its own share of each chunk, and has a signal of its own to count the shares
/// that have come in. So no block waits for another block of its rank.
#[kernel(signals_per_block = 1)]
pub fn ring_all_gather(block: Block, comm: DevComm, data: View<u32>) -> Result<()> {
    let (world, gin) = (comm.world(), comm.gin(0)?);
    let arrived = comm.signal(block.index())?;
    let next = world.neighbour(1);

    for step in 0..world.size() - 1 {
        // First this rank's own chunk, and then the one that came in during the step before.
        let owner = world.neighbour(-(step as i32));
        let share = data.chunk(owner, world).share_of(block);
        // A view names the same place on every rank, so it is both the target and the source.
        gin.put(block, next, share, share, arrived.add(1))?;
        // Whoever sees a signal also sees its put. Signals only grow, so the goal grows too.
        gin.wait(block, arrived, step as u64 + 1)?;
    }
    // After this, whatever runs next may overwrite the sources.
    gin.flush(block)
}
