//! Scoped atomics and fences.

use warpwire_simt::{Reach, Update, Word, atomic, mem};

use crate::{Ordering, Scope};

/// The integers that have atomic operations: `u32` and `u64`.
pub trait AtomicWord: Word + crate::sealed::Sealed {}

impl AtomicWord for u32 {}
impl AtomicWord for u64 {}

/// Orders the calling thread's accesses as `core::sync::atomic::fence` does, among the threads of
/// `scope`.
#[inline(always)]
pub fn fence(order: Ordering, scope: Scope) {
    atomic::fence(order, scope);
}

/// One element of a [`Span`](crate::Span), with the methods of `core`'s atomics. Use these rather
/// than `core`'s, whose read-modify-writes lose their ordering on a GPU.
///
/// An ordering that makes no sense for an access counts as the strongest that does.
#[derive(Clone, Copy, Debug)]
pub struct Atomic<T> {
    at: *mut T,
    reach: Reach,
}

macro_rules! updates {
    ($($(#[$doc:meta])* $name:ident: $update:ident;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name(self, value: T, order: Ordering) -> T {
            // SAFETY: `new`'s caller guaranteed the address.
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

    /// The same word, with its address worked out by here.
    #[inline(always)]
    pub(crate) fn pinned(self) -> Self {
        Self { at: mem::pin(self.at as u64) as *mut T, ..self }
    }

    #[inline(always)]
    pub(crate) fn with_scope(self, scope: Scope) -> Self {
        Self { reach: Reach { scope, ..self.reach }, ..self }
    }

    /// Reads the value. To wait for one, call this inside
    /// [`DevComm::wait_until`](crate::DevComm::wait_until).
    #[inline(always)]
    pub fn load(self, order: Ordering) -> T {
        // SAFETY: `new`'s caller guaranteed the address.
        unsafe { T::load(self.at, order, self.reach) }
    }

    /// Writes the value.
    #[inline(always)]
    pub fn store(self, value: T, order: Ordering) {
        // SAFETY: `new`'s caller guaranteed the address.
        unsafe { T::store(self.at, value, order, self.reach.scope) }
    }

    /// Adds without waiting for the old value, which saves a round trip. Like a store, it cannot
    /// acquire.
    #[inline(always)]
    pub fn add(self, value: T, order: Ordering) {
        // SAFETY: `new`'s caller guaranteed the address.
        unsafe { T::add(self.at, value, order, self.reach) }
    }

    updates! {
        /// Adds, wrapping around, and returns the old value.
        fetch_add: Add;
        /// Keeps the smaller value, and returns the old one.
        fetch_min: Min;
        /// Keeps the larger value, and returns the old one.
        fetch_max: Max;
        /// Keeps the bits set in both, and returns the old value.
        fetch_and: And;
        /// Keeps the bits set in either, and returns the old value.
        fetch_or: Or;
        /// Writes the value, and returns the old one.
        swap: Swap;
    }

    /// Writes `new` if the value is `current`. Returns the old value, as `Ok` if it was replaced.
    #[inline(always)]
    pub fn compare_exchange(self, current: T, new: T, order: Ordering) -> Result<T, T> {
        // SAFETY: `new`'s caller guaranteed the address.
        let seen = unsafe { T::swap_if(self.at, current, new, order, self.reach.scope) };
        if seen == current { Ok(seen) } else { Err(seen) }
    }
}
