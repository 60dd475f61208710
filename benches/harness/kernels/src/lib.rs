//! The kernels of warpwire's benchmarks, its soak and its stand-in experts.
#![no_std]

pub mod bench;
pub mod expert;
pub mod posts;
pub mod prefill;
pub mod ring;
pub mod script;
pub mod soak;
pub mod tune;
