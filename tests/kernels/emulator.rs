//! Kernels with mistakes that only the emulator reports. Never launch them on a GPU.
//!
//! A comment in angle brackets marks a line that a test expects in an error.

use warpwire_device::prelude::*;

/// The two warps go to different barriers.
#[kernel]
pub fn different_barriers(block: Block, _: DevComm, out: Span<u32>) -> Result<()> {
    if block.warp().index() == 0 {
        block.sync(); // <one barrier>
        out.store(0, 1);
    } else {
        block.sync(); // <another barrier>
    }
    Ok(())
}

/// Thread 37 leaves before a barrier.
#[kernel]
pub fn early_return(block: Block, _: DevComm) -> Result<()> {
    if block.thread_rank() != 37 {
        block.sync(); // <deserted barrier>
    }
    Ok(())
}

/// Thread 5 goes past a shuffle, to the barrier after it.
#[kernel]
pub fn missed_shuffle(block: Block, _: DevComm) -> Result<()> {
    if block.thread_rank() != 5 {
        block.warp().shuffle(1_u32, 0); // <missed shuffle>
    }
    block.sync(); // <barrier after the shuffle>
    Ok(())
}

/// Two groups use named barrier 3 at once.
#[kernel]
pub fn clashing_groups(block: Block, _: DevComm) -> Result<()> {
    if let Some(group) = block.warp_group(3, 0..2) {
        for _ in 0..20 {
            group.sync(); // <one group>
        }
    } else if let Some(group) = block.warp_group(3, 2..4) {
        for _ in 0..20 {
            group.sync(); // <another group>
        }
    }
    Ok(())
}

/// The last thread reads what the first one wrote, with or without a barrier in between.
#[kernel]
pub fn race(block: Block, _: DevComm, synchronised: u32, cells: Span<u32>) -> Result<()> {
    if block.is_leader() {
        cells.store(0, 1);
    }
    if synchronised == 1 {
        block.sync();
    }
    if block.thread_rank() + 1 == block.size() {
        cells.store(1, cells.load(0));
    }
    Ok(())
}

/// Lists the threads in the order in which they ran.
#[kernel]
pub fn schedule(block: Block, _: DevComm, next: Span<u32>, order: Span<u32>) -> Result<()> {
    let ticket = next.atomic(0, Scope::Block).fetch_add(1, Ordering::Relaxed);
    order.store(ticket as usize, block.thread_rank() as u32);
    Ok(())
}

/// The threads take turns from last to first, each in a bare spin until its own.
#[kernel]
pub fn take_turns(block: Block, _: DevComm, next: Span<u32>, order: Span<u32>) -> Result<()> {
    let (next, turn) = (next.atomic(0, Scope::Block), block.size() - 1 - block.thread_rank());
    let mut patience = 1_000_000;
    while next.load(Ordering::Acquire) as usize != turn {
        patience -= 1;
        if patience == 0 {
            return Err(fault!("turn {} never came", turn));
        }
    }
    order.store(turn, block.thread_rank() as u32);
    next.store(turn as u32 + 1, Ordering::Release);
    Ok(())
}

/// Reads shared memory that nobody wrote, and then clears it.
#[kernel(never_waits)]
pub fn unwritten_shared(block: Block, _: DevComm, out: Span<u32>) -> Result<()> {
    let (me, shared) = (block.thread_rank(), block.shared_memory().take::<u32>(block.size()));
    out.store(block.index() * block.size() + me, shared.load(me));
    shared.store(me, 0);
    Ok(())
}
