//! The functions of `f32` that `core` lacks.
//!
//! They use only operations that IEEE 754 fixes, and not the GPU's approximate instructions. So the GPU and the emulator
//! give the same bits, but for those of a NaN. `tests/math.rs` holds each to its stated error, in units in the last
//! place (ulp).

use core::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_PI_2, LN_2, LOG2_E};

use warpwire_simt::float;

/// What `LN_2` and `FRAC_PI_2` lack of their exact values.
const LN_2_REST: f32 = -1.904_654_2e-9;
const FRAC_PI_2_REST: [f32; 2] = [-4.371_139e-8, -1.715_124_5e-15];
/// The first 200 bits of 2 / pi.
const FRAC_2_PI_BITS: [u128; 2] =
    [0xa2_f983_6e4e_4415_29fc, 0x2757_d1f5_34dd_c0db_6295_993c_4390_41fe];
/// Added to a small number, this leaves the nearest integer in the sum's low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// Returns the correctly rounded square root of `value`, like CUDA's `__fsqrt_rn`.
#[inline(always)]
pub fn sqrt(value: f32) -> f32 {
    float::sqrt(value)
}

/// Returns `a * b + c`, rounded once, like CUDA's `fmaf`. Rust never fuses the two operations by itself.
#[inline(always)]
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    float::fma(a, b, c)
}

/// Returns one over the square root of `value`, within 1.5 ulp, like CUDA's `rsqrtf`.
#[inline(always)]
pub fn rsqrt(value: f32) -> f32 {
    1.0 / sqrt(value)
}

/// The coefficients start at the highest power.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    (1..N).fold(coefficients[0], |sum, index| fma(sum, x, coefficients[index]))
}

/// The integer that is nearest to `a * b`, in both types.
#[inline(always)]
fn nearest(a: f32, b: f32) -> (f32, i32) {
    let sum = fma(a, b, ROUNDER);
    (sum - ROUNDER, sum.to_bits().wrapping_sub(ROUNDER.to_bits()).cast_signed())
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) << 23).cast_unsigned())
}

/// `e^r - 1` for an `r` up to ln(2) / 2, by Taylor's series.
#[inline(always)]
fn exp_minus_one(r: f32) -> f32 {
    fma(r * r, polynomial(r, [1. / 5040., 1. / 720., 1. / 120., 1. / 24., 1. / 6., 0.5]), r)
}

/// `e^r * 2^n`. Two steps reach the subnormals and infinity.
#[inline(always)]
fn scaled_exp(r: f32, n: i32) -> f32 {
    (1.0 + exp_minus_one(r)) * power_of_two(n >> 1) * power_of_two(n - (n >> 1))
}

/// `r` and `n`, such that `x` is `r + n * ln(2)`.
#[inline(always)]
fn reduce_by_ln_2(x: f32) -> (f32, i32) {
    let (whole, n) = nearest(x, LOG2_E);
    (fma(whole, -LN_2_REST, fma(whole, -LN_2, x)), n)
}

/// Returns e to the power of `value`, within 1.1 ulp, like CUDA's `expf`.
#[inline(always)]
pub fn exp(value: f32) -> f32 {
    let (r, n) = reduce_by_ln_2(value.clamp(-104.0, 89.0));
    scaled_exp(r, n)
}

/// Returns 2 to the power of `value`, within 1.1 ulp, like CUDA's `exp2f`.
#[inline(always)]
pub fn exp2(value: f32) -> f32 {
    let value = value.clamp(-151.0, 129.0);
    let (whole, n) = nearest(value, 1.0);
    scaled_exp((value - whole) * LN_2, n)
}

/// Returns the hyperbolic tangent of `value`, within 2.5 ulp, like CUDA's `tanhf`.
#[inline(always)]
pub fn tanh(value: f32) -> f32 {
    let (r, n) = reduce_by_ln_2((2.0 * value.abs()).clamp(0.0, 20.0));
    let grown = fma(exp_minus_one(r), power_of_two(n), power_of_two(n) - 1.0);
    (grown / (grown + 2.0)).copysign(value)
}

