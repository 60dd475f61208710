//! Combine: a gateway sums its host's rows of a token, and the token's rank adds the other hosts' sums.
#![expect(clippy::needless_range_loop, reason = "iterating would put the arrays in local memory")]

use warpwire_device::BulkBuffer;
use warpwire_device::prelude::*;

use super::pass::{self, Direction, Ends};
use super::scatter_list::ScatterList;
use super::{Exchange, Routes, STAGED, Transfer};
use crate::moe::unit::Unit;

/// Fills each row of `tokens` with the sum of its biases and its `rows` on all ranks. Their elements are
/// `element_bytes` long: BF16 or `f32`. An empty bias is none.
#[kernel(max_threads = 256, barriers_per_block = 1)]
pub fn combine(
    block: Block,
    comm: DevComm,
    exchange: Exchange,
    routes: Routes,
    transfer: Transfer,
    tokens: Span<u8>,
    rows: Span<u8>,
    first_bias: Span<u8>,
    second_bias: Span<u8>,
    element_bytes: usize,
) -> Result<()> {
    let start = |span: Span<u8>| if span.is_empty() { 0 } else { span.as_ptr().addr() };
    let bits = start(tokens) | start(rows) | start(first_bias) | start(second_bias);
    let bits = bits | transfer.row_bytes as usize;
    let sum = match element_bytes {
        4 => Sum::F32,
        _ if bits.is_multiple_of(size_of::<Vec16>()) => Sum::EightBf16,
        _ => Sum::Bf16,
    };
    let (pool, landing) = (exchange.staging, STAGED);
    let ends = Ends { tokens, rows, pool, landing, first_bias, second_bias };
    pass::run((block, comm), (exchange, routes), transfer, ends, sum)
}

/// What a lane adds in one access.
#[derive(Clone, Copy)]
enum Sum {
    F32,
    Bf16,
    EightBf16,
}

impl Direction for Sum {
    const OUTWARD: bool = false;

    #[inline(always)]
    fn fan(
        self,
        warp: Warp,
        _: &mut BulkBuffer<Warp>,
        trunk: Span<u8>,
        scatter_list: ScatterList<u8>,
    ) {
        match self {
            Self::F32 => add::<f32, 1>(warp, trunk, scatter_list),
            Self::Bf16 => add::<Bf16, 2>(warp, trunk, scatter_list),
            Self::EightBf16 => add::<Vec16, 4>(warp, trunk, scatter_list),
        }
    }
}

/// Adds in `f32` and in the order of the pieces. A lane has `DEPTH` loads in flight from each of six.
#[inline(always)]
fn add<U: Unit, const DEPTH: usize>(warp: Warp, trunk: Span<u8>, scatter_list: ScatterList<u8>) {
    let scatter_list = scatter_list.cast::<U>(warp);
    let Some(to) = trunk.cast::<U>() else { panic!("a sum is not aligned for its elements") };
    assert!(scatter_list.len() == to.len(), "a row is not aligned for its elements");
    let mut at = warp.thread_rank();
    while at < to.len() {
        let (mut sums, mut first) = ([U::ZERO; DEPTH], 0);
        while first < scatter_list.count() {
            let end = scatter_list.count().min(first + 6);
            // Each level loads a piece, lets the deeper ones load and add the earlier pieces, and then
            // adds its own. Unlike a loop over an array, that spends nothing on pieces that are missing.
            macro_rules! levels {
                () => {};
                ($back:literal $($deeper:literal)*) => {
                    if end - first >= $back {
                        let units: [U; DEPTH] = fetch(scatter_list.get(end - $back), at);
                        levels!($($deeper)*);
                        for depth in 0..DEPTH {
                            units[depth].add_to(&mut sums[depth], |total, next| total + next);
                        }
                    }
                };
            }
            levels!(1 2 3 4 5 6);
            first = end;
        }
        for depth in 0..DEPTH {
            if at + 32 * depth < to.len() {
                to.store(at + 32 * depth, U::round(sums[depth]));
            }
        }
        at += 32 * DEPTH;
    }
}

/// A lane's units from `at` on; zeros past the end.
#[inline(always)]
fn fetch<U: Unit, const DEPTH: usize>(from: Span<U>, at: usize) -> [U; DEPTH] {
    let mut units = [U::zeroed(); DEPTH];
    for depth in 0..DEPTH {
        if at + 32 * depth < from.len() {
            units[depth] = from.load(at + 32 * depth);
        }
    }
    units
}
