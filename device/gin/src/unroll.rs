//! Loops that are unrolled whatever their size.

/// Runs a closure's body for each index below a constant of up to 32, as a loop with CUDA's `#pragma unroll` does.
///
/// An array stays in registers only if every index into it is a constant. The compiler unrolls small loops by itself, but not
/// those around a matrix multiply or an `exp`, whose arrays then go to local memory.
///
/// ```
/// let mut squares = [0; 4];
/// warpwire_device::unroll!(2 * 2, |index| squares[index] = index * index);
/// assert_eq!(squares, [0, 1, 4, 9]);
/// ```
#[macro_export]
macro_rules! unroll {
    ($count:expr, |$index:pat_param| $body:expr) => {
        $crate::unroll!(@ $count, $index, $body;
            0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31)
    };
    (@ $count:expr, $index:pat_param, $body:expr; $($each:literal)*) => {{
        const { ::core::assert!(($count as usize).div_ceil(32) < 2, "unroll! takes up to 32 iterations") };
        #[allow(unused_mut)]
        let mut body = ::core::convert::identity(#[inline(always)] |$index: usize| $body);
        $(if const { ($count as usize).saturating_sub($each) != 0 } { body($each); })*
    }};
}
