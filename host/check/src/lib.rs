//! The race checker: happens-before across threads, launches, streams and ranks, by the rules of the contract.
//!
//! This crate is internal: the runtime turns it on for `WARPWIRE_CHECK`.
//!
//! Each thread has a vector clock, and each range of memory remembers its latest accesses. A put, a get or a bulk copy
//! is an access that begins at its call and ends later. So a clock has several *planes*: one says what has been
//! issued, and the others whose puts have arrived, or been flushed, on each context.

// Each module imports only those before it.
mod progress;

mod known;

mod task;

mod access;

mod finding;

mod wait;

mod clock;

mod signal;

mod release;

mod line;

mod shadow;

mod symmetric;

mod launch;

mod threads;

mod block;

mod host;

pub use finding::Label;
pub use host::{Event, Host, Rank, Stream};
pub use launch::{Kernel, Launch};
pub use shadow::Shadow;
pub use symmetric::{DevComm, Window};
