//! Starts the CUDA driver, and tells a machine without a GPU from one whose driver does not work.

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::fmt::Display;
use std::path::Path;

use libloading::Library;
use warpwire_bootstrap::{Error, ErrorCode, Result, error, variables, with_code};

use super::sys::CUresult;

const OLDEST: (u32, u32) = (12, 3);
const NO_DEVICE: u32 = CUresult::CUDA_ERROR_NO_DEVICE as u32;
const STUB: u32 = CUresult::CUDA_ERROR_STUB_LIBRARY as u32;

/// Initialises the driver, and returns its CUDA version. It bypasses the bindings, which panic at a function that an
/// old or damaged driver lacks.
pub(super) fn start() -> Result<(u32, u32)> {
    if variables::foreign("CUDA_VISIBLE_DEVICES").is_some_and(|list| matches!(&*list, "" | "-1")) {
        return Err(absent("CUDA_VISIBLE_DEVICES hides all"));
    }
    // The driver's threads run its code, so it is never unloaded.
    let library: &Library = Box::leak(Box::new(open()?));
    let lacks = |cause| broken(words(&cause));
    let failed = |call: &str, code| {
        with_code(
            broken(format!("{call} failed with {}", name_of(library, code))),
            ErrorCode::Cuda(code),
        )
    };
    // SAFETY: these are the functions' signatures in cuda.h, and the pointers are to live variables.
    let version = unsafe {
        let init = library.get::<unsafe extern "C" fn(c_uint) -> u32>(b"cuInit").map_err(lacks)?;
        match init(0) {
            0 => {}
            NO_DEVICE => return Err(absent("the driver shows none")),
            STUB => return Err(no_driver("the libcuda that was found is the toolkit's stub")),
            code => return Err(failed("cuInit", code)),
        }
        let ask = library.get::<unsafe extern "C" fn(*mut c_int) -> u32>(b"cuDriverGetVersion");
        let mut version = 0;
        match ask.map_err(lacks)?(&raw mut version) {
            0 => version.cast_unsigned(),
            code => return Err(failed("cuDriverGetVersion", code)),
        }
    };
    let (major, minor) = (version / 1000, version % 1000 / 10);
    if (major, minor) < OLDEST {
        let needed = format!("{}.{}", OLDEST.0, OLDEST.1);
        return Err(broken(format!("it has CUDA {major}.{minor}, and {needed} is needed")));
    }
    Ok((major, minor))
}

/// Tries the names in the bindings' order, so that both get the same library.
fn open() -> Result<Library> {
    let mut damage = None;
    for name in ["libcuda.so", "libcuda.so.1"] {
        // SAFETY: the driver's library has no initialiser that could harm its host.
        match unsafe { Library::new(name) }.map_err(|cause| words(&cause)) {
            Ok(library) => return Ok(library),
            // The loader starts with the name of the file that it misses, which may be a dependency.
            Err(cause) if cause.starts_with(&format!("{name}: cannot open")) => {}
            Err(cause) => damage = Some(cause),
        }
    }
    Err(damage
        .map_or_else(|| no_driver("the NVIDIA driver (libcuda.so.1) is not installed"), broken))
}

fn words(cause: &libloading::Error) -> String {
    cause.source().map_or_else(|| cause.to_string(), ToString::to_string)
}

fn name_of(library: &Library, code: u32) -> String {
    let mut name = std::ptr::null();
    // SAFETY: that is the signature in cuda.h. The name is a static string, or stays null.
    unsafe {
        type Ask = unsafe extern "C" fn(u32, *mut *const c_char) -> u32;
        if let Ok(ask) = library.get::<Ask>(b"cuGetErrorName") {
            ask(code, &raw mut name);
        }
        match name.is_null() {
            true => format!("error {code}"),
            false => CStr::from_ptr(name).to_string_lossy().into_owned(),
        }
    }
}

/// A container can be given the GPU's device files without the driver's libraries.
fn no_driver(cause: &str) -> Error {
    match Path::new("/dev/nvidiactl").exists() {
        true => broken(format_args!("{cause}, although /dev/nvidiactl exists")),
        false => absent(cause),
    }
}

pub(super) fn absent(cause: &str) -> Error {
    error!(Unavailable, "there is no usable CUDA GPU: {cause}")
}

pub(super) fn broken(cause: impl Display) -> Error {
    error!(
        System,
        "the NVIDIA driver cannot be used: {cause}. Repair or update it, or set WARPWIRE_DEVICE=cpu \
         to run on the emulator"
    )
}
