//! Reduces some spans into others.
#![allow(clippy::needless_range_loop, reason = "iterators would put the arrays in local memory")]

use bytemuck::{Pod, Zeroable};
use warpwire_simt::mem;
use warpwire_simt::thread::{self, block_faulted};

use crate::fault::{outcome_of, stop};
use crate::{Coop, Reducible, Reduction, Result, Span, Spans, Vec16, check, fault};

/// Loads from one source that a thread makes before it uses any.
const IN_FLIGHT: usize = 4;
const VECTOR_BYTES: usize = size_of::<Vec16>();

/// Reduces `sources` element by element, from the first to the last, and stores the result in each of
/// `targets`, like NCCL's `ncclLocalReduceSumCopy`. The group is synchronised before and after. A single source
/// is copied bit for bit.
///
/// All spans have one length. They can be local, shared or a direct peer's, and have any alignment;
/// accesses are 16 bytes wide if all start equally far past a multiple of 16 bytes. A target may be
/// exactly one of the sources, but any other overlap gives unspecified values.
///
/// Its loads in flight take registers, so give the kernel a `max_threads` of 512 or less.
///
/// ```
/// use warpwire_device::prelude::*;
/// use warpwire_device::{Reduction, reduce_copy};
///
/// fn add_residual(block: Block, x: Span<Bf16>, residual: Span<Bf16>) -> Result<()> {
///     reduce_copy(block, Reduction::Sum, x, [x, residual])
/// }
///
/// fn column_maxima(warp: Warp, maxima: Span<f32>, rows: usize, matrix: Span<f32>) -> Result<()> {
///     reduce_copy(warp, Reduction::Max, maxima, (rows, |row| matrix.row(row, maxima.len())))
/// }
/// ```
///
/// # Errors
/// Faults if there is no source or the lengths differ, and fails if a thread of the block has faulted. Stops
/// the thread if a closure returns a span of another length or alignment than it did at first.
#[inline(always)]
#[track_caller]
pub fn reduce_copy<T: Reducible>(
    coop: impl Coop,
    reduction: Reduction,
    targets: impl Spans<T>,
    sources: impl Spans<T>,
) -> Result<()> {
    reduce_unchecked(coop, reduction, targets, sources)?;
    outcome_of(coop.all(!block_faulted()))
}

/// [`reduce_copy`] without its look at the block's faults, which a foreign kernel keeps elsewhere.
#[inline(always)]
#[track_caller]
pub(crate) fn reduce_unchecked<T: Reducible>(
    coop: impl Coop,
    reduction: Reduction,
    targets: impl Spans<T>,
    sources: impl Spans<T>,
) -> Result<()> {
    if sources.count() == 0 {
        return Err(fault!("a reduction needs at least one source"));
    }
    let first = sources.nth(0);
    let skew = survey(first, &sources)? | survey(first, &targets)?;
    let lanes = const { VECTOR_BYTES / size_of::<T>() };
    let head =
        ((first.as_ptr() as usize).wrapping_neg() % VECTOR_BYTES / size_of::<T>()).min(first.len());
    let vectors = if skew == 0 { (first.len() - head) / lanes } else { 0 };
    let body = vectors * lanes;

    check::copy(coop, first, first);
    coop.sync();
    let job = Job { reduction, first, targets, sources };
    // SAFETY: vectors start on a multiple of 16 bytes in `first`, and end within it. The single
    // elements are those on either side of them.
    unsafe {
        job.run::<Vec16>(coop, vectors, |piece| head + piece * lanes);
        job.run::<T>(
            coop,
            first.len() - body,
            |piece| if piece < head { piece } else { piece + body },
        );
    }
    coop.sync();
    Ok(())
}

/// Checks the lengths, and gives zero if all `spans` are aligned like `first`.
#[inline(always)]
#[track_caller]
fn survey<T: Pod>(first: Span<T>, spans: &impl Spans<T>) -> Result<usize> {
    let mut skew = 0;
    for index in 0..spans.count() {
        thread::keep_rolled();
        let span = spans.nth(index);
        if span.len() != first.len() {
            return Err(fault!(
                "a reduction has spans of {} and of {} elements",
                first.len(),
                span.len()
            ));
        }
        skew |= first.as_ptr() as usize ^ span.as_ptr() as usize;
    }
    Ok(skew % VECTOR_BYTES)
}

struct Job<T, Targets, Sources> {
    reduction: Reduction,
    first: Span<T>,
    targets: Targets,
    sources: Sources,
}

/// The running results of one piece. Those beyond its lanes are never used, and take no registers.
type Totals<T> = [<T as Reducible>::Wide; VECTOR_BYTES];

