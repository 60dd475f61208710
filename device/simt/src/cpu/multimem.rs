//! Multicast addresses, each of which stands for the same bytes of several ranks. No memory lies at them, so a plain access
//! crashes, as it would on a GPU.
//!
//! Every function needs an address that is aligned for its access, in a live [`Binding`].
#![allow(clippy::missing_safety_doc, reason = "stated once, above")]

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError, RwLock};

use super::mem;
use crate::{Lanes, Reach, Scope, Word};

/// The emulator always has them.
pub const AVAILABLE: bool = true;

/// By its first multicast address: where each member's memory starts.
static BOUND: RwLock<BTreeMap<u64, Arc<[u64]>>> = RwLock::new(BTreeMap::new());

/// Makes a reserved range of addresses stand for some memories, until it is dropped.
pub struct Binding(u64);

impl Binding {
    /// The range begins at `start`, and each of `members` is as long.
    pub fn new(start: u64, members: &[u64]) -> Self {
        BOUND.write().unwrap_or_else(PoisonError::into_inner).insert(start, members.into());
        Self(start)
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        BOUND.write().unwrap_or_else(PoisonError::into_inner).remove(&self.0);
    }
}

/// The addresses that `at` stands for. Their order changes along the range, since a switch promises none.
fn members(at: u64) -> impl Iterator<Item = u64> {
    let bound = BOUND.read().unwrap_or_else(PoisonError::into_inner);
    let (start, members) = bound.range(..=at).next_back().expect("the address is a multicast one");
    let (offset, members) = (at - start, members.clone());
    (0..members.len())
        .map(move |index| members[(index + offset as usize / 16) % members.len()] + offset)
}

/// Orders this thread's accesses through a multicast address with those through the memory's own. Here they are the same.
#[inline(always)]
pub fn fence() {}

/// Stores 16 bytes in every member.
#[track_caller]
pub unsafe fn store(at: u64, value: [u32; 4]) {
    for member in members(at) {
        // SAFETY: the caller guarantees the binding, which keeps to its members' memory.
        unsafe { mem::store(member as *mut [u32; 4], value) };
    }
}

/// Adds to a `u64` in every member.
#[track_caller]
pub unsafe fn add(at: u64, value: u64) {
    for member in members(at) {
        // SAFETY: as above.
        unsafe {
            u64::add(
                member as *mut u64,
                value,
                Ordering::Relaxed,
                Reach { scope: Scope::System, global: true },
            )
        };
    }
}

/// Returns what `sum` makes of every member's 16 bytes.
#[track_caller]
pub unsafe fn sum(
    at: u64,
    _: Lanes,
    sum: impl FnOnce(&mut dyn Iterator<Item = [u32; 4]>) -> [u32; 4],
) -> [u32; 4] {
    let mut loaded = Vec::new();
    for member in members(at) {
        // SAFETY: as above.
        loaded.push(unsafe { mem::load(member as *const [u32; 4]) });
    }
    sum(&mut loaded.into_iter())
}
