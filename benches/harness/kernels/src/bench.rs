//! The benchmarks. Those that loop time themselves, so that neither launch nor start-up skew counts.

use warpwire_device::prelude::*;
use warpwire_device::{Atomic, BulkBuffer, Pod, now_ns};

/// The placement of a ping-pong: the first of its two signals, how many rounds have already run on them, and the
/// one block that takes part.
pub type Placement = [u64; 3];

/// Rank 0 puts `message` into `inbox` on the last rank, which puts it back into `echo`, `rounds`
/// times. One thread does the work, on one `u64`.
#[kernel(max_threads = 32)]
pub fn thread_ping_pong(
    block: Block,
    comm: DevComm,
    message: Span<u64>,
    inbox: View<u64>,
    echo: View<u64>,
    placement: Placement,
    rounds: u64,
    elapsed_ns: Span<u64>,
) -> Result<()> {
    if !meet(block, comm, placement)? {
        return Ok(());
    }
    let (message, inbox, echo) = (message.at(0), inbox.at(0), echo.at(0));
    if block.is_leader() {
        elapsed_ns.store(0, rally(block.thread(), comm, message, inbox, echo, placement, rounds)?);
    }
    Ok(())
}

/// Like [`thread_ping_pong`], with the whole block making each put.
#[kernel(max_threads = 512)]
pub fn block_ping_pong(
    block: Block,
    comm: DevComm,
    message: Span<u8>,
    inbox: View<u8>,
    echo: View<u8>,
    placement: Placement,
    rounds: u64,
    elapsed_ns: Span<u64>,
) -> Result<()> {
    if !meet(block, comm, placement)? {
        return Ok(());
    }
    let elapsed = rally(block, comm, message, inbox, echo, placement, rounds)?;
    if block.is_leader() {
        elapsed_ns.store(0, elapsed);
    }
    Ok(())
}

/// Says whether this block takes part. If so, it first waits for the other ranks' blocks.
#[inline(always)]
fn meet(block: Block, comm: DevComm, placement: Placement) -> Result<bool> {
    if block.index() as u64 != placement[2] {
        return Ok(false);
    }
    comm.barrier(block, comm.world(), 0)?.sync().map(|()| true)
}

/// Gives the nanoseconds that the rounds took. Each direction has its own signal, so that a lone
/// rank can play both sides.
#[inline(always)]
fn rally<T: Pod>(
    coop: impl Coop,
    comm: DevComm,
    message: Span<T>,
    inbox: View<T>,
    echo: View<T>,
    placement: Placement,
    rounds: u64,
) -> Result<u64> {
    let (first, played) = (placement[0] as usize, placement[1]);
    let (world, gin, ping, pong) =
        (comm.world(), comm.gin(0)?, comm.signal(first)?, comm.signal(first + 1)?);
    let (server, returner) = (world.peer(0)?, world.peer(world.size() - 1)?);
    let (serves, returns) = (world.me() == server, world.me() == returner);
    let began = now_ns();
    // Stepping a `Range` takes two tests, and they would count as latency.
    let (mut round, last) = (played, played + rounds);
    if serves && returns {
        while round != last {
            round += 1;
            gin.put(coop, returner, inbox, message, ping.add(1))?;
            gin.wait(coop, ping, round)?;
            gin.put(coop, server, echo, inbox, pong.add(1))?;
            gin.wait(coop, pong, round)?;
        }
    } else if serves {
        while round != last {
            round += 1;
            gin.put(coop, returner, inbox, message, ping.add(1))?;
            gin.wait(coop, pong, round)?;
        }
    } else if returns {
        while round != last {
            round += 1;
            gin.wait(coop, ping, round)?;
            gin.put(coop, server, echo, inbox, pong.add(1))?;
        }
    }
    let elapsed = now_ns() - began;
    gin.flush(coop).map(|()| elapsed)
}

/// Measures the hardware's floor under [`thread_ping_pong`]: each round is only a store-release each way, with no
/// payload. The words are the first and the last of `flags`, and take the place of the placement's signals.
#[kernel(max_threads = 32)]
pub fn flag_ping_pong(
    block: Block,
    comm: DevComm,
    flags: View<u64>,
    placement: Placement,
    rounds: u64,
    elapsed_ns: Span<u64>,
) -> Result<()> {
    if !meet(block, comm, placement)? {
        return Ok(());
    }
    let world = comm.world();
    let (server, returner) = (world.peer(0)?, world.peer(world.size() - 1)?);
    let (serves, returns) = (world.me() == server, world.me() == returner);
    if let (true, Some(near), Some(far)) = (block.is_leader(), flags.on(server), flags.on(returner))
    {
        let ping = far.atomic(0, Scope::System);
        let pong = near.atomic(near.len().wrapping_sub(1), Scope::System);
        // Each acquires the other side's store.
        let reach = |flag: Atomic<u64>, round| {
            comm.wait_until("waiting for a flag", || {
                (flag.load(Ordering::Acquire) == round).then_some(())
            })
        };
        let began = now_ns();
        for round in placement[1] + 1..placement[1] + rounds + 1 {
            if serves {
                ping.store(round, Ordering::Release);
            }
            if returns {
                reach(ping, round)?;
                pong.store(round, Ordering::Release);
            }
            if serves {
                reach(pong, round)?;
            }
        }
        elapsed_ns.store(0, now_ns() - began);
    }
    Ok(())
}

