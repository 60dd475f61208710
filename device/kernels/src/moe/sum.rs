//! The weighted sum of a token's rows.

use warpwire_device::prelude::*;
use warpwire_device::{allow_races, fma};

use super::unit::Unit;

/// Elements that a warp sums at once.
pub(super) const GRAIN: usize = 32 * 8;

/// One row of a sum.
#[derive(Clone, Copy)]
pub(super) struct Term {
    pub(super) row: Span<Bf16>,
    pub(super) weight: f32,
}

/// Fills `to` with the sum of the lanes' `term`s, whose rows are at least as long. It adds in `f32`
/// and in lane order, so the result depends on neither the schedule nor the ranks.
#[inline(always)]
pub(super) fn weighted(warp: Warp, to: Span<Bf16>, term: Option<Term>) {
    let (address, weight) = match term {
        Some(Term { row, weight }) => (row.slice(..to.len()).as_ptr() as u64, weight),
        None => (0, 0.0),
    };
    let terms = 32 - warp.ballot(address != 0).leading_zeros() as usize;
    // Loads of 16 bytes go out eight at a time. The narrow form is kept small instead.
    macro_rules! sum {
        ($to:expr, $unit:ty, $($row:ident $step:literal)*) => {{
            let mut column = 0;
            while column < $to.len() {
                // Lanes past the end read the last unit again, which saves a test for each load.
                let at = (column + warp.thread_rank()).min($to.len() - 1);
                let is_past = column + warp.thread_rank() >= $to.len();
                let (mut sum, mut first) = (<$unit>::ZERO, 0);
                while first < terms {
                    // SAFETY: each address is zero or that of a row as long as `to`, aligned for a unit.
                    $(let $row = unsafe { load::<$unit>(warp.shuffle(address, first + $step), at, is_past) };)*
                    $($row.add_to(&mut sum, times(warp.shuffle(weight, first + $step)));)*
                    first += [$($step),*].len();
                }
                if !is_past {
                    $to.store(at, <$unit>::round(sum));
                }
                column += 32;
            }
        }};
    }
    match (to.cast::<Vec16>(), warp.ballot(!address.is_multiple_of(16))) {
        (Some(to), 0) => sum!(to, Vec16, a 0 b 1 c 2 d 3 e 4 f 5 g 6 h 7),
        _ => sum!(to, Bf16, a 0 b 1),
    }
}

#[inline(always)]
fn times(weight: f32) -> impl Fn(f32, f32) -> f32 {
    move |total, element| fma(element, weight, total)
}

/// Unit `at` of a row, or zeros if there is none. If `is_dropped`, another lane can be storing there.
///
/// # Safety
/// `address` is zero, or is aligned and has more than `at` units behind it.
#[inline(always)]
unsafe fn load<U: Unit>(address: u64, at: usize, is_dropped: bool) -> U {
    if address == 0 {
        return U::zeroed();
    }
    // SAFETY: the caller guarantees that a non-zero `address` is aligned and has more than `at` units
    // behind it.
    let unit = unsafe { Span::from_raw_parts((address as *mut U).add(at), 1) };
    allow_races(
        is_dropped,
        #[inline(always)]
        || unit.load(0),
    )
}
