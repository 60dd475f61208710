//! Where a thread is, its clock, and what its block knows about the launch.

use super::emulator::lane::{self, Request};

/// How many polls of a wait pass between looks at the clock and the abort flags. An idle worker
/// sleeps between polls, so they are few.
pub const POLLS_PER_CHECK: u32 = 8;

/// The polls with which a wait begins. Only the later ones give the core up.
pub const QUICK_POLLS: u32 = 1;

/// The threads of a group that make those polls.
pub const QUICK_POLLERS: usize = 1;

/// This thread's index in its block.
#[inline]
pub fn thread_idx() -> u32 {
    lane::with(|lane| lane.index)
}

/// Threads in the block.
#[inline]
pub fn block_dim() -> u32 {
    lane::with(|lane| lane.block.threads)
}

/// This block's index in the grid.
#[inline]
pub fn block_idx() -> u32 {
    lane::with(|lane| lane.block.index)
}

/// Blocks in the grid.
#[inline]
pub fn grid_dim() -> u32 {
    lane::with(|lane| lane.block.blocks)
}

/// A monotonic clock. It is the system's, because each library of kernels has its own copy of this
/// crate, and all of them keep times in one devcomm.
pub fn now_ns() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is valid for writes.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// Marks one iteration of a polling loop. A worker whose lanes all poll gives up its core.
pub fn pause() {
    lane::request(Request::Pause);
}

/// Stops the GPU's assembler from unrolling the enclosing loop.
#[inline(always)]
pub fn keep_rolled() {}

/// Sets the block up. Every thread calls this first.
pub fn enter(context: u64, label: u32, dimensions: u64) {
    lane::with(|lane| lane.block.context.set((context, label, dimensions)));
}

/// Every thread calls this last. The scheduler needs no telling.
pub fn leave() {}

/// A word of shared memory that belongs to `warp`.
pub fn warp_word(warp: u32) -> *mut u64 {
    lane::with(|lane| lane.block.warp_words[warp as usize % 32].as_ptr())
}

/// A word of shared memory that belongs to the whole block, and starts at zero.
pub fn block_word() -> *mut u64 {
    lane::with(|lane| lane.block.word.as_ptr())
}

/// Its value, in a load that orders nothing.
pub fn peek_block_word() -> u64 {
    lane::with(|lane| lane.block.word.get())
}

/// What [`enter`] was given.
pub fn context() -> u64 {
    lane::with(|lane| lane.block.context.get().0)
}

/// The label that [`enter`] was given.
pub fn label() -> u32 {
    lane::with(|lane| lane.block.context.get().1)
}

/// The dimensions that [`enter`] was given.
pub fn dimensions() -> u64 {
    lane::with(|lane| lane.block.context.get().2)
}

/// Notes that this block has faulted, so that its threads may leave barriers unvisited.
pub fn set_block_faulted() {
    lane::with(|lane| lane.block.faulted.set(true));
}

/// Whether any thread of this block has faulted.
#[inline]
pub fn block_faulted() -> bool {
    lane::with(|lane| lane.block.faulted.get())
}

/// Ends this thread. As on a GPU, no destructor runs.
pub fn exit() -> ! {
    lane::request(Request::Exit);
    unreachable!("a lane that has exited is never resumed")
}

/// Zero. It guides the GPU's assembler.
#[inline(always)]
pub fn late_zero() -> u32 {
    0
}
