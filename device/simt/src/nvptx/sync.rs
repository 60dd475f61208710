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
    #[link_name = "llvm.nvvm.barrier.cta.red.popc.all"]
    safe fn barrier_count(id: u32, vote: bool) -> u32;
}

/// Comes before each barrier, and costs a converged warp nothing. On Hopper, the lanes of a diverged warp that come
/// back to one barrier instruction, with no other collective between, can pass it twice while another lane passes it once.
#[inline(always)]
fn gather_lanes() {
    warp::sync_warp(u32::MAX);
}

/// Waits for every thread of the block.
#[inline(always)]
pub fn sync_threads() {
    gather_lanes();
    barrier(0);
}

/// Waits for every thread of the block, and says whether all voted true.
#[inline(always)]
pub fn sync_threads_and(vote: bool) -> bool {
    gather_lanes();
    barrier_and(0, vote)
}

/// Waits for every thread of the block, and counts those that voted true.
#[inline(always)]
pub fn sync_threads_count(vote: bool) -> u32 {
    gather_lanes();
    barrier_count(0, vote)
}

/// Waits at barrier `id` for `warps` warps from `first` on, and says whether all voted true. After a
/// fault it does without the warps that have ended. It gives `None` if `give_up` says so first.
///
/// The hardware's counted barriers have no deadline and no way to excuse a warp, so this one is a word
/// of shared memory: warps arrived, warps that voted false, the last result, and a generation.
#[inline(always)]
pub fn sync_named(
    id: u32,
    first: u32,
    warps: u32,
    vote: bool,
    give_up: impl FnMut() -> bool,
) -> Option<bool> {
    warp::sync_warp(u32::MAX);
    let (living, against) = (warp::ballot(u32::MAX, true), warp::ballot(u32::MAX, !vote));
    let (mut outcome, speaker) = (0, living.trailing_zeros());
    if thread::thread_idx() % WARP_SIZE == speaker {
        let passed = meet(thread::named_barrier_word(id), first, warps, against == 0, give_up);
        outcome = passed.map_or(2, u32::from);
    }
    warp::sync_warp(u32::MAX);
    let outcome = warp::shuffle(u32::MAX, outcome, speaker);
    (outcome < 2).then_some(outcome == 1)
}

/// One lane's part, for its warp.
#[inline(always)]
fn meet(
    word: u32,
    first: u32,
    warps: u32,
    vote: bool,
    mut give_up: impl FnMut() -> bool,
) -> Option<bool> {
    const ARRIVED: u32 = 0xff;
    const AGAINST: u32 = 0xff00;
    const PASSED: u32 = 1 << 16;
    const GENERATION: u32 = 17;

    let mine: u32 = if vote { 1 } else { 0x101 };
    let mut seen: u32;
    // SAFETY: `word` lies in the block's state. Each access acquires the earlier ones' releases.
    unsafe {
        asm!("atom.acq_rel.cta.shared.add.u32 {}, [{}], {};",
            out(reg32) seen, in(reg32) word, in(reg32) mine, options(nostack));
        seen += mine;
        let generation = seen >> GENERATION;
        while seen >> GENERATION == generation {
            let mut excused = 0;
            if thread::block_faulted() {
                for warp in first..first + warps {
                    thread::keep_rolled();
                    excused += u32::from(thread::has_ended(warp));
                }
            }
            if (seen & ARRIVED) + excused >= warps {
                let next =
                    (generation + 1) << GENERATION | if seen & AGAINST == 0 { PASSED } else { 0 };
                asm!("atom.acq_rel.cta.shared.cas.b32 {}, [{}], {}, {};",
                    out(reg32) _, in(reg32) word, in(reg32) seen, in(reg32) next, options(nostack));
            } else if give_up() {
                return None;
            }
            asm!("ld.acquire.cta.shared.u32 {}, [{}];", out(reg32) seen, in(reg32) word, options(nostack));
        }
    }
    Some(seen & PASSED != 0)
}
