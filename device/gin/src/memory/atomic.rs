//! Scoped atomics and fences.

use warpwire_simt::{Reach, Update, Word, atomic, mem};

use crate::{Ordering, Scope};

/// The integers that have atomic operations: `u32` and `u64`.
pub trait AtomicWord: Word + crate::sealed::Sealed {}

impl AtomicWord for u32 {}
impl AtomicWord for u64 {}

/// Orders the calling thread's accesses as `core::sync::atomic::fence` does, among the threads of `scope`. Like
/// CUDA's `cuda::atomic_thread_fence`.
#[inline(always)]
#[track_caller]
pub fn fence(order: Ordering, scope: Scope) {
    atomic::fence(order, scope);
}

/// An atomic reference to one element of a [`Span`](crate::Span), like CUDA's `cuda::atomic_ref`. It has the
/// methods of `core`'s atomics. Use these rather than `core`'s, whose read-modify-writes lose their ordering on
/// a GPU.
///
/// An ordering that does not apply to an access, such as `Release` on a load, counts as the strongest that
/// does.
#[derive(Clone, Copy, Debug)]
pub struct Atomic<T> {
    at: *mut T,
    reach: Reach,
}

macro_rules! updates {
    ($($(#[$doc:meta])* $name:ident: $update:ident;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        #[track_caller]
        pub fn $name(self, value: T, order: Ordering) -> T {
            // SAFETY: the caller of `new` or `global` guaranteed that `at` is aligned and valid.
            unsafe { T::update(self.at, Update::$update, value, order, self.reach) }
        }
    )*};
}

impl<T: AtomicWord> Atomic<T> {
    /// # Safety
    /// `at` is aligned, and valid until the kernel ends.
    #[inline(always)]
    pub(crate) unsafe fn new(at: *mut T, scope: Scope) -> Self {
        Self { at, reach: Reach { scope, global: false } }
    }

    /// # Safety
    /// As for `new`, and the word is not in shared memory.
    #[inline(always)]
    pub(crate) unsafe fn global(address: u64, scope: Scope) -> Self {
        Self { at: address as *mut T, reach: Reach { scope, global: true } }
    }

    /// Returns the same word, and makes the compiler compute its address here instead of at its first use.
    #[inline(always)]
    pub(crate) fn pinned(self) -> Self {
        Self { at: mem::pin(self.at as u64) as *mut T, ..self }
    }

    #[inline(always)]
    pub(crate) fn with_scope(self, scope: Scope) -> Self {
        Self { reach: Reach { scope, ..self.reach }, ..self }
    }

    /// Returns the value. To wait for one, call this inside
    /// [`DevComm::wait_until`](crate::DevComm::wait_until).
    #[inline(always)]
    #[track_caller]
    pub fn load(self, order: Ordering) -> T {
        // SAFETY: the caller of `new` or `global` guaranteed that `at` is aligned and valid.
        unsafe { T::load(self.at, order, self.reach) }
    }

    /// Stores `value`.
    #[inline(always)]
    #[track_caller]
    pub fn store(self, value: T, order: Ordering) {
        // SAFETY: the caller of `new` or `global` guaranteed that `at` is aligned and valid.
        unsafe { T::store(self.at, value, order, self.reach.scope) }
    }

    /// Adds `value` without returning the old one, like PTX's `red`, which saves a round trip. Like a store, it
    /// cannot acquire.
    #[inline(always)]
    #[track_caller]
    pub fn add(self, value: T, order: Ordering) {
        // SAFETY: the caller of `new` or `global` guaranteed that `at` is aligned and valid.
        unsafe { T::add(self.at, value, order, self.reach) }
    }

    updates! {
        /// Adds `value`, wrapping around, and returns the old value, like `atomicAdd`.
        fetch_add: Add;
        /// Stores the minimum of the value and `value`, and returns the old value, like `atomicMin`.
        fetch_min: Min;
        /// Stores the maximum of the value and `value`, and returns the old value, like `atomicMax`.
        fetch_max: Max;
        /// Stores the bitwise and with `value`, and returns the old value, like `atomicAnd`.
        fetch_and: And;
        /// Stores the bitwise or with `value`, and returns the old value, like `atomicOr`.
        fetch_or: Or;
        /// Stores `value`, and returns the old value, like `atomicExch`.
        swap: Swap;
    }

    /// Stores `new` if the value is `current`, and returns the old value, like `atomicCAS`.
    ///
    /// # Errors
    /// Returns the value as `Err` if it was not `current`. That is not a fault.
    #[inline(always)]
    #[track_caller]
    pub fn compare_exchange(self, current: T, new: T, order: Ordering) -> Result<T, T> {
        // SAFETY: the caller of `new` or `global` guaranteed that `at` is aligned and valid.
        let seen = unsafe { T::swap_if(self.at, current, new, order, self.reach.scope) };
        if seen == current { Ok(seen) } else { Err(seen) }
    }
}
