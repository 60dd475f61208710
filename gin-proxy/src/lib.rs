//! The CPU side of warpwire's proxy route.
//!
//! This crate is internal: `warpwire` drives it. It never calls CUDA. An [`Engine`] reads
//! the rings of its contexts, checks each descriptor, and posts batches to its [`Transport`], which
//! only moves bytes.

mod engine;
#[doc(hidden)]
pub mod fuzz;
mod receive_ring;
pub mod transport;
mod windows;

pub use engine::{ContextSpec, Engine, Gauge, Handle, Owner};
pub use receive_ring::ReceiveRing;
pub use transport::Transport;
pub use windows::{Region, Windows};
