//! The largest group, a block, and the smallest, a thread.

use core::marker::PhantomData;

use bytemuck::Pod;
use warpwire_abi::Dimensions;
use warpwire_simt::{sync, thread};

use super::{Coop, NotSend, Part};
use crate::SharedMemory;
use crate::sealed::Sealed;

/// The calling thread's block as a group, like NCCL's `ncclCoopCta` and NVSHMEM's suffix `_block`.
#[derive(Clone, Copy, Debug)]
pub struct Block(NotSend);

/// The calling thread as a group of one, like NCCL's `ncclCoopThread`.
#[derive(Clone, Copy, Debug)]
pub struct Thread(NotSend);

impl Thread {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        Self(PhantomData)
    }
}

impl Block {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        Self(PhantomData)
    }

    /// Returns the calling thread as a group of one, like constructing an `ncclCoopThread`.
    #[inline(always)]
    pub fn thread(self) -> Thread {
        Thread::new()
    }

    /// Returns an allocator over all the dynamic shared memory that the launch asked for, which is CUDA's
    /// `extern __shared__` array. The memory starts with arbitrary contents, and each call starts again at its
    /// first byte.
    #[inline(always)]
    pub fn shared_memory(self) -> SharedMemory {
        SharedMemory::new()
    }

    /// Returns the block's position along x, y and z, like CUDA's `blockIdx`. [`index`](Part::index) counts the blocks
    /// along x first.
    #[inline(always)]
    pub fn coordinates(self) -> [usize; 3] {
        unfold(thread::block_idx(), self.grid_dimensions())
    }

    /// Returns the calling thread's position in the block along x, y and z, like `threadIdx`.
    /// [`thread_rank`](Coop::thread_rank) counts the threads along x first, and warps follow that.
    #[inline(always)]
    pub fn thread_coordinates(self) -> [usize; 3] {
        unfold(thread::thread_idx(), self.dimensions())
    }

    /// Returns the block's threads along x, y and z, like `blockDim`.
    #[inline(always)]
    pub fn dimensions(self) -> [usize; 3] {
        let [x, y, z] = Dimensions(thread::dimensions()).of_block(thread::block_dim());
        [x as usize, y as usize, z as usize]
    }

    /// Returns the grid's blocks along x, y and z, like `gridDim`.
    #[inline(always)]
    pub fn grid_dimensions(self) -> [usize; 3] {
        let [x, y, z] = Dimensions(thread::dimensions()).of_grid(thread::grid_dim());
        [x as usize, y as usize, z as usize]
    }
}

#[inline(always)]
fn unfold(index: u32, [width, height, _]: [usize; 3]) -> [usize; 3] {
    let (width, height) = ((width as u32).max(1), (height as u32).max(1));
    [(index % width) as usize, (index / width % height) as usize, (index / width / height) as usize]
}

impl Sealed for Block {}
impl Sealed for Thread {}

impl Coop for Block {
    #[inline(always)]
    fn thread_rank(self) -> usize {
        thread::thread_idx() as usize
    }

    #[inline(always)]
    fn size(self) -> usize {
        thread::block_dim() as usize
    }

    #[inline(always)]
    fn sync(self) {
        sync::sync_threads();
    }

    #[inline(always)]
    fn all(self, vote: bool) -> bool {
        sync::sync_threads_and(vote)
    }
}

impl Coop for Thread {
    #[inline(always)]
    fn thread_rank(self) -> usize {
        0
    }

    #[inline(always)]
    fn size(self) -> usize {
        1
    }

    #[inline(always)]
    fn sync(self) {}

    #[inline(always)]
    fn all(self, vote: bool) -> bool {
        vote
    }

    #[inline(always)]
    fn broadcast<T: Pod>(self, value: T) -> T {
        value
    }
}

impl Part for Block {
    #[inline(always)]
    fn index(self) -> usize {
        thread::block_idx() as usize
    }

    #[inline(always)]
    fn count(self) -> usize {
        thread::grid_dim() as usize
    }
}

impl Part for Thread {
    #[inline(always)]
    fn index(self) -> usize {
        thread::thread_idx() as usize
    }

    #[inline(always)]
    fn count(self) -> usize {
        thread::block_dim() as usize
    }
}
