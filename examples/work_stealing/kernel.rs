//! The work-stealing example's kernel.

use warpwire_device::prelude::*;
use warpwire_device::{AtomicCell, Gin};

/// The tasks that a block has yet to begin. Both ends lie in one cell, so that one atomic can move either.
pub fn queue(first: u32, end: u32) -> AtomicCell {
    AtomicCell(u64::from(end) << 32 | u64::from(first))
}

fn ends(cell: u64) -> (u32, u32) {
    (cell as u32, (cell >> 32) as u32)
}

/// One term of a task's sum.
pub fn term(task: u32, index: usize) -> u64 {
    (u64::from(task) << 32 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40
}

/// Takes the later half of the tasks in `victim`'s `cell`, if it has any.
fn steal(
    block: Block,
    gin: Gin,
    victim: Peer,
    cell: View<AtomicCell>,
) -> Result<Option<AtomicCell>> {
    let mut seen = gin.fetch_add(block, victim, cell, 0)?;
    while let (first, end) = ends(seen)
        && first < end
    {
        let middle = first.midpoint(end);
        match gin.compare_swap(block, victim, cell, seen, queue(first, middle).0)? {
            old if old == seen => return Ok(Some(queue(middle, end))),
            old => seen = old,
        }
    }
    Ok(None)
}

/// Carries out the tasks in `queues`, which has a cell for each block. A block that runs out steals from the others, on
/// any rank, and ends when it finds nothing. It counts its tasks in `done`.
///
/// Task `i` lives on rank `i % ranks`, which has its number of terms in `sizes`, and gets their sum in `sums`.
#[kernel(max_threads = 256, barriers_per_block = 1)]
pub fn work(
    block: Block,
    comm: DevComm,
    queues: View<AtomicCell>,
    sizes: View<u32>,
    sums: View<u64>,
    scratch: View<u32>,
    done: Span<u32>,
) -> Result<()> {
    // An atomic holds up its context until it is answered, so each block has its own.
    let (world, gin) = (comm.world(), comm.gin(block.index())?);
    let (own, size) = (queues.at(block.index()), scratch.at(block.index()));
    let (workers, mut count) = (world.size() * block.count(), 0);
    'tasks: loop {
        while let (task, end) = ends(gin.fetch_add(block, world.me(), own, 1)?)
            && task < end
        {
            let (home, index) =
                (world.peer(task as usize % world.size())?, task as usize / world.size());
            gin.get(block, home, size, sizes.at(index))?;
            gin.flush(block)?;
            let part: u64 =
                block.each(size.local().load(0) as usize).map(|index| term(task, index)).sum();
            gin.put_value(block, home, sums.at(index), block.reduce(part, |a, b| a + b), ())?;
            count += 1;
        }
        for steps in 1..workers {
            let victim = (world.me().rank() * block.count() + block.index() + steps) % workers;
            let cell = queues.at(victim % block.count());
            if let Some(loot) = steal(block, gin, world.peer(victim / block.count())?, cell)? {
                gin.swap(block, world.me(), own, loot.0)?;
                continue 'tasks;
            }
        }
        break;
    }
    if block.is_leader() {
        done.store(block.index(), count);
    }
    // After the barriers of all blocks, every sum has arrived and nobody is stealing.
    comm.barrier(block, world, block.index())?.sync()
}
