//! The CUDA driver, opened at run time.

mod capture;
mod cubins;
mod current;
mod driver;
mod event;
mod gpu;
mod images;
mod loader;
mod module;
pub(crate) mod mps;
mod nvml;
pub(crate) mod reach;
pub(crate) mod retire;
pub(crate) mod streams;

pub(crate) use capture::{Capture, Node};
pub(crate) use cudarc::driver::sys;
pub(crate) use event::Event;
pub(crate) use gpu::{Gpu, current_ordinal};
pub use gpu::{GpuInfo, gpus};
pub(crate) use module::Function;
use warpwire_bootstrap::{ErrorCode, Result, error, with_code};

/// Calls the driver, and names the call in its error. It needs an `unsafe` block around it.
macro_rules! cu {
    ($function:ident($($arg:expr),* $(,)?)) => {
        $crate::cuda::check(stringify!($function), $crate::cuda::sys::$function($($arg),*))
    };
}

/// Like [`cu!`], for a call whose first parameter is its result.
macro_rules! cu_get {
    ($function:ident($($arg:expr),* $(,)?)) => {{
        let mut out = std::mem::MaybeUninit::zeroed();
        $crate::cuda::cu!($function(out.as_mut_ptr(), $($arg),*)).map(|()| out.assume_init())
    }};
}
pub(crate) use {cu, cu_get};

pub(crate) fn check(call: &str, result: sys::CUresult) -> Result<()> {
    match result {
        sys::CUresult::CUDA_SUCCESS => Ok(()),
        failure => {
            let error = error!(System, "{call} failed with {}", name_of(failure));
            Err(with_code(error, ErrorCode::Cuda(failure as u32)))
        }
    }
}

/// Turns the result of `cuStreamQuery` or `cuEventQuery` into whether the work is done.
pub(crate) fn is_done(call: &str, state: sys::CUresult) -> Result<bool> {
    match state {
        sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        state => check(call, state).map(|()| true),
    }
}

/// Asks the driver for an error's name, since the driver has codes that are newer than the bindings.
fn name_of(failure: sys::CUresult) -> String {
    let mut name = std::ptr::null();
    // SAFETY: the name is a static string, or stays null.
    unsafe {
        sys::cuGetErrorName(failure, &raw mut name);
        match name.is_null() {
            true => format!("error {}", failure as u32),
            false => std::ffi::CStr::from_ptr(name).to_string_lossy().into_owned(),
        }
    }
}

/// A driver object, which any thread may use.
pub(crate) struct Handle<T>(pub(crate) *mut T);

impl<T> PartialEq for Handle<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

// SAFETY: the driver's API is thread-safe but for graphs, which we lock. We never look behind the pointer.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}
