//! Every layout that warpwire's host and device code share.
//!
//! This crate is internal: use `warpwire` and `warpwire-device`. Addresses are plain `u64`s in the
//! address space of the machine that runs the kernel.
#![no_std]

mod comm;
mod fault;

pub use comm::{BarrierSlot, CommHeader, Layout, Members, NOT_MAPPED};
pub use fault::{Details, FaultKind, FaultRecord, NO_PEER, Status, Text};

/// The version of these layouts and of the wire protocol, checked at module load and at connect.
pub const VERSION: u32 = 1;

/// The global variable in which each PTX module states its [`VERSION`].
pub const VERSION_SYMBOL: &core::ffi::CStr = c"warpwire_abi_version";
