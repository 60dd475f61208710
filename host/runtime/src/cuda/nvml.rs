//! NVML, opened at run time. It knows the GPUs that CUDA hides, and the NVLink fabric.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::LazyLock;

use libloading::Library;

use super::reach::{Clique, Link};

pub(super) static NVML: LazyLock<Option<Nvml>> = LazyLock::new(Nvml::load);

type Device = *mut c_void;

/// Each returns 0 for success.
pub(super) struct Nvml {
    find: unsafe extern "C" fn(*const c_char, *mut Device) -> c_int,
    status: unsafe extern "C" fn(Device, Device, c_int, *mut c_int) -> c_int,
    /// Drivers before 550 lack it.
    fabric: Option<unsafe extern "C" fn(Device, *mut FabricInfo) -> c_int>,
}

/// `nvmlGpuFabricInfo_v2_t`.
#[repr(C)]
#[derive(Default)]
struct FabricInfo {
    version: u32,
    cluster: [u8; 16],
    status: c_int,
    clique: u32,
    state: u8,
    health: u32,
}

const FABRIC_INFO_V2: u32 = size_of::<FabricInfo>() as u32 | 2 << 24;
/// The GPU has joined its fabric.
const COMPLETED: u8 = 3;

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
            let fabric = library.get("nvmlDeviceGetGpuFabricInfoV").ok().map(|symbol| *symbol);
            (start() == 0).then_some(Self { find, status, fabric })
        }
    }

    /// An HGX has a fabric too, whose cluster is all zeroes.
    pub(super) fn clique(&self, gpu: [u8; 16]) -> Option<Clique> {
        let (ask, device) = (self.fabric?, self.device(gpu)?);
        let mut info = FabricInfo { version: FABRIC_INFO_V2, ..FabricInfo::default() };
        // SAFETY: the handle came from NVML, and the struct is of that version.
        let is_known = unsafe { ask(device, &raw mut info) } == 0;
        let clique = Clique { domain: u128::from_be_bytes(info.cluster), id: info.clique };
        (is_known && info.state == COMPLETED && info.status == 0 && clique.domain != 0)
            .then_some(clique)
    }

    pub(super) fn link(&self, from: [u8; 16], to: [u8; 16]) -> Option<Link> {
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
    use crate::cuda::reach::judge;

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

    /// GPU 0 is in a domain, 1 in an HGX, and 2 has yet to join.
    unsafe extern "C" fn fabric(device: Device, info: *mut FabricInfo) -> c_int {
        // SAFETY: as for NVML's.
        let info = unsafe { &mut *info };
        assert_eq!(info.version, 0x0200_0024);
        (info.cluster[15], info.clique, info.state) =
            [(9, 7, 3), (0, 0, 3), (9, 7, 2)][device.addr()];
        0
    }

    const MOCK: Nvml = Nvml { find, status, fabric: Some(fabric) };

    fn uuid(gpu: u8) -> [u8; 16] {
        std::array::from_fn(|at| if at == 15 { gpu } else { at as u8 })
    }

    #[test]
    fn only_a_gpu_that_has_joined_a_domain_has_a_clique() {
        assert_eq!(
            [0, 1, 2].map(|gpu| MOCK.clique(uuid(gpu))),
            [Some(Clique { domain: 9, id: 7 }), None, None]
        );
    }

    #[test]
    fn a_gpu_that_cuda_does_not_show_is_judged_by_nvml() {
        let atomics = |gpu| judge(MOCK.link(uuid(0), uuid(gpu)));
        assert_eq!([atomics(1), atomics(2)], [Ok(true), Ok(false)]);
        for (gpu, words) in [(3, "no peer access"), (4, "--gpus-per-node")] {
            assert!(atomics(gpu).is_err_and(|why| why.contains(words)), "GPU {gpu}");
        }
    }
}
