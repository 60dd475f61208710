//! A block's shared memory.

use bytemuck::Pod;
use warpwire_simt::mem;

use crate::Span;
use crate::fault::stop;

/// A bump allocator over a block's dynamic shared memory, which is CUDA's `extern __shared__` array. Threads
/// that take the same sizes in the same order get the same memory.
#[derive(Debug)]
pub struct SharedMemory {
    start: *mut u8,
    bytes: usize,
    used: usize,
}

impl SharedMemory {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        let (start, bytes) = mem::shared();
        Self { start, bytes, used: 0 }
    }

    /// Allocates the next `len` elements, aligned for `T`. Stops the thread if the launch asked for too little
    /// shared memory.
    #[inline(always)]
    #[track_caller]
    pub fn take<T: Pod>(&mut self, len: usize) -> Span<T> {
        const { assert!(align_of::<T>() <= 128, "shared memory is aligned to 128 bytes") };
        let offset = self.used.div_ceil(align_of::<T>()) * align_of::<T>();
        self.used = len.saturating_mul(size_of::<T>()).saturating_add(offset);
        if self.used > self.bytes {
            stop!(
                "the kernel needs {} bytes of shared memory, but the launch gave it {}",
                self.used,
                self.bytes
            );
        }
        // SAFETY: the range is aligned, and lies in the block's shared memory.
        unsafe { Span::from_raw_parts(self.start.add(offset).cast(), len) }
    }
}
