//! 8-bit and 16-bit floats. The GPU and the emulator give the same bits.

use core::ops;

use bytemuck::{Pod, Zeroable};
use warpwire_simt::float;

/// Defines the methods common to every float type that wraps a `$bits` and has a `to_f32`.
macro_rules! bits {
    ($float:ident, $bits:ty) => {
        impl $float {
            /// Returns the value with this bit pattern.
            #[inline(always)]
            pub const fn from_bits(bits: $bits) -> Self {
                Self(bits)
            }

            /// Returns the value's bit pattern.
            #[inline(always)]
            pub const fn to_bits(self) -> $bits {
                self.0
            }
        }

        impl core::fmt::Debug for $float {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                self.to_f32().fmt(f)
            }
        }
    };
}

/// Defines an operator of a 16-bit float. An `f32` has over twice its precision, so rounding twice changes nothing.
macro_rules! operator {
    ($float:ident: $($trait:ident $method:ident, $assign_trait:ident $assign:ident;)*) => {$(
        impl ops::$trait for $float {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self::from_f32(ops::$trait::$method(self.to_f32(), other.to_f32()))
            }
        }

        impl ops::$assign_trait for $float {
            #[inline(always)]
            fn $assign(&mut self, other: Self) {
                *self = ops::$trait::$method(*self, other);
            }
        }
    )*};
}

macro_rules! arithmetic {
    ($float:ident) => {
        operator! {
            $float:
            Add add, AddAssign add_assign;
            Sub sub, SubAssign sub_assign;
            Mul mul, MulAssign mul_assign;
            Div div, DivAssign div_assign;
        }

        impl ops::Neg for $float {
            type Output = Self;

            #[inline(always)]
            fn neg(self) -> Self {
                Self(self.0 ^ 0x8000)
            }
        }

        impl From<$float> for f32 {
            #[inline(always)]
            fn from(value: $float) -> f32 {
                value.to_f32()
            }
        }

        impl $float {
            /// Returns the value without its sign, like `__habs`.
            #[inline(always)]
            #[must_use]
            pub const fn abs(self) -> Self {
                Self(self.0 & 0x7fff)
            }

            /// Returns the smaller value, like `__hmin`. A NaN loses to any number.
            #[inline(always)]
            #[must_use]
            pub fn min(self, other: Self) -> Self {
                if other.to_f32() < self.to_f32() || self.to_f32().is_nan() { other } else { self }
            }

            /// Returns the larger value, like `__hmax`. A NaN loses to any number.
            #[inline(always)]
            #[must_use]
            pub fn max(self, other: Self) -> Self {
                if other.to_f32() > self.to_f32() || self.to_f32().is_nan() { other } else { self }
            }
        }
    };
}

/// A 16-bit float with the exponent range of `f32`. It has the layout of CUDA's `__nv_bfloat16`, `half::bf16`
/// and PyTorch's `bfloat16`. Its `+`, `-`, `*` and `/` are correctly rounded. `==` compares bits.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Bf16(u16);

bits!(Bf16, u16);
arithmetic!(Bf16);

impl Bf16 {
    /// Converts from `f32`, rounding to nearest with ties to even, like `__float2bfloat16_rn`.
    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        Self(float::pack_bf16(value, 0.0) as u16)
    }

    /// Converts to `f32` exactly, like `__bfloat162float`.
    #[inline(always)]
    pub const fn to_f32(self) -> f32 {
        f32::from_bits((self.0 as u32) << 16)
    }

    /// Rounds two values and packs them into one word in memory order, like `__floats2bfloat162_rn`. It is one
    /// instruction on a GPU.
    #[inline(always)]
    pub fn pack([first, second]: [f32; 2]) -> u32 {
        float::pack_bf16(first, second)
    }

    /// Returns the two values that are packed in `word`, in memory order, like `__bfloat1622float2`.
    #[inline(always)]
    pub const fn unpack(word: u32) -> [f32; 2] {
        [f32::from_bits(word << 16), f32::from_bits(word & 0xffff_0000)]
    }
}

/// An IEEE 754 half-precision float. It has the layout of CUDA's `__half`, `half::f16` and PyTorch's `float16`.
/// Its `+`, `-`, `*` and `/` are correctly rounded. `==` compares bits.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct F16(u16);

bits!(F16, u16);
arithmetic!(F16);

impl F16 {
    /// Converts from `f32`, rounding to nearest with ties to even, like `__float2half_rn`. A NaN loses its sign
    /// and payload.
    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        Self(float::narrow_f16(value))
    }

    /// Converts to `f32`, like `__half2float`. It is exact, except that a NaN may lose its sign and payload.
    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        float::widen_f16(self.0)
    }
}

/// An FP8 with four bits of exponent and three of mantissa, and no infinity. It has the layout of CUDA's
/// `__nv_fp8_e4m3` and PyTorch's `float8_e4m3fn`. `==` compares bits.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct E4m3(u8);

bits!(E4m3, u8);

impl E4m3 {
    /// The largest value, 448.
    pub const MAX: Self = Self(0x7e);

    /// Converts from `f32`, rounding to nearest with ties to even, like PTX's `cvt.rn.satfinite`. A value that
    /// is too large, infinity included, becomes [`MAX`](Self::MAX) with its sign. A NaN loses its sign.
    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        Self(float::pack_e4m3(value, 0.0) as u8)
    }

    /// Converts to `f32`. It is exact, except that a NaN may lose its sign.
    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        float::unpack_e4m3(self.0.into())[0]
    }

    /// Rounds four values and packs them into one word, in memory order. It is two instructions on an H100.
    #[inline(always)]
    pub fn pack([a, b, c, d]: [f32; 4]) -> u32 {
        u32::from(float::pack_e4m3(a, b)) | u32::from(float::pack_e4m3(c, d)) << 16
    }

    /// Returns the four values that are packed in `word`, in memory order.
    #[inline(always)]
    pub fn unpack(word: u32) -> [f32; 4] {
        let ([a, b], [c, d]) =
            (float::unpack_e4m3(word as u16), float::unpack_e4m3((word >> 16) as u16));
        [a, b, c, d]
    }
}
