//! Groups of threads that make a call together.

mod block;
mod tile;
mod warp_group;

use bytemuck::Pod;
use warpwire_simt::{WARP_SIZE, mem, thread};

pub use block::{Block, Thread};
pub use tile::{Tile, Warp};
pub use warp_group::WarpGroup;

use crate::NotSend;
use crate::sealed::Sealed;

/// A group of threads within a block.
///
/// All its threads reach each [`sync`](Self::sync) or vote at the same line. The emulator reports
/// those that do not. Once a thread of the block has faulted, nobody waits for it any longer.
pub trait Coop: Copy + Sealed {
    /// The calling thread's position in the group.
    fn thread_rank(self) -> usize;

    /// How many threads the group has.
    fn size(self) -> usize;

    /// Waits for the whole group. What each thread stored before is visible to all after.
    #[track_caller]
    fn sync(self);

    /// Like [`sync`](Self::sync), and says whether every thread voted true.
    #[track_caller]
    fn all(self, vote: bool) -> bool;

    /// Like [`sync`](Self::sync), and says whether any thread voted true.
    #[inline(always)]
    #[track_caller]
    fn any(self, vote: bool) -> bool {
        !self.all(!vote)
    }

    /// Like [`sync`](Self::sync), and gives every thread the leader's `value`, of up to 8 bytes.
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

    /// Whether the calling thread is the group's first.
    #[inline(always)]
    fn is_leader(self) -> bool {
        self.thread_rank() == 0
    }

    /// The indices below `count` that fall to the calling thread when they are dealt out in turn.
    #[inline(always)]
    fn each(self, count: usize) -> impl Iterator<Item = usize> {
        Dealt { next: self.thread_rank(), step: self.size(), count }
    }
}

/// A group that is one of several equal parts: a block of the grid, or a warp, tile or thread of
/// the block.
pub trait Part: Coop {
    /// Which part this is.
    fn index(self) -> usize;

    /// How many parts there are.
    fn count(self) -> usize;

    /// The indices below `count` that fall to this part when they are dealt out in turn. All its
    /// threads get the same ones.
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
