//! Block barriers and named barriers.
//!
//! Barriers are LLVM intrinsics because those are convergent. LLVM copies an `asm!` barrier into
//! both arms of a branch.

use core::arch::asm;

use super::{thread, warp};
use crate::WARP_SIZE;

unsafe extern "unadjusted" {
    #[link_name = "llvm.nvvm.barrier.cta.sync.all"]
    safe fn barrier(id: u32);
    #[link_name = "llvm.nvvm.barrier.cta.red.and.all"]
    safe fn barrier_and(id: u32, vote: bool) -> bool;
}

/// Waits for every thread of the block.
#[inline(always)]
pub fn sync_threads() {
    barrier(0);
}

/// Waits for every thread of the block, and says whether all voted true.
#[inline(always)]
pub fn sync_threads_and(vote: bool) -> bool {
    barrier_and(0, vote)
}

/// Waits at barrier `id` for `warps` warps from `first` on, and says whether all voted true. It
/// gives false at once if the block faults or `give_up` says so.
///
/// The hardware's counted barriers wait for ever on a warp that has exited, so this one is a word
/// of shared memory: warps arrived, warps that voted false, the last result, and a generation.
#[inline(always)]
pub fn sync_named(
    id: u32,
    _first: u32,
    warps: u32,
    vote: bool,
    mut give_up: impl FnMut() -> bool,
) -> bool {
    const ARRIVED: u32 = 0xff;
    const AGAINST: u32 = 0xff00;
    const PASSED: u32 = 1 << 16;
    const GENERATION: u32 = 17;

    warp::sync_warp(u32::MAX);
    let mine = if warp::ballot(u32::MAX, !vote) == 0 { 1 } else { 0x101 };
    let mut passed = true;
    if thread::thread_idx().is_multiple_of(WARP_SIZE) {
        let word = thread::named_barrier_word(id);
        let mut seen: u32;
        // SAFETY: `word` lies in the block's state. This acquires the earlier arrivals' releases.
        unsafe {
            asm!("atom.acq_rel.cta.shared.add.u32 {}, [{}], {};",
                out(reg32) seen, in(reg32) word, in(reg32) mine, options(nostack));
        }
        let generation = seen >> GENERATION;
        if (seen + mine) & ARRIVED == warps {
            passed = (seen + mine) & AGAINST == 0;
            let next = (generation + 1) << GENERATION | if passed { PASSED } else { 0 };
            // SAFETY: as above.
            unsafe {
                asm!("st.release.cta.shared.u32 [{}], {};",
                    in(reg32) word, in(reg32) next, options(nostack));
            }
        } else {
            passed = loop {
                // SAFETY: as above. This acquires the last arrival's store.
                unsafe {
                    asm!("ld.acquire.cta.shared.u32 {}, [{}];",
                        out(reg32) seen, in(reg32) word, options(nostack));
                }
                if seen >> GENERATION != generation {
                    break seen & PASSED != 0;
                }
                if thread::block_faulted() || give_up() {
                    break false;
                }
            };
        }
    }
    warp::sync_warp(u32::MAX);
    warp::ballot(u32::MAX, !passed) == 0
}
