//! What warpwire's threads have in common: polling loops, the clock of deadlines, and care for forks.
//!
//! This crate is internal.

pub mod clock;
pub mod fork;
mod runner;

pub use runner::{Idler, Runner, Step, Task, Waker};

/// Deliveries that one party queues and another applies, in order.
pub trait Backlog: Send + Sync {
    /// The position after the last that was queued.
    fn pushed(&self) -> u32;

    /// Whether all before `position` have been applied.
    fn has_applied(&self, position: u32) -> bool;
}
