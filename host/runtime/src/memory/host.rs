//! The emulator's memory: anonymous mappings, and memfds for what is shared. Pages are committed
//! when they are first touched.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, Mode, OFlags, fstat, ftruncate, memfd_create, open, stat};
use warpwire_bootstrap::{OrCannot, Result, ensure};

use super::Memory;
use super::mapping::{FabricHandle, Part};
use crate::device::Device;

/// The flags that reserve addresses with no memory behind them.
const NOTHING: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

pub(super) fn private(bytes: usize) -> Result<Memory> {
    anonymous(&mut MmapOptions::new(), bytes)
}

/// Allocates pageable host memory with all its pages faulted in at once, for a caller that is about to fill it.
pub(crate) fn committed(bytes: usize) -> Result<Memory> {
    anonymous(MmapOptions::new().populate(), bytes)
}

fn anonymous(options: &mut MmapOptions, bytes: usize) -> Result<Memory> {
    let mapping = options.len(bytes).map_anon();
    let mapping = MmapRaw::from(mapping.cannot(format_args!("allocate {bytes} bytes"))?);
    let (address, bytes) = (mapping.as_ptr() as u64, mapping.len());
    Ok(Memory::owned_by(mapping, Device::Cpu, address, bytes))
}

pub(super) fn page() -> usize {
    // SAFETY: this only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Refuses more bytes than the machine has. Linux lets a memfd have any size, and kills the process that fills it.
pub(crate) fn check_room(bytes: usize) -> Result<()> {
    let system = rustix::system::sysinfo();
    let total = (system.totalram + system.totalswap) as usize * system.mem_unit as usize;
    ensure!(bytes <= total, "cannot allocate {bytes} bytes: this machine has {total}");
    Ok(())
}

pub(super) fn shareable(bytes: usize) -> Result<OwnedFd> {
    let fd = memfd_create("warpwire", MemfdFlags::CLOEXEC).cannot("create shared memory")?;
    ftruncate(&fd, bytes as u64).cannot(format_args!("allocate {bytes} bytes of shared memory"))?;
    Ok(fd)
}

/// The emulator's fabric handle names a descriptor of a process, and the file that it must be.
pub(super) fn export(fd: &OwnedFd) -> Result<FabricHandle> {
    let file = fstat(fd).cannot("export memory")?;
    Ok([std::process::id().into(), fd.as_raw_fd() as u64, file.st_dev, file.st_ino, 0, 0, 0, 0])
}

pub(super) fn import([process, fd, device, inode, ..]: FabricHandle) -> Result<OwnedFd> {
    let path = format!("/proc/{process}/fd/{fd}");
    let open = || match stat(&path)? {
        file if (file.st_dev, file.st_ino) == (device, inode) => {
            open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
        }
        _ => Err(rustix::io::Errno::NOENT),
    };
    open().map_err(io::Error::from).cannot("import a fabric handle")
}

/// # Safety
/// With `MAP_FIXED`, the range is ours to replace.
unsafe fn mmap(at: u64, bytes: usize, access: i32, flags: i32, file: (i32, u64)) -> Result<u64> {
    // SAFETY: with `MAP_FIXED`, the caller guarantees that the range is ours to replace. Otherwise nothing is
    // replaced.
    match unsafe { libc::mmap(at as *mut _, bytes, access, flags, file.0, file.1 as _) } {
        libc::MAP_FAILED => {
            Err(io::Error::last_os_error()).cannot(format_args!("map {bytes} bytes"))
        }
        start => Ok(start as u64),
    }
}

pub(super) fn reserve(bytes: usize) -> Result<u64> {
    // SAFETY: the kernel chooses a free range.
    unsafe { mmap(0, bytes, libc::PROT_NONE, NOTHING, (-1, 0)) }
}

/// # Safety
/// The range is reserved, and nothing uses it.
pub(super) unsafe fn map(address: u64, part: Part, fd: &OwnedFd) -> Result<()> {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
    // SAFETY: the caller guarantees that the range is reserved and unused.
    unsafe { mmap(address, part.bytes, access, flags, (fd.as_raw_fd(), part.file_offset)) }
        .map(drop)
}

/// Leaves the range reserved.
///
/// # Safety
/// As for [`map`].
pub(super) unsafe fn unmap(address: u64, bytes: usize) -> Result<()> {
    // SAFETY: the caller guarantees that the range is reserved and unused.
    unsafe { mmap(address, bytes, libc::PROT_NONE, NOTHING | libc::MAP_FIXED, (-1, 0)) }.map(drop)
}

/// # Safety
/// This is one whole reservation, and nothing uses it.
pub(super) unsafe fn release(address: u64, bytes: usize) {
    // SAFETY: the caller guarantees that the range is one whole reservation, which nothing uses.
    unsafe { libc::munmap(address as *mut _, bytes) };
}
