//! Devcomms, and the kernels that run on them.

use std::ffi::{c_char, c_int, c_void};

use warpwire::{DevComm, Grid, Requirements, Result};
use warpwire_bootstrap::error;
use warpwire_capi_common::handles::Handles;
use warpwire_capi_common::memory::buffer;
use warpwire_capi_common::pointers::{Out, slice, text};
use warpwire_runtime::library::{Argument, LoadedKernel, load};

use crate::comm::{COMMS, warpwire_comm_t};
use crate::status::{enter, warpwire_status_t};
use crate::stream::{self, warpwire_stream_t};
use crate::window::{self, warpwire_window_t};

pub(crate) static DEVCOMMS: Handles<warpwire_devcomm_t> = Handles::new("devcomm");
static KERNELS: Handles<warpwire_kernel_t> = Handles::new("kernel");

/// The contexts, signals, counters and barriers that kernels use, like ncclDevComm.
pub struct warpwire_devcomm_t {
    pub(crate) devcomm: DevComm,
}

/// A kernel of a crate that was built as a cdylib.
pub struct warpwire_kernel_t {
    kernel: LoadedKernel,
}

/// What a devcomm must provide, like ncclDevCommRequirements. It has at least one context.
#[repr(C)]
pub struct warpwire_requirements_t {
    pub contexts: usize,
    pub signals: usize,
    pub counters: usize,
    pub barriers: usize,
    /// Not zero if kernels make remote atomics.
    pub remote_atomics: c_int,
}

/// The size of a launch.
#[repr(C)]
pub struct warpwire_grid_t {
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

/// A kernel's argument. Set `bytes`, and one of `value`, `memory` and `window`.
#[repr(C)]
pub struct warpwire_argument_t {
    pub bytes: usize,
    /// Plain data on the host, which is copied.
    pub value: *const c_void,
    /// Device memory, for a Span.
    pub memory: *mut c_void,
    /// The window's bytes from `offset`, for a View or a Span.
    pub window: *mut warpwire_window_t,
    pub offset: usize,
}

/// Collective: creates a devcomm, like ncclDevCommCreate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_devcomm_create(
    comm: *mut warpwire_comm_t,
    requirements: warpwire_requirements_t,
    devcomm: *mut *mut warpwire_devcomm_t,
) -> warpwire_status_t {
    enter(|| {
        let (
            out,
            warpwire_requirements_t { contexts, signals, counters, barriers, remote_atomics },
        ) = (Out::new("devcomm", devcomm)?, requirements);
        let wanted = Requirements::new()
            .contexts(contexts.max(1))
            .signals(signals)
            .counters(counters)
            .barriers(barriers);
        let wanted = if remote_atomics != 0 { wanted.remote_atomics() } else { wanted };
        out.set(
            DEVCOMMS.insert(warpwire_devcomm_t { devcomm: COMMS.get(comm)?.comm.devcomm(wanted)? }),
        );
        Ok(())
    })
}

/// Ends the handle, like ncclDevCommDestroy. The launches in flight go on.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_devcomm_destroy(devcomm: *mut warpwire_devcomm_t) -> warpwire_status_t {
    enter(|| DEVCOMMS.remove(devcomm).map(drop))
}

/// Returns the fault that has poisoned the devcomm, if any, without waiting.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_devcomm_check(devcomm: *mut warpwire_devcomm_t) -> warpwire_status_t {
    enter(|| DEVCOMMS.get(devcomm)?.devcomm.check())
}

/// Ends the waits of this devcomm's kernels, here and on the peers, with an error that gives `reason`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_devcomm_abort(
    devcomm: *mut warpwire_devcomm_t,
    reason: *const c_char,
) -> warpwire_status_t {
    enter(|| {
        DEVCOMMS.get(devcomm)?.devcomm.abort(text("reason", reason)?);
        Ok(())
    })
}

/// Loads the library at `path`, and gives its kernel called `name`, like cuModuleLoad and cuModuleGetFunction. The
/// library and the handle last as long as the process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_kernel_load(
    comm: *mut warpwire_comm_t,
    path: *const c_char,
    name: *const c_char,
    kernel: *mut *mut warpwire_kernel_t,
) -> warpwire_status_t {
    enter(|| {
        let (out, path, name) =
            (Out::new("kernel", kernel)?, text("path", path)?, text("name", name)?);
        let all = load(&COMMS.get(comm)?.comm, path.as_ref())?;
        let names = Vec::from_iter(all.iter().map(|one| one.kernel.name));
        let mut named = all.into_iter().filter(|one| one.kernel.name == name);
        let kernel = named.next().filter(|_| named.next().is_none());
        let kernel = kernel.ok_or_else(|| {
            error!(Invalid, "{path} must have one kernel `{name}`, and has {}", names.join(", "))
        })?;
        out.set(KERNELS.insert(warpwire_kernel_t { kernel }));
        Ok(())
    })
}

/// Enqueues a kernel, like nvshmemx_collective_launch. The arguments are those after its block and its devcomm. A
/// grid that could not be resident at once is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_devcomm_launch(
    devcomm: *mut warpwire_devcomm_t,
    stream: *mut warpwire_stream_t,
    kernel: *mut warpwire_kernel_t,
    grid: warpwire_grid_t,
    arguments: *const warpwire_argument_t,
    count: usize,
) -> warpwire_status_t {
    enter(|| {
        let devcomm = &DEVCOMMS.get(devcomm)?.devcomm;
        let bind = |&warpwire_argument_t { bytes, value, memory, window, offset }| match (
            value.is_null(),
            memory.is_null(),
            window.is_null(),
        ) {
            (false, true, true) => {
                Ok(Argument::Bytes(slice("value", value.cast(), bytes)?.to_vec()))
            }
            (true, _, true) => {
                buffer(devcomm.comm(), "memory", memory, bytes).map(Argument::Buffer)
            }
            (true, true, false) => window::part(window, offset, bytes).map(Argument::Window),
            _ => Err(error!(
                Invalid,
                "an argument has more than one of `value`, `memory` and `window`"
            )),
        };
        let arguments =
            slice("arguments", arguments, count)?.iter().map(bind).collect::<Result<Vec<_>>>()?;
        let (call, warpwire_grid_t { blocks, threads, shared_bytes }) =
            (KERNELS.get(kernel)?.kernel.call(&arguments)?, grid);
        stream::on(stream, |stream| {
            devcomm.launch(stream, Grid::new(blocks, threads).shared_bytes(shared_bytes), call)
        })
    })
}
