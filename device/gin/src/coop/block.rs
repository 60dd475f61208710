//! The largest group, a block, and the smallest, a thread.

use core::marker::PhantomData;

use bytemuck::Pod;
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
