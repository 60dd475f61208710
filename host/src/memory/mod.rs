//! Memory that kernels can reach, on either machine.

mod cuda;
mod host;
mod symmetric;

use std::any::Any;
use std::os::fd::OwnedFd;

pub(crate) use symmetric::Symmetric;

use crate::Result;
use crate::cuda::{Gpu, cu};
use crate::device::Device;
use crate::error::error;

/// One allocation or mapping. It is aligned to at least 256 bytes, and starts zeroed.
pub(crate) struct Memory {
    pub(crate) device: Device,
    pub(crate) address: u64,
    /// What was mapped, which is at least what was asked for.
    bytes: usize,
    /// Frees it.
    _owner: Box<dyn Any + Send + Sync>,
}

/// A part of some memory that lies in one place.
pub(crate) struct Segment {
    /// Its offsets from the memory's address.
    pub(crate) bytes: std::ops::Range<usize>,
    pub(crate) on_host: bool,
}

/// The size of `len` elements.
pub(crate) fn bytes_of<T>(len: usize) -> Result<usize> {
    const {
        assert!(
            size_of::<T>() > 0 && align_of::<T>() <= 256,
            "elements have a size, and an alignment up to 256"
        )
    };
    let bytes = len.checked_mul(size_of::<T>()).filter(|bytes| *bytes < 1 << 48);
    bytes.ok_or_else(|| {
        error!(Invalid, "{len} elements of {} bytes exceed the address space", size_of::<T>())
    })
}

impl Memory {
    /// Memory of this rank alone.
    pub(crate) fn private(device: Device, bytes: usize) -> Result<Self> {
        match device {
            Device::Cpu => host::private(bytes.max(1)),
            Device::Cuda(gpu) => cuda::private(gpu, bytes.max(1)),
        }
    }

    /// Host memory that kernels reach at the same address.
    pub(crate) fn pinned(device: Device, bytes: usize) -> Result<Self> {
        match device {
            Device::Cpu => host::private(bytes),
            Device::Cuda(gpu) => cuda::pinned(gpu, bytes),
        }
    }

    /// Memory that `users` can reach too, and that other processes can import from the descriptor.
    fn shareable(device: Device, bytes: usize, users: &[&Gpu]) -> Result<(Self, OwnedFd)> {
        match device {
            Device::Cpu => host::shareable(bytes.max(1)),
            Device::Cuda(gpu) => cuda::shareable(gpu, bytes.max(1), users),
        }
    }

    fn import(device: Device, fd: &OwnedFd, bytes: usize) -> Result<Self> {
        match device {
            Device::Cpu => host::map(fd, bytes),
            Device::Cuda(gpu) => cuda::import(gpu, fd, bytes),
        }
    }

    /// Memory that somebody else owns.
    pub(crate) fn foreign(device: Device, address: u64, bytes: usize) -> Self {
        Self { device, address, bytes, _owner: Box::new(()) }
    }

    /// In order. A NIC has to register each by itself.
    pub(crate) fn segments(&self) -> Vec<Segment> {
        vec![Segment { bytes: 0..self.bytes, on_host: self.device == Device::Cpu }]
    }

    /// Fills the start of memory that no kernel has seen yet.
    pub(crate) fn initialise(&self, data: &[u8]) -> Result<()> {
        self.initialise_at(0, data)
    }

    pub(crate) fn initialise_at(&self, offset: usize, data: &[u8]) -> Result<()> {
        assert!(offset + data.len() <= self.bytes);
        let to = self.address + offset as u64;
        match self.device {
            // SAFETY: the range was just checked.
            Device::Cpu => unsafe {
                (to as *mut u8).copy_from_nonoverlapping(data.as_ptr(), data.len())
            },
            Device::Cuda(gpu) => gpu.serve(|stream| {
                // SAFETY: as above, and `serve` waits for the copy.
                unsafe { cu!(cuMemcpyAsync(to, data.as_ptr() as u64, data.len(), stream)) }
            })?,
        }
        Ok(())
    }
}
