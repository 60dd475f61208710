//! GPU memory: plain allocations, pinned host memory, and virtual memory management for what is
//! shared.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::Memory;
use crate::Result;
use crate::cuda::{Gpu, cu, cu_get, retire, sys};
use crate::device::Device;
use crate::error::Context;

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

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

fn own(
    gpu: &'static Gpu,
    address: u64,
    bytes: usize,
    release: unsafe fn(u64, usize) -> Result<()>,
) -> Memory {
    let owner = Owner { gpu, address, bytes, release };
    Memory { device: Device::Cuda(gpu), address, bytes, _owner: Box::new(owner) }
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

fn location(gpu: &Gpu) -> sys::CUmemLocation {
    sys::CUmemLocation {
        type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: gpu.info.handle,
    }
}

/// Physical memory. It lasts until the last handle, mapping and descriptor in any process is gone.
struct Physical(sys::CUmemGenericAllocationHandle);

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        let _ = unsafe { cu!(cuMemRelease(self.0)) };
    }
}

pub(super) fn shareable(
    gpu: &'static Gpu,
    bytes: usize,
    users: &[&Gpu],
) -> Result<(Memory, OwnedFd)> {
    let properties = sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: DESCRIPTOR,
        location: location(gpu),
        win32HandleMetaData: std::ptr::null_mut(),
        // SAFETY: these are integers.
        allocFlags: unsafe { std::mem::zeroed() },
    };
    // SAFETY: the context is current, and the exported descriptor is new.
    let (memory, fd) = allocating(gpu, bytes, || unsafe {
        let recommended =
            sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
        let bytes = bytes
            .next_multiple_of(cu_get!(cuMemGetAllocationGranularity(&properties, recommended))?);
        let physical = Physical(cu_get!(cuMemCreate(bytes, &properties, 0))?);
        let mut fd = -1;
        cu!(cuMemExportToShareableHandle((&raw mut fd).cast(), physical.0, DESCRIPTOR, 0))?;
        let fd = OwnedFd::from_raw_fd(fd);
        Ok((map(gpu, &physical, bytes, users)?, fd))
    })?;
    Ok((zeroed(gpu, memory)?, fd))
}

pub(super) fn import(gpu: &'static Gpu, fd: &OwnedFd, bytes: usize) -> Result<Memory> {
    let _current = gpu.enter()?;
    let fd = std::ptr::without_provenance_mut(fd.as_raw_fd() as usize);
    // SAFETY: the context is current, and the driver checks the descriptor.
    let physical = Physical(unsafe { cu_get!(cuMemImportFromShareableHandle(fd, DESCRIPTOR)) }?);
    map(gpu, &physical, bytes, &[gpu])
}

fn map(gpu: &'static Gpu, physical: &Physical, bytes: usize, users: &[&Gpu]) -> Result<Memory> {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access: Vec<_> =
        users.iter().map(|user| sys::CUmemAccessDesc { location: location(user), flags }).collect();
    // SAFETY: the context is current, and each call is given the range that was reserved.
    unsafe {
        let address = cu_get!(cuMemAddressReserve(bytes, 0, 0, 0))?;
        cu!(cuMemMap(address, bytes, 0, physical.0, 0))
            .inspect_err(|_| drop(cu!(cuMemAddressFree(address, bytes))))?;
        let memory = own(gpu, address, bytes, |address, bytes| {
            cu!(cuMemUnmap(address, bytes))?;
            cu!(cuMemAddressFree(address, bytes))
        });
        cu!(cuMemSetAccess(address, bytes, access.as_ptr(), access.len()))?;
        Ok(memory)
    }
}
