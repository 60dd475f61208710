//! Kernels that rely on what a signal, a flush or a counter promises, and on nothing more.

use warpwire_device::prelude::*;

use crate::support::{fill, observe};

/// In each round every warp puts its share to the next rank without a signal, and adds to signal 0.
/// After a block barrier, one other thread adds to signal 1, which alone the receiver waits for.
///
/// `seen` takes each round's inbox, and `counts` each round's value of signal 0.
#[kernel]
pub fn signal_after_puts(
    block: Block,
    comm: DevComm,
    context: usize,
    outbox: View<u32>,
    inbox: View<u32>,
    seen: Span<u32>,
    counts: Span<u64>,
) -> Result<()> {
    let (next, gin, warp) = (comm.world().neighbour(1), comm.gin(context)?, block.warp());
    let (earlier, last) = (comm.signal(0)?, comm.signal(1)?);
    for round in 0..counts.len() {
        fill(block, comm, outbox.local(), round, 0);
        block.sync();
        gin.put(warp, next, inbox.share_of(warp), outbox.share_of(warp), ())?;
        gin.signal(warp, next, earlier.add(1))?;
        block.sync();
        if block.thread_rank() == 77 {
            gin.signal(block.thread(), next, last.add(1))?;
        }

        gin.wait(block, last, round as u64 + 1)?;
        observe(block, seen.row(round, inbox.len()), inbox.local());
        if block.is_leader() {
            counts.store(round, gin.read(earlier));
        }
        gin.flush(block)?;
        comm.barrier(block, comm.world(), 0)?.sync()?;
    }
    Ok(())
}

/// Fills the next rank's `inbox` row by row from one `outbox`, which it overwrites as soon as a
/// flush allows.
#[kernel]
pub fn reuse_after_flush(
    block: Block,
    comm: DevComm,
    outbox: View<u32>,
    inbox: View<u32>,
) -> Result<()> {
    let (next, gin, len) = (comm.world().neighbour(1), comm.gin(0)?, outbox.len());
    for row in 0..inbox.len() / len {
        fill(block, comm, outbox.local(), 0, row * len);
        gin.put(block, next, inbox.row(row, len), outbox, ())?;
        gin.flush(block)?;
    }
    gin.signal(block, next, comm.signal(0)?.add(1))?;
    gin.wait(block, comm.signal(0)?, 1)
}

/// Fills `rows` rows of the next rank's `inbox` from the two halves of `outbox` in turn, overwriting
/// each half as soon as its counter allows. Only the last put signals.
#[kernel]
pub fn reuse_after_tick(
    block: Block,
    comm: DevComm,
    rows: usize,
    outbox: View<u32>,
    inbox: View<u32>,
    ticks: Span<[u64; 2]>,
) -> Result<()> {
    let (next, gin, len) = (comm.world().neighbour(1), comm.gin(0)?, outbox.len() / 2);
    let arrived = comm.signal(0)?;
    for row in 0..rows {
        let (half, free) = (outbox.row(row % 2, len), comm.counter(row % 2)?);
        gin.wait(block, free, row as u64 / 2)?;
        fill(block, comm, half.local(), 0, row * len);
        if row + 1 < rows {
            gin.put(block, next, inbox.row(row, len), half, free.tick())?;
        } else {
            gin.put(block, next, inbox.row(row, len), half, (arrived.add(1), free.tick()))?;
        }
    }
    gin.wait(block, comm.counter(0)?, rows.div_ceil(2) as u64)?;
    gin.wait(block, comm.counter(1)?, rows as u64 / 2)?;
    gin.wait(block, arrived, 1)?;
    if block.is_leader() {
        ticks.store(0, [gin.read(comm.counter(0)?), gin.read(comm.counter(1)?)]);
    }
    Ok(())
}
