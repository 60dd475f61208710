//! Transports of your own, for [`Builder::plugin`](crate::Builder::plugin).
//!
//! A plugin carries reliable, ordered streams of bytes between ranks. warpwire does the rest: it authenticates each
//! channel, frames and orders the operations, checks them against the windows, and stages GPU memory. A plugin must
//! not call CUDA, which can block behind a kernel that waits for it. NCCL's net plugins have the same role, with
//! another interface.
//!
//! A shared library can be a plugin too: see `include/warpwire_plugin.h`.

pub use warpwire_proxy::transport::plugin::{Channel, Listener, Transport};
