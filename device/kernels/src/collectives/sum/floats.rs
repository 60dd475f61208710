//! The sums that most programs make, of `f32` and 16-bit floats in aligned memory. Their arithmetic is a constant, their
//! addresses are listed beforehand, and a lane keeps eight loads in flight. The bits are those of [`Fold`](super::Fold).

use core::ops::Range;

use warpwire_device::allow_races;
use warpwire_device::prelude::*;

use super::super::arithmetic::Totals;
use super::super::hosts::ENDS_HOST;
use super::super::vectors::{IN_FLIGHT, unrolled};
use super::super::{Arithmetic, DType, VECTOR_BYTES};
use super::{LANES, Task};

/// Adding to this changes no bit, whereas a positive zero would replace a negative one.
const NOTHING: Totals = [(-0.0_f32).to_bits(); 8];
/// Stands for a vector that lies past the end.
const NONE: u32 = u32::MAX;

/// The addresses of a task's terms, and then of its targets. Each is aligned, and has all the vectors that the task
/// touches. The lowest bit marks a term that ends a host.
#[derive(Clone, Copy)]
struct List {
    addresses: *mut u64,
    terms: u32,
    all: u32,
}

/// Reduces the units, which are whole vectors, if it is such a sum. It then returns their end, and how many targets are
/// on a peer.
#[inline(always)]
pub(super) fn reduce(sum: Task<'_>, room: Span<u64>, units: Range<u32>) -> Option<(u32, usize)> {
    // A lone NaN keeps its bits only if nothing is added to it.
    let dtype = sum.fold.arithmetic.summed().filter(|_| sum.fold.terms > 1)?;
    let (List { addresses, terms, all }, fold) = (List::make(sum, room, units.end)?, &sum.fold);
    let lane = (units.start + sum.block.warp().thread_rank() as u32, units.end);
    let plane = |is_wide| if is_wide { fold.units } else { 0 };
    let planes = (plane(fold.wide_terms), plane(fold.wide_result));
    run(
        addresses,
        (terms, all),
        lane,
        planes,
        if fold.arithmetic.averages() { fold.ranks } else { 0 },
        dtype,
    );
    let local = u32::from(!sum.targets.kept.is_empty()) + u32::from(!sum.targets.staged.is_empty());
    Some((units.end, (all - terms - local) as usize))
}

/// Reduces a lane's units. Wide terms or a wide result have a plane of that many vectors. The sum is divided by
/// `divisor` unless that is zero. In line, the loops would share their registers with all of the kernel, and spill.
#[inline(never)]
fn run(
    addresses: *mut u64,
    (terms, all): (u32, u32),
    (unit, end): (u32, u32),
    (term_plane, plane): (u32, u32),
    divisor: u32,
    dtype: DType,
) {
    let (list, units) = (List { addresses, terms, all }, unit..end);
    match dtype {
        DType::F32 => tiles(list, units, 0, divisor, const { Arithmetic::sum(DType::F32) }),
        _ if term_plane > 0 => wide_tiles(list, units, term_plane, divisor, dtype),
        DType::Bf16 => tiles(list, units, plane, divisor, const { Arithmetic::sum(DType::Bf16) }),
        _ => tiles(list, units, plane, divisor, const { Arithmetic::sum(DType::F16) }),
    }
}

/// A lane takes two units, a warp's width apart.
#[inline(always)]
fn tiles(
    list: List,
    Range { start: mut unit, end }: Range<u32>,
    plane: u32,
    divisor: u32,
    arithmetic: Arithmetic,
) {
    while unit < end {
        let second = if unit + LANES < end { unit + LANES } else { NONE };
        let [a, b] = list.add_up([unit, second.min(end - 1)], second == NONE, arithmetic);
        if plane > 0 {
            let [a, b]: [[Vec16; 2]; 2] = bytemuck::cast([a, b]);
            list.store([unit, second], [a[0], b[0]]);
            list.store([unit + plane, second.saturating_add(plane)], [a[1], b[1]]);
        } else {
            let (a, b) = (divide(a, divisor, arithmetic), divide(b, divisor, arithmetic));
            list.store([unit, second], [arithmetic.narrow(a), arithmetic.narrow(b)]);
        }
        unit += 2 * LANES;
    }
}

/// A lane takes both planes of one unit.
#[inline(always)]
fn wide_tiles(
    list: List,
    Range { start: mut unit, end }: Range<u32>,
    plane: u32,
    divisor: u32,
    dtype: DType,
) {
    let floats = const { Arithmetic::sum(DType::F32) };
    while unit < end {
        let [a, b] = list.add_up([unit, unit + plane], false, floats);
        let total = divide([a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]], divisor, floats);
        let result = match dtype {
            DType::Bf16 => const { Arithmetic::sum(DType::Bf16) }.narrow(total),
            _ => const { Arithmetic::sum(DType::F16) }.narrow(total),
        };
        list.store([unit, NONE], [result; 2]);
        unit += LANES;
    }
}