/// `finish(n, ln(m))`, where `value` is `m * 2^n` and `m` is near 1.
#[inline(always)]
fn logarithm(value: f32, finish: impl FnOnce(f32, f32) -> f32) -> f32 {
    let (normal, shift) =
        if value < f32::MIN_POSITIVE { (value * power_of_two(24), 24) } else { (value, 0) };
    let n = normal.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()).cast_signed() >> 23;
    let f = f32::from_bits(normal.to_bits().wrapping_sub((n << 23).cast_unsigned())) - 1.0;
    // ln(1 + f) is 2 atanh(s), and 2 s is f - s f.
    let s = f / (2.0 + f);
    let series = s * s * polynomial(s * s, [2. / 9., 2. / 7., 2. / 5., 2. / 3.]);
    let result = finish((n - shift) as f32, fma(s, series - f, f));
    match value {
        0.0 => f32::NEG_INFINITY,
        f32::INFINITY => value,
        0.0.. => result,
        _ => f32::NAN,
    }
}

/// Returns the natural logarithm of `value`, within 1.5 ulp, like CUDA's `logf`.
#[inline(always)]
pub fn log(value: f32) -> f32 {
    logarithm(value, |n, rest| fma(n, LN_2, fma(n, LN_2_REST, rest)))
}

/// Returns the logarithm of `value` to base 2, within 2 ulp, like CUDA's `log2f`.
#[inline(always)]
pub fn log2(value: f32) -> f32 {
    logarithm(value, |n, rest| fma(rest, LOG2_E, n))
}

/// `r` and the low bits of `n`, such that `x` is `r + n * pi / 2`. `x` is not negative.
#[inline(always)]
fn reduce_by_quarter_turns(x: f32) -> (f32, i32) {
    if x >= 65536.0 {
        return reduce_large(x);
    }
    let (whole, n) = nearest(x, FRAC_2_PI);
    (fma(whole, -FRAC_PI_2_REST[1], fma(whole, -FRAC_PI_2_REST[0], fma(whole, -FRAC_PI_2, x))), n)
}

/// Payne and Hanek's method: multiplies by only those 96 bits of 2 / pi that neither make whole turns nor vanish.
#[cold]
#[inline(never)]
fn reduce_large(x: f32) -> (f32, i32) {
    let (significand, shift) = (x.to_bits() & 0x7f_ffff | 0x80_0000, 256 - (x.to_bits() >> 23));
    let bits = FRAC_2_PI_BITS[1].wrapping_shr(shift) | FRAC_2_PI_BITS[0].wrapping_shl(128 - shift);
    let product = bits.wrapping_mul(significand.into());
    let r = (product >> 30) as i64 as f64 * (core::f64::consts::FRAC_PI_2 / (1_u128 << 64) as f64);
    (if x.is_finite() { r as f32 } else { f32::NAN }, ((product >> 93) as i32).wrapping_add(1) >> 1)
}

/// `sin(r + n * pi / 2)`, by Taylor's series.
#[inline(always)]
fn sine(r: f32, n: i32) -> f32 {
    let square = r * r;
    let value = match n & 1 {
        0 => fma(
            r * square,
            polynomial(square, [1. / 362_880., -1. / 5040., 1. / 120., -1. / 6.]),
            r,
        ),
        _ => polynomial(square, [-1. / 3_628_800., 1. / 40_320., -1. / 720., 1. / 24., -0.5, 1.0]),
    };
    if n & 2 == 0 { value } else { -value }
}

/// Returns the sine of `radians`, within 1.6 ulp for any finite value, like CUDA's `sinf`.
#[inline(always)]
pub fn sin(radians: f32) -> f32 {
    let (r, n) = reduce_by_quarter_turns(radians.abs());
    sine(r, if radians.is_sign_negative() { n.wrapping_add(2) } else { n })
}

/// Returns the cosine of `radians`, within 1.6 ulp for any finite value, like CUDA's `cosf`.
#[inline(always)]
pub fn cos(radians: f32) -> f32 {
    let (r, n) = reduce_by_quarter_turns(radians.abs());
    sine(r, n.wrapping_add(1))
}
