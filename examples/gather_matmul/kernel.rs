//! The matrix product example's kernel.
#![expect(clippy::needless_range_loop, reason = "iterating would put the arrays in local memory")]

use warpwire_device::fma;
use warpwire_device::prelude::*;

/// The step that sends this rank's rows of `a` to all the others, and awaits theirs.
pub const GATHER: u32 = 1;
/// The step that multiplies.
pub const MULTIPLY: u32 = 2;

/// A block makes a square of `c` with this side, and each of its [`THREADS`] a square of four.
pub const TILE: usize = 64;
/// Threads in a block.
pub const THREADS: usize = 256;
/// Columns of `a`, and rows of `b`, that are in shared memory at a time.
pub const SLAB: usize = 16;
/// Shared memory for a block.
pub const SHARED_BYTES: usize = 2 * TILE * SLAB * size_of::<f32>();

/// `c = a * b`, where each rank starts with only its own chunk of the rows of `a`. Rows of `a` have
/// `depth` elements, a multiple of [`SLAB`]; the other sides are multiples of [`TILE`].
///
/// With both `steps`, a block multiplies the rows that it has while the others travel, and waits for
/// a peer only when it comes to that peer's rows. The unfused form launches one step at a time.
///
/// Signal `r` counts the blocks of rank `r` whose shares have arrived, and signal `ranks + b` counts
/// the launches of block `b`, in its shadow.
#[kernel(max_threads = 256, barriers_per_block = 1)]
pub fn gather_matmul(
    block: Block,
    comm: DevComm,
    a: View<f32>,
    b: Span<f32>,
    c: Span<f32>,
    depth: usize,
    steps: u32,
) -> Result<()> {
    let (world, gin) = (comm.world(), comm.gin(0)?);
    // A replayed graph cannot pass a round number, so the block keeps its own.
    let rounds = comm.signal(world.size() + block.index())?;
    if steps & GATHER != 0 {
        if block.is_leader() {
            gin.expect(rounds, 1);
        }
        // Any block of a peer that has got this far shows that its last launch is over.
        comm.barrier(block, world, block.index())?.sync()?;
        let share = a.chunk(world.me(), world).share_of(block);
        for peer in world.peers().skip(1) {
            gin.put(block, peer, share, share, comm.signal(world.me().rank())?.add(1))?;
        }
    }

    let (all_shares, width) = (gin.shadow(rounds) * block.count() as u64, b.len() / depth);
    let across = width / TILE;
    // This rank comes first. The rank before it sent to it first, so that is next.
    for back in 0..world.size() {
        let sender = world.neighbour(-(back as i32));
        if steps & GATHER != 0 && back > 0 {
            gin.wait(block, comm.signal(sender.rank())?, all_shares)?;
        }
        let (a, c) = (a.local().chunk(sender, world), c.chunk(sender, world));
        let tiles = if steps & MULTIPLY != 0 { c.len() / (TILE * TILE) } else { 0 };
        for tile in block.deal(tiles) {
            let (rows, column) = (tile / across, tile % across * TILE);
            let (a, c) = (a.row(rows, TILE * depth), c.row(rows, TILE * width));
            multiply(block, a, b.slice(column..), c.slice(column..), [depth, width]);
        }
    }
    // After this, the next round may overwrite this rank's rows.
    gin.flush(block)
}

/// One tile, in plain `f32` arithmetic. Rows of `b` and `c` are `width` apart.
#[inline(always)]
fn multiply(block: Block, a: Span<f32>, b: Span<f32>, c: Span<f32>, [depth, width]: [usize; 2]) {
    let mut shared = block.shared_memory();
    let (left, right) = (shared.take::<f32>(SLAB * TILE), shared.take::<f32>(SLAB * TILE));
    let (Some(left_fours), Some(right_fours)) = (left.cast::<Vec16>(), right.cast::<Vec16>())
    else {
        unreachable!()
    };
    let thread = block.thread_rank() % THREADS;
    let (down, across) = (thread / (TILE / 4), thread % (TILE / 4));
    let mut sums = [[0.0; 4]; 4];
    for slab in 0..depth / SLAB {
        let (mut from_a, mut from_b) = ([0.0; 4], [0.0; 4]);
        for i in 0..4 {
            from_a[i] = a.load(thread / 4 * depth + slab * SLAB + thread % 4 * 4 + i);
            from_b[i] = b.load((slab * SLAB + down) * width + 4 * across + i);
        }
        block.sync();
        for i in 0..4 {
            left.store((thread % 4 * 4 + i) * TILE + thread / 4, from_a[i]);
            right.store(4 * thread + i, from_b[i]);
        }
        block.sync();
        for k in 0..SLAB {
            let Vec16(column) = left_fours.load(k * TILE / 4 + down);
            let Vec16(row) = right_fours.load(k * TILE / 4 + across);
            for i in 0..16 {
                let (x, y) = (f32::from_bits(column[i / 4]), f32::from_bits(row[i % 4]));
                sums[i / 4][i % 4] = fma(x, y, sums[i / 4][i % 4]);
            }
        }
    }
    for i in 0..4 {
        let start = (4 * down + i) * width + 4 * across;
        let to = c.slice(start..start + 4);
        for j in 0..4 {
            to.store(j, sums[i][j]);
        }
    }
}
