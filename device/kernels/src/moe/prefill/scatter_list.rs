//! A warp's scatter/gather list: spans that its lanes compute in parallel and then all use.

use core::marker::PhantomData;

use warpwire_device::Pod;
use warpwire_device::prelude::*;

/// The most spans of a list: one for each selection of a token, and two biases.
pub(super) const CAPACITY: usize = crate::moe::MAX_TOPK + 2;

/// The same piece of several rows of one token, in the order in which they are summed.
#[derive(Clone, Copy)]
pub(super) struct ScatterList<T> {
    /// Shared memory of this warp alone. The first `count` of its words are the addresses of spans of `len`.
    starts: Span<u64>,
    count: usize,
    len: usize,
    _elements: PhantomData<T>,
}

impl ScatterList<u8> {
    #[inline(always)]
    pub(super) fn none(starts: Span<u64>, len: usize) -> Self {
        Self { starts: starts.slice(..CAPACITY), count: 0, len, _elements: PhantomData }
    }

    /// Adds those of the lanes' pieces that have the list's length, in the order of the lanes.
    #[inline(always)]
    pub(super) fn extend(&mut self, warp: Warp, piece: Span<u8>) {
        let fits = piece.len() == self.len;
        // The last list has been read. A lane that has faulted casts no vote.
        warp.sync();
        let taken = warp.ballot(fits);
        if fits {
            let earlier = (taken & ((1 << warp.thread_rank()) - 1)).count_ones();
            self.starts.store(self.count + earlier as usize, piece.as_ptr() as u64);
        }
        self.count = self.starts.len().min(self.count + taken.count_ones() as usize);
        warp.sync();
    }

    /// The same bytes as elements of `U`: as many as fit, or none unless every address allows it.
    #[inline(always)]
    pub(super) fn cast<U: Pod>(self, warp: Warp) -> ScatterList<U> {
        let Self { starts, count, len, .. } = self;
        let suits = |index| index >= count || self.get(index).as_ptr().cast::<U>().is_aligned();
        let aligned = warp.all(suits(warp.thread_rank()) && suits(32 + warp.thread_rank()));
        let len = if aligned { len / size_of::<U>() } else { 0 };
        ScatterList { starts, count: if aligned { count } else { 0 }, len, _elements: PhantomData }
    }
}

impl<T: Pod> ScatterList<T> {
    #[inline(always)]
    pub(super) fn count(self) -> usize {
        self.count
    }

    /// Returns the length of each span.
    #[inline(always)]
    pub(super) fn len(self) -> usize {
        self.len
    }

    /// Returns span `index`, or an empty one past the last. An `Option` would cost registers in every enclosing
    /// loop.
    #[inline(always)]
    pub(super) fn get(self, index: usize) -> Span<T> {
        let (start, len) = match index < self.count && index < self.starts.len() {
            true => (self.starts.load(index) as *mut T, self.len),
            false => (core::ptr::dangling_mut(), 0),
        };
        // SAFETY: `extend` listed the start of a span of that length, and `cast` checked its alignment.
        unsafe { Span::from_raw_parts(start, len) }
    }
}
