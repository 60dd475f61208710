//! Arithmetic, reductions, matrices and grids.

use core::ops::Mul;

use warpwire_device::prelude::*;
use warpwire_device::{
    Accumulator, F16, Half, MatrixA, MatrixB, Pod, cos, exp, exp2, log, log2, rsqrt, sin, tanh,
};

use crate::support::{THREADS, in_groups};

/// Every function of `x`, and every form of remainder that the compiler has.
#[inline(always)]
pub fn functions_of(x: f32, y: f32) -> [f32; 18] {
    let wide = f64::from(x) * 1e200 % f64::from(y);
    [
        exp(x),
        exp2(x),
        log(x),
        log2(x),
        rsqrt(x),
        sin(x),
        cos(x),
        tanh(x),
        x % y,
        x % 3.0,
        x % 0.25,
        x % 0.5,
        x % 1.0,
        x % -1.0,
        x % 8.0,
        1.0 % y,
        -(-y % x),
        wide as f32,
    ]
}

/// [`functions_of`] each pair.
#[kernel(max_threads = THREADS, min_blocks = 2 * 2)]
pub fn functions(
    block: Block,
    _: DevComm,
    pairs: Span<[f32; 2]>,
    out: Span<[f32; 18]>,
) -> Result<()> {
    for index in block.each(pairs.len()) {
        let [x, y] = pairs.load(index);
        out.store(index, functions_of(x, y));
    }
    Ok(())
}

/// The sum, difference, product, quotient, minimum and maximum of each pair of bits, as BF16s and then as F16s.
#[kernel(max_threads = THREADS)]
pub fn halves(
    block: Block,
    _: DevComm,
    pairs: Span<[u16; 2]>,
    out: Span<[[u16; 6]; 2]>,
) -> Result<()> {
    macro_rules! all {
        ($half:ident, $pair:expr) => {{
            let (a, b) = ($half::from_bits($pair[0]), $half::from_bits($pair[1]));
            [a + b, a - b, a * b, a / b, a.min(b), -(-a).max(-b)].map($half::to_bits)
        }};
    }
    for index in block.each(pairs.len()) {
        out.store(index, [all!(Bf16, pairs.load(index)), all!(F16, pairs.load(index))]);
    }
    Ok(())
}

/// Each thread offers its number, less 100, to a sum, a minimum and a maximum, and to a sum in shared memory.
#[kernel(max_threads = THREADS)]
pub fn float_atomics(block: Block, _: DevComm, narrow: Span<f32>, wide: Span<f64>) -> Result<()> {
    let value = (block.index() * block.size() + block.thread_rank()) as f32 - 100.0;
    let shared = block.shared_memory().take::<f32>(1);
    if block.is_leader() {
        shared.store(0, 0.0);
    }
    block.sync();
    shared.atomic(0, Scope::Block).add(value, Ordering::Relaxed);
    narrow.atomic(0, Scope::Gpu).fetch_add(value, Ordering::Relaxed);
    narrow.atomic(1, Scope::Gpu).fetch_min(value, Ordering::Relaxed);
    narrow.atomic(2, Scope::Gpu).fetch_max(value, Ordering::AcqRel);
    block.sync();
    if block.is_leader() {
        wide.atomic(0, Scope::System).add(shared.load(0).into(), Ordering::Release);
    }
    Ok(())
}

/// Composes two maps `x * a + b`. That is associative, and their order matters.
#[inline(always)]
pub fn compose([a, b]: [u32; 2], [c, d]: [u32; 2]) -> [u32; 2] {
    [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
}

/// Gives each thread the reduction and both scans of its group's `maps`.
#[kernel]
pub fn scans(
    block: Block,
    _: DevComm,
    width: usize,
    maps: Span<[u32; 2]>,
    out: Span<[[u32; 2]; 3]>,
) -> Result<()> {
    in_groups!(block, width, |coop, _index| {
        let map = maps.load(block.thread_rank());
        let (all, inclusive) = (coop.reduce(map, compose), coop.inclusive_scan(map, compose));
        out.store(block.thread_rank(), [all, inclusive, coop.exclusive_scan(map, [3, 5], compose)]);
        Ok(())
    })
}

/// Each warp makes 16 x 16 elements of `a * b`, and then of that times the first 8 columns of `b`. `a` has `K` columns, and
/// `b` has 16; `columns` is its transpose.
#[kernel(max_threads = 2 * K, instances(<Bf16, 32>, <F16, 48>))]
pub fn multiply<T: Half, const K: usize>(
    block: Block,
    _: DevComm,
    a: Span<T>,
    b: Span<T>,
    columns: Span<T>,
    out: Span<f32>,
) -> Result<()> {
    let warp = block.warp();
    let (a, out) = (a.row(warp.index(), 16 * K), out.row(warp.index(), 16 * 24));
    let [mut left, mut right] = [Accumulator::default(); 2];
    for k in (0..K).step_by(16) {
        let a = MatrixA::load(warp, a.slice(k..), K);
        left = warp.mma(a, MatrixB::load(warp, b.slice(k * 16..), 16), left);
        right = warp.mma(a, MatrixB::load_transposed(warp, columns.slice(8 * K + k..), K), right);
    }
    let start = Accumulator::from_fn(warp, |row, column| (8 * row + column) as f32);
    let again = warp.mma(MatrixA::from_products(left, right), MatrixB::load(warp, b, 16), start);
    left.store(warp, out, 24);
    right.store(warp, out.slice(8..), 24);
    again.store(warp, out.slice(16..), 24);
    Ok(())
}

/// Squares each element.
#[kernel(instances(<f32>, <u64>))]
pub fn square<T>(block: Block, _: DevComm, values: Span<T>) -> Result<()>
where
    T: Pod + Mul<Output = T>,
{
    block
        .each(values.len())
        .for_each(|index| values.store(index, values.load(index) * values.load(index)));
    Ok(())
}

/// Each thread stores its block's and its own coordinates, and the dimensions of both.
#[kernel]
pub fn coordinates(block: Block, _: DevComm, out: Span<[[usize; 3]; 4]>) -> Result<()> {
    let all = [
        block.coordinates(),
        block.thread_coordinates(),
        block.grid_dimensions(),
        block.dimensions(),
    ];
    out.store(block.index() * block.size() + block.thread_rank(), all);
    Ok(())
}

/// Moves each block's row of `rows` to the block before it, `rounds` times, and adds one each time. The last block leaves
/// at once if it is told to.
#[kernel(max_threads = THREADS)]
pub fn rotate(
    block: Block,
    comm: DevComm,
    rows: Span<u32>,
    rounds: usize,
    deserts: u32,
) -> Result<()> {
    let row = |index: usize| rows.row(index % block.count(), block.size());
    for _ in 0..if deserts != 0 && block.index() + 1 == block.count() { 0 } else { rounds } {
        let value = row(block.index() + 1).load(block.size() - 1 - block.thread_rank());
        comm.sync_grid(block, 1)?; // <rotate>
        row(block.index()).store(block.size() - 1 - block.thread_rank(), value + 1);
        comm.sync_grid(block, 1)?;
    }
    Ok(())
}
