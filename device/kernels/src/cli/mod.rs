//! The kernels of the `warpwire` command.

pub mod bench;
pub mod expert;
pub mod posts;
pub mod prefill;
pub mod ring;
pub mod script;
pub mod soak;
