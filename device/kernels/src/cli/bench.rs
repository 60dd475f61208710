//! The benchmarks. Each times its own loop, so that neither launch nor start-up skew is counted.

use warpwire_device::now_ns;
use warpwire_device::prelude::*;

/// Ranks 0 and `other` send `message` back and forth `rounds` times, each as one put with a signal.
/// The other rank returns what it received into `echo`. A thread sends up to 16 bytes, and the
/// block more.
#[kernel(barriers_per_block = 1)]
pub fn ping_pong(
    block: Block,
    comm: DevComm,
    message: View<u8>,
    echo: View<u8>,
    other: usize,
    rounds: u64,
    elapsed_ns: Span<u64>,
) -> Result<()> {
    let start = comm.gin(0)?.read(comm.signal(0)?);
    comm.barrier(block, comm.world(), 0)?.sync()?;
    let began = now_ns();
    if message.len() > 16 {
        rally(block, comm, [message, echo], other, start, rounds)?;
    } else if block.is_leader() {
        rally(block.thread(), comm, [message, echo], other, start, rounds)?;
    }
    if block.is_leader() {
        elapsed_ns.store(0, now_ns() - began);
    }
    Ok(())
}

#[inline(always)]
fn rally(
    coop: impl Coop,
    comm: DevComm,
    [message, echo]: [View<u8>; 2],
    other: usize,
    start: u64,
    rounds: u64,
) -> Result<()> {
    let (world, gin, ball) = (comm.world(), comm.gin(0)?, comm.signal(0)?);
    let (server, returner) = (world.peer(0)?, world.peer(other)?);
    if world.me() == server {
        for round in 1..rounds + 1 {
            gin.put(coop, returner, message, message, ball.add(1))?;
            gin.wait(coop, ball, start.wrapping_add(round))?;
        }
    } else if world.me() == returner {
        for round in 1..rounds + 1 {
            gin.wait(coop, ball, start.wrapping_add(round))?;
            gin.put(coop, server, echo, message, ball.add(1))?;
        }
    }
    gin.flush(coop)
}

/// Puts `from` into `to` on rank `other`, a share for each block, each with a signal.
#[kernel(never_waits)]
pub fn block_puts(
    block: Block,
    comm: DevComm,
    to: View<u8>,
    from: View<u8>,
    other: usize,
) -> Result<()> {
    let (gin, peer) = (comm.gin(0)?, comm.world().peer(other)?);
    gin.put(block, peer, to.share_of(block), from.share_of(block), comm.signal(0)?.add(1))?;
    gin.flush(block)
}

/// Waits until signal 0 has reached `least`.
#[kernel(max_threads = 32)]
pub fn await_puts(block: Block, comm: DevComm, least: u64) -> Result<()> {
    comm.gin(0)?.wait(block, comm.signal(0)?, least)
}

/// All ranks pass `rounds` barriers.
#[kernel(barriers_per_block = 1)]
pub fn barriers(block: Block, comm: DevComm, rounds: u64, elapsed_ns: Span<u64>) -> Result<()> {
    let barrier = comm.barrier(block, comm.world(), 0)?;
    barrier.sync()?;
    let began = now_ns();
    for _ in 0..rounds {
        barrier.sync()?;
    }
    if block.is_leader() {
        elapsed_ns.store(0, now_ns() - began);
    }
    Ok(())
}
