//! How errors and texts reach C.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use warpwire::{ErrorKind, Result};
use warpwire_capi_common::boundary::{c_string, catch};

/// What a call returns.
#[repr(C)]
pub enum warpwire_status_t {
    WARPWIRE_OK,
    /// An argument, a handle or a setting is wrong, or past a limit.
    WARPWIRE_INVALID,
    /// The ranks made different collective calls, or gave different arguments.
    WARPWIRE_MISMATCH,
    /// A kernel's wait or a collective call passed its deadline.
    WARPWIRE_TIMEOUT,
    /// Another rank failed first, or has left.
    WARPWIRE_PEER_FAILED,
    /// This rank aborted.
    WARPWIRE_ABORTED,
    /// A kernel faulted, or warpwire itself has a bug.
    WARPWIRE_FAULT,
    /// This machine or this build lacks what was asked for.
    WARPWIRE_UNAVAILABLE,
    /// The operating system, the NIC or the CUDA driver refused.
    WARPWIRE_SYSTEM,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static LAST_TEXT: RefCell<CString> = RefCell::default();
}

pub(crate) fn enter(body: impl FnOnce() -> Result<()>) -> warpwire_status_t {
    use warpwire_status_t::*;
    let Err(error) = catch(body) else { return WARPWIRE_OK };
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&error.to_string())));
    match error.kind() {
        ErrorKind::Invalid => WARPWIRE_INVALID,
        ErrorKind::Mismatch => WARPWIRE_MISMATCH,
        ErrorKind::Timeout => WARPWIRE_TIMEOUT,
        ErrorKind::PeerFailed => WARPWIRE_PEER_FAILED,
        ErrorKind::Aborted => WARPWIRE_ABORTED,
        ErrorKind::Unavailable => WARPWIRE_UNAVAILABLE,
        ErrorKind::System => WARPWIRE_SYSTEM,
        _ => WARPWIRE_FAULT,
    }
}

/// Returns `text` for C, which can use it until this thread's next call that returns one.
pub(crate) fn lend_text(text: &str) -> *const c_char {
    LAST_TEXT.set(c_string(text));
    LAST_TEXT.with_borrow(|last| last.as_ptr())
}

/// Returns the cause of this thread's last error, like ncclGetLastError. It lasts until the thread's next error.
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Returns the library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn warpwire_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
