//! The measuring commands of warpwire: `bench`, its soak and its comparison with peers, and `moe`.
//!
//! This crate is internal: the `warpwire` command runs it.

pub mod bench;
pub mod console;
pub mod moe;
pub mod ranks;
mod setup;
mod timing;
