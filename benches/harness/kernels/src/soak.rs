//! The kernel of `warpwire bench soak`.

use warpwire_device::prelude::*;

use super::script::{Instruction, flag, op};

/// The size of a block.
pub const THREADS: usize = 64;

/// Each block carries out its own `instructions` in order, on its own equal part of `memory` and of
/// `seen`. `notes` has an entry for each instruction.
#[kernel(max_threads = 64, barriers_per_block = 1)]
pub fn soak(
    block: Block,
    comm: DevComm,
    instructions: Span<Instruction>,
    memory: View<u8>,
    seen: Span<u8>,
    notes: Span<u64>,
) -> Result<()> {
    let memory = memory.row(block.index(), memory.len() / block.count());
    let seen = seen.row(block.index(), seen.len() / block.count());
    let (warp, thread) = (block.warp(), block.thread());
    for index in 0..instructions.len() {
        let one = instructions.load(index);
        if one.block != block.index() {
            continue;
        }
        let (gin, signal) = (one.gin(comm)?, comm.signal(one.signal)?);
        let peer = comm.world().peer(one.peer)?;
        match one.op {
            op::SIGNAL => gin.signal(block, peer, one.add(signal))?,
            op::FLUSH => gin.flush(block)?,
            op::WAIT => gin.wait(block, signal, one.value)?,
            op::COUNT | op::READ => {
                let counter = comm.counter(one.block)?;
                if block.is_leader() && one.op == op::READ {
                    notes.store(index, gin.read(signal));
                } else if block.is_leader() {
                    gin.wait(thread, counter, one.value)?;
                    notes.store(index, gin.read(counter));
                }
                block.sync();
            }
            op::BARRIER => {
                let barrier = comm.barrier(block, comm.world(), one.block)?;
                barrier.contexts(one.from..one.from + one.len).sync()?;
            }
            _ if one.has(flag::BY_WARPS | flag::BY_THREADS) => {
                let ((to, from), then) = (one.ends(memory), one.then(comm, signal)?);
                block.sync();
                if one.op == op::GET {
                    gin.get(thread, peer, to.share_of(thread), from.share_of(thread))?;
                } else if one.has(flag::BY_WARPS) {
                    gin.put(warp, peer, to.share_of(warp), from.share_of(warp), then)?;
                } else {
                    gin.put(thread, peer, to.share_of(thread), from.share_of(thread), then)?;
                }
                block.sync();
            }
            _ => one.move_bytes(block, comm, signal, memory, seen)?,
        }
    }
    Ok(())
}
