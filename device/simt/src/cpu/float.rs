//! Floating-point operations that `core` lacks, with the GPU's results bit for bit.

pub use crate::e4m3::{pack_e4m3, unpack_e4m3};

/// `a * b + c`, rounded once.
#[inline]
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    a.mul_add(b, c)
}

/// Two BF16s, rounded to nearest even, with `low` in the low half. A NaN becomes `0x7fff`.
#[inline]
pub fn pack_bf16(low: f32, high: f32) -> u32 {
    let round = |value: f32| {
        let bits = value.to_bits();
        if value.is_nan() { 0x7fff } else { (bits + 0x7fff + (bits >> 16 & 1)) >> 16 }
    };
    round(low) | round(high) << 16
}

/// What separates the exponent biases of `f32` and F16, in an `f32`'s exponent field.
const F16_REBIAS: u32 = (127 - 15) << 23;
/// Subnormal F16s are multiples of one over this.
const F16_STEPS: f32 = (1 << 24) as f32;

/// An F16, rounded to nearest even. A NaN becomes `0x7fff`.
#[inline]
pub fn narrow_f16(value: f32) -> u16 {
    let magnitude = match value.abs() {
        size if size.is_nan() => return 0x7fff,
        65520.0.. => 0x7c00,
        size if size * F16_STEPS < 1024.0 => (size * F16_STEPS).round_ties_even() as u32,
        size => (size.to_bits() - F16_REBIAS + 0xfff + (size.to_bits() >> 13 & 1)) >> 13,
    };
    (value.to_bits() >> 16 & 0x8000 | magnitude) as u16
}

/// The value of an F16. A NaN becomes `0x7fff_ffff`.
#[inline]
pub fn widen_f16(bits: u16) -> f32 {
    let magnitude = match u32::from(bits & 0x7fff) {
        0x7c01.. => return f32::from_bits(0x7fff_ffff),
        0x7c00 => f32::INFINITY,
        subnormal @ ..0x400 => subnormal as f32 / F16_STEPS,
        normal => f32::from_bits((normal << 13) + F16_REBIAS),
    };
    if bits & 0x8000 == 0 { magnitude } else { -magnitude }
}

/// The square root, correctly rounded.
#[inline]
pub fn sqrt(value: f32) -> f32 {
    value.sqrt()
}
