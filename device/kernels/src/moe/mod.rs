//! MoE decode: dispatch and combine, one kernel each.
//!
//! A call has a *send* phase, which waits for no peer, and a *receive* phase. One launch runs either
//! or both. In a dispatch a token crosses once to each rank that wants it. In a combine each
//! expert's output comes back, and the token's rank applies the weights. Across hosts, [`Relay`]
//! can make that one row each way for each host.
//!
//! Calls take the window's [`BANKS`] in turn, and need no barrier. A rank sends call `n` only after
//! it has received call `n - 2`. Every peer has then sent `n - 2`, and so has received `n - 4`.

mod combine;
mod deliver;
mod dispatch;
pub mod hierarchical;
mod layout;
mod peers;
pub mod prefill;
mod quantise;
mod relay;
mod round;
mod stripes;
mod sum;
mod unit;

pub use combine::{Outputs, combine};
pub use deliver::Delivery;
pub use dispatch::dispatch;
pub use layout::{Exchange, Format, Layout, Phases, Routing, shared_bytes};
pub use relay::{Path, Relay, slot_bytes};

/// The most threads in a block of either kernel. The fewest are two warps.
pub const THREADS: usize = 512;

/// The most experts that a token can select: a warp handles them with a lane each.
pub const MAX_TOPK: usize = 32;

/// The most experts in a layer.
pub const MAX_EXPERTS: usize = 1 << 16;

/// Equal parts of the window, of which a call uses one.
pub const BANKS: usize = 4;
