//! Transports of your own, of two kinds.
//!
//! - A [`Transport`], for [`Builder::plugin`](crate::Builder::plugin), carries reliable, ordered streams of bytes. warpwire
//!   authenticates each channel, frames and orders the operations, checks them against the windows, and stages GPU memory.
//! - A [`OneSidedTransport`], for [`Builder::one_sided_plugin`](crate::Builder::one_sided_plugin), registers memory, and writes
//!   and reads that in place, in any order. warpwire orders the signals and atomics behind the writes.
//!
//! Once it moves data, a plugin must not call CUDA, which can block behind a kernel that waits for it. NCCL's net plugins have
//! the same role, with another interface.
//!
//! A shared library can be a plugin too: see `include/warpwire_plugin.h`.

pub use warpwire_proxy::transport::plugin::{
    Channel, Completion, Endpoint, Listener, Memory, OneSidedTransport, Properties, Registration,
    Transfer, Transport,
};
