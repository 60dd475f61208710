//! The emulator's memory: anonymous mappings, and memfds for what is shared. Pages are committed
//! when they are first touched.

use std::os::fd::{AsRawFd, OwnedFd};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use super::Memory;
use crate::Result;
use crate::device::Device;
use crate::error::{Context, ensure};

fn wrap(mapping: MmapRaw) -> Memory {
    let (address, bytes) = (mapping.as_ptr() as u64, mapping.len());
    Memory { device: Device::Cpu, address, bytes, _owner: Box::new(mapping) }
}

pub(super) fn private(bytes: usize) -> Result<Memory> {
    let mapping = MmapOptions::new().len(bytes).map_anon();
    Ok(wrap(mapping.cannot(format_args!("allocate {bytes} bytes"))?.into()))
}

pub(super) fn shareable(bytes: usize) -> Result<(Memory, OwnedFd)> {
    // The kernel lets a memfd have any size, and kills the process that fills it.
    let system = rustix::system::sysinfo();
    let total = (system.totalram + system.totalswap) as usize * system.mem_unit as usize;
    ensure!(bytes <= total, "cannot allocate {bytes} bytes: this machine has {total}");
    let fd = memfd_create("warpwire", MemfdFlags::CLOEXEC).cannot("create shared memory")?;
    ftruncate(&fd, bytes as u64).cannot(format_args!("allocate {bytes} bytes of shared memory"))?;
    Ok((map(&fd, bytes)?, fd))
}

pub(super) fn map(fd: &OwnedFd, bytes: usize) -> Result<Memory> {
    let mapping = MmapOptions::new().len(bytes).map_raw(fd.as_raw_fd());
    Ok(wrap(mapping.cannot(format_args!("map {bytes} bytes of shared memory"))?))
}