#[inline(always)]
fn fold(totals: [Totals; 2], next: [Totals; 2], arithmetic: Arithmetic) -> [Totals; 2] {
    [arithmetic.fold(totals[0], next[0]), arithmetic.fold(totals[1], next[1])]
}

#[inline(always)]
fn divide(total: Totals, divisor: u32, arithmetic: Arithmetic) -> Totals {
    if divisor > 0 { arithmetic.averaging().finish(total, divisor) } else { total }
}

impl List {
    /// Lists the addresses in `room`, unless they are too many, or one is not aligned or lacks a unit below `end`.
    #[inline(always)]
    fn make(sum: Task<'_>, room: Span<u64>, end: u32) -> Option<Self> {
        let (warp, mut fine) = (sum.block.warp(), true);
        let mut note = |index: u32, bytes: Span<u8>, wide: bool, flag: bool| {
            let vectors = (end + if wide { sum.fold.units } else { 0 }) as usize;
            let (address, fits) = (bytes.as_ptr() as u64, (index as usize) < room.len());
            fine &= fits
                && address.is_multiple_of(VECTOR_BYTES as u64)
                && bytes.len() >= vectors * VECTOR_BYTES;
            if fits {
                room.store(index as usize, address | u64::from(flag));
            }
        };
        for index in warp.each(sum.fold.terms as usize) {
            let term = sum.term(index as u32);
            note(index as u32, term.bytes, sum.fold.wide_terms, term.tag & ENDS_HOST != 0);
        }
        let (mut all, mut first) = (sum.fold.terms, 0);
        while first < sum.places() {
            let lane = warp.thread_rank() as u32;
            let to = sum.target(first + lane);
            let used = warp.ballot(!to.is_empty());
            if !to.is_empty() {
                note(
                    all + (used & ((1 << (lane % LANES)) - 1)).count_ones(),
                    to,
                    sum.fold.wide_result,
                    false,
                );
            }
            (all, first) = (all + used.count_ones(), first + LANES);
        }
        warp.all(fine).then_some(Self { addresses: room.as_ptr(), terms: sum.fold.terms, all })
    }

    /// Returns what gives an entry's vector at an index, and whether the entry ends a host.
    #[inline(always)]
    fn entry(self, entry: u32) -> (impl Fn(u32) -> Span<Vec16>, bool) {
        // SAFETY: callers stay below `all`, and `make` has stored that many in the warp's own memory.
        let address =
            unsafe { Span::from_raw_parts(self.addresses.add(entry as usize), 1) }.load(0);
        let start = (address & !1) as *mut Vec16;
        // SAFETY: `make` has checked that it is aligned, and has every vector of the task.
        let vector =
            move |index: u32| unsafe { Span::from_raw_parts(start.add(index as usize), 1) };
        (vector, address & 1 != 0)
    }

    /// Adds up two vectors of all terms. If the second `is_dropped`, another lane can be storing there.
    #[inline(always)]
    fn add_up(
        self,
        [one, other]: [u32; 2],
        is_dropped: bool,
        arithmetic: Arithmetic,
    ) -> [Totals; 2] {
        let (mut totals, mut partials, mut first) = ([NOTHING; 2], [NOTHING; 2], 0);
        while first < self.terms {
            let (mut loaded, mut ends) = ([[Vec16::default(); 2]; IN_FLIGHT], 0);
            unrolled!(|i in 0 1 2 3| {
                if first + (i as u32) < self.terms {
                    let (vector, ends_host) = self.entry(first + i as u32);
                    loaded[i] = [vector(one).load(0), allow_races(is_dropped, #[inline(always)] || vector(other).load(0))];
                    ends |= u32::from(ends_host) << i;
                }
            });
            unrolled!(|i in 0 1 2 3| {
                if first + (i as u32) < self.terms {
                    partials = fold(
                        partials,
                        [arithmetic.widen(loaded[i][0]), arithmetic.widen(loaded[i][1])],
                        arithmetic,
                    );
                }
                if ends >> i & 1 != 0 {
                    (totals, partials) = (fold(totals, partials, arithmetic), [NOTHING; 2]);
                }
            });
            first += IN_FLIGHT as u32;
        }
        fold(totals, partials, arithmetic)
    }

    #[inline(always)]
    fn store(self, [one, other]: [u32; 2], values: [Vec16; 2]) {
        for target in self.terms..self.all {
            let (vector, _) = self.entry(target);
            vector(one).store(0, values[0]);
            if other != NONE {
                vector(other).store(0, values[1]);
            }
        }
    }
}
