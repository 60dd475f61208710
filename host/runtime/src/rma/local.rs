//! This rank's side of a transfer.

use bytemuck::Pod;

use crate::memory::Buffer;
use crate::window::Window;

/// This rank's side of a put or get: a [`Buffer`] or a [`Window`]. A NIC can move a window's bytes in place, whereas
/// a buffer's are copied through a staging buffer. NCCL takes a plain pointer here.
pub trait LocalMemory<T>: sealed::Sealed {
    #[doc(hidden)]
    fn parts(&self) -> (Buffer<T>, Option<&Window<T>>);
}

mod sealed {
    pub trait Sealed {}
}

impl<T> sealed::Sealed for Buffer<T> {}
impl<T: Pod> LocalMemory<T> for Buffer<T> {
    fn parts(&self) -> (Buffer<T>, Option<&Window<T>>) {
        (self.clone(), None)
    }
}

impl<T> sealed::Sealed for Window<T> {}
impl<T: Pod> LocalMemory<T> for Window<T> {
    fn parts(&self) -> (Buffer<T>, Option<&Window<T>>) {
        (self.local(), Some(self))
    }
}
