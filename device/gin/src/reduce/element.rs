//! What can be reduced, and how.

use bytemuck::Pod;

use crate::sealed::Sealed;
use crate::{Bf16, F16};

/// The operation that combines two elements, like NCCL's `ncclRedOp_t`. Pass a constant, so that the compiler
/// drops the code of the others.
///
/// Integers wrap around. Among floats a NaN makes the result a NaN, for the minimum and maximum too.
/// The GPU and the emulator give the same bits, except for the sign and payload of a NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The smallest; of equal ones, such as the two zeros, the first.
    Min,
    /// The largest; of equal ones, the first.
    Max,
}

/// The elements that can be reduced: `f64`, `f32`, [`F16`], [`Bf16`], and integers of 8 to 64 bits.
/// The 16-bit floats accumulate in `f32`, and are rounded once.
pub trait Reducible: Pod + Sealed {
    #[doc(hidden)]
    type Wide: Pod;
    #[doc(hidden)]
    fn widen(self) -> Self::Wide;
    #[doc(hidden)]
    fn narrow(wide: Self::Wide) -> Self;
    #[doc(hidden)]
    fn combine(reduction: Reduction, total: Self::Wide, next: Self::Wide) -> Self::Wide;
}

macro_rules! reducible {
    ($($element:ty),* => $wide:ty, $widen:expr, $narrow:expr, $combine:ident) => {$(
        impl Sealed for $element {}

        impl Reducible for $element {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                $widen(self)
            }

            #[inline(always)]
            fn narrow(wide: $wide) -> Self {
                $narrow(wide)
            }

            #[inline(always)]
            fn combine(reduction: Reduction, total: $wide, next: $wide) -> $wide {
                $combine!(reduction, total, next)
            }
        }
    )*};
}

macro_rules! integers {
    ($reduction:ident, $total:ident, $next:ident) => {
        match $reduction {
            Reduction::Sum => $total.wrapping_add($next),
            Reduction::Product => $total.wrapping_mul($next),
            Reduction::Min => $total.min($next),
            Reduction::Max => $total.max($next),
        }
    };
}

// `f32::min` would drop NaNs, and leave the choice between the zeros to the machine.
macro_rules! floats {
    ($reduction:ident, $total:ident, $next:ident) => {
        match $reduction {
            Reduction::Sum => $total + $next,
            Reduction::Product => $total * $next,
            Reduction::Min if ($next < $total) | $next.is_nan() => $next,
            Reduction::Max if ($next > $total) | $next.is_nan() => $next,
            Reduction::Min | Reduction::Max => $total,
        }
    };
}

reducible!(u8, u16, u32, u64, i8, i16, i32, i64 => Self, Self::from, Self::from, integers);
reducible!(f32, f64 => Self, Self::from, Self::from, floats);
reducible!(F16, Bf16 => f32, Self::to_f32, Self::from_f32, floats);
