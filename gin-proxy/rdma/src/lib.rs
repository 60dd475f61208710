//! What the verbs transport and GDAKI have in common: an open NIC, and memory registered with it.
//!
//! This crate is internal.

mod assignment;
mod choice;
mod device;
pub mod devx;
mod events;
pub mod filter;
mod memory;
mod nic;
mod port;
pub mod sys;

use std::cell::Cell;
use std::io;
use std::ptr::NonNull;

pub use assignment::{Assignment, Gpus};
pub use choice::{Choice, NicFilter, PartitionKey};
pub use memory::{Keys, MemoryRegion, Ordering, Source};
pub use nic::{Address, Nic, Tuning};
pub use port::Port;

thread_local! {
    /// Why this thread's last call failed, if the provider can say more than `errno` does.
    pub static PROVIDERS_REASON: Cell<Option<String>> = const { Cell::new(None) };
}

/// The result of a call that gives null and sets `errno` when it fails.
pub fn made<T>(call: &str, object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| failed(call, io::Error::last_os_error()))
}

/// The result of a call that returns an error number, or else -1 and sets `errno`.
pub fn done(call: &str, status: i32) -> io::Result<()> {
    match status {
        0 => Ok(()),
        ..0 => Err(failed(call, io::Error::last_os_error())),
        _ => Err(failed(call, io::Error::from_raw_os_error(status))),
    }
}

fn failed(call: &str, cause: io::Error) -> io::Error {
    let why = PROVIDERS_REASON.take().map(|why| format!(": {why}")).unwrap_or_default();
    explained(format!("{call} failed: {cause}{why}"), cause)
}

/// An error with a fuller `message` than its `source`, which it keeps, and so its `errno` too.
pub fn explained(message: String, source: io::Error) -> io::Error {
    #[derive(Debug, thiserror::Error)]
    #[error("{message}")]
    struct Explained {
        message: String,
        source: io::Error,
    }
    io::Error::new(source.kind(), Explained { message, source })
}
