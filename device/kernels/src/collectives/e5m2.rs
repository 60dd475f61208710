//! FP8 e5m2, which is the upper byte of an F16.

use warpwire_device::F16;

/// What separates the exponent biases of `f32` and e5m2, in an `f32`'s exponent field.
const REBIAS: u32 = (127 - 15) << 23;
const LEAST_NORMAL: f32 = 1.0 / (1 << 14) as f32;
/// From here on `f32`s are as far apart as subnormal e5m2s, so adding it rounds to one of those.
const SUBNORMAL_GRID: f32 = 128.0;

#[inline(always)]
pub(super) fn widen(bits: u8) -> f32 {
    F16::from_bits(u16::from(bits) << 8).to_f32()
}

/// Rounds four values to nearest even, and packs them in memory order. Finite values stay finite.
#[inline(always)]
pub(super) fn pack([a, b, c, d]: [f32; 4]) -> u32 {
    narrow(a) | narrow(b) << 8 | narrow(c) << 16 | narrow(d) << 24
}

#[inline(always)]
fn narrow(value: f32) -> u32 {
    let magnitude = match value.abs() {
        size if size.is_nan() => return 0x7f,
        f32::INFINITY => 0x7c,
        57344.0.. => 0x7b,
        size @ ..LEAST_NORMAL => (size + SUBNORMAL_GRID).to_bits() - SUBNORMAL_GRID.to_bits(),
        size => (size.to_bits() - REBIAS + 0xf_ffff + (size.to_bits() >> 21 & 1)) >> 21,
    };
    value.to_bits() >> 24 & 0x80 | magnitude
}
