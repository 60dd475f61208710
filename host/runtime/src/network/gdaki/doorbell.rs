//! Who rings the NIC's doorbells, and how a GPU gets at them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use parking_lot::Mutex;
use warpwire_abi::mlx5;
use warpwire_bootstrap::{OrCannot, Result, error};
use warpwire_rdma::Nic;
use warpwire_rdma::devx::Uar;
use warpwire_simt::mmio::device_fence;

use crate::cuda::{Gpu, cu, cu_get, retire, sys};
use crate::device::Device;
use crate::settings::DoorbellMode;

impl DoorbellMode {
    /// Returns the mode that was `named`. By default the GPU rings if it can map the NIC's doorbell page (UAR), and
    /// otherwise the CPU.
    pub(super) fn choose(
        named: Option<Self>,
        nic: &Arc<Nic>,
        device: Device,
        soft: bool,
    ) -> Result<Self> {
        if named == Some(Self::Cpu) {
            return Ok(Self::Cpu);
        }
        let Err(cause) = Mapping::new(Uar::new(nic).cannot("allocate a doorbell")?, device, soft)
        else {
            return Ok(Self::Gpu);
        };
        let why = format!(
            "the GPU cannot map the NIC's doorbells ({cause}); that takes the driver option \
             NVreg_RegistryDwords=\"PeerMappingOverride=1;\""
        );
        if named.is_some() {
            return Err(error!(Unavailable, "{why}"));
        }
        warpwire_bootstrap::warn_once(format_args!("a CPU thread will ring, since {why}"));
        Ok(Self::Cpu)
    }
}

/// How many mappings each registered page has. Several UARs can be one page.
static PAGES: Mutex<BTreeMap<u64, usize>> = Mutex::new(BTreeMap::new());

/// A doorbell that kernels can ring.
pub(super) struct Mapping {
    /// The device address to which kernels store.
    pub(super) address: u64,
    uar: Arc<Uar>,
    gpu: Option<&'static Gpu>,
}

fn page_of(uar: &Uar) -> u64 {
    uar.doorbell() & !(rustix::param::page_size() as u64 - 1)
}

impl Mapping {
    pub(super) fn new(uar: Arc<Uar>, device: Device, soft: bool) -> Result<Self> {
        let Device::Cuda(gpu) = device else {
            return Ok(Self { address: uar.doorbell(), uar, gpu: None });
        };
        let (_current, page) = (gpu.enter()?, page_of(&uar));
        let registers = if soft { 0 } else { sys::CU_MEMHOSTREGISTER_IOMEMORY };
        let flags =
            sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP | registers;
        let mut pages = PAGES.lock();
        if !pages.contains_key(&page) {
            // SAFETY: the page stays mapped while a mapping holds its UAR.
            unsafe {
                cu!(cuMemHostRegister_v2(page as *mut _, rustix::param::page_size(), flags))
            }?;
        }
        *pages.entry(page).or_default() += 1;
        drop(pages);
        let mut mapping = Self { address: 0, uar, gpu: Some(gpu) };
        // SAFETY: the page is registered.
        let mapped = unsafe { cu_get!(cuMemHostGetDevicePointer_v2(page as *mut _, 0)) }?;
        mapping.address = mapped + (mapping.uar.doorbell() - page);
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (Some(gpu), uar) = (self.gpu, self.uar.clone()) else { return };
        retire::later(gpu, move || {
            let (mut pages, page) = (PAGES.lock(), page_of(&uar));
            match pages.remove(&page) {
                Some(users @ 2..) => drop(pages.insert(page, users - 1)),
                // SAFETY: it was registered, and no kernel is left to use it.
                _ => unsafe { cu!(cuMemHostUnregister(page as *mut _)) }?,
            }
            Ok(())
        });
    }
}

/// A doorbell that the CPU rings for a kernel.
pub(super) struct Assisted {
    /// The address of the word in which the kernel says how many requests it has submitted.
    pub(super) asked: u64,
    /// The address of the doorbell record.
    pub(super) record: u64,
    pub(super) uar: Arc<Uar>,
    pub(super) pair: u32,
    pub(super) rung: AtomicU64,
}

impl Assisted {
    /// Returns whether kernels have submitted requests since the doorbell was last rung.
    ///
    /// # Safety
    /// The memory at `asked` and `record` is still allocated.
    pub(super) unsafe fn is_asked(&self) -> bool {
        // SAFETY: the caller guarantees that the word at `asked` is still allocated.
        let asked = unsafe { AtomicU64::from_ptr(self.asked as *mut u64) };
        asked.load(Ordering::Relaxed) != self.rung.load(Ordering::Relaxed)
    }

    /// Rings the doorbell if kernels have submitted new requests, and returns whether it did.
    ///
    /// # Safety
    /// The memory at `asked` and `record` is still allocated.
    pub(super) unsafe fn serve(&self) -> bool {
        // SAFETY: the caller guarantees that both words are still allocated. The load acquires the fence in the
        // device's `ring`.
        let (asked, record) = unsafe {
            let record = AtomicU32::from_ptr((self.record + mlx5::SEND_RECORD) as *mut u32);
            (AtomicU64::from_ptr(self.asked as *mut u64).load(Ordering::Acquire), record)
        };
        if self.rung.load(Ordering::Relaxed) == asked {
            return false;
        }
        self.rung.store(asked, Ordering::Relaxed);
        record.store(mlx5::record(asked), Ordering::Release);
        device_fence();
        // SAFETY: the UAR is mapped, and its doorbell takes one aligned store.
        unsafe {
            (self.uar.doorbell() as *mut u64).write_volatile(mlx5::doorbell(self.pair, asked))
        };
        // The page may be write-combining, where the store would otherwise linger.
        device_fence();
        true
    }
}
