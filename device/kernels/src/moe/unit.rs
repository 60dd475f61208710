//! The units in which a lane sums rows, and their totals in `f32`.
#![expect(clippy::needless_range_loop, reason = "iterating would put the arrays in local memory")]

use warpwire_device::{Bf16, Pod, Vec16};

/// What a lane moves in one access.
pub(super) trait Unit: Pod {
    type Sum: Copy;
    const ZERO: Self::Sum;
    /// Makes each total `add(total, element)`.
    fn add_to(self, sum: &mut Self::Sum, add: impl Fn(f32, f32) -> f32);
    fn round(sum: Self::Sum) -> Self;
}

impl Unit for f32 {
    type Sum = f32;
    const ZERO: f32 = 0.0;

    #[inline(always)]
    fn add_to(self, sum: &mut f32, add: impl Fn(f32, f32) -> f32) {
        *sum = add(*sum, self);
    }

    #[inline(always)]
    fn round(sum: f32) -> Self {
        sum
    }
}

impl Unit for Bf16 {
    type Sum = f32;
    const ZERO: f32 = 0.0;

    #[inline(always)]
    fn add_to(self, sum: &mut f32, add: impl Fn(f32, f32) -> f32) {
        self.to_f32().add_to(sum, add);
    }

    #[inline(always)]
    fn round(sum: f32) -> Self {
        Self::from_f32(sum)
    }
}

impl Unit for Vec16 {
    type Sum = [[f32; 2]; 4];
    const ZERO: Self::Sum = [[0.0; 2]; 4];

    #[inline(always)]
    fn add_to(self, sum: &mut Self::Sum, add: impl Fn(f32, f32) -> f32) {
        for i in 0..4 {
            let [first, second] = Bf16::unpack(self.0[i]);
            sum[i] = [add(sum[i][0], first), add(sum[i][1], second)];
        }
    }

    #[inline(always)]
    fn round([a, b, c, d]: Self::Sum) -> Self {
        Self([Bf16::pack(a), Bf16::pack(b), Bf16::pack(c), Bf16::pack(d)])
    }
}
