//! Where a thread is, its clock, and what its block knows about the launch.

use core::arch::asm;

use crate::foreign::ONLY_FOREIGN;

// Bytes 0..8: the launch's context. 8..12: whether the block has faulted. 12..16: the launch's label.
// 16..24: the block's own word.
// 24..32: which bulk buffers' barriers are taken. 32..40: the launch's dimensions. 64..128: named barriers.
// 128..384: a word for each warp, through which groups broadcast. 384..512: for each warp, how
// many of its lanes have ended after a fault.
#[cfg(not(feature = "foreign"))]
core::arch::global_asm!(".shared .align 16 .b8 warpwire_block[512];");

/// How many polls of a wait pass between looks at the clock and the abort flags.
pub const POLLS_PER_CHECK: u32 = 128;

/// The polls with which a wait begins, before it takes up its deadline.
pub const QUICK_POLLS: u32 = 128;

/// The threads of a group that make those polls. A whole warp's are one access, and a lane that polled
/// alone would leave its warp diverged, which makes every later barrier slow.
pub const QUICK_POLLERS: usize = crate::WARP_SIZE as usize;

/// Defines a function that returns a special register of three dimensions.
macro_rules! registers {
    ($($name:ident)*) => {$(
        #[inline(always)]
        fn $name() -> [u32; 3] {
            unsafe extern "C" {
                #[link_name = concat!("llvm.nvvm.read.ptx.sreg.", stringify!($name), ".x")]
                safe fn x() -> u32;
                #[link_name = concat!("llvm.nvvm.read.ptx.sreg.", stringify!($name), ".y")]
                safe fn y() -> u32;
                #[link_name = concat!("llvm.nvvm.read.ptx.sreg.", stringify!($name), ".z")]
                safe fn z() -> u32;
            }
            [x(), y(), z()]
        }
    )*};
}
registers!(tid ntid ctaid nctaid);

/// Only foreign kernels have more than one dimension.
#[inline(always)]
fn index([x, y, z]: [u32; 3], [width, height, _]: [u32; 3]) -> u32 {
    if ONLY_FOREIGN { x + width * (y + height * z) } else { x }
}

#[inline(always)]
fn count([x, y, z]: [u32; 3]) -> u32 {
    if ONLY_FOREIGN { x * y * z } else { x }
}

/// This thread's index in its block.
#[inline(always)]
pub fn thread_idx() -> u32 {
    index(tid(), ntid())
}

/// Threads in the block.
#[inline(always)]
pub fn block_dim() -> u32 {
    count(ntid())
}

/// This block's index in the grid.
#[inline(always)]
pub fn block_idx() -> u32 {
    index(ctaid(), nctaid())
}

/// Blocks in the grid.
#[inline(always)]
pub fn grid_dim() -> u32 {
    count(nctaid())
}

/// A monotonic clock.
#[inline(always)]
pub fn now_ns() -> u64 {
    let now: u64;
    // SAFETY: reads a special register.
    unsafe { asm!("mov.u64 {}, %globaltimer;", out(reg64) now, options(nomem, nostack)) };
    now
}

/// Marks one iteration of a polling loop. The GPU's own scheduler needs no hint.
#[inline(always)]
pub fn pause() {}

/// Stops the assembler from unrolling the enclosing loop. A function's registers count against
/// every kernel that calls it, so cold ones are kept small.
#[inline(always)]
pub fn keep_rolled() {
    // SAFETY: a directive, not an instruction.
    unsafe { asm!(".pragma \"nounroll\";", options(nostack)) };
}

/// Sets the block up. Every thread calls this first.
#[inline(always)]
pub fn enter(context: u64, label: u32, dimensions: u64) {
    if thread_idx() < crate::WARP_SIZE {
        // SAFETY: all the stores lie in `warpwire_block`, and racing threads store equal values.
        unsafe {
            asm!(
                "st.shared.u64 [warpwire_block], {context};",
                "st.shared.v2.u32 [warpwire_block+8], {{0, {label}}};",
                "st.shared.v2.u64 [warpwire_block+16], {{0, 0}};",
                "st.shared.u64 [warpwire_block+32], {dimensions};",
                "st.shared.u32 [{barrier}], 0;",
                "st.shared.u32 [{ended}], 0;",
                context = in(reg64) context,
                label = in(reg32) label,
                dimensions = in(reg64) dimensions,
                ended = in(reg32) ended_word(thread_idx()),
                barrier = in(reg32) named_barrier_word(thread_idx()),
                options(nostack),
            );
        }
    }
    super::sync::sync_threads();
}

/// The shared-space address of a named barrier.
#[inline(always)]
pub(super) fn named_barrier_word(id: u32) -> u32 {
    block_state() + 64 + 4 * (id % crate::NAMED_BARRIERS)
}

