//! Finds the window that a pointer lies in.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use warpwire::{Buffer, Operand, Result, Window};

/// A window, and where the caller has this rank's part of it.
pub struct Placed {
    /// The whole window.
    pub window: Window<u8>,
    /// A window of the caller's memory maps that again, so these are not always its own addresses.
    pub addresses: Range<usize>,
}

/// A rank's windows in which all ranks give collectives the same offsets, so that peers can write straight into
/// the outputs.
#[derive(Default)]
pub struct Symmetric(Mutex<Vec<Arc<Placed>>>);

/// Returns the addresses of `buffer`.
pub fn addresses(buffer: &Buffer<u8>) -> Range<usize> {
    buffer.as_ptr().addr()..buffer.as_ptr().addr() + buffer.len()
}

impl Symmetric {
    /// Adds a window.
    pub fn add(&self, window: Arc<Placed>) {
        self.0.lock().push(window);
    }

    /// Removes a window, if it is there.
    pub fn remove(&self, window: &Arc<Placed>) {
        self.0.lock().retain(|other| !Arc::ptr_eq(other, window));
    }

    /// Returns each buffer as a part of a window, if it is one. Buffers that overlap are taken from one window or
    /// from none, since otherwise their new addresses would hide that.
    pub(crate) fn operands(&self, buffers: [&Buffer<u8>; 2]) -> Result<[Operand; 2]> {
        let (windows, [first, second]) = (self.0.lock(), buffers.map(addresses));
        let homes = [&first, &second].map(|range| {
            windows.iter().position(|one| {
                one.addresses.start <= range.start && range.end <= one.addresses.end
            })
        });
        let usable = homes[0] == homes[1] || first.end <= second.start || second.end <= first.start;
        let operand = |side: usize| match homes[side].filter(|_| usable) {
            Some(home) => {
                let offset = buffers[side].as_ptr().addr() - windows[home].addresses.start;
                windows[home]
                    .window
                    .slice(offset..offset + buffers[side].len())
                    .map(|part| Operand::from(&part))
            }
            None => Ok(Operand::from(buffers[side])),
        };
        Ok([operand(0)?, operand(1)?])
    }
}
