//! Scoped atomics and fences.

use bytemuck::{Pod, cast};
use warpwire_simt::{Reach, Update, Word, atomic, mem};

use crate::sealed::Sealed;
use crate::{Ordering, Scope};

/// The numbers that have atomic operations: `u32`, `u64`, `f32` and `f64`.
pub trait AtomicNumber: Pod + PartialOrd + Sealed {
    /// The integer of the same size.
    #[doc(hidden)]
    type Bits: Word;
    #[doc(hidden)]
    const IS_FLOAT: bool;
}

/// The integers among those: `u32` and `u64`.
pub trait AtomicWord: AtomicNumber + Word {}

macro_rules! numbers {
    ($($word:ty, $float:ty;)*) => {$(
        impl AtomicWord for $word {}
        impl AtomicNumber for $word {
            type Bits = Self;
            const IS_FLOAT: bool = false;
        }
        impl AtomicNumber for $float {
            type Bits = $word;
            const IS_FLOAT: bool = true;
        }
    )*};
}

numbers! {
    u32, f32;
    u64, f64;
}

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
///
/// The additions of floats come in no fixed order, so their sum can differ from run to run. Outside shared memory, a
/// GPU takes a subnormal `f32` in one for zero.
#[derive(Clone, Copy, Debug)]
pub struct Atomic<T> {
    at: *mut T,
    reach: Reach,
}

impl<T: AtomicNumber> Atomic<T> {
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
        cast(unsafe { T::Bits::load(self.at.cast(), order, self.reach) })
    }

    /// Stores `value`.
    #[inline(always)]
    #[track_caller]
    pub fn store(self, value: T, order: Ordering) {
        // SAFETY: the caller of `new` or `global` guaranteed that `at` is aligned and valid.
        unsafe { T::Bits::store(self.at.cast(), cast(value), order, self.reach.scope) }
    }

    /// Adds `value` without returning the old one, like PTX's `red`, which saves a round trip. Like a store, it
    /// cannot acquire.
    #[inline(always)]
    #[track_caller]
    pub fn add(self, value: T, order: Ordering) {
        if T::IS_FLOAT {
            // The assembler makes a `red` of an `atom` whose result is not used.
            self.fetch_add(
                value,
                if order == Ordering::Relaxed { order } else { Ordering::Release },
            );
        } else {
            // SAFETY: the caller of `new` or `global` guaranteed that `at` is aligned and valid.
            unsafe { T::Bits::add(self.at.cast(), cast(value), order, self.reach) }
        }
    }

    #[inline(always)]
    #[track_caller]
    fn update(self, how: Update, value: T, order: Ordering) -> T {
        // SAFETY: the caller of `new` or `global` guaranteed that `at` is aligned and valid.
        cast(unsafe { T::Bits::update(self.at.cast(), how, cast(value), order, self.reach) })
    }

    /// Adds `value`, wrapping around if it is an integer, and returns the old value, like `atomicAdd`.
    #[inline(always)]
    #[track_caller]
    pub fn fetch_add(self, value: T, order: Ordering) -> T {
        self.update(if T::IS_FLOAT { Update::AddFloat } else { Update::Add }, value, order)
    }

    /// Stores the minimum of the value and `value`, and returns the old value, like `atomicMin`. A NaN loses to any
    /// number.
    #[inline(always)]
    #[track_caller]
    pub fn fetch_min(self, value: T, order: Ordering) -> T {
        match T::IS_FLOAT {
            true => self.replace_if(value, order, |old| value < old),
            false => self.update(Update::Min, value, order),
        }
    }

    /// Stores the maximum of the value and `value`, and returns the old value, like `atomicMax`. A NaN loses to any
    /// number.
    #[inline(always)]
    #[track_caller]
    pub fn fetch_max(self, value: T, order: Ordering) -> T {
        match T::IS_FLOAT {
            true => self.replace_if(value, order, |old| value > old),
            false => self.update(Update::Max, value, order),
        }
    }

    /// PTX has no atomic minimum or maximum of floats. This writes even if `value` loses, so that it releases as
    /// those of integers do.
    #[inline(always)]
    #[track_caller]
    fn replace_if(self, value: T, order: Ordering, wins: impl Fn(T) -> bool) -> T {
        let mut old = self.load(Ordering::Relaxed);
        loop {
            let replaces = wins(old) || old.partial_cmp(&old).is_none();
            if !replaces && order == Ordering::Relaxed {
                return old;
            }
            match self.compare_exchange(old, if replaces { value } else { old }, order) {
                Ok(_) => return old,
                Err(seen) => old = seen,
            }
        }
    }

    /// Stores `value`, and returns the old value, like `atomicExch`.
    #[inline(always)]
    #[track_caller]
    pub fn swap(self, value: T, order: Ordering) -> T {
        self.update(Update::Swap, value, order)
    }

    /// Stores `new` if the value has the bits of `current`, and returns the old value, like `atomicCAS`.
    ///
    /// # Errors
    /// Returns the value as `Err` if it was not `current`. That is not a fault.
    #[inline(always)]
    #[track_caller]
    pub fn compare_exchange(self, current: T, new: T, order: Ordering) -> Result<T, T> {
        let (current, scope) = (cast(current), self.reach.scope);
        // SAFETY: the caller of `new` or `global` guaranteed that `at` is aligned and valid.
        let seen = unsafe { T::Bits::swap_if(self.at.cast(), current, cast(new), order, scope) };
        if seen == current { Ok(cast(seen)) } else { Err(cast(seen)) }
    }
}

impl<T: AtomicWord> Atomic<T> {
    /// Stores the bitwise and with `value`, and returns the old value, like `atomicAnd`.
    #[inline(always)]
    #[track_caller]
    pub fn fetch_and(self, value: T, order: Ordering) -> T {
        self.update(Update::And, value, order)
    }

    /// Stores the bitwise or with `value`, and returns the old value, like `atomicOr`.
    #[inline(always)]
    #[track_caller]
    pub fn fetch_or(self, value: T, order: Ordering) -> T {
        self.update(Update::Or, value, order)
    }
}
