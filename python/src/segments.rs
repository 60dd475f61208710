//! Lends a window's memory to PyTorch's caching allocator, as one segment of a `torch.cuda.MemPool`.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use parking_lot::Mutex;
use pyo3::prelude::*;
use warpwire::Buffer;

use crate::memory::Window;

thread_local! {
    /// What this thread's next allocation gets.
    static OFFERED: Cell<Option<Buffer<u8>>> = const { Cell::new(None) };
}

/// The memory that the allocator has not given back. Its tensors can outlive the window's owner.
static LENT: Mutex<Vec<Buffer<u8>>> = Mutex::new(Vec::new());

/// Returns the addresses of the two functions of a `CUDAPluggableAllocator`.
#[pyfunction]
pub(crate) fn segment_functions() -> (usize, usize) {
    (allocate as *const () as usize, release as *const () as usize)
}

/// Offers this rank's part of `window` to this thread's next allocation, or withdraws the offer.
#[pyfunction]
pub(crate) fn offer_segment(window: Option<&Window>) {
    OFFERED.set(window.map(|window| window.bytes.local()));
}

extern "C" fn allocate(bytes: usize, _device: c_int, _stream: *mut c_void) -> *mut u8 {
    let Some(memory) = OFFERED.take().filter(|memory| bytes <= memory.len()) else {
        return std::ptr::null_mut();
    };
    let address = memory.as_ptr();
    LENT.lock().push(memory);
    address
}

extern "C" fn release(address: *mut u8, _bytes: usize, _device: c_int, _stream: *mut c_void) {
    let mut lent = LENT.lock();
    let index = lent.iter().position(|memory| memory.as_ptr() == address);
    let memory = index.map(|index| lent.swap_remove(index));
    drop(lent);
    drop(memory);
}
