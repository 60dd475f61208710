//! The GPU.

pub mod atomic;
pub mod bulk;
pub mod check;
mod copy;
mod entry;
pub mod float;
pub mod matrix;
pub mod mem;
pub mod multimem;
pub mod promise;
pub mod sync;
pub mod thread;
pub mod warp;
