//! The bulk of a reduction on the emulator, which is what reduces PyTorch's CPU tensors.
//!
//! A GPU's threads take neighbouring vectors at the same time. Emulated threads run one after another, so each takes a
//! run of vectors instead, and chooses its arithmetic and finds its targets once for the whole run.

use warpwire_device::prelude::*;

use super::vectors::{self, clip};
use super::{Arithmetic, DType, Plan, Ranks, ReduceOp, VECTOR_BYTES};

/// The vectors of a run. Its results stay in the first-level cache.
const RUN: usize = 512;

/// Reduces `own`, from vector `first` on, with the other senders' `rows`, and writes that to each of the `targets`.
pub(super) fn reduce(
    block: Block,
    plan: &Plan,
    (rows, first): (Span<Vec16>, usize),
    (me, own): (u32, Span<u8>),
    targets: impl Iterator<Item = Span<u8>> + Clone,
) {
    let count = own.len().div_ceil(VECTOR_BYTES);
    for start in block.each((count - first).div_ceil(RUN)).map(|run| first + run * RUN) {
        let mut results = [Vec16::default(); RUN];
        let results = &mut results[..RUN.min(count - start)];
        // Each of these sums gets a loop of its own, in which the arithmetic is a constant.
        macro_rules! fill {
            ($($dtype:ident),*) => {
                $(if plan.arithmetic == const { sum(DType::$dtype) } {
                    let plan = Plan { arithmetic: const { sum(DType::$dtype) }, ..*plan };
                    fill(results, plan, (rows, start), (me, own));
                } else)* {
                    fill(results, *plan, (rows, start), (me, own));
                }
            };
        }
        fill!(F32, F64, Bf16, I32, I64);

        // SAFETY: the span is used only while `results` lives, and nothing else uses that meanwhile.
        let from =
            unsafe { Span::from_raw_parts(results.as_mut_ptr().cast(), size_of_val(results)) };
        for target in targets.clone() {
            let to = clip(target, start * VECTOR_BYTES..start * VECTOR_BYTES + from.len());
            to.copy_from(block.thread(), from.slice(..to.len()));
        }
    }
}

const fn sum(dtype: DType) -> Arithmetic {
    Arithmetic::new(dtype, ReduceOp::Sum, false)
}

#[inline(always)]
fn fill(
    results: &mut [Vec16],
    plan: Plan,
    (rows, start): (Span<Vec16>, usize),
    (me, own): (u32, Span<u8>),
) {
    let (Plan { arithmetic, senders: Ranks { first, count }, .. }, stride) =
        (plan, plan.piece_bytes / VECTOR_BYTES);
    for (result, vector) in results.iter_mut().zip(start..) {
        let of = |rank: u32| match rank == me {
            true => vectors::load(own, vector),
            false => rows.load(vector + rank as usize * stride),
        };
        let mut total = arithmetic.widen(of(first));
        for rank in first + 1..first + count {
            total = arithmetic.fold(total, arithmetic.widen(of(rank)));
        }
        *result = arithmetic.narrow(arithmetic.finish(total, count));
    }
}
