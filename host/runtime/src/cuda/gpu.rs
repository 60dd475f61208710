//! The GPUs of this machine.

use std::ffi::CStr;
use std::sync::OnceLock;

use parking_lot::Mutex;
use sys::CUdevice_attribute::*;
use warpwire_bootstrap::{Result, ensure, error, variables, warn_once, with_source};

use super::current::Current;
use super::loader::Loader;
use super::{Handle, cu, cu_get, driver, retire, sys};

/// The properties of a GPU: a part of CUDA's `cudaDeviceProp`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    /// Its CUDA device number in this process.
    pub ordinal: usize,
    /// Its product name.
    pub name: String,
    /// Its compute capability, such as `(9, 0)`.
    pub capability: (u32, u32),
    /// The number of its streaming multiprocessors.
    pub sms: usize,
    /// The size of its memory.
    pub memory_bytes: usize,
    /// Whether this process uses it through MPS. Without MPS, processes on one GPU are time-sliced.
    pub mps: bool,
    /// The CUDA version of its driver, such as `(13, 0)`.
    pub driver: (u32, u32),
    pub(crate) uuid: [u8; 16],
    pub(crate) handle: sys::CUdevice,
    pub(crate) max_shared_bytes: usize,
}

/// Returns the GPUs that this process can see, like `cudaGetDeviceCount` and `cudaGetDeviceProperties`. The list is
/// never empty.
///
/// # Errors
/// [`Unavailable`](warpwire_bootstrap::ErrorKind::Unavailable) if there is no driver or no visible GPU, and
/// [`System`](warpwire_bootstrap::ErrorKind::System) if the driver is too old or does not work.
pub fn gpus() -> Result<&'static [GpuInfo]> {
    static GPUS: OnceLock<Result<Vec<GpuInfo>>> = OnceLock::new();
    let found = GPUS.get_or_init(|| match list(driver::start()?) {
        Ok(gpus) if gpus.is_empty() => Err(driver::absent("the driver shows none")),
        listed => listed.map_err(|cause| with_source(driver::broken(&cause), cause)),
    });
    found.as_deref().map_err(Clone::clone)
}

/// Returns the ordinal of the GPU whose context is current on this thread, or 0 if none is.
pub(crate) fn current_ordinal() -> Result<usize> {
    let all = gpus()?;
    // SAFETY: the driver has started, and the device is asked for only if there is a context.
    let handle = unsafe {
        if cu_get!(cuCtxGetCurrent())?.is_null() {
            return Ok(0);
        }
        cu_get!(cuCtxGetDevice())?
    };
    let found = all.iter().position(|gpu| gpu.handle == handle);
    found
        .ok_or_else(|| error!(System, "the current CUDA context is on an unknown device, {handle}"))
}

fn list(driver: (u32, u32)) -> Result<Vec<GpuInfo>> {
    // SAFETY: the driver has started, and is called with valid pointers.
    unsafe {
        let count = cu_get!(cuDeviceGetCount())?;
        let describe = |ordinal| {
            let handle = cu_get!(cuDeviceGet(ordinal))?;
            let attribute =
                |which| cu_get!(cuDeviceGetAttribute(which, handle)).map(i32::cast_unsigned);
            let mut name = [0; 256];
            cu!(cuDeviceGetName(name.as_mut_ptr(), 255, handle))?;
            Ok(GpuInfo {
                ordinal: ordinal as usize,
                name: CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned(),
                capability: (
                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                ),
                sms: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                memory_bytes: cu_get!(cuDeviceTotalMem_v2(handle))?,
                mps: attribute(CU_DEVICE_ATTRIBUTE_MPS_ENABLED)? != 0,
                driver,
                uuid: bytemuck::cast(cu_get!(cuDeviceGetUuid_v2(handle))?.bytes),
                handle,
                max_shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                    as usize,
            })
        };
        (0..count).map(describe).collect()
    }
}

/// A GPU in use: its primary context and our kernels in it. It stays open until the process ends.
pub(crate) struct Gpu {
    pub(crate) info: GpuInfo,
    context: Handle<sys::CUctx_st>,
    process: warpwire_task::fork::Process,
    pub(super) loader: Loader,
    /// A stream for zeroing and filling new memory, so that set-up never waits behind a kernel.
    service: OnceLock<Handle<sys::CUstream_st>>,
    /// Streams are reused, because each new one may come to share a hardware queue with a rank's.
    spare_streams: Mutex<Vec<Handle<sys::CUstream_st>>>,
}

static OPEN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());

impl std::fmt::Display for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "GPU {} ({})", self.info.ordinal, self.info.name)
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        self.info.ordinal == other.info.ordinal
    }
}

