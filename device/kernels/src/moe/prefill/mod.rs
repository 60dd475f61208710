//! MoE prefill: routing, and then any number of dispatches and combines along that routing.
//!
//! Block `b` of a rank owns a range of its tokens, and talks only to block `b` of other ranks.
//!
//! On each host one rank is the *gateway* of a source rank: the source itself at home, and elsewhere
//! the one rank there to which it sends. A source's tokens move along *flows*: one across the network
//! to each other gateway, and one from each gateway to each rank of its host. Combine runs the flows
//! backwards, and sums where dispatch fans out.
//!
//! [`route()`] counts each flow's tokens. After that both ends of a flow know where every row goes, so
//! rows travel bare, and their order and that of every sum are fixed.
//!
//! A rank's *expanded* rows hold a token once for each of its experts there. The token still travels once: the
//! rank at the end of its flow makes the copies, and in a combine sums them first.

mod carry;
mod choices;
mod combine;
mod dispatch;
mod experts;
mod layout;
mod listing;
mod neighbours;
mod pass;
mod phase;
mod route;
mod scatter_list;
mod tables;

pub use combine::combine;
pub use dispatch::dispatch;
pub use layout::{Demand, layout};
pub use listing::Index;
pub use route::route;
pub use tables::{Choice, Exchange, Flow, Form, Routes, STAGED, Shape, TopK, Transfer};

/// Threads in a block of [`layout()`] or [`route()`].
pub const COUNTING_THREADS: usize = 512;

/// Threads in a block of [`dispatch()`] or [`combine()`]. With more, they would spill registers.
pub const MOVING_THREADS: usize = 256;

/// The most bytes of a row that a warp moves at once.
const PIECE_BYTES: usize = 14 << 10;

/// Shared memory for each warp of [`dispatch()`] and [`combine()`].
pub const WARP_SHARED_BYTES: usize =
    PIECE_BYTES + size_of::<Shape>() + scatter_list::CAPACITY * size_of::<u64>();
