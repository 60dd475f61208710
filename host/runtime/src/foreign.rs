//! *Foreign* kernels: those in Triton and CUDA C++, which another runtime launches.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

pub use warpwire_abi::VERSION;
use warpwire_abi::VERSION_SYMBOL;
use warpwire_abi::foreign::Shape;
pub use warpwire_abi::foreign::{ForeignComm, ForeignView};
use warpwire_bootstrap::{Result, ensure, error};
use warpwire_simt::Routes;

use crate::communicator::Communicator;
use crate::cuda::{Gpu, cu, cu_get, sys};
use crate::devcomm::DevComm;
use crate::memory::{Buffer, Memory};
use crate::queue::Grid;
use crate::stream::Stream;
use crate::window::Window;

/// The registers that the C functions may use. With these, a block can still have 1,024 threads.
pub const FUNCTION_REGISTERS: usize = 64;

/// A launch that the caller is about to make.
pub struct Launch<'a> {
    /// The kernel's name.
    pub name: &'a str,
    /// Its `CUfunction`.
    pub function: *mut c_void,
    /// Its grid, with all dimensions multiplied.
    pub grid: Grid,
    /// Whether a block waits for another block or rank.
    pub waits: bool,
    /// The windows that it is given.
    pub windows: &'a [Window<u8>],
}

/// Refuses code that was compiled with the headers of another version.
pub fn check_version(version: u32) -> Result<()> {
    ensure!(
        version == VERSION,
        "the program was compiled with version {version} of warpwire's device headers, and this library has \
         version {VERSION}; compile it again"
    );
    Ok(())
}

/// Returns what a kernel gets for `devcomm`.
pub fn handle(devcomm: &DevComm) -> ForeignComm {
    let routes = match devcomm.resources.routes {
        Routes::Direct => 0,
        Routes::Proxy => Shape::NETWORK,
        Routes::Gdaki => Shape::NETWORK | Shape::GDAKI,
    };
    ForeignComm::of(&devcomm.resources.header, routes)
}

/// Returns the [`handle`] for launches that warpwire may never see. From now on, a kernel that fails blocks its
/// stream, as with [`Stream::from_raw`].
pub fn export(devcomm: &DevComm) -> ForeignComm {
    let resources = &devcomm.resources;
    if resources.holds && devcomm.comm.gpu().is_some() {
        resources.status.arm_hold();
        resources.status.note_callers_capture();
    }
    devcomm.comm.0.control.link.void_ledger();
    handle(devcomm)
}

/// Returns what a kernel gets for `window`.
pub fn view(window: &Window<u8>) -> ForeignView {
    let (registration, bytes) = (&window.registration, window.bytes());
    ForeignView {
        table: registration.tables()[0],
        start: bytes.start as u64,
        local: registration.memory.own.address + bytes.start as u64,
        len: bytes.len() as u64,
        common: registration.common.saturating_sub(bytes.start).min(bytes.len()) as u64,
    }
}

/// Returns the address here of each rank's part of the whole window, or zero where that is not mapped.
pub fn addresses(window: &Window<u8>) -> Vec<u64> {
    window.registration.memory.table()
}

/// Returns the ranks whose windows are mapped here, in order.
pub fn direct_team(comm: &Communicator) -> &[usize] {
    &comm.0.topology.direct
}

/// Returns a copy of `words` in device memory. It uses none of the caller's streams.
pub fn constant(comm: &Communicator, words: &[u64]) -> Result<Buffer<u64>> {
    let memory = Arc::new(Memory::private(comm.0.device, size_of_val(words))?);
    memory.initialise(bytemuck::cast_slice(words))?;
    Ok(Buffer::whole(memory, words.len()))
}

/// Returns whether kernels write a NIC's queues themselves.
pub fn is_gdaki(comm: &Communicator) -> bool {
    comm.0.routes() == Routes::Gdaki
}

/// Waits for every kernel of the process on the rank's GPU, since launches that warpwire has not seen can be on any
/// stream.
pub fn await_kernels(comm: &Communicator) -> Result<()> {
    // SAFETY: the context is current.
    let wait =
        |gpu: &'static Gpu| gpu.enter().and_then(|_current| unsafe { cu!(cuCtxSynchronize()) });
    comm.0.device.gpu().map_or(Ok(()), wait)
}

