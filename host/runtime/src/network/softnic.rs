//! How the software NIC reaches GPU memory: by asynchronous copies, while kernels spin.
//!
//! Unlike a real NIC, it therefore stalls while the application frees memory or loads a kernel.
//! Copies from a second context would not, but each short write would wait 2 ms for that context's turn.

use std::ops::Range;
use std::time::Duration;

use parking_lot::Mutex;
use warpwire_bootstrap::Result;
use warpwire_softnic as softnic;
use warpwire_softnic::{CopyEngine, Step};
use warpwire_task::clock::Instant;

use crate::cuda::{Gpu, Handle, cu, sys};
use crate::device::Device;
use crate::memory::Memory;

const BOUNCE_BYTES: usize = 1 << 20;
/// No batch of copies takes this long by itself.
const BLOCKED: Duration = Duration::from_secs(1);

/// The copy engine of one GPU. All software NICs of a process share it, since every stream takes a hardware queue.
struct Copier {
    gpu: &'static Gpu,
    stream: Handle<sys::CUstream_st>,
    /// A copy to or from pageable memory could wait for the kernels.
    bounce: Mutex<Memory>,
    /// When the copies under way began.
    began: Mutex<Option<Instant>>,
}

static COPIERS: Mutex<Vec<&'static Copier>> = Mutex::new(Vec::new());

/// Whether the driver has been holding up the copies for this GPU.
pub(crate) fn soft_nic_is_blocked(gpu: &Gpu) -> bool {
    let copier = COPIERS.try_lock().and_then(|all| all.iter().copied().find(|one| one.gpu == gpu));
    copier.and_then(|copier| *copier.began.lock()).is_some_and(|began| began.elapsed() > BLOCKED)
}

/// Lets software NICs register this GPU's memory. Like the GPU, its copier stays for good.
pub(crate) fn attach(gpu: &'static Gpu) -> Result<()> {
    let mut copiers = COPIERS.lock();
    if !copiers.iter().any(|copier| copier.gpu == gpu) {
        let bounce = Mutex::new(Memory::pinned(Device::Cuda(gpu), BOUNCE_BYTES)?);
        let copier = Copier { gpu, stream: gpu.take_stream()?, bounce, began: Mutex::default() };
        let copier: &Copier = Box::leak(Box::new(copier));
        softnic::attach(copier);
        copiers.push(copier);
    }
    Ok(())
}

impl Copier {
    /// # Safety
    /// The GPU's side of each step is mapped, the context is current, and `memory` is the caller's alone.
    unsafe fn copy(&self, memory: &Memory, steps: &[Step], staged: &mut [u8]) -> Result<()> {
        let (bounce, stream) = (memory.address as *mut u8, self.stream.0);
        // Waits for the copies, and takes what they fetched out of the bounce buffer.
        let finish = |fetched: &mut Vec<(usize, Range<usize>)>, staged: &mut [u8]| {
            // SAFETY: the stream is never destroyed, and once it is idle the buffer is ours.
            unsafe {
                cu!(cuStreamSynchronize(stream))?;
                for (offset, range) in fetched.drain(..) {
                    bounce.add(offset).copy_to(staged[range.clone()].as_mut_ptr(), range.len());
                }
            }
            Result::Ok(())
        };
        let (mut used, mut fetched) = (0, Vec::new());
        for step in steps {
            for start in step.staged.clone().step_by(BOUNCE_BYTES) {
                let range = start..step.staged.end.min(start + BOUNCE_BYTES);
                let (address, bytes) =
                    (step.address + (start - step.staged.start) as u64, range.len());
                if used + bytes > BOUNCE_BYTES {
                    finish(&mut fetched, staged)?;
                    used = 0;
                }
                // SAFETY: this part of the buffer is in no other copy. The stream keeps them in order.
                unsafe {
                    let through = bounce.add(used);
                    if step.to_gpu {
                        through.copy_from(staged[range].as_ptr(), bytes);
                        cu!(cuMemcpyAsync(address, through as u64, bytes, stream))?;
                    } else {
                        fetched.push((used, range));
                        cu!(cuMemcpyAsync(through as u64, address, bytes, stream))?;
                    }
                }
                // So that an aligned word is moved in one piece.
                used = (used + bytes).next_multiple_of(64);
            }
        }
        finish(&mut fetched, staged)
    }
}

impl CopyEngine for Copier {
    fn holds(&self, address: u64) -> bool {
        use sys::CUpointer_attribute::*;
        // A window's host segments are the driver's too, but need none of its copies.
        if softnic::readable(address).is_ok_and(|by_cpu| by_cpu) {
            return false;
        }
        let Ok(_current) = self.gpu.enter() else { return false };
        // SAFETY: both attributes are 32-bit, and the driver checks the address.
        unsafe {
            let attribute = |which| {
                let mut value = 0_u32;
                cu!(cuPointerGetAttribute((&raw mut value).cast(), which, address))
                    .ok()
                    .map(|()| value)
            };
            attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
                == Some(sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32)
                && attribute(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
                    == Some(self.gpu.info.ordinal as u32)
        }
    }

    unsafe fn run(&self, steps: &[Step], staged: &mut [u8]) -> Result<(), String> {
        let _current = self.gpu.enter().map_err(|cause| cause.to_string())?;
        let bounce = self.bounce.lock();
        *self.began.lock() = Some(Instant::now());
        // SAFETY: the caller guarantees that each step's GPU memory is mapped. The context is current, and the bounce
        // buffer is locked.
        let copied = unsafe { self.copy(&bounce, steps, staged) };
        *self.began.lock() = None;
        copied.map_err(|cause| cause.to_string())
    }
}
