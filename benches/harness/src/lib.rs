//! The measuring commands of warpwire: `bench`, its soak and its comparison with peers, `moe`, and the checks of a whole job.
//!
//! This crate is internal: the `warpwire` command runs it.

pub mod bench;
pub mod certify;
pub mod console;
pub mod moe;
mod output;
pub mod ranks;
mod setup;
pub mod survey;
mod timing;

pub use warpwire_runtime::layer::fabric_provider;
