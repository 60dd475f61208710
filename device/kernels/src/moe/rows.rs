//! Moving and summing rows. A warp takes one piece of one row at a time, so that a block stays busy
//! whether it has one token or many.
#![expect(clippy::needless_range_loop, reason = "iterating would put the arrays in local memory")]

use core::ops::Range;

use warpwire_device::prelude::*;
use warpwire_device::{Pod, fma};

use super::{Shape, Term};

/// Accesses that each lane makes in a piece.
const DEPTH: usize = 2;
/// Elements in a piece: `DEPTH` 16-byte accesses by each lane.
const PIECE: usize = DEPTH * 32 * 8;
/// Rows of a sum whose loads are in flight together.
const BATCH: usize = 4;

/// The pieces of `rows` rows that fall to `warp`, as a row and its columns.
#[inline(always)]
pub(super) fn pieces(
    warp: Warp,
    rows: usize,
    shape: Shape,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    let hidden = shape.hidden as usize;
    let per_row = hidden.div_ceil(PIECE).max(1);
    warp.deal(rows * per_row).map(move |item| {
        let start = item % per_row * PIECE;
        (item / per_row, start..hidden.min(start + PIECE))
    })
}

/// The set bits of a mask, lowest first.
#[inline(always)]
pub(super) fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// What a lane moves in one access.
trait Unit: Pod {
    type Sum: Copy;
    const ZERO: Self::Sum;
    fn add_to(self, sum: &mut Self::Sum, weight: f32);
    fn round(sum: Self::Sum) -> Self;
}

impl Unit for Bf16 {
    type Sum = f32;
    const ZERO: f32 = 0.0;

    #[inline(always)]
    fn add_to(self, sum: &mut f32, weight: f32) {
        *sum = fma(self.to_f32(), weight, *sum);
    }

    #[inline(always)]
    fn round(sum: f32) -> Self {
        Self::from_f32(sum)
    }
}

impl Unit for Vec16 {
    type Sum = [[f32; 2]; 4];
    const ZERO: Self::Sum = [[0.0; 2]; 4];

    #[inline(always)]
    fn add_to(self, sum: &mut Self::Sum, weight: f32) {
        for i in 0..4 {
            let [first, second] = Bf16::unpack(self.0[i]);
            sum[i] = [fma(first, weight, sum[i][0]), fma(second, weight, sum[i][1])];
        }
    }

    #[inline(always)]
    fn round([a, b, c, d]: Self::Sum) -> Self {
        Self([Bf16::pack(a), Bf16::pack(b), Bf16::pack(c), Bf16::pack(d)])
    }
}

/// Some columns of a matrix: row `r` is the `len` units from `first + r * stride`.
#[derive(Clone, Copy)]
pub(super) struct Columns<U> {
    units: Span<U>,
    first: usize,
    stride: usize,
}

impl Columns<Bf16> {
    #[inline(always)]
    pub(super) fn new(matrix: Span<Bf16>, first: usize, shape: Shape) -> Self {
        Self { units: matrix, first, stride: shape.hidden as usize }
    }

    /// The same columns in 16-byte units, if every row is aligned for that.
    #[inline(always)]
    fn wide(self) -> Option<Columns<Vec16>> {
        let units = self.units.cast().filter(|_| self.stride.is_multiple_of(8))?;
        Some(Columns { units, first: self.first / 8, stride: self.stride / 8 })
    }
}

impl<U: Pod> Columns<U> {
    #[inline(always)]
    fn row(self, row: u32, len: usize) -> Span<U> {
        let start = self.first + row as usize * self.stride;
        self.units.slice(start..start + len)
    }
}

/// The units from `start` on that fall to the calling lane; zeros past the end.
#[inline(always)]
fn fetch<U: Unit>(warp: Warp, from: Span<U>, start: usize) -> [U; DEPTH] {
    let mut units = [U::zeroed(); DEPTH];
    for depth in 0..DEPTH {
        let at = start + depth * 32 + warp.thread_rank();
        if at < from.len() {
            units[depth] = from.load(at);
        }
    }
    units
}

#[inline(always)]
fn deposit<U: Unit>(warp: Warp, to: Span<U>, start: usize, units: [U; DEPTH]) {
    for depth in 0..DEPTH {
        let at = start + depth * 32 + warp.thread_rank();
        if at < to.len() {
            to.store(at, units[depth]);
        }
    }
}

/// Copies the piece `from` into the row of each lane's `term`.
#[inline(always)]
pub(super) fn scatter(warp: Warp, from: Span<Bf16>, to: Columns<Bf16>, term: Term) {
    match (from.cast(), to.wide()) {
        (Some(from), Some(to)) => scatter_units(warp, from, to, term),
        _ => scatter_units(warp, from, to, term),
    }
}

#[inline(always)]
fn scatter_units<U: Unit>(warp: Warp, from: Span<U>, to: Columns<U>, term: Term) {
    let mut start = 0;
    while start < from.len() {
        let units = fetch(warp, from, start);
        for lane in lanes(warp.ballot(term.row != Term::NO_ROW)) {
            deposit(warp, to.row(warp.shuffle(term.row, lane), from.len()), start, units);
        }
        start += DEPTH * 32;
    }
}

/// Fills the piece `to` with the weighted sum of the rows of the lanes' `term`s. It adds in `f32`
/// and in lane order, so the result does not depend on the schedule.
#[inline(always)]
pub(super) fn gather(warp: Warp, to: Span<Bf16>, from: Columns<Bf16>, term: Term) {
    match (to.cast(), from.wide()) {
        (Some(to), Some(from)) => gather_units(warp, to, from, term),
        _ => gather_units(warp, to, from, term),
    }
}

#[inline(always)]
fn gather_units<U: Unit>(warp: Warp, to: Span<U>, from: Columns<U>, term: Term) {
    let present = warp.ballot(term.row != Term::NO_ROW);
    let mut start = 0;
    while start < to.len() {
        let mut sums = [U::ZERO; DEPTH];
        let mut left = present;
        while left != 0 {
            let mut batch = [(0.0, [U::zeroed(); DEPTH]); BATCH];
            let count = left.count_ones() as usize;
            for i in 0..BATCH {
                if left != 0 {
                    let Term { row, weight } = warp.shuffle(term, left.trailing_zeros() as usize);
                    batch[i] = (weight, fetch(warp, from.row(row, to.len()), start));
                    left &= left - 1;
                }
            }
            for i in 0..BATCH {
                if i < count {
                    for depth in 0..DEPTH {
                        batch[i].1[depth].add_to(&mut sums[depth], batch[i].0);
                    }
                }
            }
        }
        let mut units = [U::zeroed(); DEPTH];
        for depth in 0..DEPTH {
            units[depth] = U::round(sums[depth]);
        }
        deposit(warp, to, start, units);
        start += DEPTH * 32;
    }
}
