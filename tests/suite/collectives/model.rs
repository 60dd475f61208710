//! Inputs, and what reducing them must give, in plain host arithmetic.

use half::{bf16, f16};
use warpwire::{DType, ReduceOp};

use crate::common::random_bytes;

pub(super) const DTYPES: [DType; 14] = {
    use DType::*;
    [F64, F32, F16, Bf16, I64, I32, I16, I8, U64, U32, U16, U8, E4m3, E5m2]
};

pub(super) const OPS: [ReduceOp; 5] =
    [ReduceOp::Sum, ReduceOp::Avg, ReduceOp::Min, ReduceOp::Max, ReduceOp::Product];

pub(super) const BITWISE_OPS: [ReduceOp; 3] = [ReduceOp::BitAnd, ReduceOp::BitOr, ReduceOp::BitXor];

/// The value of an FP8, by its definition.
pub(super) fn from_fp8(dtype: DType, bits: u8) -> f32 {
    let (places, bias) = if dtype == DType::E4m3 { (3, 7) } else { (2, 15) };
    let (exponent, fraction) = (i32::from(bits & 0x7f) >> places, bits % (1 << places));
    let size = match (dtype, bits & 0x7f) {
        (DType::E5m2, 0x7c) => f32::INFINITY,
        (DType::E5m2, 0x7d..) | (_, 0x7f) => f32::NAN,
        _ => {
            let whole = f32::from(fraction) + if exponent > 0 { 2_f32.powi(places) } else { 0.0 };
            whole * 2_f32.powi(exponent.max(1) - bias - places)
        }
    };
    if bits < 0x80 { size } else { -size }
}

/// The nearest finite FP8, or of two the even one.
fn to_fp8(dtype: DType, value: f32) -> u8 {
    if value.is_nan() {
        return 0x7f;
    }
    let finite = (0..0x80).filter(|&bits| from_fp8(dtype, bits).is_finite());
    let distance = |bits: u8| {
        let gap = f64::from(from_fp8(dtype, bits)) - f64::from(value.abs().min(1e6));
        (gap.abs().to_bits(), bits % 2)
    };
    let infinite = value.is_infinite() && dtype == DType::E5m2;
    let size = if infinite { 0x7c } else { finite.min_by_key(|&bits| distance(bits)).unwrap() };
    size | u8::from(value.is_sign_negative()) << 7
}

/// Random elements. Floats are finite, and their sums depend on the order.
pub(super) fn elements(dtype: DType, count: usize, seed: usize) -> Vec<u8> {
    elements_by(dtype, count, seed, |float| float)
}

/// Like [`elements`], but a few floats have the same sum in any order.
pub(super) fn coarse_elements(dtype: DType, count: usize, seed: usize) -> Vec<u8> {
    elements_by(dtype, count, seed, |float| (float * 1024.0).round() / 1024.0)
}

fn elements_by(dtype: DType, count: usize, seed: usize, round: fn(f64) -> f64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let floats = (0..count).map(|_| round((random.f64() - 0.5) * f64::from(1 << random.u32(..4))));
    match dtype {
        DType::F64 => floats.flat_map(f64::to_ne_bytes).collect(),
        DType::F32 => floats.flat_map(|one| (one as f32).to_ne_bytes()).collect(),
        DType::F16 => floats.flat_map(|one| f16::from_f64(one).to_ne_bytes()).collect(),
        DType::Bf16 => floats.flat_map(|one| bf16::from_f64(one).to_ne_bytes()).collect(),
        DType::E4m3 | DType::E5m2 => floats.map(|one| to_fp8(dtype, one as f32)).collect(),
        _ => random_bytes(seed, count * dtype.size()),
    }
}

/// `inputs`, reduced host by host. If there are `factors`, each input is first multiplied by its own.
pub(super) fn reduced(
    dtype: DType,
    op: ReduceOp,
    inputs: &[&[u8]],
    (factors, hosts): (&[Vec<u8>], &[Vec<usize>]),
) -> Vec<u8> {
    if BITWISE_OPS.contains(&op) {
        let combine = |a, b| match op {
            ReduceOp::BitAnd => a & b,
            ReduceOp::BitOr => a | b,
            _ => a ^ b,
        };
        let byte = |at: usize| inputs.iter().map(|input| input[at]).reduce(combine).unwrap();
        return (0..inputs[0].len()).map(byte).collect();
    }
    macro_rules! reduce {
        ($element:ty, $widen:expr, $narrow:expr, $add:expr, $mul:expr, $divide:expr) => {{
            let size = size_of::<$element>();
            let read = |bytes: &[u8]| $widen(<$element>::from_ne_bytes(bytes.try_into().unwrap()));
            let results = (0..inputs[0].len()).step_by(size).map(|at| {
                let of = |&rank: &usize| {
                    let value = read(&inputs[rank][at..at + size]);
                    factors.get(rank).map_or(value, |factor| $mul(value, read(factor)))
                };
                let fold = |a, b| match op {
                    ReduceOp::Min if b < a => b,
                    ReduceOp::Max if b > a => b,
                    ReduceOp::Min | ReduceOp::Max => a,
                    ReduceOp::Product => $mul(a, b),
                    _ => $add(a, b),
                };
                let partials = hosts.iter().flat_map(|host| host.iter().map(of).reduce(fold));
                let total = partials.reduce(fold);
                let ranks = if op == ReduceOp::Avg { inputs.len() } else { 1 };
                $narrow($divide(total.unwrap(), ranks))
            });
            results.flat_map(<$element>::to_ne_bytes).collect()
        }};
    }
    macro_rules! floats {
        ($element:ty, $wide:ty, $narrow:expr) => {
            floats!($element, $wide, $narrow, <$wide>::from)
        };
        ($element:ty, $wide:ty, $narrow:expr, $widen:expr) => {
            reduce!($element, $widen, $narrow, |a, b| a + b, |a, b| a * b, |sum, n| sum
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
        DType::E4m3 | DType::E5m2 => {
            floats!(u8, f32, |value| to_fp8(dtype, value), |bits| from_fp8(dtype, bits))
        }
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
