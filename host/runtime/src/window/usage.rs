//! How much memory a rank's windows take.

use super::Registration;
use crate::communicator::Communicator;
use crate::memory::Location;

/// The bytes, in whole pages, that were allocated for one rank's windows, as `ncclCommMemStats` reports for a
/// communicator. The caller's own memory does not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WindowMemory {
    /// In use on the device.
    pub device: usize,
    /// In use on the host: host segments, and what suspended windows have kept.
    pub host: usize,
    /// The device memory that resuming every window would take.
    pub suspended: usize,
}

impl Communicator {
    /// Returns how much memory this rank's windows take now, like `ncclCommMemStats`.
    pub fn window_memory(&self) -> WindowMemory {
        let mut sum = WindowMemory::default();
        for window in Registration::all_of(&self.0).iter().filter(|window| !window.borrowed) {
            let mapping = window.memory.mapping();
            for (index, (_, part)) in mapping.parts().enumerate() {
                match (part.location, mapping.is_mapped(index)) {
                    (Location::Device, true) => sum.device += part.bytes,
                    (Location::Device, false) if window.residency.is_suspended() => {
                        sum.suspended += part.bytes;
                    }
                    (Location::Host, true) => sum.host += part.bytes,
                    (_, false) => {}
                }
            }
            sum.host += window
                .offloaded
                .lock()
                .iter()
                .flat_map(|one| &one.copies)
                .map(|copy| copy.2)
                .sum::<usize>();
        }
        sum
    }
}
