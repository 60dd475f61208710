//! The bulk of a reduction on the emulator, which is what reduces PyTorch's CPU tensors.
//!
//! A GPU's threads take neighbouring vectors at the same time. Emulated threads run one after another, so each takes a
//! run of units instead, and chooses its arithmetic and finds its terms and targets once for the whole run.

use core::ops::Range;

use warpwire_device::prelude::*;

use super::super::fold::Fold;
use super::super::{Arithmetic, DType};
use super::Task;

/// The units of a run. Its results stay in the first-level cache.
const RUN: usize = 256;
/// The most terms that are looked up ahead.
const KNOWN: usize = 16;

pub(super) fn reduce(sum: Task<'_>, units: Range<u32>) {
    for start in
        sum.block.warp().each(units.len().div_ceil(RUN)).map(|run| units.start + (run * RUN) as u32)
    {
        let mut results = [[Vec16::default(); 2]; RUN];
        let results = &mut results[..RUN.min((units.end - start) as usize)];
        // Each of these sums gets a loop of its own, in which the arithmetic is a constant.
        macro_rules! fill {
            ($($dtype:ident),*) => {
                $(if sum.fold.arithmetic == const { Arithmetic::sum(DType::$dtype) } && !sum.fold.wide_terms {
                    let arithmetic = const { Arithmetic::sum(DType::$dtype) };
                    fill(results, sum, Fold { arithmetic, wide_terms: false, ..sum.fold }, start);
                } else)* {
                    fill(results, sum, sum.fold, start);
                }
            };
        }
        fill!(F32, F64, Bf16, I32, I64);
        let fold = sum.fold;
        sum.each_target(|to| {
            results.iter().zip(start..).for_each(|(result, unit)| fold.store(to, unit, *result));
        });
    }
}

#[inline(always)]
fn fill(results: &mut [[Vec16; 2]], sum: Task<'_>, fold: Fold, start: u32) {
    let known: [_; KNOWN] =
        core::array::from_fn(|index| sum.term((index as u32).min(fold.terms - 1)));
    let term = |index: u32| known.get(index as usize).copied().unwrap_or_else(|| sum.term(index));
    for (result, unit) in results.iter_mut().zip(start..) {
        *result = fold.encode(fold.unit(unit, term));
    }
}
