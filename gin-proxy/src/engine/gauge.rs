//! The depth of a context's queue, which only the engine knows.

use std::sync::atomic::{AtomicU32, Ordering};

/// The slots of a context's ring that have been taken and not completed.
#[derive(Default)]
pub struct Gauge {
    depth: AtomicU32,
    peak: AtomicU32,
}

impl Gauge {
    /// How many there are now, and the most so far.
    pub fn read(&self) -> (u32, u32) {
        (self.depth.load(Ordering::Relaxed), self.peak.load(Ordering::Relaxed))
    }

    pub(super) fn set(&self, slots: u32) {
        self.depth.store(slots, Ordering::Relaxed);
        self.peak.fetch_max(slots, Ordering::Relaxed);
    }
}
