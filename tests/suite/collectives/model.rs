//! Inputs, and what reducing them must give, in plain host arithmetic.

use half::{bf16, f16};
use warpwire::{DType, ReduceOp};

use crate::common::random_bytes;

pub(super) const DTYPES: [DType; 12] = {
    use DType::*;
    [F64, F32, F16, Bf16, I64, I32, I16, I8, U64, U32, U16, U8]
};

pub(super) const OPS: [ReduceOp; 5] =
    [ReduceOp::Sum, ReduceOp::Avg, ReduceOp::Min, ReduceOp::Max, ReduceOp::Product];

/// Random elements. Floats are finite, and their sums depend on the order.
pub(super) fn elements(dtype: DType, count: usize, seed: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let floats = (0..count).map(|_| (random.f64() - 0.5) * f64::from(1 << random.u32(..4)));
    match dtype {
        DType::F64 => floats.flat_map(f64::to_ne_bytes).collect(),
        DType::F32 => floats.flat_map(|one| (one as f32).to_ne_bytes()).collect(),
        DType::F16 => floats.flat_map(|one| f16::from_f64(one).to_ne_bytes()).collect(),
        DType::Bf16 => floats.flat_map(|one| bf16::from_f64(one).to_ne_bytes()).collect(),
        _ => random_bytes(seed, count * dtype.size()),
    }
}

/// `inputs`, reduced in order.
pub(super) fn reduced(dtype: DType, op: ReduceOp, inputs: &[&[u8]]) -> Vec<u8> {
    macro_rules! reduce {
        ($element:ty, $widen:expr, $narrow:expr, $add:expr, $mul:expr, $divide:expr) => {{
            let size = size_of::<$element>();
            let results = (0..inputs[0].len()).step_by(size).map(|at| {
                let read = |input: &&[u8]| input[at..at + size].try_into().unwrap();
                let all = inputs.iter().map(read).map(<$element>::from_ne_bytes).map($widen);
                let total = all.reduce(|a, b| match op {
                    ReduceOp::Min => a.min(b),
                    ReduceOp::Max => a.max(b),
                    ReduceOp::Product => $mul(a, b),
                    _ => $add(a, b),
                });
                let ranks = if op == ReduceOp::Avg { inputs.len() } else { 1 };
                $narrow($divide(total.unwrap(), ranks))
            });
            results.flat_map(<$element>::to_ne_bytes).collect()
        }};
    }
    macro_rules! floats {
        ($element:ty, $wide:ty, $narrow:expr) => {
            reduce!($element, <$wide>::from, $narrow, |a, b| a + b, |a, b| a * b, |sum, n| sum
                / n as $wide)
        };
    }
    macro_rules! integers {
        ($int:ty) => {
            reduce!(
                $int,
                <$int>::from,
                <$int>::from,
                <$int>::wrapping_add,
                <$int>::wrapping_mul,
                |sum, n| sum / n as $int
            )
        };
    }
    match dtype {
        DType::F64 => floats!(f64, f64, f64::from),
        DType::F32 => floats!(f32, f32, f32::from),
        DType::F16 => floats!(f16, f32, f16::from_f32),
        DType::Bf16 => floats!(bf16, f32, bf16::from_f32),
        DType::I64 => integers!(i64),
        DType::I32 => integers!(i32),
        DType::I16 => integers!(i16),
        DType::I8 => integers!(i8),
        DType::U64 => integers!(u64),
        DType::U32 => integers!(u32),
        DType::U16 => integers!(u16),
        DType::U8 => integers!(u8),
        _ => unreachable!("{dtype:?} has no model"),
    }
}
