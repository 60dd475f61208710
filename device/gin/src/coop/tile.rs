//! Groups within a warp.

use core::marker::PhantomData;

use bytemuck::Pod;
use warpwire_simt::{WARP_SIZE, thread, warp};

use super::{Block, Coop, NotSend, Part};
use crate::sealed::Sealed;

/// A group of `N` neighbouring lanes of a warp, where `N` is a power of two. Like NCCL's `ncclCoopTile` and
/// CUDA's `thread_block_tile`.
#[derive(Clone, Copy, Debug)]
pub struct Tile<const N: usize>(NotSend);

/// The calling thread's warp as a group, like NCCL's `ncclCoopWarp` and NVSHMEM's suffix `_warp`.
pub type Warp = Tile<32>;

impl Block {
    /// Returns the calling thread's warp, like constructing an `ncclCoopWarp`.
    #[inline(always)]
    pub fn warp(self) -> Warp {
        self.tile()
    }

    /// Returns the calling thread's tile of `N` lanes, like CUDA's `tiled_partition`. `N` must be a power of
    /// two up to 32, or the call does not compile.
    #[inline(always)]
    pub fn tile<const N: usize>(self) -> Tile<N> {
        const { assert!(N.is_power_of_two() && N <= 32, "a tile is a power of two, up to 32") };
        Tile(PhantomData)
    }
}

impl<const N: usize> Tile<N> {
    /// The tile's first lane in its warp.
    #[inline(always)]
    fn first(self) -> u32 {
        (thread::thread_idx() % WARP_SIZE) & !(N as u32 - 1)
    }

    #[inline(always)]
    fn mask(self) -> u32 {
        (u32::MAX >> (32 - N)) << self.first()
    }

    /// Returns a mask in which bit `i` is the vote of the tile's thread `i`, like `__ballot_sync`.
    #[inline(always)]
    #[track_caller]
    pub fn ballot(self, vote: bool) -> u32 {
        (warp::ballot(self.mask(), vote) & self.mask()) >> self.first()
    }

    /// Returns a mask in which bit `i` is set if the tile's thread `i` passed the same `value` as the caller,
    /// like `__match_any_sync`.
    #[inline(always)]
    #[track_caller]
    pub fn matching(self, value: u32) -> u32 {
        (warp::match_any(self.mask(), value) & self.mask()) >> self.first()
    }

    /// Returns the `value` that the tile's thread `source` passed, like `__shfl_sync`. `source` is taken modulo
    /// `N`.
    #[inline(always)]
    #[track_caller]
    pub fn shuffle<T: Pod>(self, value: T, source: usize) -> T {
        shuffle(self.mask(), value, self.first() + (source % N) as u32)
    }
}

/// The `value` of `lane`, among the lanes of `mask`.
#[inline(always)]
#[track_caller]
pub(super) fn shuffle<T: Pod>(mask: u32, mut value: T, lane: u32) -> T {
    for bytes in bytemuck::bytes_of_mut(&mut value).chunks_mut(4) {
        let mut word = [0; 4];
        word[..bytes.len()].copy_from_slice(bytes);
        word = warp::shuffle(mask, u32::from_ne_bytes(word), lane).to_ne_bytes();
        bytes.copy_from_slice(&word[..bytes.len()]);
    }
    value
}

impl<const N: usize> Sealed for Tile<N> {}

impl<const N: usize> Coop for Tile<N> {
    #[inline(always)]
    fn thread_rank(self) -> usize {
        thread::thread_idx() as usize % N
    }

    #[inline(always)]
    fn size(self) -> usize {
        N
    }

    #[inline(always)]
    fn sync(self) {
        warp::sync_warp(self.mask());
    }

    #[inline(always)]
    fn all(self, vote: bool) -> bool {
        // A vote alone orders no memory.
        self.sync();
        self.ballot(!vote) == 0
    }

    #[inline(always)]
    fn broadcast<T: Pod>(self, value: T) -> T {
        self.sync();
        self.shuffle(value, 0)
    }
}

impl<const N: usize> Part for Tile<N> {
    #[inline(always)]
    fn index(self) -> usize {
        thread::thread_idx() as usize / N
    }

    #[inline(always)]
    fn count(self) -> usize {
        thread::block_dim() as usize / N
    }
}
