//! Dividing rows among warps, so that all are equally busy whether there is one row or many.

use core::ops::Range;

use warpwire_device::prelude::*;
use warpwire_device::{Pod, Zeroable};

/// The quotient and remainder of numbers below 2^32, which a GPU finds several times faster.
#[inline(always)]
fn divide(value: usize, by: usize) -> (usize, usize) {
    let quotient = (value as u32 / (by as u32).max(1)) as usize;
    (quotient, value - quotient * by)
}

/// A number below 2^31 that the host knows, with which dividing takes one multiplication.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(super) struct Divisor {
    by: usize,
    /// `2^63 / by`, rounded up.
    inverse: u64,
}

impl Divisor {
    #[inline]
    pub(super) fn new(by: usize) -> Self {
        Self { by, inverse: (1_u64 << 63).div_ceil(by.max(1) as u64) }
    }

    /// The quotient and remainder of a `value` below 2^32.
    #[inline(always)]
    pub(super) fn divide(self, value: usize) -> (usize, usize) {
        let quotient =
            ((u128::from(value as u32) * u128::from(self.inverse)) >> 63) as u32 as usize;
        (quotient, value - quotient * self.by)
    }
}

/// One of the warps that share some work.
#[derive(Clone, Copy)]
pub(super) struct Worker {
    pub(super) index: usize,
    pub(super) count: usize,
}

impl Worker {
    #[inline(always)]
    pub(super) fn of_block(block: Block) -> Self {
        Self { index: block.warp().index(), count: block.warp().count() }
    }

    /// Neighbours are in different blocks, so that little work still spreads over all SMs.
    #[inline(always)]
    pub(super) fn of_grid(block: Block) -> Self {
        let Self { index, count } = Self::of_block(block);
        Self { index: index * block.count() + block.index(), count: count * block.count() }
    }

    /// This worker's contiguous share of `rows` rows of `len`, each cut into `grain`s: a row and its
    /// columns at a time. There are fewer than 2^31 grains.
    #[inline(always)]
    pub(super) fn stripes(
        self,
        rows: usize,
        len: usize,
        grain: usize,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        let per_row = divide(len + grain - 1, grain).0;
        let (total, (mut row, mut first), mut left) = (rows * per_row, (0, 0), 0);
        if self.index < total {
            let share =
                if total <= self.count { 1 } else { divide(total + self.count - 1, self.count).0 };
            (row, first) = if rows == 1 {
                (0, self.index * share)
            } else {
                divide(self.index * share, per_row)
            };
            left = total.saturating_sub(self.index * share).min(share);
        }
        core::iter::from_fn(
            #[inline(always)]
            move || {
                let grains = per_row.wrapping_sub(first).min(left);
                let stripe = (row, first * grain..len.min((first + grains) * grain));
                (row, first, left) = (row + 1, 0, left - grains);
                (grains > 0).then_some(stripe)
            },
        )
    }
}
