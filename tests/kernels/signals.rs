//! Kernels that add to signals, wait for them and read them.
//!
//! A comment in angle brackets marks a line that a test expects in an error.

use warpwire_device::prelude::*;

use crate::support::{dawdle, in_groups, patiently};

/// The outcome of a wait that reached its goal. Zero is that of a thread that never got so far.
pub const REACHED: u32 = 1;
/// The outcome of a `try_wait_for` that gave up.
pub const MISSED: u32 = 2;
/// The outcome of a wait that faulted.
pub const FAULTED: u32 = 3;

/// Adds `value` to `signal` on `peer`.
#[kernel]
pub fn add(block: Block, comm: DevComm, peer: usize, signal: usize, value: u64) -> Result<()> {
    let gin = comm.gin(0)?;
    gin.signal(block, comm.world().peer(peer)?, comm.signal(signal)?.add(value))?;
    gin.flush(block)
}

/// Adds `value` to this rank's own `signal`, and waits for that however short the deadline is.
#[kernel]
pub fn raise(block: Block, comm: DevComm, signal: usize, value: u64) -> Result<()> {
    let (gin, signal) = (patiently(comm).gin(0)?, comm.signal(signal)?);
    gin.signal(block, comm.world().me(), signal.add(value))?;
    gin.wait(block, signal, value)
}

/// Waits for `signal` to reach `least`.
#[kernel]
pub fn wait(block: Block, comm: DevComm, signal: usize, least: u64) -> Result<()> {
    comm.gin(0)?.wait(block, comm.signal(signal)?, least) // <wait>
}

/// Each group waits for signal 0 to reach `least`, and each thread notes its outcome.
#[kernel]
pub fn wait_in_groups(
    block: Block,
    comm: DevComm,
    width: usize,
    least: u64,
    outcomes: Span<u32>,
) -> Result<()> {
    in_groups!(block, width, |coop, _group| {
        let outcome = comm.gin(0)?.wait(coop, comm.signal(0)?, least);
        outcomes.store(block.thread_rank(), outcome.map_or(FAULTED, |()| REACHED));
        outcome
    })
}

/// Waits for the signal with `peer`'s number to reach one, and each thread notes its outcome.
#[kernel]
pub fn try_wait_for(block: Block, comm: DevComm, peer: usize, outcomes: Span<u32>) -> Result<()> {
    let outcome = comm.gin(0)?.try_wait_for(block, comm.world().peer(peer)?, comm.signal(peer)?, 1);
    let code = outcome.map_or(FAULTED, |reached| if reached { REACHED } else { MISSED });
    outcomes.store(block.thread_rank(), code);
    outcome.map(drop)
}

/// Waits for counter 1, which nothing ticks.
#[kernel]
pub fn wait_for_counter(block: Block, comm: DevComm) -> Result<()> {
    comm.gin(0)?.wait(block, comm.counter(1)?, 2) // <counter>
}

/// Polls signal 0 by hand until it is not zero, and notes its value.
#[kernel]
pub fn poll(block: Block, comm: DevComm, seen: Span<u64>) -> Result<()> {
    let (gin, signal) = (comm.gin(0)?, comm.signal(0)?);
    let news = || Some(gin.read(signal)).filter(|&value| value != 0);
    let value = comm.wait_until("waiting for news", news)?; // <poll>
    seen.store(block.thread_rank(), value);
    Ok(())
}

/// Reads the first signals, once all that any rank has sent on context 0 has landed. It spends the
/// signal after them on finding that out.
#[kernel]
pub fn settle(block: Block, comm: DevComm, values: Span<u64>) -> Result<()> {
    let (world, gin, done) = (comm.world(), comm.gin(0)?, comm.signal(values.len())?);
    for peer in world.peers() {
        gin.signal(block, peer, done.add(1))?;
    }
    gin.wait(block, done, world.size() as u64)?;
    for signal in block.each(values.len()) {
        values.store(signal, gin.read(comm.signal(signal)?));
    }
    gin.flush(block)
}

/// Rank 0 puts the numbers from one up, slowly, each with an add to signal 0, which stands at
/// `start`. Rank 1 waits for each add, and notes the number that it then has.
#[kernel]
pub fn count_from(
    block: Block,
    comm: DevComm,
    start: u64,
    inbox: View<u64>,
    seen: Span<u64>,
) -> Result<()> {
    let (world, gin, signal) = (comm.world(), comm.gin(0)?, comm.signal(0)?);
    for step in 0..inbox.len() {
        let number = step as u64 + 1;
        comm.barrier(block, world, 0)?.sync()?;
        if world.me().rank() == 0 {
            dawdle(comm)?;
            gin.put_value(block, world.peer(1)?, inbox.at(step), number, signal.add(1))?;
        } else {
            // A goal that was passed long ago is still reached, across any wrap.
            gin.wait(block, signal, start.wrapping_sub(1000))?;
            gin.wait(block, signal, start.wrapping_add(number))?;
            seen.store(step, inbox.local().load(step));
        }
    }
    gin.flush(block)
}

/// The waits of [`announce_and_wait`].
#[allow(missing_docs, reason = "the names say it")]
pub mod until {
    pub const SIGNAL_0: u32 = 0;
    pub const BARRIER_0: u32 = 1;
    pub const POLLED: u32 = 2;
    pub const RANK_1_SIGNALS: u32 = 3;
}

/// Each thread sets its word of `begun`, which is host memory, and then waits as `how` says.
#[kernel]
pub fn announce_and_wait(block: Block, comm: DevComm, how: u32, begun: Span<u32>) -> Result<()> {
    let (gin, signal) = (comm.gin(0)?, comm.signal(0)?);
    let me = block.index() * block.size() + block.thread_rank();
    begun.atomic(me, Scope::System).store(1, Ordering::Relaxed);
    match how {
        until::SIGNAL_0 => gin.wait(block, signal, 1),
        until::BARRIER_0 => comm.barrier(block, comm.world(), 0)?.sync(),
        until::POLLED => {
            comm.wait_until("waiting for news", || (gin.read(signal) != 0).then_some(()))
        }
        _ => match gin.try_wait_for(block, comm.world().peer(1)?, comm.signal(1)?, 1)? {
            true => Ok(()),
            false => Err(fault!("rank 1 was given up")),
        },
    }
}
