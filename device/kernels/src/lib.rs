//! The kernels behind warpwire's library calls, written on the public device API alone.
//!
//! This crate is internal: use them through `warpwire`.
#![no_std]

pub mod collectives;
pub mod moe;
pub mod norm;
pub mod preflight;
pub mod progress;
pub mod rma;

/// Whether the build made PTX. Without it, these kernels run only on the emulator.
pub const HAS_PTX: bool = option_env!("WARPWIRE_PTX_MISSING").is_none();
