//! Every layout that warpwire's host and device code share.
//!
//! This crate is internal: use `warpwire` and `warpwire-device`. Addresses are plain `u64`s in the
//! address space of the machine that runs the kernel.
#![no_std]

mod atomic;
mod comm;
mod descriptor;
mod fault;
pub mod foreign;
pub mod gdaki;
mod inspection;
pub mod mlx5;
mod packed;
mod receive_ring;
pub mod ring;

pub use atomic::{AtomicUpdate, Atomics};
pub use comm::{
    BarrierKind, BarrierSlot, Clock, CommHeader, Dimensions, Layout, Members, NOT_MAPPED, Outgoing,
    Proxy, SenderWords, SignalWords,
};
pub use descriptor::{
    Addition, BadDescriptor, Descriptor, Local, OWN_DEVCOMM, Place, Transfer, WINDOW_IDS,
};
pub use fault::{
    ANY_PEER, Details, FaultKind, FaultRecord, LONGEST_GAP_NS, NO_PEER, RankList, Status, Text,
};
pub use inspection::{Deed, Event, Inspection, OpCounters, OpKind};
pub use packed::Slot;
pub use receive_ring::{Delivery, ReceiveRingLayout, ReceiveRingState};

/// [`VERSION`] as a literal, for the names of symbols.
#[macro_export]
macro_rules! version {
    () => {
        3
    };
}

/// The version of these layouts, of the C functions for kernels and of the wire protocol. It is checked at link, at
/// module load and at connect.
pub const VERSION: u32 = version!();

/// The global variable in which each PTX module states its [`VERSION`].
pub const VERSION_SYMBOL: &core::ffi::CStr = c"warpwire_abi_version";
