//! The caller's memory from `cudaMalloc`, which is what PyTorch and CuPy hand out by default.
//!
//! It has no handle that could be mapped a second time. So its window uses the caller's addresses, and other processes
//! open it through CUDA's IPC.

use std::any::Any;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use warpwire_bootstrap::{ErrorCode, OrCannot, Result, ensure};

use super::{Memory, cuda};
use crate::cuda::{Gpu, cu, cu_get, retire, sys};
use crate::device::Device;

/// A range of one allocation, as other processes can open it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Plain {
    /// The allocation's `CUipcMemHandle`. It is zero if no other process needs it.
    handle: [u64; 8],
    /// The bytes of the allocation that come before the range.
    skip: u64,
    bytes: usize,
}

/// What keeps the caller's memory allocated, if the caller has handed that over.
struct Owner(&'static Gpu, OnceLock<Box<dyn Any + Send + Sync>>);

impl Drop for Owner {
    /// Launches on a GPU do not hold their windows.
    fn drop(&mut self) {
        if let Some(owner) = self.1.take() {
            retire::later(self.0, move || {
                drop(owner);
                Ok(())
            });
        }
    }
}

/// Keeps `owner` for as long as anything can use `memory`, if that is the caller's plain memory.
pub(crate) fn keep(memory: &Memory, owner: Box<dyn Any + Send + Sync>) {
    if let Some(Owner(_, place)) = memory._owner.downcast_ref() {
        place.get_or_init(|| owner);
    }
}

impl Plain {
    /// Describes the `bytes` bytes at `address`, or returns `None` if they are of another kind. With `shared`, other
    /// processes will open them.
    pub(crate) fn find(
        gpu: &'static Gpu,
        address: u64,
        bytes: usize,
        shared: bool,
    ) -> Result<Option<Self>> {
        use sys::CUpointer_attribute::*;
        let _current = gpu.enter()?;
        let ask = |attribute| {
            let mut value = 0_i32;
            // SAFETY: the context is current, the driver checks the address, and no attribute below is wider.
            let known =
                unsafe { cu!(cuPointerGetAttribute((&raw mut value).cast(), attribute, address)) };
            known.ok().map(|()| value)
        };
        let on_gpu = Some(sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as i32);
        if ask(CU_POINTER_ATTRIBUTE_MEMORY_TYPE) != on_gpu
            || ask(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE).is_none_or(|can| can == 0)
        {
            return Ok(None);
        }
        let owner = ask(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL).unwrap_or(-1);
        ensure!(
            owner == gpu.info.handle,
            "address {address:#x} is on GPU {owner}, and the rank on {}",
            Device::Cuda(gpu)
        );
        let (mut start, mut size) = (0, 0);
        // SAFETY: the context is current, and the driver checks the address.
        unsafe { cu!(cuMemGetAddressRange_v2(&raw mut start, &raw mut size, address)) }?;
        let skip = address - start;
        ensure!(
            bytes <= size - skip as usize,
            "the {bytes} bytes at {address:#x} reach past the end of their allocation"
        );
        let mut handle = [0_u64; 8];
        if shared {
            // SAFETY: the context is current, and a handle has 64 bytes.
            unsafe { cu!(cuIpcGetMemHandle(handle.as_mut_ptr().cast(), start)) }
                .cannot("share the caller's memory with other processes")?;
        }
        Ok(Some(Self { handle, skip, bytes }))
    }

    /// Wraps this process's range, at `address`.
    pub(crate) fn wrap(&self, gpu: &'static Gpu, address: u64) -> Memory {
        Memory::owned_by(Owner(gpu, OnceLock::new()), Device::Cuda(gpu), address, self.bytes)
    }

    /// Maps another process's range for `gpu`.
    pub(crate) fn open(&self, gpu: &'static Gpu) -> Result<Memory> {
        retire::collect();
        let _current = gpu.enter()?;
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(self.handle) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the context is current, and the driver checks the handle. It counts how often each is opened.
        let start = unsafe { cu_get!(cuIpcOpenMemHandle_v2(handle, flags)) }?;
        // SAFETY: that is the address which was opened.
        let close = |start, _| unsafe { cu!(cuIpcCloseMemHandle(start)) };
        Ok(Memory { address: start + self.skip, ..cuda::own(gpu, start, self.bytes, close) })
    }
}

/// Lets `user` reach the plain memory of `owner`, which is another GPU of this process or the same one.
pub(crate) fn admit(user: &'static Gpu, owner: &'static Gpu) -> Result<()> {
    if std::ptr::eq(user, owner) {
        return Ok(());
    }
    // SAFETY: a context is current.
    let theirs = owner.enter().and_then(|_current| unsafe { cu_get!(cuCtxGetCurrent()) })?;
    let _current = user.enter()?;
    let enabled = ErrorCode::Cuda(sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as u32);
    // SAFETY: the user's context is current, and the owner's is never released.
    match unsafe { cu!(cuCtxEnablePeerAccess(theirs, 0)) } {
        Err(cause) if cause.code() == Some(enabled) => Ok(()),
        outcome => outcome,
    }
}