/// Puts `from` into `to` on rank `other`. Each block sends `pieces` consecutive pieces of it, each with
/// a signal.
#[kernel(never_waits)]
pub fn block_puts(
    block: Block,
    comm: DevComm,
    to: View<u8>,
    from: Span<u8>,
    other: usize,
    pieces: u32,
    piece_bytes: usize,
) -> Result<()> {
    let (gin, peer, then) = (comm.gin(0)?, comm.world().peer(other)?, comm.signal(0)?.add(1));
    for piece in 0..pieces {
        let index = block.index() as u32 * pieces + piece;
        let start = (index as usize * piece_bytes).min(from.len());
        let end = start + piece_bytes.min(from.len() - start);
        gin.put(block, peer, to.slice(start..end), from.slice(start..end), then)?;
    }
    gin.flush(block)
}

/// Like [`block_puts`] with one piece, by the copy engine, through `shared_bytes` of each block's shared memory.
#[kernel(max_threads = 32, never_waits)]
pub fn bulk_puts(
    block: Block,
    comm: DevComm,
    to: View<u8>,
    from: Span<u8>,
    other: usize,
    shared_bytes: usize,
) -> Result<()> {
    let (gin, peer, then) = (comm.gin(0)?, comm.world().peer(other)?, comm.signal(0)?.add(1));
    let mut buffer = BulkBuffer::new(block, block.shared_memory().take(shared_bytes));
    gin.put_bulk(&mut buffer, peer, to.share_of(block), from.share_of(block), then)?;
    gin.flush(block)
}

/// Rank 0 puts `from` into `to` on the last rank `rounds` times, each with a signal, and waits until
/// that rank says it has them all.
#[kernel(max_threads = 512, barriers_per_block = 1)]
pub fn stream_puts(
    block: Block,
    comm: DevComm,
    to: View<u8>,
    from: Span<u8>,
    rounds: u64,
    elapsed_ns: Span<u64>,
) -> Result<()> {
    let (world, gin, signal) = (comm.world(), comm.gin(0)?, comm.signal(0)?);
    let (sender, receiver) = (world.peer(0)?, world.peer(world.size() - 1)?);
    comm.barrier(block, world, 0)?.sync()?;
    let began = now_ns();
    if world.me() == sender {
        for _ in 0..rounds {
            gin.put(block, receiver, to, from, signal.add(1))?;
        }
        gin.follow(block, signal, 1)?;
    } else if world.me() == receiver {
        gin.follow(block, signal, rounds)?;
        gin.signal(block, sender, signal.add(1))?;
    }
    if block.is_leader() {
        elapsed_ns.store(0, now_ns() - began);
    }
    gin.flush(block)
}

/// Waits until signal 0 has reached `least`.
#[kernel(max_threads = 32)]
pub fn await_puts(block: Block, comm: DevComm, least: u64) -> Result<()> {
    comm.gin(0)?.wait(block, comm.signal(0)?, least)
}

/// All ranks pass `rounds` barriers.
#[kernel(max_threads = 32, barriers_per_block = 1)]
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

/// Hands `values` to the next rank one by one, with nothing but a barrier to say that each has
/// arrived. `seen` gets what was in `slots` right after each barrier.
#[kernel(max_threads = 32, barriers_per_block = 1)]
pub fn pass_through_barriers(
    block: Block,
    comm: DevComm,
    values: Span<u64>,
    slots: View<u64>,
    seen: Span<u64>,
) -> Result<()> {
    let (world, gin) = (comm.world(), comm.gin(0)?);
    let barrier = comm.barrier(block, world, 0)?;
    let next = world.peer((world.me().rank() + 1) % world.size())?;
    for round in 0..values.len() {
        gin.put_value(block, next, slots.at(round), values.load(round), ())?;
        barrier.sync()?;
        if block.is_leader() {
            seen.store(round, slots.local().load(round));
        }
    }
    Ok(())
}
