//! Memory that the calling thread can address.

use bytemuck::Pod;
use warpwire_simt::{atomic, mem};

use super::ranges::ranges;
use crate::fault::stop;
use crate::{Atomic, AtomicNumber, Coop, Ordering, Scope, Vec16, check};

/// A range of elements that the calling thread can load and store: a local buffer, shared memory, this rank's
/// part of a window, or a direct peer's. It takes the place of a device pointer and a length in CUDA.
///
/// Every access is bounds-checked, in release builds too. A race gives stale values and nothing worse.
#[repr(C)]
#[derive(Debug)]
pub struct Span<T> {
    start: *mut T,
    len: usize,
}

impl<T> Clone for Span<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Span<T> {}

impl<T: Pod> Span<T> {
    /// Creates a span of the `len` elements at `start`, for memory that the kernel got some other way.
    ///
    /// # Safety
    /// `start` is aligned, and valid for reads and writes of `len` elements until the kernel ends.
    #[inline(always)]
    pub unsafe fn from_raw_parts(start: *mut T, len: usize) -> Self {
        Self { start, len }
    }

    /// Returns the address of the first element.
    #[inline(always)]
    pub fn as_ptr(self) -> *mut T {
        self.start
    }

    /// Tells the race checker that the calling thread reads these elements through [`as_ptr`](Self::as_ptr), which it cannot
    /// see by itself. It does nothing else.
    #[inline(always)]
    #[track_caller]
    pub fn note_loads(self) {
        check::raw(self.bytes(), false);
    }

    /// The same for writes.
    #[inline(always)]
    #[track_caller]
    pub fn note_stores(self) {
        check::raw(self.bytes(), true);
    }

    /// Returns the same span, with its address hidden from the compiler. Call it within a loop, so that addresses that
    /// follow from it are not all worked out ahead of the loop and kept in registers.
    #[inline(always)]
    #[must_use]
    pub fn opaque(self) -> Self {
        Self { start: mem::pin(self.start as u64) as *mut T, ..self }
    }

    /// Returns the number of elements.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    ranges!();

    #[inline(always)]
    pub(super) fn part(self, start: usize, len: usize) -> Self {
        Self { start: self.start.wrapping_add(start), len }
    }

    /// Returns the same bytes as elements of `U`, or `None` if they are not aligned for `U` or are not a whole
    /// number of them.
    #[inline(always)]
    pub fn cast<U: Pod>(self) -> Option<Span<U>> {
        let (start, bytes) = (self.start.cast::<U>(), self.len * size_of::<T>());
        let len = bytes.checked_div(size_of::<U>())?;
        (start.is_aligned() && len * size_of::<U>() == bytes).then_some(Span { start, len })
    }

    #[inline(always)]
    pub(crate) fn bytes(self) -> Span<u8> {
        Span { start: self.start.cast(), len: self.len * size_of::<T>() }
    }

    /// Returns the element at `index`. Stops the thread if that is out of bounds.
    #[inline(always)]
    #[track_caller]
    pub fn load(self, index: usize) -> T {
        // SAFETY: `at` checked the index.
        unsafe { mem::load(self.at(index).start) }
    }

    /// Stores `value` at `index`. Stops the thread if that is out of bounds.
    #[inline(always)]
    #[track_caller]
    pub fn store(self, index: usize, value: T) {
        // SAFETY: `at` checked the index.
        unsafe { mem::store(self.at(index).start, value) }
    }

    /// Returns the element at `index` for atomic access among the threads of `scope`, like constructing a
    /// `cuda::atomic_ref`. Stops the thread if `index` is out of bounds.
    #[inline(always)]
    #[track_caller]
    pub fn atomic(self, index: usize, scope: Scope) -> Atomic<T>
    where
        T: AtomicNumber,
    {
        // SAFETY: `at` checked the index.
        unsafe { Atomic::new(self.at(index).start, scope) }
    }

    /// Copies `from` into this span with all the group's threads, at any alignment, like NCCL's `ncclLocalCopy`
    /// with one destination. The group synchronises before and after. Stops the thread if the lengths differ.
    #[inline(always)]
    #[track_caller]
    pub fn copy_from(self, coop: impl Coop, from: Span<T>) {
        if self.len != from.len {
            stop!("a copy's source has {} elements and its target {}", from.len, self.len);
        }
        check::copy(coop, self, from);
        coop.sync();
        self.copy_share(coop, from);
        coop.sync();
    }

    /// The calling thread's share of a copy between spans of one length.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn copy_share(self, coop: impl Coop, from: Span<T>) {
        self.copy_part(from, coop.thread_rank(), coop.size());
    }

    /// The same within a loop that waits. The offsets that follow from the thread's place are worked out each time, and not kept
    /// in registers.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn copy_share_anew(self, coop: impl Coop, from: Span<T>) {
        let place = mem::pin((coop.size() as u64) << 32 | coop.thread_rank() as u64);
        self.copy_part(from, place as u32 as usize, (place >> 32) as usize);
    }

    #[inline(always)]
    #[track_caller]
    fn copy_part(self, from: Span<T>, rank: usize, threads: usize) {
        let bytes = self.len.min(from.len) * size_of::<T>();
        // SAFETY: both spans are aligned, and hold `bytes`.
        unsafe {
            // With this, the copy of a known number of elements needs no branch.
            core::hint::assert_unchecked(self.start.is_aligned() && from.start.is_aligned());
            mem::copy(self.start.cast(), from.start.cast(), bytes, rank, threads)
        }
    }
}

impl Span<Vec16> {
    /// Loads the two 8-byte words of an element in one access, like PTX's `ld.relaxed.sys.v2.u64`. Each word is
    /// atomic by itself, and orders no other memory. Stops the thread if `index` is out of bounds.
    #[inline(always)]
    #[track_caller]
    pub fn load_words(self, index: usize) -> [u64; 2] {
        // SAFETY: `at` checked the index, and a `Vec16` is aligned to its size.
        unsafe { atomic::load_pair(self.at(index).start.cast(), Ordering::Relaxed) }
    }

    /// Stores two words as [`load_words`](Self::load_words) loads them, like PTX's `st.relaxed.sys.v2.u64`.
    #[inline(always)]
    #[track_caller]
    pub fn store_words(self, index: usize, words: [u64; 2]) {
        // SAFETY: as above.
        unsafe { atomic::store_pair(self.at(index).start.cast(), words) }
    }
}
