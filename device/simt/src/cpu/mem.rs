//! Loads, stores, copies and shared memory.

use bytemuck::Pod;

use super::emulator::lane;
use super::{check, promise, racy};
use crate::event::Event;

/// The block's dynamic shared memory, aligned to 128 bytes, and its size.
pub fn shared() -> (*mut u8, usize) {
    lane::with(|lane| lane.block.shared())
}

/// Reads `at`.
///
/// # Safety
/// `at` is aligned and valid for reads.
#[inline(always)]
#[track_caller]
pub unsafe fn load<T: Pod>(at: *const T) -> T {
    if check::is_on() {
        check::plain(at.cast(), size_of::<T>(), false);
    }
    // SAFETY: the caller guarantees that `at` is valid for this access.
    unsafe { racy::load(at) }
}

/// Writes `at`.
///
/// # Safety
/// `at` is aligned and valid for writes.
#[inline]
#[track_caller]
pub unsafe fn store<T: Pod>(at: *mut T, value: T) {
    if check::is_on() {
        check::plain(at.cast(), size_of::<T>(), true);
    }
    promise::stored(at.cast(), size_of::<T>());
    // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
    unsafe { racy::store(at, value) }
}

/// Reads a table entry that cannot change during the launch.
///
/// # Safety
/// `at` is aligned, lies in global memory, and is not written during the launch.
#[inline]
pub unsafe fn load_constant(at: *const u64) -> u64 {
    // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
    unsafe { at.read() }
}

/// Does the part of a copy that falls to thread `rank` of `threads`. It does not synchronise.
/// Here the last thread does it all; the first is the one that signals.
///
/// # Safety
/// `from` is valid for reads and `to` for writes of `bytes` bytes.
#[inline]
#[track_caller]
pub unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize, rank: usize, threads: usize) {
    if rank + 1 == threads {
        if check::is_on() {
            check::access(&Event::Copy { to: to as u64, from: from as u64, bytes: bytes as u64 });
        }
        promise::stored(to, bytes);
        // SAFETY: the caller guarantees that both ranges are valid for `bytes` bytes. They may overlap.
        unsafe { racy::copy(to, from, bytes) };
    }
}

pub use self::copy as copy_from_host;

/// A [`copy`] whose target has to be looked up.
///
/// # Safety
/// As for [`copy`], and the target is `like` modulo 16.
#[inline]
pub unsafe fn copy_to(
    to: impl Fn() -> *mut u8 + Copy,
    like: usize,
    from: *const u8,
    bytes: usize,
    rank: usize,
    threads: usize,
) {
    assert_eq!(to().addr() % 16, like % 16, "a GPU would copy at a wrong width");
    // SAFETY: the caller guarantees that `from` and the target are valid for `bytes` bytes.
    unsafe { copy(to(), from, bytes, rank, threads) }
}

/// Makes the compiler have `value` by here, instead of computing it where it is first used.
#[inline(always)]
pub fn pin(value: u64) -> u64 {
    value
}
