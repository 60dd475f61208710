//! What the verbs transport and GDAKI have in common: an open NIC, and memory registered with it.

mod choice;
mod device;
pub mod devx;
mod memory;
mod nic;

use std::io;
use std::ptr::NonNull;

pub use choice::{Choice, NicFilter};
pub use memory::{Keys, MemoryRegion, Ordering, Source};
pub use nic::{Address, Nic, Tuning};

/// The result of a call that gives null and sets `errno` when it fails.
pub(crate) fn made<T>(call: &str, object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| failed(call, io::Error::last_os_error()))
}

/// The result of a call that returns an error number, or else -1 and sets `errno`.
pub(crate) fn done(call: &str, status: i32) -> io::Result<()> {
    match status {
        0 => Ok(()),
        ..0 => Err(failed(call, io::Error::last_os_error())),
        _ => Err(failed(call, io::Error::from_raw_os_error(status))),
    }
}

fn failed(call: &str, cause: io::Error) -> io::Error {
    let why = crate::softnic::last_refusal().map(|why| format!(": {why}")).unwrap_or_default();
    io::Error::new(cause.kind(), format!("{call} failed: {cause}{why}"))
}