#[inline(always)]
fn ended_word(warp: u32) -> u32 {
    block_state() + 384 + 4 * (warp % 32)
}

#[inline(always)]
fn block_state() -> u32 {
    let base: u32;
    // SAFETY: takes an address.
    unsafe { asm!("mov.u32 {}, warpwire_block;", out(reg32) base, options(pure, nomem, nostack)) };
    base
}

/// Whether all lanes of `warp` have ended since the block faulted.
#[inline(always)]
pub(super) fn has_ended(warp: u32) -> bool {
    let lanes: u32;
    // SAFETY: reads `warpwire_block`.
    unsafe {
        asm!("ld.volatile.shared.u32 {}, [{}];", out(reg32) lanes, in(reg32) ended_word(warp), options(nostack));
    }
    lanes == crate::WARP_SIZE
}

/// Every thread calls this last. After a fault, named barriers then stop counting on it.
#[inline(always)]
pub fn leave() {
    if !ONLY_FOREIGN && block_faulted() {
        let word = ended_word(thread_idx() / crate::WARP_SIZE);
        // SAFETY: writes `warpwire_block`.
        unsafe { asm!("red.shared.add.u32 [{}], 1;", in(reg32) word, options(nostack)) };
    }
}

/// A word of shared memory that belongs to `warp`.
#[inline(always)]
pub fn warp_word(warp: u32) -> *mut u64 {
    block_words().wrapping_add(16 + warp as usize % 32)
}

/// A word of shared memory that belongs to the whole block, and starts at zero.
#[inline(always)]
pub fn block_word() -> *mut u64 {
    block_words().wrapping_add(2)
}

/// Its value, in a load that orders nothing.
#[inline(always)]
pub fn peek_block_word() -> u64 {
    if ONLY_FOREIGN {
        return 0;
    }
    let value: u64;
    // SAFETY: reads `warpwire_block`.
    unsafe {
        asm!("ld.volatile.shared.u64 {}, [warpwire_block+16];", out(reg64) value, options(nostack))
    };
    value
}

#[inline(always)]
pub(super) fn block_words() -> *mut u64 {
    let base: *mut u64;
    // SAFETY: takes an address.
    unsafe {
        asm!("cvta.shared.u64 {}, warpwire_block;", out(reg64) base, options(pure, nomem, nostack))
    };
    base
}

/// What [`enter`] was given.
#[inline(always)]
pub fn context() -> u64 {
    let context: u64;
    // SAFETY: reads `warpwire_block`.
    unsafe { asm!("ld.shared.u64 {}, [warpwire_block];", out(reg64) context, options(nostack)) };
    context
}

/// The label that [`enter`] was given.
#[inline(always)]
pub fn label() -> u32 {
    let label: u32;
    // SAFETY: reads `warpwire_block`.
    unsafe { asm!("ld.shared.u32 {}, [warpwire_block+12];", out(reg32) label, options(nostack)) };
    label
}

/// The dimensions that [`enter`] was given.
#[inline(always)]
pub fn dimensions() -> u64 {
    let dimensions: u64;
    // SAFETY: reads `warpwire_block`.
    unsafe {
        asm!("ld.shared.u64 {}, [warpwire_block+32];", out(reg64) dimensions, options(nostack))
    };
    dimensions
}

/// Notes that this block has faulted, so that its threads may leave barriers unvisited.
#[inline(always)]
pub fn set_block_faulted() {
    if ONLY_FOREIGN {
        return;
    }
    // SAFETY: writes `warpwire_block`. The fence puts the store before this thread's exit.
    unsafe {
        asm!(
            "st.volatile.shared.u32 [warpwire_block+8], 1;",
            "fence.acq_rel.cta;",
            options(nostack)
        );
    }
}

/// Whether any thread of this block has faulted.
#[inline(always)]
pub fn block_faulted() -> bool {
    let faulted: u32;
    // SAFETY: reads `warpwire_block`.
    unsafe {
        asm!("ld.volatile.shared.u32 {}, [warpwire_block+8];", out(reg32) faulted, options(nostack));
    }
    faulted != 0
}

/// Ends this thread. Unlike a trap, this leaves the CUDA context usable, and
/// barriers stop counting on the thread.
#[inline(always)]
pub fn exit() -> ! {
    leave();
    // SAFETY: ends the thread, which owns nothing that others rely on.
    unsafe { asm!("exit;", options(noreturn, nostack)) }
}

/// Zero, but the assembler does not know that before this point. Mixed into the result of a load, it
/// stops the result's uses from moving above a fence, where they would make the fence wait.
#[inline(always)]
pub fn late_zero() -> u32 {
    let cycles: u64;
    // SAFETY: reads a special register.
    unsafe { asm!("mov.u64 {}, %clock64;", out(reg64) cycles, options(nostack)) };
    (cycles >> 63) as u32
}