fn gpu_of(comm: &Communicator) -> Result<&'static Gpu> {
    comm.0.device.gpu().ok_or_else(|| {
        error!(
            Unavailable,
            "kernels in Triton and CUDA C++ need a GPU, and this rank runs on the emulator"
        )
    })
}

/// Does all that [`DevComm::launch`] does, but for the launch itself, which the caller makes next on `stream`.
///
/// # Errors
/// Those of [`DevComm::launch`], and `Invalid` if the kernel was linked with the functions of another version.
///
/// # Safety
/// The function belongs to the primary context of the rank's GPU.
pub unsafe fn admit(devcomm: &DevComm, stream: &Stream, launch: &Launch<'_>) -> Result<()> {
    let Launch { name, function, grid, waits, windows } = *launch;
    let gpu = gpu_of(&devcomm.comm)?;
    devcomm.check()?;
    devcomm.check_stream(name, stream)?;
    windows.iter().try_for_each(|window| devcomm.check_window(name, &window.registration))?;
    // SAFETY: the caller guarantees the function.
    unsafe {
        check_linked_version(gpu, name, function.cast())?;
        if waits && grid.blocks > devcomm.comm.sms() {
            devcomm.check_resident(name, grid, devcomm.resident_on(gpu, function.cast(), grid)?)?;
        }
    }
    stream.admit(devcomm, windows)
}

/// Only the names of a module's variables are compared, since reading one would wait for the GPU.
///
/// # Safety
/// `function` belongs to the primary context of `gpu`.
unsafe fn check_linked_version(
    gpu: &'static Gpu,
    name: &str,
    function: sys::CUfunction,
) -> Result<()> {
    let _current = gpu.enter_to_enqueue()?;
    let ours = CString::new(format!("warpwire{VERSION}_version")).expect("it has no zero byte");
    // SAFETY: the caller guarantees the function, and its context is current.
    let is_foreign_version = unsafe {
        let module = cu_get!(cuFuncGetModule(function))?;
        let has = |symbol: &std::ffi::CStr| {
            cu!(cuModuleGetGlobal_v2(null_mut(), &mut 0, module, symbol.as_ptr())).is_ok()
        };
        !has(&ours) && has(VERSION_SYMBOL)
    };
    ensure!(
        !is_foreign_version,
        "kernel `{name}` was linked with the device functions of another version of warpwire; compile it again"
    );
    Ok(())
}

/// Links a relocatable cubin with the PTX of the C functions, for the rank's GPU, and returns the cubin.
///
/// # Errors
/// `Invalid`, with the linker's messages, if that fails.
pub fn link(comm: &Communicator, cubin: &[u8], functions: CString) -> Result<Vec<u8>> {
    use sys::CUjit_option::*;
    use sys::CUjitInputType::*;
    let _current = gpu_of(comm)?.enter()?;
    let mut log = vec![0_u8; 16 << 10];
    let mut keys =
        [CU_JIT_MAX_REGISTERS, CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values =
        [FUNCTION_REGISTERS as *mut c_void, log.as_mut_ptr().cast(), log.len() as *mut c_void];
    // SAFETY: the options and the log outlive the linker, which only reads its inputs, and owns its output.
    let linked = unsafe {
        let mut state = null_mut();
        cu!(cuLinkCreate_v2(3, keys.as_mut_ptr(), values.as_mut_ptr(), &raw mut state))?;
        let add = |kind, code: &[u8]| {
            let (start, name) = (code.as_ptr().cast_mut().cast(), c"warpwire".as_ptr());
            cu!(cuLinkAddData_v2(state, kind, start, code.len(), name, 0, null_mut(), null_mut()))
        };
        let (mut start, mut bytes) = (null_mut(), 0);
        let linked = add(CU_JIT_INPUT_CUBIN, cubin)
            .and_then(|()| add(CU_JIT_INPUT_PTX, functions.as_bytes_with_nul()))
            .and_then(|()| cu!(cuLinkComplete(state, &raw mut start, &raw mut bytes)))
            .map(|()| std::slice::from_raw_parts(start.cast::<u8>(), bytes).to_vec());
        cu!(cuLinkDestroy(state))?;
        linked
    };
    linked.map_err(|cause| {
        let log = String::from_utf8_lossy(&log);
        error!(Invalid, "cannot link the kernels: {cause}\n{}", log.trim_end_matches('\0'))
    })
}
