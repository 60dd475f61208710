//! FP8 e4m3 in plain arithmetic, with the bits of `cvt.rn.satfinite`: for the CPU, and for GPUs
//! before sm_89.

/// What separates the exponent biases of `f32` and e4m3, in an `f32`'s exponent field.
const REBIAS: u32 = (127 - 7) << 23;
const LEAST_NORMAL: f32 = 1.0 / 64.0;
/// From here on `f32`s are as far apart as subnormal e4m3s, so adding it rounds to one of those.
const SUBNORMAL_GRID: f32 = (1 << 14) as f32;

/// Two e4m3s, rounded to nearest even, with `low` in the low half. Values past 448 become 448,
/// and a NaN becomes `0x7f`.
#[inline(always)]
pub fn pack_e4m3(low: f32, high: f32) -> u16 {
    narrow(low) | narrow(high) << 8
}

/// The values of two e4m3s, the low half first. A NaN becomes `0x7fff_ffff`.
#[inline(always)]
pub fn unpack_e4m3(pair: u16) -> [f32; 2] {
    [widen(pair as u8), widen((pair >> 8) as u8)]
}

#[inline(always)]
fn narrow(value: f32) -> u16 {
    let magnitude = match value.abs() {
        size if size.is_nan() => return 0x7f,
        448.0.. => 0x7e,
        size @ ..LEAST_NORMAL => (size + SUBNORMAL_GRID).to_bits() - SUBNORMAL_GRID.to_bits(),
        size => (size.to_bits() - REBIAS + 0x7_ffff + (size.to_bits() >> 20 & 1)) >> 20,
    };
    (value.to_bits() >> 24 & 0x80 | magnitude) as u16
}

#[inline(always)]
fn widen(bits: u8) -> f32 {
    let magnitude = match u32::from(bits & 0x7f) {
        0x7f => return f32::from_bits(0x7fff_ffff),
        subnormal @ ..8 => subnormal as f32 * (LEAST_NORMAL / 8.0),
        normal => f32::from_bits((normal << 20) + REBIAS),
    };
    if bits & 0x80 == 0 { magnitude } else { -magnitude }
}
