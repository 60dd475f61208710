//! How a call enters the library, and how its error leaves.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use parking_lot::Mutex;
use warpwire::{Error, ErrorCode, ErrorKind, Result};
use warpwire_capi_common::boundary::{c_string, catch};

/// Exports each function under its own name, and with a `p` in front for profilers that wrap it.
macro_rules! symbols {
    ($(fn $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        const _: () = {
            unsafe fn body($($arg: $type),*) $(-> $result)? $body

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($arg: $type),*) $(-> $result)? {
                body($($arg),*)
            }

            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn unwrapped($($arg: $type),*) $(-> $result)? {
                body($($arg),*)
            }
        };
    )*};
}

/// Exports functions that return an `ncclResult_t`.
macro_rules! calls {
    ($(fn $name:ident($($arg:ident: $type:ty),* $(,)?) -> Result<$result:ty> $body:block)*) => {$(
        symbols!(
            fn $name($($arg: $type),*) -> $crate::entry::Status {
                $crate::entry::enter(stringify!($name), || -> warpwire::Result<$result> { $body })
            }
        );
    )*};
}

/// `ncclResult_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Status {
    Success,
    UnhandledCudaError,
    SystemError,
    InternalError,
    InvalidArgument,
    InvalidUsage,
    RemoteError,
    InProgress,
    Timeout,
}

impl From<()> for Status {
    fn from((): ()) -> Self {
        Self::Success
    }
}

/// As in NCCL, it is the process's, so that a watchdog's thread can read it.
static LAST_ERROR: Mutex<String> = Mutex::new(String::new());

pub(crate) fn enter<T: Into<Status>>(name: &str, body: impl FnOnce() -> Result<T>) -> Status {
    catch(body).map_or_else(|error| report(name, &error), Into::into)
}

/// Makes `error` the last error, and logs it unless it was that already.
pub(crate) fn report(call: &str, error: &Error) -> Status {
    let text = format!("{call}: {error}");
    if std::mem::replace(&mut *LAST_ERROR.lock(), text.clone()) != text {
        tracing::warn!("{text}");
    }
    match (error.kind(), error.code()) {
        (ErrorKind::Invalid, _) => Status::InvalidArgument,
        (ErrorKind::Mismatch | ErrorKind::Aborted | ErrorKind::Unavailable, _) => {
            Status::InvalidUsage
        }
        (ErrorKind::Timeout, _) => Status::Timeout,
        (ErrorKind::PeerFailed, _) => Status::RemoteError,
        (ErrorKind::System, Some(ErrorCode::Cuda(_))) => Status::UnhandledCudaError,
        (ErrorKind::System, _) => Status::SystemError,
        _ => Status::InternalError,
    }
}

symbols!(
    fn ncclGetLastError(_comm: *mut ()) -> *const c_char {
        thread_local! {
            static SHOWN: RefCell<CString> = RefCell::default();
        }
        let show = |shown: &RefCell<CString>| {
            shown.replace(c_string(&LAST_ERROR.lock()));
            shown.borrow().as_ptr()
        };
        SHOWN.try_with(show).unwrap_or(c"".as_ptr())
    }

    fn ncclGetErrorString(result: c_int) -> *const c_char {
        const TEXTS: [&std::ffi::CStr; 9] = [
            c"no error",
            c"unhandled cuda error (ncclGetLastError has the cause)",
            c"unhandled system error (ncclGetLastError has the cause)",
            c"internal error (ncclGetLastError has the cause)",
            c"invalid argument (ncclGetLastError has the cause)",
            c"invalid usage (ncclGetLastError has the cause)",
            c"remote error: another rank has failed or left (ncclGetLastError names it)",
            c"operation in progress",
            c"timeout (ncclGetLastError names the ranks that are missing)",
        ];
        let known = usize::try_from(result).ok().and_then(|index| TEXTS.get(index));
        known.unwrap_or(&c"unknown result code").as_ptr()
    }
);
