//! Copies between global and shared memory by the SM's copy engine (TMA), from sm_90 on.
//!
//! Addresses and sizes are multiples of [`BULK_ALIGN`](crate::BULK_ALIGN). A load reports to a barrier in
//! shared memory; stores are counted by the thread that started them.

use core::arch::asm;

use crate::BULK_BARRIERS;

// Only the kernels that use it have it.
#[cfg(not(feature = "foreign"))]
core::arch::global_asm!(
    ".shared .align 8 .b64 warpwire_bulk_barriers[{}];",
    const crate::BULK_BUFFERS as usize * BULK_BARRIERS
);

/// Whether there is an engine. Without one, only [`is_shared`] and [`is_global`] mean anything.
pub const AVAILABLE: bool = cfg!(target_feature = "sm_90");

/// A barrier's address in the shared space.
pub type Barrier = u32;

/// `asm!` that older GPUs never see.
macro_rules! engine {
    ($($asm:tt)*) => {
        if AVAILABLE {
            asm!($($asm)*, options(nostack))
        }
    };
}

/// Whether `at` is in the block's shared memory.
#[inline(always)]
pub fn is_shared(at: *const u8) -> bool {
    let answer: u32;
    // SAFETY: looks at the address only.
    unsafe {
        asm!("{{ .reg .pred p; isspacep.shared p, {}; selp.u32 {}, 1, 0, p; }}",
            in(reg64) at as u64, out(reg32) answer, options(pure, nomem, nostack));
    }
    answer != 0
}

/// Whether `at` is in global memory.
#[inline(always)]
pub fn is_global(at: *const u8) -> bool {
    let answer: u32;
    // SAFETY: looks at the address only.
    unsafe {
        asm!("{{ .reg .pred p; isspacep.global p, {}; selp.u32 {}, 1, 0, p; }}",
            in(reg64) at as u64, out(reg32) answer, options(pure, nomem, nostack));
    }
    answer != 0
}

#[inline(always)]
fn in_shared<T>(at: *const T) -> u32 {
    let offset: u64;
    // SAFETY: converts an address.
    unsafe {
        asm!("cvta.to.shared.u64 {}, {};", out(reg64) offset, in(reg64) at as u64, options(pure, nomem, nostack));
    }
    offset as u32
}

/// A word of shared memory that starts at zero, with a bit for each buffer whose barriers are taken.
#[inline(always)]
pub fn taken() -> *mut u64 {
    super::thread::block_words().wrapping_add(3)
}

/// Barrier `index` of `buffer`, in shared memory that the kernel itself cannot reach.
#[inline(always)]
pub fn barrier(buffer: u32, index: usize) -> Barrier {
    let first: u32;
    // SAFETY: takes an address.
    unsafe {
        asm!("mov.u32 {}, warpwire_bulk_barriers;", out(reg32) first, options(pure, nomem, nostack));
    }
    first + 8 * (buffer * BULK_BARRIERS as u32 + index as u32)
}

/// Makes a barrier, whose first phase has parity 0.
///
/// # Safety
/// `barrier` is the caller's, and is not open.
#[inline(always)]
pub unsafe fn open(barrier: Barrier) {
    // SAFETY: the caller guarantees that the barrier is its own, and is not open.
    unsafe { engine!("mbarrier.init.shared::cta.b64 [{}], 1;", in(reg32) barrier) }
}

/// Makes a barrier ordinary memory again.
///
/// # Safety
/// `barrier` is open, and no load is under way on it.
#[inline(always)]
pub unsafe fn close(barrier: Barrier) {
    // SAFETY: the caller guarantees that the barrier is open, with no load under way.
    unsafe { engine!("mbarrier.inval.shared::cta.b64 [{}];", in(reg32) barrier) }
}

/// Orders the accesses that the calling thread has made or acquired with those of the engine.
#[inline(always)]
pub fn fence() {
    fence_shared();
    // SAFETY: a fence. One for both memories would also be one for the whole GPU.
    unsafe { engine!("fence.proxy.async.global;") }
}

/// The same, for shared memory alone.
#[inline(always)]
pub fn fence_shared() {
    // SAFETY: a fence.
    unsafe { engine!("fence.proxy.async.shared::cta;") }
}

/// Starts a copy from global into shared memory, which ends the current phase of `barrier`.
///
/// # Safety
/// Both ranges are valid and aligned, and `barrier` is open, with no load under way.
#[inline(always)]
pub unsafe fn load(to: *mut u8, from: *const u8, bytes: u32, barrier: Barrier) {
    // SAFETY: the caller guarantees that both ranges are valid and aligned, and that the barrier is open and
    // idle.
    unsafe {
        engine!(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{barrier}], {bytes};",
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{to}], [{from}], {bytes}, [{barrier}];",
            to = in(reg32) in_shared(to),
            from = in(reg64) from,
            bytes = in(reg32) bytes,
            barrier = in(reg32) barrier
        )
    }
}

/// Whether the phase of `parity` has ended, which acquires its load. It may nap for a moment first.
///
/// # Safety
/// `barrier` is open.
#[inline(always)]
pub unsafe fn has_landed(barrier: Barrier, parity: u32) -> bool {
    let mut landed = 1_u32;
    // SAFETY: the caller guarantees that the barrier is open.
    unsafe {
        engine!(
            "{{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [{}], {}; selp.u32 {}, 1, 0, p; }}",
            in(reg32) barrier, in(reg32) parity, out(reg32) landed
        )
    }
    landed != 0
}

/// Starts a copy from shared into global memory.
///
/// # Safety
/// Both ranges are valid and aligned.
#[inline(always)]
pub unsafe fn store(to: *mut u8, from: *const u8, bytes: u32) {
    // SAFETY: the caller guarantees that both ranges are valid and aligned.
    unsafe {
        engine!(
            "cp.async.bulk.global.shared::cta.bulk_group [{}], [{}], {};",
            "cp.async.bulk.commit_group;",
            in(reg64) to, in(reg32) in_shared(from), in(reg32) bytes
        )
    }
}

/// Waits until the calling thread's stores, but for the last `SPARED`, have read their sources. Like
/// a fence, this depends on the memory system alone.
#[inline(always)]
pub fn await_reads<const SPARED: usize>() {
    // SAFETY: waits only.
    unsafe { engine!("cp.async.bulk.wait_group.read {};", const SPARED) }
}

/// Waits until the calling thread's stores are as good as its ordinary ones.
#[inline(always)]
pub fn await_writes() {
    // SAFETY: waits only.
    unsafe { engine!("cp.async.bulk.wait_group 0;") }
    fence();
}
