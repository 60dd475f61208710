//! Registered memory.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use warpwire_abi::gdaki::Segment;

use super::{Nic, made};
use crate::{entry, sys};

/// How the kernel is to find some memory.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// By its address: host memory, or a GPU's through nvidia-peermem.
    Address(u64),
    /// At an offset in a dma-buf.
    DmaBuf(BorrowedFd<'a>, u64),
}

/// Whether PCIe may let the NIC's accesses overtake earlier ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ordering {
    /// It may. Such memory takes no adds.
    Relaxed,
    /// It may not.
    Strict,
}

/// Memory that the NIC and its peers can read and write.
pub struct MemoryRegion {
    region: NonNull<sys::ibv_mr>,
    nic: Arc<Nic>,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// Registers memory, whose bytes requests then name by the `addresses` given here. Those start at
    /// the same offset within a page as the memory does.
    ///
    /// # Safety
    /// The memory outlives the result, and whoever learns its keys may write it.
    pub unsafe fn new(
        nic: &Arc<Nic>,
        source: Source<'_>,
        addresses: Range<u64>,
        ordering: Ordering,
    ) -> io::Result<Self> {
        let access = sys::IBV_ACCESS_LOCAL_WRITE
            | sys::IBV_ACCESS_REMOTE_WRITE
            | sys::IBV_ACCESS_REMOTE_READ;
        let access = access
            | match ordering {
                Ordering::Relaxed => sys::IBV_ACCESS_RELAXED_ORDERING,
                Ordering::Strict => sys::IBV_ACCESS_REMOTE_ATOMIC,
            };
        let (domain, first, bytes) =
            (nic.domain(), addresses.start, (addresses.end - addresses.start) as usize);
        // SAFETY: the caller guarantees that the memory outlives the result, and that holders of its keys may
        // write it.
        let region = unsafe {
            match source {
                Source::Address(at) => {
                    let register = entry!(nic.api(), ibv_reg_mr_iova2)?;
                    made("ibv_reg_mr", register(domain, at as *mut _, bytes, first, access))
                }
                Source::DmaBuf(fd, offset) => {
                    let register = entry!(nic.api(), ibv_reg_dmabuf_mr)?;
                    made(
                        "ibv_reg_dmabuf_mr",
                        register(domain, offset, bytes, first, fd.as_raw_fd(), access as i32),
                    )
                }
            }
        }?;
        Ok(Self { region, nic: nic.clone() })
    }

    /// The key for this rank's own requests.
    pub fn local_key(&self) -> u32 {
        // SAFETY: the region is registered.
        unsafe { self.region.as_ref() }.lkey
    }

    /// The key for its peers'.
    pub fn remote_key(&self) -> u32 {
        // SAFETY: as above.
        unsafe { self.region.as_ref() }.rkey
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: the region is ours.
        self.nic.api().ibv_dereg_mr.map(|free| unsafe { free(self.region.as_ptr()) });
    }
}

/// The keys of a window or a resource block.
pub struct Keys {
    /// This rank's segments, with their local keys.
    pub local: Vec<Segment>,
    /// Each rank's, with their remote keys. The last of a rank's ends at `u64::MAX`.
    pub remote: Vec<Vec<Segment>>,
    /// What keeps this rank's keys valid.
    pub regions: Vec<MemoryRegion>,
}
