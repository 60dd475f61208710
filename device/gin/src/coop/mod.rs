//! Groups of threads that make a call together.

mod block;
mod scan;
mod tile;
mod warp_group;

use bytemuck::Pod;
use warpwire_simt::{WARP_SIZE, mem, thread};

pub use block::{Block, Thread};
pub use tile::{Tile, Warp};
pub use warp_group::WarpGroup;

use crate::NotSend;
use crate::sealed::Sealed;

/// A group of threads within a block that make a call together, like the `Coop` argument of NCCL's device API
/// or one of CUDA's cooperative groups.
///
/// All its threads must reach each [`sync`](Self::sync) or vote at the same source line. The emulator reports
/// those that do not. Once a thread of the block has faulted, the others no longer wait for it.
pub trait Coop: Copy + Sealed {
    /// Returns the calling thread's position in the group, like `thread_rank()` in CUDA's cooperative groups.
    fn thread_rank(self) -> usize;

    /// Returns the number of threads in the group.
    fn size(self) -> usize;

    /// Waits for the whole group, like `__syncthreads` or `__syncwarp`. What each thread stored before the call
    /// is visible to all after it.
    #[track_caller]
    fn sync(self);

    /// Synchronises the group and returns whether every thread voted true, like `__syncthreads_and`.
    #[track_caller]
    fn all(self, vote: bool) -> bool;

    /// Synchronises the group and returns whether any thread voted true, like `__syncthreads_or`.
    #[inline(always)]
    #[track_caller]
    fn any(self, vote: bool) -> bool {
        !self.all(!vote)
    }

    /// Synchronises the group and returns the leader's `value` to every thread, like NCCL's `ncclCoopBcast`.
    /// `T` can have up to 8 bytes.
    #[inline(always)]
    #[track_caller]
    fn broadcast<T: Pod>(self, value: T) -> T {
        const { assert!(size_of::<T>() <= 8, "broadcast takes up to 8 bytes") };
        // Groups that span warps start at a warp, and each warp has a word.
        let word =
            thread::warp_word((thread::thread_idx() - self.thread_rank() as u32) / WARP_SIZE)
                .cast();
        if self.is_leader() {
            // SAFETY: the word is aligned and large enough.
            unsafe { mem::store(word, value) };
        }
        self.sync();
        // SAFETY: as above.
        let value = unsafe { mem::load(word) };
        self.sync();
        value
    }

    /// Combines the values of all threads, and returns the result to each, like `cooperative_groups::reduce` and CUB's
    /// `BlockReduce`. `T` can have up to 8 bytes.
    ///
    /// `combine` must be associative, as a sum or a maximum is. It gets the values in the order of their threads, in a
    /// tree that depends only on the group's size. So a sum of floats has the same bits on every thread and in every
    /// run, on a GPU and on the emulator. The call orders no memory.
    #[inline(always)]
    #[track_caller]
    fn reduce<T: Pod>(self, value: T, combine: impl Fn(T, T) -> T) -> T {
        scan::reduce(self, value, combine)
    }

    /// Combines the values of the threads up to the calling one, and its own, like `cooperative_groups::inclusive_scan`.
    /// The rest is as for [`reduce`](Self::reduce).
    #[inline(always)]
    #[track_caller]
    fn inclusive_scan<T: Pod>(self, value: T, combine: impl Fn(T, T) -> T) -> T {
        let (within, before) = scan::scan(self, value, &combine);
        before.map_or(within, |before| combine(before, within))
    }

    /// Combines `start` and the values of the threads before the calling one, like CUB's `ExclusiveScan`. The rest is as
    /// for [`reduce`](Self::reduce).
    #[inline(always)]
    #[track_caller]
    fn exclusive_scan<T: Pod>(self, value: T, start: T, combine: impl Fn(T, T) -> T) -> T {
        let (within, before) = scan::scan(self, value, &combine);
        let start = before.map_or(start, |before| combine(start, before));
        scan::previous(self, within).map_or(start, |previous| combine(start, previous))
    }

    /// Returns whether the calling thread is the group's leader, which is its first thread.
    #[inline(always)]
    fn is_leader(self) -> bool {
        self.thread_rank() == 0
    }

    /// Returns the calling thread's indices below `count`: its [`thread_rank`](Self::thread_rank), and then
    /// steps of the group's [`size`](Self::size). This is CUDA's block-stride loop, for any group.
    #[inline(always)]
    fn each(self, count: usize) -> impl Iterator<Item = usize> {
        Dealt { next: self.thread_rank(), step: self.size(), count }
    }
}

/// A group that is one of several equal parts: a block of the grid, or a warp, tile or thread of
/// the block.
pub trait Part: Coop {
    /// Returns this part's index: for a block its position in the grid, which in one dimension is `blockIdx.x`, and
    /// otherwise its position in the block.
    fn index(self) -> usize;

    /// Returns the number of parts: for a block how many the grid has, and otherwise how many the block has.
    fn count(self) -> usize;

    /// Returns this part's indices below `count`: its [`index`](Self::index), and then steps of the number of
    /// parts. All its threads get the same ones. For a block, this is a grid-stride loop over blocks.
    #[inline(always)]
    fn deal(self, count: usize) -> impl Iterator<Item = usize> {
        Dealt { next: self.index(), step: self.count(), count }
    }
}

/// `step_by`, without its division and its panic.
struct Dealt {
    next: usize,
    step: usize,
    count: usize,
}

impl Iterator for Dealt {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let index = self.next;
        (index < self.count).then(|| {
            self.next = index + self.step;
            index
        })
    }
}
