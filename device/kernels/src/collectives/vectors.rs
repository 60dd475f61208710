//! Sixteen bytes at a time, from and to memory of any alignment and length.

use core::ops::Range;

use bytemuck::Pod;
use warpwire_device::prelude::*;

use super::{Plan, VECTOR_BYTES};

/// Ranks whose vectors a thread loads before it uses any.
pub(super) const IN_FLIGHT: usize = 4;

/// A loop that is unrolled however long it is, so that its arrays stay in registers.
macro_rules! unrolled {
    (|$index:ident in $($value:literal)*| $body:block) => {{$(
        let $index: usize = $value;
        $body
    )*}};
}
pub(crate) use unrolled;

/// As much of `range` as there is. It cannot fail, so it costs no code for a fault.
#[inline(always)]
pub(crate) fn clip<T: Pod>(span: Span<T>, range: Range<usize>) -> Span<T> {
    let end = range.end.min(span.len());
    span.slice(range.start.min(end)..end)
}

/// Like [`clip`].
#[inline(always)]
pub(super) fn clip_view(view: View<u8>, range: Range<usize>) -> View<u8> {
    let end = range.end.min(view.len());
    view.slice(range.start.min(end)..end)
}

/// Vector `index` of `bytes`, with zeros past their end.
#[inline(always)]
pub(crate) fn load(bytes: Span<u8>, index: usize) -> Vec16 {
    let rest = rest(bytes, index);
    match whole(rest) {
        Some(vector) => vector.load(0),
        None => bytemuck::cast(load_ragged(rest)),
    }
}

/// Stores as much of `vector` as lies within `bytes`.
#[inline(always)]
pub(crate) fn store(bytes: Span<u8>, index: usize, vector: Vec16) {
    let rest = rest(bytes, index);
    match whole(rest) {
        Some(whole) => whole.store(0, vector),
        None => store_ragged(rest, bytemuck::cast(vector)),
    }
}

#[inline(always)]
fn rest(bytes: Span<u8>, index: usize) -> Span<u8> {
    clip(bytes, index * VECTOR_BYTES..bytes.len())
}

#[inline(always)]
fn whole(bytes: Span<u8>) -> Option<Span<Vec16>> {
    if bytes.len() < VECTOR_BYTES { None } else { bytes.slice(..VECTOR_BYTES).cast() }
}

#[cold]
#[inline(never)]
fn load_ragged(bytes: Span<u8>) -> u128 {
    (0..bytes.len().min(VECTOR_BYTES))
        .fold(0, |all, at| all | u128::from(bytes.load(at)) << (8 * at))
}

#[cold]
#[inline(never)]
fn store_ragged(bytes: Span<u8>, mut all: u128) {
    for at in 0..bytes.len().min(VECTOR_BYTES) {
        bytes.store(at, all as u8);
        all >>= 8;
    }
}

/// Reduces the vectors of senders on one host, by arithmetic that is not rare. Rank `r`'s is `rows[at + r * stride]`, unless `own` has it.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "an iterator would put the queue in local memory")]
pub(super) fn reduce(
    plan: &Plan,
    rows: Span<Vec16>,
    (at, stride): (u32, u32),
    own: Option<(u32, Vec16)>,
) -> Vec16 {
    let (first, arithmetic) = (plan.senders.first, plan.arithmetic);
    let (me, own) = own.unwrap_or((u32::MAX, Vec16::default()));
    let (mut rank, end) = (first, first + plan.senders.count);
    let (mut queue, mut total) = ([Vec16::default(); IN_FLIGHT], [0; 8]);
    while rank < end {
        if (rank - first).is_multiple_of(IN_FLIGHT as u32) {
            for i in 0..IN_FLIGHT {
                let row = rank + i as u32;
                let index = (at + row * stride) as usize;
                if (row < end) & (row != me) & (index < rows.len()) {
                    queue[i] = rows.load(index);
                }
            }
        }
        // The queue moves up rather than being indexed, so the arithmetic is compiled only once.
        let next = arithmetic.widen(if rank == me { own } else { queue[0] });
        for i in 1..IN_FLIGHT {
            queue[i - 1] = queue[i];
        }
        total = if rank == first { next } else { arithmetic.fold(total, next) };
        rank += 1;
    }
    arithmetic.narrow(arithmetic.finish(total, plan.senders.count))
}
