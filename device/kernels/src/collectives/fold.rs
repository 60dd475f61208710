//! Reduces any type by any operation, eight running results at a time.
//!
//! Those results are a *unit*: a vector, or half a vector of 8-bit floats. Each host's values are reduced in rank order,
//! and then the hosts' results in their order. A host's result is a *partial*. Partials of narrow floats are *wide*: they
//! stay `f32`s, in two planes with one vector of each unit, so that the sum is rounded only once.

use warpwire_device::allow_races;
use warpwire_device::prelude::*;

use super::arithmetic::Totals;
use super::hosts::ENDS_HOST;
use super::vectors::{self, IN_FLIGHT, clip, unrolled};
use super::{Arithmetic, VECTOR_BYTES};

/// One of the values that are reduced.
#[derive(Clone, Copy)]
pub(super) struct Term {
    pub(super) bytes: Span<u8>,
    /// The rank whose factor applies, and [`ENDS_HOST`].
    pub(super) tag: u32,
}

/// How some terms become a result.
#[derive(Clone, Copy)]
pub(super) struct Fold {
    pub(super) arithmetic: Arithmetic,
    /// Each rank's factor, if the terms have yet to be multiplied.
    pub(super) factors: Span<u64>,
    pub(super) terms: u32,
    /// The units in a term.
    pub(super) units: u32,
    /// How many ranks an average is over, or zero if the result is a partial.
    pub(super) ranks: u32,
    pub(super) wide_terms: bool,
    pub(super) wide_result: bool,
}

impl Fold {
    /// The units in `bytes` of elements.
    #[inline(always)]
    pub(super) fn units_in(arithmetic: Arithmetic, bytes: usize) -> u32 {
        (bytes.div_ceil(VECTOR_BYTES) as u32) << u32::from(arithmetic.is_fp8())
    }

    /// Reduces `unit` of all terms.
    #[inline(always)]
    pub(super) fn unit(&self, unit: u32, term: impl Fn(u32) -> Term) -> Totals {
        let Self { arithmetic, terms, wide_terms, .. } = *self;
        // A thread drops the other half of such a vector, where its neighbour can be storing.
        let is_half = arithmetic.is_fp8() && !wide_terms;
        let vector = (unit >> u32::from(is_half)) as usize;
        let mut queue = [Vec16::default(); IN_FLIGHT];
        let (mut total, mut partial, mut has_total, mut has_partial) =
            ([0; 8], [0; 8], false, false);
        for index in 0..terms {
            if index.is_multiple_of(IN_FLIGHT as u32) {
                unrolled!(|i in 0 1 2 3| {
                    if index + (i as u32) < terms {
                        let bytes = term(index + i as u32).bytes;
                        queue[i] = allow_races(is_half, #[inline(always)] || vectors::load(bytes, vector));
                    }
                });
            }
            let Term { bytes, tag } = term(index);
            let mut next = match wide_terms {
                true => {
                    bytemuck::cast([queue[0], vectors::load(bytes, vector + self.units as usize)])
                }
                false => arithmetic.widen_any(queue[0], unit % 2 == 1),
            };
            // The queue moves up rather than being indexed, so the arithmetic is compiled only once.
            queue = [queue[1], queue[2], queue[3], queue[3]];
            let rank = (tag & !ENDS_HOST) as usize;
            if arithmetic.premultiplies() && rank < self.factors.len() {
                next = arithmetic.scale(next, self.factors.load(rank));
            }
            partial = if has_partial { arithmetic.fold(partial, next) } else { next };
            has_partial = tag & ENDS_HOST == 0 && index + 1 < terms;
            if !has_partial {
                total = if has_total { arithmetic.fold(total, partial) } else { partial };
                has_total = true;
            }
        }
        if self.ranks > 0 { arithmetic.finish(total, self.ranks) } else { total }
    }

    /// Returns the bits of a unit of the result, for [`store`](Self::store).
    #[inline(always)]
    pub(super) fn encode(&self, total: Totals) -> [Vec16; 2] {
        if self.wide_result {
            return bytemuck::cast(total);
        }
        if !self.arithmetic.is_fp8() {
            return [self.arithmetic.narrow(total), Vec16::default()];
        }
        let [low, high] = self.arithmetic.narrow_fp8(total);
        [Vec16([low, high, 0, 0]), Vec16::default()]
    }

    /// Stores as much of a unit of the result as lies within `to`.
    #[inline(always)]
    pub(super) fn store(&self, mut to: Span<u8>, mut unit: u32, [first, second]: [Vec16; 2]) {
        if self.wide_result {
            vectors::store(to, (self.units + unit) as usize, second);
        } else if self.arithmetic.is_fp8() {
            let start = unit as usize * VECTOR_BYTES / 2;
            (to, unit) = (clip(to, start..start + VECTOR_BYTES / 2), 0);
            if let Some(word) = to.cast::<u64>().filter(|word| word.len() == 1) {
                return word.store(0, bytemuck::cast::<_, [u64; 2]>(first)[0]);
            }
        }
        vectors::store(to, unit as usize, first);
    }
}
