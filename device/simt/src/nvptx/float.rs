//! Floating-point operations that `core` lacks.

use core::arch::asm;

#[cfg(not(target_feature = "sm_89"))]
pub use crate::e4m3::{pack_e4m3, unpack_e4m3};

unsafe extern "C" {
    #[link_name = "llvm.sqrt.f32"]
    safe fn sqrt_f32(value: f32) -> f32;
    #[link_name = "llvm.fma.f32"]
    safe fn fma_f32(a: f32, b: f32, c: f32) -> f32;
}

/// `a * b + c`, rounded once.
#[inline(always)]
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    fma_f32(a, b, c)
}

/// Two BF16s, rounded to nearest even, with `low` in the low half. A NaN becomes `0x7fff`.
#[inline(always)]
pub fn pack_bf16(low: f32, high: f32) -> u32 {
    let packed: u32;
    // SAFETY: registers only.
    unsafe {
        asm!("cvt.rn.bf16x2.f32 {}, {}, {};",
            out(reg32) packed, in(reg32) high, in(reg32) low, options(pure, nomem, nostack));
    }
    packed
}

/// An F16, rounded to nearest even. A NaN becomes `0x7fff`.
#[inline(always)]
pub fn narrow_f16(value: f32) -> u16 {
    let bits: u16;
    // SAFETY: registers only.
    unsafe {
        asm!("cvt.rn.f16.f32 {}, {};", out(reg16) bits, in(reg32) value, options(pure, nomem, nostack));
    }
    bits
}

/// The value of an F16.
#[inline(always)]
pub fn widen_f16(bits: u16) -> f32 {
    let value: f32;
    // SAFETY: registers only.
    unsafe {
        asm!("cvt.f32.f16 {}, {};", out(reg32) value, in(reg16) bits, options(pure, nomem, nostack));
    }
    value
}

/// The square root, correctly rounded.
#[inline(always)]
pub fn sqrt(value: f32) -> f32 {
    sqrt_f32(value)
}

/// Two e4m3s, rounded to nearest even, with `low` in the low half. Values past 448 become 448,
/// and a NaN becomes `0x7f`.
#[cfg(target_feature = "sm_89")]
#[inline(always)]
pub fn pack_e4m3(low: f32, high: f32) -> u16 {
    let packed: u16;
    // SAFETY: registers only.
    unsafe {
        asm!("cvt.rn.satfinite.e4m3x2.f32 {}, {}, {};",
            out(reg16) packed, in(reg32) high, in(reg32) low, options(pure, nomem, nostack));
    }
    packed
}

/// The values of two e4m3s, the low half first.
#[cfg(target_feature = "sm_89")]
#[inline(always)]
pub fn unpack_e4m3(pair: u16) -> [f32; 2] {
    let halves: u32;
    // SAFETY: registers only.
    unsafe {
        asm!("cvt.rn.f16x2.e4m3x2 {}, {};",
            out(reg32) halves, in(reg16) pair, options(pure, nomem, nostack));
    }
    [widen_f16(halves as u16), widen_f16((halves >> 16) as u16)]
}
