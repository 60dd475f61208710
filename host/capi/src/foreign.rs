//! Kernels in CUDA C++, which the program launches itself.

use std::ffi::{c_char, c_void};

use warpwire::Grid;
use warpwire_bootstrap::ensure;
use warpwire_capi_common::pointers::{give, text};
use warpwire_runtime::foreign::{self, Launch};

use crate::devcomm::{DEVCOMMS, warpwire_devcomm_t, warpwire_grid_t};
use crate::status::{enter, warpwire_status_t};
use crate::stream::{self, warpwire_stream_t};
use crate::window::{self, warpwire_window_t};

/// Fills in the warpwire_device_comm_t at `out`, for warpwire.cuh's `get`. `version` is WARPWIRE_DEVICE_VERSION. From
/// now on, a kernel that fails on the devcomm blocks its stream, as with warpwire_stream_wrap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_devcomm_export(
    devcomm: *mut warpwire_devcomm_t,
    version: u32,
    out: *mut c_void,
) -> warpwire_status_t {
    enter(|| {
        foreign::check_version(version)?;
        give("out", out.cast(), foreign::export(&DEVCOMMS.get(devcomm)?.devcomm))
    })
}

/// Fills in the warpwire_device_view_t at `out`, likewise.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_window_export(
    window: *mut warpwire_window_t,
    version: u32,
    out: *mut c_void,
) -> warpwire_status_t {
    enter(|| {
        foreign::check_version(version)?;
        give("out", out.cast(), foreign::view(&window::whole(window)?))
    })
}

/// Prepares the launch of a CUfunction that you make next on `stream`. It refuses a grid that could not be resident at
/// once, a poisoned devcomm, and device functions of another version. It also wakes the proxy, and has
/// warpwire_stream_synchronize return the kernel's fault.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warpwire_devcomm_admit(
    devcomm: *mut warpwire_devcomm_t,
    stream: *mut warpwire_stream_t,
    name: *const c_char,
    function: *mut c_void,
    grid: warpwire_grid_t,
) -> warpwire_status_t {
    enter(|| {
        let (devcomm, name) = (&DEVCOMMS.get(devcomm)?.devcomm, text("name", name)?);
        ensure!(!function.is_null(), "kernel `{name}` has no function for this GPU");
        let grid = Grid::new(grid.blocks, grid.threads).shared_bytes(grid.shared_bytes);
        let launch = Launch { name, function, grid, waits: true, windows: &[] };
        stream::on(stream, |stream| foreign::admit(devcomm, stream, &launch))
    })
}
