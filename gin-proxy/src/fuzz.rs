//! Entry points for the fuzzers in `fuzz/`, and for the tests that feed them seeded inputs.
//!
//! Each takes any bytes, panics if an invariant breaks, and returns how many operations it accepted.

pub use crate::engine::fuzz::descriptors;
pub use crate::transport::tcp::fuzz::frames;
