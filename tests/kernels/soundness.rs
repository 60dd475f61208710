//! Kernels that try what must do no harm, and that break the promises of unsafe calls.

use warpwire_device::prelude::*;
use warpwire_device::{BulkBuffer, Sharing, fence};

/// Each thread signals the next rank on context 0, which it claims for its block, or for itself if
/// `alone` is not zero. With `in_turn`, the threads of the grid go one after another.
///
/// # Safety
/// The claim holds, or the kernel runs on the emulator.
#[kernel(max_threads = 32)]
pub unsafe fn claim(block: Block, comm: DevComm, alone: u32, in_turn: Span<u32>) -> Result<()> {
    let sharing = if alone != 0 { Sharing::Thread } else { Sharing::Block };
    // SAFETY: the caller guarantees it.
    let gin = unsafe { comm.gin(0)?.shared_by(sharing) };
    let turn = (!in_turn.is_empty()).then(|| in_turn.atomic(0, Scope::Gpu));
    let me = (block.index() * block.size() + block.thread_rank()) as u32;
    block.sync();
    if let Some(turn) = turn {
        comm.wait_until("waiting its turn", || (turn.load(Ordering::Acquire) == me).then_some(()))?;
    }
    gin.signal(block.thread(), comm.world().neighbour(1), comm.signal(0)?.add(1))?; // <claim>
    if let Some(turn) = turn {
        turn.store(me + 1, Ordering::Release);
    }
    Ok(())
}

/// Fills the first half of `memory`, and puts it into the second as `released`. The leader's fence is at
/// GPU scope unless `system` is set.
///
/// # Safety
/// `system` is not zero, or the kernel runs on the emulator.
#[kernel(max_threads = 32)]
pub unsafe fn release(block: Block, comm: DevComm, memory: View<u32>, system: u32) -> Result<()> {
    let (from, to) = (memory.row(0, 32), memory.row(1, 32));
    from.local().store(block.thread_rank(), 7);
    block.sync();
    if block.is_leader() {
        fence(Ordering::Release, if system != 0 { Scope::System } else { Scope::Gpu });
    }
    // SAFETY: the caller guarantees the fence.
    let gin = unsafe { comm.gin(0)?.released() };
    gin.put(block, comm.world().me(), to, from, ())?; // <release>
    gin.flush(block)
}

/// Waits for all blocks, against its word.
#[kernel(max_threads = 1024, never_waits)]
pub fn count_blocks(block: Block, comm: DevComm, count: Span<u32>) -> Result<()> {
    if block.is_leader() {
        let (count, all) = (count.atomic(0, Scope::Gpu), block.count() as u32);
        count.add(1, Ordering::Relaxed);
        comm.wait_until("waiting for all blocks", || {
            (count.load(Ordering::Relaxed) == all).then_some(())
        })?;
    }
    Ok(())
}

/// Copies `from` to `to` through a bulk buffer, whose memory it has overwritten through another span.
#[kernel(max_threads = 32)]
pub fn scribble(block: Block, _: DevComm, from: Span<u32>, to: Span<u32>) -> Result<()> {
    let memory = block.shared_memory().take(256);
    let mut buffer = BulkBuffer::new(block, memory);
    for round in 0..from.len() / 16 {
        buffer.wait();
        for at in block.each(memory.len()) {
            memory.store(at, (round / 2) as u8);
        }
        buffer.load(from.row(round, 16));
        buffer.store(to.row(round, 16));
    }
    Ok(())
}

/// The first `threads` threads each copy their row of `from` to `to` through a bulk buffer of their
/// own, and then do it all again through new ones.
#[kernel(max_threads = 96)]
pub fn buffer_each(
    block: Block,
    _: DevComm,
    threads: usize,
    from: Span<u32>,
    to: Span<u32>,
) -> Result<()> {
    let (me, memory) = (block.thread_rank(), block.shared_memory().take(128 * block.size()));
    for _ in 0..2 {
        let mut buffer =
            (me < threads).then(|| BulkBuffer::new(block.thread(), memory.row(me, 128)));
        block.sync();
        if let Some(buffer) = &mut buffer {
            buffer.copy(to.row(me, 64), from.row(me, 64));
        }
        drop(buffer);
        block.sync();
    }
    Ok(())
}

/// Fills `to` with `value`, again and again: by stores, and by a copy from `spare`.
#[kernel(max_threads = 32)]
pub fn overwrite(block: Block, _: DevComm, to: Span<u8>, spare: Span<u8>, value: u8) -> Result<()> {
    for _ in 0..20 {
        for at in block.each(to.len()) {
            to.store(at, value);
        }
        to.copy_from(block, spare);
    }
    Ok(())
}
