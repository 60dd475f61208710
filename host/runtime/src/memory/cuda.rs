//! GPU memory: plain allocations, and pinned host memory.

use warpwire_bootstrap::{OrCannot, Result};

use super::Memory;
use crate::cuda::{Gpu, cu, cu_get, retire, sys};
use crate::device::Device;

/// Retires its memory when dropped.
struct Owner {
    gpu: &'static Gpu,
    address: u64,
    bytes: usize,
    release: unsafe fn(u64, usize) -> Result<()>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        let Self { gpu, address, bytes, release } = *self;
        // SAFETY: `release` matches the allocation, and runs once, when no kernel is left to use it.
        retire::later(gpu, move || unsafe { release(address, bytes) });
    }
}

pub(super) fn own(
    gpu: &'static Gpu,
    address: u64,
    bytes: usize,
    release: unsafe fn(u64, usize) -> Result<()>,
) -> Memory {
    let owner = Owner { gpu, address, bytes, release };
    Memory::owned_by(owner, Device::Cuda(gpu), address, bytes)
}

fn zeroed(gpu: &Gpu, memory: Memory) -> Result<Memory> {
    // SAFETY: the range is the whole allocation.
    gpu.serve(|stream| unsafe { cu!(cuMemsetD8Async(memory.address, 0, memory.bytes, stream)) })?;
    Ok(memory)
}

fn allocating<T>(
    gpu: &'static Gpu,
    bytes: usize,
    allocate: impl FnOnce() -> Result<T>,
) -> Result<T> {
    retire::collect();
    let _current = gpu.enter()?;
    allocate().cannot(format_args!("allocate {bytes} bytes for {}", Device::Cuda(gpu)))
}

pub(super) fn private(gpu: &'static Gpu, bytes: usize) -> Result<Memory> {
    // SAFETY: the context is current for both calls.
    unsafe {
        let address = allocating(gpu, bytes, || cu_get!(cuMemAlloc_v2(bytes)))?;
        zeroed(gpu, own(gpu, address, bytes, |address, _| cu!(cuMemFree_v2(address))))
    }
}

pub(super) fn pinned(gpu: &'static Gpu, bytes: usize) -> Result<Memory> {
    let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
    // SAFETY: the context is current for both calls. With unified addressing, the GPU uses the same address.
    unsafe {
        let start = allocating(gpu, bytes, || cu_get!(cuMemHostAlloc(bytes, flags)))?;
        start.cast::<u8>().write_bytes(0, bytes);
        Ok(own(gpu, start as u64, bytes, |address, _| cu!(cuMemFreeHost(address as *mut _))))
    }
}
