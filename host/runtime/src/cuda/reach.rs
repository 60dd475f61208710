//! What one GPU can do in another's memory. CUDA says so only of the GPUs that the process sees, and NVML of all.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::LazyLock;

use libloading::Library;

use super::{GpuInfo, cu_get, gpus, sys};

/// Returns why `gpu` cannot map the memory of the GPU `uuid` and use atomics on it, or `None` if it can.
pub(crate) fn obstacle(gpu: &GpuInfo, uuid: [u8; 16]) -> Option<&'static str> {
    static NVML: LazyLock<Option<Nvml>> = LazyLock::new(Nvml::load);
    if uuid == gpu.uuid {
        return None;
    }
    judge(match gpus().unwrap_or_default().iter().find(|other| other.uuid == uuid) {
        Some(other) => Some(by_cuda(gpu, other)),
        None => NVML.as_ref().and_then(|nvml| nvml.link(gpu.uuid, uuid)),
    })
}

struct Link {
    access: bool,
    atomics: bool,
}

fn judge(link: Option<Link>) -> Option<&'static str> {
    match link {
        None => Some(
            "not even NVML shows their processes each other's GPUs; give every rank all of the job's GPUs, as srun's \
             --gpus-per-node does, and its local rank picks one",
        ),
        Some(Link { access: false, .. }) => Some("their GPUs have no peer access"),
        Some(Link { atomics: false, .. }) => {
            Some("the link between their GPUs has no native atomics, which NVLink has")
        }
        Some(_) => None,
    }
}

fn by_cuda(gpu: &GpuInfo, other: &GpuInfo) -> Link {
    use sys::CUdevice_P2PAttribute::*;
    let has = |what| {
        // SAFETY: both handles came from `cuDeviceGet`.
        let value = unsafe { cu_get!(cuDeviceGetP2PAttribute(what, gpu.handle, other.handle)) };
        value.is_ok_and(|value| value != 0)
    };
    Link {
        access: has(CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED),
        atomics: has(CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED),
    }
}

type Device = *mut c_void;

/// Each returns 0 for success.
struct Nvml {
    find: unsafe extern "C" fn(*const c_char, *mut Device) -> c_int,
    status: unsafe extern "C" fn(Device, Device, c_int, *mut c_int) -> c_int,
}

/// Of `nvmlGpuP2PCapsIndex_t`. A status of 0 means that the link has it.
const READ: c_int = 0;
const WRITE: c_int = 1;
const ATOMICS: c_int = 3;

impl Nvml {
    fn load() -> Option<Self> {
        // SAFETY: the library comes with the driver, the types are those of nvml.h, and it is never unloaded.
        unsafe {
            let library = Box::leak(Box::new(Library::new("libnvidia-ml.so.1").ok()?));
            let start = library.get::<unsafe extern "C" fn() -> c_int>("nvmlInit_v2").ok()?;
            let find = *library.get("nvmlDeviceGetHandleByUUID").ok()?;
            let status = *library.get("nvmlDeviceGetP2PStatus").ok()?;
            (start() == 0).then_some(Self { find, status })
        }
    }

    fn link(&self, from: [u8; 16], to: [u8; 16]) -> Option<Link> {
        let (from, to) = (self.device(from)?, self.device(to)?);
        let has = |what| {
            let mut status = -1;
            // SAFETY: both handles came from NVML.
            unsafe { (self.status)(from, to, what, &raw mut status) == 0 && status == 0 }
        };
        Some(Link { access: has(READ) && has(WRITE), atomics: has(ATOMICS) })
    }

    fn device(&self, uuid: [u8; 16]) -> Option<Device> {
        let hex = format!("{:032x}", u128::from_be_bytes(uuid));
        let name =
            ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
        let (name, mut device) = (CString::new(name).ok()?, std::ptr::null_mut());
        // SAFETY: the name ends in NUL.
        (unsafe { (self.find)(name.as_ptr(), &raw mut device) } == 0).then_some(device)
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    /// GPUs 0 and 1 have NVLink, and 2 is on their PCIe switch. 3 is on another socket, and 4 is kept from the process.
    const STATUS: [[c_int; 4]; 4] = [[0; 4], [0; 4], [0, 0, 5, 5], [3, 3, 5, 5]];

    unsafe extern "C" fn find(name: *const c_char, device: *mut Device) -> c_int {
        // SAFETY: as for NVML's.
        let name = unsafe { CStr::from_ptr(name) }.to_str().unwrap();
        let index =
            name.strip_prefix("GPU-00010203-0405-0607-0809-0a0b0c0d0e").unwrap().parse().unwrap();
        // SAFETY: as above.
        unsafe { device.write(std::ptr::without_provenance_mut(index)) };
        c_int::from(index >= STATUS.len())
    }

    unsafe extern "C" fn status(
        from: Device,
        to: Device,
        what: c_int,
        status: *mut c_int,
    ) -> c_int {
        // SAFETY: as for NVML's.
        unsafe { status.write(STATUS[from.addr().max(to.addr())][what as usize]) };
        0
    }

    #[test]
    fn a_gpu_that_cuda_does_not_show_is_judged_by_nvml() {
        let uuid = |gpu: u8| std::array::from_fn(|at| if at == 15 { gpu } else { at as u8 });
        let obstacle = |gpu| judge(Nvml { find, status }.link(uuid(0), uuid(gpu)));
        assert_eq!(obstacle(1), None);
        for (gpu, words) in
            [(2, "no native atomics"), (3, "no peer access"), (4, "--gpus-per-node")]
        {
            assert!(obstacle(gpu).is_some_and(|why| why.contains(words)), "GPU {gpu}");
        }
    }
}
