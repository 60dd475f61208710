//! A kernel that makes the calls that its host lists. A GPU takes long to compile each kernel that
//! uses the network, so many tests share this one.

// A link to the soak's file, which `cargo package` follows.
#[allow(unreachable_pub, reason = "its `op` is public where the file lives")]
mod shared;

use warpwire_device::prelude::*;
use warpwire_device::{Signal, SignalCell, fence, now_ns};

pub use self::shared::{Instruction, byte, flag};

/// What an [`Instruction`] does: all that it can in the soak, and more.
pub mod op {
    pub use super::shared::op::*;

    /// Lets `value` nanoseconds pass.
    pub const DAWDLE: usize = 20;
    /// Stores to `peer` if it is mapped, and puts otherwise.
    pub const STORE_OR_PUT: usize = 21;
    /// Like [`GET_TO_BUFFER`], through an odd address in shared memory.
    pub const GET_TO_SHARED: usize = 22;
    /// `Gin::flush_async`.
    pub const TAKE_TICKET: usize = 23;
    /// `Gin::is_flushed`, until it is.
    pub const POLL_TICKET: usize = 24;
    /// `Gin::wait_flushed`.
    pub const AWAIT_TICKET: usize = 25;
    /// Like [`WAIT`], by one thread.
    pub const WAIT_ALONE: usize = 26;
    /// `Gin::reset`.
    pub const RESET: usize = 27;
    /// `Gin::expect`.
    pub const EXPECT: usize = 28;
    /// `Gin::wait_shadow`.
    pub const WAIT_SHADOW: usize = 29;
    /// `Gin::follow`, and notes the ends of its range.
    pub const FOLLOW: usize = 30;
    /// The first half of a [`BARRIER`].
    pub const ARRIVE: usize = 31;
    /// `Arrival::wait`.
    pub const DEPART: usize = 32;
    /// Hybrid barrier 0.
    pub const HYBRID_BARRIER: usize = 33;
}

/// Adds this kernel's own transfers to [`Instruction::move_bytes`].
#[inline(always)]
fn move_bytes(
    one: Instruction,
    block: Block,
    comm: DevComm,
    signal: Signal,
    memory: View<u8>,
    seen: Span<u8>,
) -> Result<()> {
    let (plain, target) = match one.op {
        op::STORE_OR_PUT => {
            let (to, from) = one.ends(memory);
            if let Some(mapped) = to.on(comm.world().peer(one.peer)?) {
                mapped.copy_from(block, from.local());
                return Ok(());
            }
            (Instruction { op: op::PUT, ..one }, seen)
        }
        op::GET_TO_SHARED => {
            let shared = block.shared_memory().take(1 + one.len).slice(1..);
            (Instruction { op: op::GET_TO_BUFFER, to: 0, ..one }, shared)
        }
        _ => (one, seen),
    };
    plain.move_bytes(block, comm, signal, memory, target)?;
    if one.op == op::GET_TO_SHARED {
        one.gin(comm)?.flush(block)?;
        seen.slice(one.to..one.to + one.len).copy_from(block, target);
    }
    Ok(())
}

/// Each block carries out its own `instructions` in order. `notes` has an entry for each of them, in
/// which [`op::READ`] puts the signal's shadow too. [`flag::IN_WINDOW`] names one of `cells`.
#[kernel(max_threads = 128)]
pub fn play(
    block: Block,
    comm: DevComm,
    instructions: Span<Instruction>,
    memory: View<u8>,
    cells: View<SignalCell>,
    seen: Span<u8>,
    notes: Span<[u64; 2]>,
) -> Result<()> {
    let (mut ticket, mut arrival) = (None, None);
    for index in 0..instructions.len() {
        let one = instructions.load(index);
        if one.block != block.index() {
            continue;
        }
        let gin = one.gin(comm)?;
        let signal = if one.has(flag::IN_WINDOW) {
            cells.signal(one.signal)
        } else {
            comm.signal(one.signal)?
        };
        if one.has(flag::FENCED) && block.is_leader() {
            fence(Ordering::Release, Scope::System);
        }
        match one.op {
            op::DAWDLE => {
                let until = now_ns() + one.value;
                if block.is_leader() {
                    comm.wait_until("dawdling", || (now_ns() >= until).then_some(()))?;
                }
                block.sync();
            }
            op::SIGNAL => gin.signal(block, comm.world().peer(one.peer)?, one.add(signal))?,
            op::FLUSH => gin.flush(block)?,
            op::TAKE_TICKET => ticket = Some(gin.flush_async(block)),
            op::POLL_TICKET => {
                let ticket = ticket.ok_or_else(|| fault!("there is no ticket"))?;
                let until = now_ns() + 30_000_000_000;
                while !gin.is_flushed(block, ticket)? {
                    if block.any(now_ns() > until) {
                        return Err(fault!("the ticket's flush never ended"));
                    }
                }
            }
            op::AWAIT_TICKET => {
                gin.wait_flushed(block, ticket.ok_or_else(|| fault!("there is no ticket"))?)?
            }
            op::WAIT => gin.wait(block, signal, one.value)?,
            op::COUNT => {
                let counter = comm.counter(one.block)?;
                gin.wait(block, counter, one.value)?;
                if block.is_leader() {
                    notes.store(index, [gin.read(counter), 0]);
                }
                block.sync();
            }
            op::WAIT_SHADOW => gin.wait_shadow(block, signal)?,
            op::WAIT_ALONE | op::READ | op::RESET | op::EXPECT => {
                if block.is_leader() {
                    match one.op {
                        op::WAIT_ALONE => gin.wait(block.thread(), signal, one.value)?,
                        op::READ => notes.store(index, [gin.read(signal), gin.shadow(signal)]),
                        op::RESET => gin.reset(signal),
                        _ => gin.expect(signal, one.value),
                    }
                }
                block.sync();
            }
            op::FOLLOW => {
                let passed = gin.follow(block, signal, one.value)?;
                // The leader is the one that polls, so another thread has to be told.
                if block.thread_rank() + 1 == block.size() {
                    notes.store(index, [passed.start, passed.end]);
                }
            }
            op::ARRIVE | op::BARRIER => {
                let team = match one.peer {
                    crate::teams::WORLD => comm.world(),
                    crate::teams::DIRECT => comm.direct(),
                    _ => comm.rail(),
                };
                let barrier = comm.barrier(block, team, 0)?.contexts(one.from..one.from + one.len);
                if one.op == op::BARRIER {
                    barrier.sync()?;
                } else {
                    arrival = Some(barrier.arrive());
                }
            }
            op::DEPART => arrival.take().ok_or_else(|| fault!("it has not arrived"))?.wait()?,
            op::HYBRID_BARRIER => comm.hybrid_barrier(block, 0)?.sync()?,
            _ => move_bytes(one, block, comm, signal, memory, seen)?,
        }
    }
    Ok(())
}
