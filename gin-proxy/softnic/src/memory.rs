//! Registered memory: where it is, and who may do what to it.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use parking_lot::Mutex;
use warpwire_rdma::sys::*;

use super::bus::CopyEngine;
use super::options::Options;
use super::refusal::{Result, refusal, require};

pub(super) const PAGE: u64 = 4096;
/// The low bytes of a region's two keys. Hardware makes them equal, which hides a mix-up.
const LOCAL_TAG: u32 = 0x1c;
const REMOTE_TAG: u32 = 0xa7;

static ENGINES: Mutex<Vec<&'static dyn CopyEngine>> = Mutex::new(Vec::new());
static DMABUFS: Mutex<BTreeMap<RawFd, (u64, u64)>> = Mutex::new(BTreeMap::new());

/// Lets every NIC of this process reach the memory of one more GPU.
pub fn attach(engine: &'static dyn CopyEngine) {
    ENGINES.lock().push(engine);
}

/// While it lives, the NICs know what a dma-buf holds. A real NIC asks the kernel.
pub struct Dmabuf<'a>(RawFd, PhantomData<BorrowedFd<'a>>);

impl<'a> Dmabuf<'a> {
    /// Says that `fd` was exported from `bytes` bytes at `address`.
    ///
    /// # Safety
    /// The range stays mapped until whatever is registered from `fd` has been deregistered.
    pub unsafe fn describe(fd: BorrowedFd<'a>, address: u64, bytes: usize) -> Self {
        DMABUFS.lock().insert(fd.as_raw_fd(), (address, bytes as u64));
        Self(fd.as_raw_fd(), PhantomData)
    }
}

impl Drop for Dmabuf<'_> {
    fn drop(&mut self) {
        DMABUFS.lock().remove(&self.0);
    }
}

/// A range of registered memory. Each is cut from a registration that is still there.
#[derive(Clone, Copy)]
pub(super) struct Place {
    /// `None` for host memory.
    pub(super) gpu: Option<&'static dyn CopyEngine>,
    pub(super) address: u64,
    pub(super) bytes: u64,
}

impl Place {
    fn find(address: u64, bytes: u64) -> Result<Self> {
        let end = address.checked_add(bytes).filter(|_| bytes > 0);
        let end = end.ok_or_else(|| refusal!(EINVAL, "cannot register {bytes} bytes"))?;
        let engines = ENGINES.lock().clone();
        let gpu = engines.into_iter().find(|engine| engine.holds(address));
        let mapped = match gpu {
            Some(gpu) => gpu.holds(end - 1),
            None => readable(address)? && readable(end - 1)?,
        };
        require!(EFAULT: mapped, "{bytes} bytes at {address:#x} are not all mapped");
        Ok(Self { gpu, address, bytes })
    }

    pub(super) fn at_address(options: &Options, address: u64, bytes: u64) -> Result<Self> {
        let place = Self::find(address, bytes)?;
        require!(EFAULT: place.gpu.is_none() || !options.no_peermem, "peermem is turned off");
        Ok(place)
    }

    pub(super) fn in_dmabuf(options: &Options, fd: RawFd, offset: u64, bytes: u64) -> Result<Self> {
        require!(EOPNOTSUPP: !options.no_dmabuf, "dma-buf is turned off");
        let known = DMABUFS.lock().get(&fd).copied();
        let (address, size) = known.ok_or_else(|| refusal!(EBADF, "{fd} is no known dma-buf"))?;
        require!((address | size) % PAGE == 0, "a dma-buf is made of whole pages");
        let place = Self::find(address, size)?.part(offset, bytes).filter(|_| bytes > 0);
        place.ok_or_else(|| refusal!(EINVAL, "{bytes} bytes at {offset} of a dma-buf of {size}"))
    }

    pub(super) fn part(self, offset: u64, bytes: u64) -> Option<Self> {
        let inside = offset.checked_add(bytes)? <= self.bytes;
        inside.then(|| Self { address: self.address + offset, bytes, ..self })
    }