impl Gpu {
    pub(crate) fn open(ordinal: usize) -> Result<&'static Self> {
        let all = gpus()?;
        ensure!(
            ordinal < all.len(),
            "GPU {ordinal} is out of range: this process sees {}",
            all.len()
        );
        let mut open = OPEN.lock();
        if let Some(gpu) = open.iter().find(|gpu| gpu.info.ordinal == ordinal) {
            return Ok(gpu);
        }
        let info = all[ordinal].clone();
        let loader = Loader::new(&info)?;
        // SAFETY: the handle came from `cuDeviceGet`.
        let context = Handle(unsafe { cu_get!(cuDevicePrimaryCtxRetain(info.handle)) }?);
        let gpu = Self {
            info,
            context,
            process: warpwire_task::fork::Process::current(),
            loader,
            service: OnceLock::new(),
            spare_streams: Mutex::default(),
        };
        let gpu: &'static Self = Box::leak(Box::new(gpu));
        let service = gpu.take_stream()?;
        gpu.service.get_or_init(|| service);
        open.push(gpu);
        Ok(gpu)
    }

    pub(crate) fn opened(uuid: [u8; 16]) -> Option<&'static Self> {
        OPEN.lock().iter().copied().find(|gpu| gpu.info.uuid == uuid)
    }

    /// Makes the context current, and lets this thread make any driver call, even while the application captures a
    /// graph.
    pub(crate) fn enter(&self) -> Result<Current> {
        self.enter_to_enqueue()?.despite_captures()
    }

    /// Makes the context current. It is cheaper than `enter`, and enough for the calls that a graph capture allows.
    pub(crate) fn enter_to_enqueue(&self) -> Result<Current> {
        ensure!(
            !self.process.is_ancestor(),
            "this process is a forked child, and CUDA cannot be used here once its parent has"
        );
        // SAFETY: the primary context was retained in `open`, and is never released.
        unsafe { Current::new(self.context) }
    }

    /// Returns how much of the GPU's memory all processes together use.
    pub(crate) fn bytes_in_use(&self) -> Result<usize> {
        let (_current, mut free, mut total) = (self.enter()?, 0, 0);
        // SAFETY: the context is current.
        unsafe { cu!(cuMemGetInfo_v2(&raw mut free, &raw mut total)) }?;
        Ok(total - free)
    }

    /// Fails unless a running kernel sees a NIC's writes in order. A `soft` NIC writes with the driver's copies, so
    /// the driver's GPUDirect attribute does not apply to it.
    pub(crate) fn check_rdma_order(&self, soft: bool) -> Result<()> {
        const FOR_OWNER: i32 =
            sys::CUGPUDirectRDMAWritesOrdering::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER as i32;
        let which = CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING;
        // SAFETY: the handle came from `cuDeviceGet`.
        let ordering = unsafe { cu_get!(cuDeviceGetAttribute(which, self.info.handle)) }?;
        let why = match self.info.capability {
            (..9, _) => "it is older than compute capability 9.0",
            _ if !soft && ordering < FOR_OWNER => "its driver says so",
            _ => return Ok(()),
        };
        Err(error!(Unavailable, "a kernel on this GPU can see a NIC's writes out of order: {why}"))
    }

    /// Returns how many hardware queues the process has. A stream is bound to the least used one at its first launch.
    pub(crate) fn hardware_queues(&self) -> Result<usize> {
        const QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
        let usual: usize = if self.info.mps { 2 } else { 8 };
        Ok(variables::parse(QUEUES, variables::foreign(QUEUES))?.unwrap_or(usual).min(32))
    }

    /// Refuses more ranks than can run at once. `threads` of them are in this process.
    pub(crate) fn check_sharing(&self, ranks: usize, threads: usize, network: bool) -> Result<()> {
        ensure!(
            ranks <= self.info.sms,
            "{ranks} ranks cannot share a GPU with {} SMs",
            self.info.sms
        );
        // Streams that share a hardware queue block each other, and set-up needs a queue too. A progress kernel that
        // shares one is merely delayed, so a process with a single rank needs no check.
        let needed = threads * (1 + usize::from(network)) + 1;
        let queues = self.hardware_queues()?;
        ensure!(
            threads == 1 || needed <= queues,
            "{threads} ranks of one process on one GPU need {needed} hardware queues, and there are {queues}; \
             set CUDA_DEVICE_MAX_CONNECTIONS, up to 32, before the process starts"
        );
        if threads < ranks && !self.info.mps {
            warn_once(
                "processes share a GPU without MPS: they take turns, and each wait costs milliseconds",
            );
        }
        Ok(())
    }

    /// Returns the SMs that each rank gets when `ranks` share the GPU, of which `threads` are in this process.
    pub(crate) fn sms_each(&self, ranks: usize, threads: usize) -> usize {
        // Under MPS, `sms` is already scaled by the percentage, which must not be applied twice.
        let sharing = (ranks as f64 * self.percentage() / 100.0).max(threads as f64);
        (self.info.sms as f64 / sharing) as usize
    }

    /// Returns the number of SMs of the whole GPU, including those that MPS hides from this process.
    pub(crate) fn all_sms(&self) -> usize {
        (self.info.sms as f64 * 100.0 / self.percentage()).ceil() as usize
    }

    /// Returns the percentage of the SMs that MPS shows this process.
    fn percentage(&self) -> f64 {
        let percent = std::env::var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").ok();
        let percent = percent.and_then(|text| text.parse::<f64>().ok()).filter(|_| self.info.mps);
        percent.filter(|percent| (1.0..100.0).contains(percent)).unwrap_or(100.0)
    }

    /// Runs set-up work on the service stream, and waits for it.
    pub(crate) fn serve(&self, work: impl FnOnce(sys::CUstream) -> Result<()>) -> Result<()> {
        let (_current, stream) = (self.enter()?, self.service.wait().0);
        work(stream)?;
        // SAFETY: the stream is never destroyed.
        unsafe { cu!(cuStreamSynchronize(stream)) }
    }

    /// Returns an idle stream that does not synchronise with the legacy default stream.
    pub(crate) fn take_stream(&'static self) -> Result<Handle<sys::CUstream_st>> {
        let _current = self.enter()?;
        let mut spare = self.spare_streams.lock();
        if let Some(idle) = spare.iter().position(|stream| retire::is_idle(*stream)) {
            return Ok(spare.remove(idle));
        }
        // SAFETY: the context is current.
        let stream = Handle(unsafe {
            cu_get!(cuStreamCreate(sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
        }?);
        retire::track(self, stream);
        Ok(stream)
    }

    pub(crate) fn return_stream(&self, stream: Handle<sys::CUstream_st>) {
        self.spare_streams.lock().push(stream);
    }
}