impl<T: Reducible, Targets: Spans<T>, Sources: Spans<T>> Job<T, Targets, Sources> {
    /// Does the calling thread's share of `count` pieces, each a `P`: one `T` or a vector of them.
    /// A thread reads a piece of every source before it writes it, which makes working in place safe.
    ///
    /// # Safety
    /// For each piece, a `P` at element `start(piece)` of `first` is aligned and in bounds.
    #[inline(always)]
    #[track_caller]
    unsafe fn run<P: Pod>(&self, coop: impl Coop, count: usize, start: impl Fn(usize) -> usize) {
        let (mut next, step) = (coop.thread_rank(), coop.size());
        while next < count {
            thread::keep_rolled();
            // Loads past the end read the last piece again. Behind a branch, each load would be
            // unpacked, and so waited for, before the next began.
            let mut starts = [0; IN_FLIGHT];
            for i in 0..IN_FLIGHT {
                starts[i] = start((next + i * step).min(count - 1));
            }
            let wanted = |i: usize| next + i * step < count;
            // SAFETY: the caller guarantees that a `P` at each of `starts` is aligned and within `first`.
            let mut pieces = unsafe { load::<T, P>(self.first, starts, wanted) };
            if self.sources.count() > 1 {
                let mut totals = [Totals::<T>::zeroed(); IN_FLIGHT];
                absorb::<T, P>(&mut totals, pieces, None);
                for index in 1..self.sources.count() {
                    thread::keep_rolled();
                    // SAFETY: the span is as long as `first`, and aligned like it.
                    let more =
                        unsafe { load(self.checked::<P>(self.sources.nth(index)), starts, wanted) };
                    // One branch for all the lanes, where the reduction is not a constant.
                    match self.reduction {
                        Reduction::Sum => absorb::<T, P>(&mut totals, more, Some(Reduction::Sum)),
                        Reduction::Product => {
                            absorb::<T, P>(&mut totals, more, Some(Reduction::Product))
                        }
                        Reduction::Min => absorb::<T, P>(&mut totals, more, Some(Reduction::Min)),
                        Reduction::Max => absorb::<T, P>(&mut totals, more, Some(Reduction::Max)),
                    }
                }
                pieces = round::<T, P>(&totals);
            }
            for index in 0..self.targets.count() {
                thread::keep_rolled();
                let target = self.checked::<P>(self.targets.nth(index));
                for i in 0..IN_FLIGHT {
                    if wanted(i) {
                        // SAFETY: as for the sources.
                        unsafe { mem::store(target.as_ptr().add(starts[i]).cast(), pieces[i]) };
                    }
                }
            }
            next += IN_FLIGHT * step;
        }
    }

    /// Checks `span` again, since a closure need not return the span that `survey` saw.
    #[inline(always)]
    #[track_caller]
    fn checked<P>(&self, span: Span<T>) -> Span<T> {
        let skew = self.first.as_ptr() as usize ^ span.as_ptr() as usize;
        if span.len() != self.first.len() || !skew.is_multiple_of(align_of::<P>()) {
            stop!("a span of a reduction changed while it ran");
        }
        span
    }
}

/// # Safety
/// A `P` at each of `starts` is aligned and in bounds.
#[inline(always)]
#[track_caller]
unsafe fn load<T: Pod, P: Pod>(
    span: Span<T>,
    starts: [usize; IN_FLIGHT],
    wanted: impl Fn(usize) -> bool,
) -> [P; IN_FLIGHT] {
    let mut pieces = [P::zeroed(); IN_FLIGHT];
    for i in 0..IN_FLIGHT {
        // Another thread may be writing a piece that this one loads again and drops.
        let _quiet = (check::is_on() && !wanted(i)).then(check::quiet);
        // SAFETY: the caller guarantees that a `P` at `starts[i]` is aligned and within `span`.
        pieces[i] = unsafe { mem::load(span.as_ptr().add(starts[i]).cast()) };
    }
    pieces
}

/// Combines `pieces` with the totals or, without a reduction, starts the totals from them.
#[inline(always)]
fn absorb<T: Reducible, P: Pod>(
    totals: &mut [Totals<T>; IN_FLIGHT],
    pieces: [P; IN_FLIGHT],
    reduction: Option<Reduction>,
) {
    for i in 0..IN_FLIGHT {
        let lanes: &[T] = bytemuck::cast_slice(core::slice::from_ref(&pieces[i]));
        for lane in 0..lanes.len() {
            totals[i][lane] = match reduction {
                Some(reduction) => T::combine(reduction, totals[i][lane], lanes[lane].widen()),
                None => lanes[lane].widen(),
            };
        }
    }
}

#[inline(always)]
fn round<T: Reducible, P: Pod>(totals: &[Totals<T>; IN_FLIGHT]) -> [P; IN_FLIGHT] {
    let mut pieces = [P::zeroed(); IN_FLIGHT];
    for i in 0..IN_FLIGHT {
        let lanes: &mut [T] = bytemuck::cast_slice_mut(core::slice::from_mut(&mut pieces[i]));
        for lane in 0..lanes.len() {
            lanes[lane] = T::narrow(totals[i][lane]);
        }
    }
    pieces
}
