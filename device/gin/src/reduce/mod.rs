//! Reductions: of spans into spans, and across a team.

mod copy;
mod element;
mod spans;
mod team;

pub use copy::reduce_copy;
pub(crate) use copy::reduce_unchecked;
pub use element::{Reducible, Reduction};
pub use spans::Spans;
