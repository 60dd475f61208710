//! Host memory of the transport's own, registered at its address.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};
use warpwire_rdma::{MemoryRegion, Nic, Ordering, Source};

use super::ports::MAX_PORTS;
use super::request::Keyed;

type Owner = Arc<dyn Any + Send + Sync>;

/// Host memory that some ports can reach.
pub struct Pinned {
    /// Dropped before their memory.
    _regions: Vec<MemoryRegion>,
    local_keys: [u32; MAX_PORTS],
    remote_keys: [u32; MAX_PORTS],
    pub(super) range: Range<u64>,
    owner: Owner,
}

impl Pinned {
    /// Registers `bytes` bytes at `address`.
    ///
    /// # Safety
    /// They are valid for reads and writes while `owner` lives.
    pub unsafe fn new(
        nics: &[Arc<Nic>],
        address: u64,
        bytes: usize,
        owner: Owner,
    ) -> io::Result<Self> {
        let range = address..address + bytes as u64;
        // SAFETY: the result keeps the owner, and no reference is ever made to the memory.
        let register = |nic| unsafe {
            MemoryRegion::new(nic, Source::Address(address), range.clone(), Ordering::Strict)
        };
        let regions: Vec<_> = nics.iter().map(register).collect::<io::Result<_>>()?;
        let [local_keys, remote_keys] = [MemoryRegion::local_key, MemoryRegion::remote_key]
            .map(|key| std::array::from_fn(|port| regions.get(port).map_or(0, key)));
        Ok(Self { _regions: regions, local_keys, remote_keys, range, owner })
    }

    /// New memory, zeroed. It has whole pages to itself, since libibverbs may keep registered pages
    /// from forked children, which would miss whatever else lay there.
    pub(super) fn allocate(nics: &[Arc<Nic>], bytes: usize) -> io::Result<Self> {
        let pages = MmapRaw::from(MmapMut::map_anon(bytes)?);
        // SAFETY: the mapping lasts as long as its owner.
        unsafe { Self::new(nics, pages.as_mut_ptr() as u64, bytes, Arc::new(pages)) }
    }

    pub(super) fn local(&self, address: u64) -> Keyed {
        Keyed { address, keys: self.local_keys }
    }

    pub(super) fn remote(&self, address: u64) -> Keyed {
        Keyed { address, keys: self.remote_keys }
    }

    pub(super) fn owner(&self) -> Owner {
        self.owner.clone()
    }
}
