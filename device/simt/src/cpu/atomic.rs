//! Scoped atomics and fences. Here each is sequentially consistent, whatever was asked for.

use std::sync::atomic::Ordering::{self, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::emulator::{idle, lane};
use super::promise;
use crate::{Reach, Scope, Update, Word};

/// Orders this thread's accesses as `core::sync::atomic::fence` does, within `scope`.
#[inline]
pub fn fence(order: Ordering, scope: Scope) {
    idle::published();
    std::sync::atomic::fence(SeqCst);
    promise::fenced(order, scope);
}

/// Makes an access that gives an answer. It yields first, so that no loop around one starves other lanes.
#[inline(always)]
fn read<T>(order: Ordering, access: impl FnOnce() -> T) -> T {
    lane::yield_now();
    let answer = access();
    promise::read(order);
    answer
}

/// Notes a write that others may be waiting for. Writes that release nothing and stay within the GPU do not
/// count, since waits use those for their own state.
#[inline]
fn note_write(order: Ordering, scope: Scope) {
    if matches!(scope, Scope::System) || !matches!(order, Ordering::Relaxed | Ordering::Acquire) {
        idle::published();
    }
}

macro_rules! word {
    ($word:ty, $atomic:ty) => {
        impl Word for $word {
            unsafe fn load(at: *mut Self, order: Ordering, _: Reach) -> Self {
                // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
                read(order, || unsafe { <$atomic>::from_ptr(at) }.load(SeqCst))
            }

            unsafe fn store(at: *mut Self, value: Self, order: Ordering, scope: Scope) {
                note_write(order, scope);
                // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
                unsafe { <$atomic>::from_ptr(at) }.store(value, SeqCst);
            }

            unsafe fn update(
                at: *mut Self,
                how: Update,
                by: Self,
                order: Ordering,
                reach: Reach,
            ) -> Self {
                note_write(order, reach.scope);
                // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
                let word = unsafe { <$atomic>::from_ptr(at) };
                read(order, || match how {
                    Update::Add => word.fetch_add(by, SeqCst),
                    Update::Min => word.fetch_min(by, SeqCst),
                    Update::Max => word.fetch_max(by, SeqCst),
                    Update::And => word.fetch_and(by, SeqCst),
                    Update::Or => word.fetch_or(by, SeqCst),
                    Update::Swap => word.swap(by, SeqCst),
                })
            }

            unsafe fn add(at: *mut Self, value: Self, order: Ordering, reach: Reach) {
                note_write(order, reach.scope);
                // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
                unsafe { <$atomic>::from_ptr(at) }.fetch_add(value, SeqCst);
            }

            unsafe fn swap_if(
                at: *mut Self,
                old: Self,
                new: Self,
                order: Ordering,
                scope: Scope,
            ) -> Self {
                note_write(order, scope);
                // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
                let word = unsafe { <$atomic>::from_ptr(at) };
                read(order, || word.compare_exchange(old, new, SeqCst, SeqCst))
                    .unwrap_or_else(|seen| seen)
            }
        }
    };
}

word!(u32, AtomicU32);
word!(u64, AtomicU64);

/// Reads two words, each atomically.
///
/// # Safety
/// `at` is aligned to 16 bytes and valid for reads.
pub unsafe fn load_pair(at: *mut u64, order: Ordering) -> [u64; 2] {
    // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
    read(order, || [0, 1].map(|i| unsafe { AtomicU64::from_ptr(at.add(i)) }.load(SeqCst)))
}

/// Writes two words, each atomically.
///
/// # Safety
/// `at` is aligned to 16 bytes and valid for writes.
pub unsafe fn store_pair(at: *mut u64, words: [u64; 2]) {
    idle::published();
    for (i, word) in words.into_iter().enumerate() {
        // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
        unsafe { AtomicU64::from_ptr(at.add(i)) }.store(word, SeqCst);
    }
}

/// Writes a device's register, in exactly one access.
///
/// # Safety
/// `at` is aligned, valid for writes, and not in shared memory.
pub unsafe fn store_register(at: *mut u64, value: u64) {
    // SAFETY: the caller guarantees that `at` is aligned and valid for this access.
    unsafe { u64::store(at, value, SeqCst, Scope::System) }
}
