//! What a queue pair is made from: memory for its rings, and a doorbell.

use std::io;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::{Nic, Source, entry, made, sys};

/// A NIC has a few thousand UARs for all processes and libraries together, so an open port takes only this many.
const MOST_DEDICATED_UARS: usize = 64;

/// Memory that the firmware can put rings and doorbell records in.
pub struct Umem {
    handle: NonNull<sys::mlx5dv_devx_umem>,
    nic: Arc<Nic>,
}

/// A page of the NIC's registers, with a doorbell in it.
pub struct Uar {
    handle: NonNull<sys::mlx5dv_devx_uar>,
    nic: Arc<Nic>,
    is_dedicated: bool,
}

// SAFETY: DEVX objects may be used from any thread.
unsafe impl Send for Umem {}
// SAFETY: as above.
unsafe impl Sync for Umem {}
// SAFETY: as above.
unsafe impl Send for Uar {}
// SAFETY: as above.
unsafe impl Sync for Uar {}

impl Umem {
    /// The page size that the commands state. Rings start on such a page.
    pub const PAGE_BYTES: usize = 4096;

    /// Registers `bytes` bytes that start on a page.
    ///
    /// # Safety
    /// They outlive the result, and the NIC may write them.
    pub unsafe fn new(nic: &Arc<Nic>, source: Source<'_>, bytes: usize) -> io::Result<Arc<Self>> {
        let (start, comp_mask, dmabuf_fd) = match source {
            Source::Address(address) => (address, 0, -1),
            Source::DmaBuf(fd, offset) => {
                (offset, sys::MLX5DV_UMEM_MASK_DMABUF.into(), fd.as_raw_fd())
            }
        };
        let mut wish = sys::mlx5dv_devx_umem_in {
            addr: start as *mut _,
            size: bytes,
            access: sys::IBV_ACCESS_LOCAL_WRITE,
            pgsz_bitmap: Self::PAGE_BYTES as u64,
            comp_mask,
            dmabuf_fd,
        };
        let register = entry!(nic.api(), mlx5dv_devx_umem_reg_ex)?;
        // SAFETY: the caller guarantees that the memory outlives the result, and that the NIC may write it.
        let handle =
            made("mlx5dv_devx_umem_reg_ex", unsafe { register(nic.context(), &raw mut wish) })?;
        Ok(Arc::new(Self { handle, nic: nic.clone() }))
    }

    pub(super) fn id(&self) -> u32 {
        // SAFETY: it is registered.
        unsafe { self.handle.as_ref() }.umem_id
    }
}

impl Uar {
    /// The best kind that the NIC and its driver offer. Several may turn out to be one page.
    pub fn new(nic: &Arc<Nic>) -> io::Result<Arc<Self>> {
        let allocate = entry!(nic.api(), mlx5dv_devx_alloc_uar)?;
        // SAFETY: the context is open.
        let of = |kind| made("mlx5dv_devx_alloc_uar", unsafe { allocate(nic.context(), kind) });
        let has_room = nic.dedicated_uars.load(Ordering::Relaxed) < MOST_DEDICATED_UARS;
        let dedicated = has_room.then(|| of(sys::UAR_DEDICATED).ok()).flatten();
        let shared = || of(sys::UAR_SHARED).or_else(|_| of(sys::UAR_BLUEFLAME));
        let (handle, is_dedicated) = (dedicated.map_or_else(shared, Ok)?, dedicated.is_some());
        nic.dedicated_uars.fetch_add(is_dedicated.into(), Ordering::Relaxed);
        Ok(Arc::new(Self { handle, nic: nic.clone(), is_dedicated }))
    }

    /// The CPU's address of the doorbell.
    pub fn doorbell(&self) -> u64 {
        // SAFETY: it is allocated.
        unsafe { self.handle.as_ref() }.reg_addr as u64
    }

    pub(super) fn page(&self) -> u32 {
        // SAFETY: as above.
        unsafe { self.handle.as_ref() }.page_id
    }
}

impl Drop for Umem {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the queues in it held it.
        self.nic.api().mlx5dv_devx_umem_dereg.map(|free| unsafe { free(self.handle.as_ptr()) });
    }
}

impl Drop for Uar {
    fn drop(&mut self) {
        self.nic.dedicated_uars.fetch_sub(self.is_dedicated.into(), Ordering::Relaxed);
        if let Some(free) = self.nic.api().mlx5dv_devx_free_uar {
            // SAFETY: as above.
            unsafe { free(self.handle.as_ptr()) };
        }
    }
}
