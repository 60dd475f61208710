//! Kernels that measure the proxy's ring, and the hardware's least round trip between a kernel and the CPU.

use warpwire_device::prelude::*;
use warpwire_device::{Gin, now_ns};

/// One thread puts a value and flushes, `rounds` times. The values are 1, 2, 3 and so on.
#[kernel(max_threads = 32)]
pub fn ring_round_trips(
    block: Block,
    comm: DevComm,
    to: View<u64>,
    rounds: u64,
    elapsed_ns: Span<u64>,
) -> Result<()> {
    let (gin, me, to) = (comm.gin(0)?, comm.world().me(), to.at(0));
    if block.is_leader() {
        let began = now_ns();
        for round in 0..rounds {
            gin.put_value(block.thread(), me, to, round + 1, ())?;
            gin.flush(block.thread())?;
        }
        elapsed_ns.store(0, now_ns() - began);
    }
    Ok(())
}

/// The first `lanes` lanes of each warp put `rounds` values each, with the release fence if `fence`
/// is not zero. A thread's values are 1, 2, 3 and so on.
#[kernel]
pub fn ring_flood(
    block: Block,
    comm: DevComm,
    to: View<u64>,
    lanes: u32,
    rounds: u32,
    fence: u32,
) -> Result<()> {
    let (gin, me, to) = (comm.gin(0)?, comm.world().me(), to.at(0));
    if block.warp().thread_rank() < lanes as usize {
        match fence {
            // SAFETY: a value needs no fence, since it travels inside its descriptor.
            0 => flood(block, unsafe { gin.released() }, me, to, rounds)?,
            _ => flood(block, gin, me, to, rounds)?,
        }
    }
    gin.flush(block)
}

#[inline(always)]
fn flood(block: Block, gin: Gin, peer: Peer, to: View<u64>, rounds: u32) -> Result<()> {
    for round in 0..rounds {
        gin.put_value(block.thread(), peer, to, u64::from(round) + 1, ())?;
    }
    Ok(())
}

/// The floor: one thread stores a word in host memory, and waits until the CPU has copied it to
/// `answer`, for each of `rounds` numbers after `played`.
#[kernel(max_threads = 32)]
pub fn word_round_trips(
    block: Block,
    comm: DevComm,
    question: Span<u64>,
    answer: Span<u64>,
    played: u64,
    rounds: u64,
    elapsed_ns: Span<u64>,
) -> Result<()> {
    let (question, answer) = (question.atomic(0, Scope::System), answer.atomic(0, Scope::System));
    if block.is_leader() {
        let began = now_ns();
        for round in played + 1..played + rounds + 1 {
            question.store(round, Ordering::Relaxed);
            comm.wait_until("waiting for the CPU's echo", || {
                (answer.load(Ordering::Relaxed) == round).then_some(())
            })?;
        }
        elapsed_ns.store(0, now_ns() - began);
    }
    Ok(())
}
