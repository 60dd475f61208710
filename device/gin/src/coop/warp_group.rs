//! Groups of several warps, and their named barriers.

use core::marker::PhantomData;
use core::ops::Range;

use warpwire_simt::{NAMED_BARRIERS, WARP_SIZE, sync, thread};

use super::{Block, Coop, NotSend, Part};
use crate::caller::Caller;
use crate::clock;
use crate::fault::{Number, stop};
use crate::sealed::Sealed;
use crate::wait::Interrupt;

/// A group of consecutive warps that synchronise at a named barrier, like NCCL's `ncclCoopWarpSpan`.
///
/// A thread waits there for at most twice the devcomm's deadline, even if another warp is in a wait with a
/// longer one. It then records a timeout and stops.
#[derive(Clone, Copy, Debug)]
pub struct WarpGroup {
    barrier: u32,
    first: u32,
    warps: u32,
    _here: NotSend,
}

impl Block {
    /// Returns the group of the block's `warps`, or `None` if the calling thread is not in it. Like
    /// constructing an `ncclCoopWarpSpan`.
    ///
    /// The group synchronises at named barrier `barrier`, from 0 to 15, which no other group of warps may use
    /// until the whole block has synchronised.
    ///
    /// Stops the thread if the barrier or the warps do not exist.
    #[inline(always)]
    #[track_caller]
    pub fn warp_group(self, barrier: usize, warps: Range<usize>) -> Option<WarpGroup> {
        let warp = self.warp();
        if barrier >= NAMED_BARRIERS as usize {
            stop!("named barrier {} is out of range: a block has {}", barrier, NAMED_BARRIERS);
        }
        if warps.end > warp.count() {
            stop!(
                "warps {}..{} are out of range: the block has {}",
                warps.start,
                warps.end,
                warp.count()
            );
        }
        warps.contains(&warp.index()).then(|| WarpGroup {
            barrier: barrier as u32,
            first: warps.start as u32,
            warps: warps.len() as u32,
            _here: PhantomData,
        })
    }
}

impl Sealed for WarpGroup {}

impl Coop for WarpGroup {
    #[inline(always)]
    fn thread_rank(self) -> usize {
        (thread::thread_idx() - self.first * WARP_SIZE) as usize
    }

    #[inline(always)]
    fn size(self) -> usize {
        (self.warps * WARP_SIZE) as usize
    }

    #[inline(always)]
    fn sync(self) {
        self.all(true);
    }

    #[inline(always)]
    fn all(self, vote: bool) -> bool {
        let (mut polls, mut started) = (0_u32, 0);
        let all = sync::sync_named(self.barrier, self.first, self.warps, vote, || {
            polls = polls.wrapping_add(1);
            polls.is_multiple_of(1024)
                && clock::waited_ns(Caller::OURS, &mut started) >= named_barrier_limit_ns()
        });
        match all {
            Some(all) => all,
            None => stranded(self.barrier),
        }
    }
}

/// A warp that is missing from a named barrier may be in a wait of its own, whose report says more.
/// So the barrier takes twice the devcomm's deadline.
#[inline(always)]
fn named_barrier_limit_ns() -> u64 {
    2 * Caller::OURS.comm().header.timeout_ns
}

/// The group is out of step for good, so the thread cannot go on.
#[cold]
#[inline(never)]
#[track_caller]
fn stranded(barrier: u32) -> ! {
    Interrupt::timeout(Caller::OURS, named_barrier_limit_ns())
        .raise("waiting for the other warps at named barrier {}", [barrier.encode()]);
    thread::exit()
}