    /// A part that is known to lie inside.
    pub(super) fn cut(self, offset: u64, bytes: u64) -> Self {
        self.part(offset, bytes).expect("the range has been checked")
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.address < other.address + other.bytes && other.address < self.address + self.bytes
    }
}

/// Whether the CPU can read `address`. It asks the kernel, which answers with an error where we
/// would fault.
pub fn readable(address: u64) -> std::io::Result<bool> {
    let (_reader, writer) = std::io::pipe()?;
    // SAFETY: the kernel checks the address, and only reads it.
    Ok(unsafe { libc::write(writer.as_raw_fd(), address as *const _, 1) } == 1)
}

/// Bytes as a work request names them.
#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    pub(super) key: u32,
    pub(super) address: u64,
    pub(super) bytes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    LocalRead,
    LocalWrite,
    RemoteRead,
    RemoteWrite,
    RemoteAtomic,
}

impl Access {
    pub(super) fn allowed_by(self, flags: u32) -> bool {
        let needed = match self {
            Self::LocalRead => 0,
            Self::LocalWrite => IBV_ACCESS_LOCAL_WRITE,
            Self::RemoteRead => IBV_ACCESS_REMOTE_READ,
            Self::RemoteWrite => IBV_ACCESS_REMOTE_WRITE,
            Self::RemoteAtomic => IBV_ACCESS_REMOTE_ATOMIC,
        };
        flags & needed == needed
    }
}

pub(super) const REMOTE_ACCESS: u32 =
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

pub(super) fn check_access(flags: u32) -> Result {
    let known = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS | IBV_ACCESS_RELAXED_ORDERING;
    require!(flags & !known == 0, "the access flags {:#x} are not supported", flags & !known);
    let changes = flags & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
    require!(!changes || Access::LocalWrite.allowed_by(flags), "remote writes need local ones");
    Ok(())
}

pub(super) struct Region {
    pub(super) pd: u32,
    pub(super) place: Place,
    pub(super) iova: u64,
    pub(super) flags: u32,
}

/// By number. A key is its region's number and a tag.
#[derive(Default)]
pub(super) struct Regions(pub(super) BTreeMap<u32, Region>);

impl Regions {
    /// Returns the local and the remote key.
    pub(super) fn insert(&mut self, number: u32, region: Region) -> Result<(u32, u32)> {
        check_access(region.flags)?;
        require!(
            region.iova % PAGE == region.place.address % PAGE,
            "the iova {:#x} and the address {:#x} lie differently in their pages",
            region.iova,
            region.place.address
        );
        self.0.insert(number, region);
        Ok((number << 8 | LOCAL_TAG, number << 8 | REMOTE_TAG))
    }

    pub(super) fn find(&self, pd: u32, span: Span, access: Access) -> Result<Place> {
        let Span { key, address, bytes } = span;
        let local = matches!(access, Access::LocalRead | Access::LocalWrite);
        let (tag, name) = if local { (LOCAL_TAG, "lkey") } else { (REMOTE_TAG, "rkey") };
        let region = self.0.get(&(key >> 8)).filter(|_| key & 0xff == tag);
        let region = region.ok_or_else(|| refusal!(EINVAL, "{key:#x} is no {name}"))?;
        require!(region.pd == pd, "{name} {key:#x} is of another protection domain");
        require!(access.allowed_by(region.flags), "{name} {key:#x} does not allow {access:?}");
        require!(
            access != Access::RemoteAtomic || region.flags & IBV_ACCESS_RELAXED_ORDERING == 0,
            "{name} {key:#x} has relaxed ordering, so an add could pass the writes before it"
        );
        let offset = address.checked_sub(region.iova);
        offset.and_then(|offset| region.place.part(offset, bytes.into())).ok_or_else(|| {
            let (iova, size) = (region.iova, region.place.bytes);
            refusal!(
                EINVAL,
                "{bytes} bytes at {address:#x} leave {name} {key:#x}: {size} at {iova:#x}"
            )
        })
    }
}
