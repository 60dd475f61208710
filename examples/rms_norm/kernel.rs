//! The RMSNorm example's kernel: reduce-scatter, normalise and all-gather.
//!
//! Each rank *owns* an equal run of the tokens. Block `b` of every rank handles rows `b`,
//! `b + blocks` and so on of each run, so it only ever waits for block `b` of the others.
#![expect(clippy::needless_range_loop, reason = "iterating would put the arrays in local memory")]

use warpwire_device::prelude::*;
use warpwire_device::{fma, sqrt};

/// The step that sums the ranks' rows on their owners.
pub const REDUCE_SCATTER: u32 = 1;
/// The step that divides each row by its root mean square, and weights its columns.
pub const NORMALISE: u32 = 2;
/// The step that sends each row to all ranks.
pub const ALL_GATHER: u32 = 4;

/// Keeps a row of zeros finite.
pub const EPSILON: f32 = 1e-6;

/// Makes every rank's `y` the normalised sum of all ranks' `x`. Rows are as long as `weights`, in
/// units of eight BF16s, and `inbox` is as large as `x`. Shared memory holds a row and 128 bytes.
///
/// With all three `steps`, a sum goes from shared memory straight to the peers. The unfused form
/// launches one step at a time, and passes the rows on through `y`.
#[kernel(max_threads = 512, barriers_per_block = 1)]
pub fn rms_norm(
    block: Block,
    comm: DevComm,
    x: View<Vec16>,
    weights: Span<Vec16>,
    inbox: View<Vec16>,
    y: View<Vec16>,
    steps: u32,
) -> Result<()> {
    let (world, gin, width) = (comm.world(), comm.gin(0)?, weights.len());
    let (me, rows) = (world.me(), x.chunk(world.me(), world).len() / width);
    let barrier = comm.barrier(block, world, block.index())?;
    let mut shared = block.shared_memory();
    let (kept, partial_sums) = (shared.take::<Vec16>(width), shared.take::<f32>(32));

    if steps & REDUCE_SCATTER != 0 {
        // Push rather than pull. Each warp takes whole rows, and all but this rank's own.
        let mine = (rows + block.count() - 1 - block.index()) / block.count();
        for job in block.warp().deal(mine * (world.size() - 1)) {
            let row = job % mine * block.count() + block.index();
            let owner = world.neighbour(1 + (job / mine) as i32);
            let to = inbox.chunk(me, world).row(row, width);
            gin.put(block.warp(), owner, to, x.chunk(owner, world).row(row, width), ())?;
        }
        // A barrier makes its members' earlier puts visible.
        barrier.sync()?;
    }

    for row in block.deal(rows) {
        let result = y.chunk(me, world).row(row, width);
        let sum = if steps & NORMALISE != 0 && steps & REDUCE_SCATTER != 0 {
            kept
        } else {
            result.local()
        };
        if steps & REDUCE_SCATTER != 0 {
            let (own, all) = (x.local().chunk(me, world), inbox.local());
            for column in block.each(width) {
                let mut total = [0.0; 8];
                for rank in 0..world.size() {
                    let part = if rank == me.rank() { own } else { all.row(rank, own.len()) };
                    let values = widen(part.load(row * width + column));
                    for i in 0..8 {
                        total[i] += values[i];
                    }
                }
                sum.store(column, narrow(total));
            }
        }
        let normalised = if steps & ALL_GATHER != 0 { sum } else { result.local() };
        if steps & NORMALISE != 0 {
            normalise(block, normalised, sum, weights, partial_sums);
        }
        if steps & ALL_GATHER != 0 {
            // A put can send from any memory, shared memory too.
            for peer in world.peers().skip(usize::from(steps & REDUCE_SCATTER == 0)) {
                gin.put(block, peer, result, normalised, ())?;
            }
            // The next row overwrites the source.
            gin.flush(block)?;
        }
    }

    // After this `y` is whole, and every peer has read its inbox, so the next launch may fill it.
    if steps & ALL_GATHER != 0 { barrier.sync() } else { Ok(()) }
}

/// Each thread touches only the columns that it summed.
#[inline(always)]
fn normalise(
    block: Block,
    to: Span<Vec16>,
    from: Span<Vec16>,
    weights: Span<Vec16>,
    sums: Span<f32>,
) {
    let (warp, mut squares) = (block.warp(), 0.0);
    for column in block.each(from.len()) {
        let values = widen(from.load(column));
        for i in 0..8 {
            squares = fma(values[i], values[i], squares);
        }
    }
    let squares = warp_sum(warp, squares);
    if warp.is_leader() {
        sums.store(warp.index(), squares);
    }
    block.sync();
    let lane = warp.thread_rank();
    let squares = warp_sum(warp, if lane < warp.count() { sums.load(lane) } else { 0.0 });
    block.sync();

    let factor = 1.0 / sqrt(squares / (8 * from.len()) as f32 + EPSILON);
    for column in block.each(from.len()) {
        let (mut values, weights) = (widen(from.load(column)), widen(weights.load(column)));
        for i in 0..8 {
            values[i] *= factor * weights[i];
        }
        to.store(column, narrow(values));
    }
}

#[inline(always)]
fn warp_sum(warp: Warp, mut value: f32) -> f32 {
    for step in 0..5 {
        value += warp.shuffle(value, warp.thread_rank() ^ (1 << step));
    }
    value
}

#[inline(always)]
fn widen(Vec16([a, b, c, d]): Vec16) -> [f32; 8] {
    let ([a, b], [c, d], [e, f], [g, h]) =
        (Bf16::unpack(a), Bf16::unpack(b), Bf16::unpack(c), Bf16::unpack(d));
    [a, b, c, d, e, f, g, h]
}

#[inline(always)]
fn narrow([a, b, c, d, e, f, g, h]: [f32; 8]) -> Vec16 {
    Vec16([Bf16::pack([a, b]), Bf16::pack([c, d]), Bf16::pack([e, f]), Bf16::pack([g, h])])
}
