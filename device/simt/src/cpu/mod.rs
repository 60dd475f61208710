//! The CPU: the same primitives on the emulator, and the host's view of a kernel.

pub mod atomic;
pub mod bulk;
pub mod check;
pub mod code;
pub mod emulator;
mod entry;
pub mod float;
pub mod launcher;
pub mod library;
pub mod matrix;
pub mod mem;
pub mod mmio;
pub mod multimem;
pub mod observer;
pub mod promise;
pub mod racy;
pub mod sync;
pub mod thread;
pub mod warp;
