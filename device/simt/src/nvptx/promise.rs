//! The emulator's checks of what unsafe calls promise. A GPU makes none.

use crate::Sharers;

/// Finds no other user of the queue.
#[inline(always)]
pub fn use_queue(_context: u32, _: Sharers) -> Option<(u32, u32)> {
    None
}

/// Finds no store that lacks a fence.
#[inline(always)]
pub fn unreleased(_start: *const u8, _bytes: usize) -> Option<u32> {
    None
}
