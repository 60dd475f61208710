//! Floating-point operations that `core` lacks, with the GPU's results bit for bit.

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
