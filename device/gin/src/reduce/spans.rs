//! Lists of spans.

use crate::Span;
use crate::sealed::Sealed;

/// The sources or the targets of a [`reduce_copy`](crate::reduce_copy): one [`Span`], an array of
/// them, or `(count, |index| span)`. The closure is called many times, and must always return the same span for
/// an index.
pub trait Spans<T>: Sealed {
    #[doc(hidden)]
    fn count(&self) -> usize;
    /// For an `index` below the count.
    #[doc(hidden)]
    fn nth(&self, index: usize) -> Span<T>;
}

impl<T> Spans<T> for Span<T> {
    #[inline(always)]
    fn count(&self) -> usize {
        1
    }

    #[inline(always)]
    fn nth(&self, _: usize) -> Span<T> {
        *self
    }
}

impl<T, const N: usize> Sealed for [Span<T>; N] {}
impl<T, const N: usize> Spans<T> for [Span<T>; N] {
    #[inline(always)]
    fn count(&self) -> usize {
        N
    }

    #[inline(always)]
    #[allow(
        clippy::needless_range_loop,
        reason = "only constant indices keep an array in registers"
    )]
    fn nth(&self, index: usize) -> Span<T> {
        const { assert!(N > 0, "there is at least one span") };
        let mut span = self[0];
        for i in 1..N {
            span = core::hint::select_unpredictable(i == index, self[i], span);
        }
        span
    }
}

impl<F> Sealed for (usize, F) {}
impl<T, F: Fn(usize) -> Span<T>> Spans<T> for (usize, F) {
    #[inline(always)]
    fn count(&self) -> usize {
        self.0
    }

    #[inline(always)]
    fn nth(&self, index: usize) -> Span<T> {
        self.1(index)
    }
}
