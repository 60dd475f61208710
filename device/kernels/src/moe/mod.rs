//! MoE decode: dispatch and combine, one kernel each.
//!
//! Block `b` of a rank owns a range of its tokens, and talks only to block `b` of each other rank,
//! so no step waits for the whole grid. A token crosses once to each rank that wants it, and comes
//! back once from each, already weighted and summed over that rank's experts.
//!
//! Each kernel's inbox has two banks, used in turn. A rank starts call `n + 2` only after every
//! peer has signalled in call `n + 1`, by when that peer has read the bank of call `n`. So no call
//! needs a barrier.

mod combine;
mod dispatch;
mod layout;
mod rows;

pub use combine::combine;
pub use dispatch::dispatch;
pub use layout::{Exchange, Origin, Routing, Shape, Term, Tokens};

/// Threads in a block of either kernel.
pub const THREADS: usize = 512;

/// Shared memory for a block of [`dispatch`].
pub const SHARED_BYTES: usize = 4;

/// The most experts that a token can select: a warp handles them with a lane each.
pub const MAX_TOPK: usize = 32;
