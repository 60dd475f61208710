//! The ring attention example's kernel.

use warpwire_device::prelude::*;
use warpwire_device::{Accumulator, MatrixA, MatrixB, exp, rsqrt};

/// The queries of one warp, and the keys that it takes at a time.
pub const TILE: usize = 16;
/// Threads in a block.
pub const THREADS: usize = 128;
/// The width of a head.
pub const HEAD: usize = 64;

/// The attention of one warp's queries so far: FlashAttention's running softmax. A thread has a part of two rows.
struct Attention {
    queries: [MatrixA<Bf16>; HEAD / TILE],
    /// The position of the first query in the whole sequence.
    first: usize,
    largest: [f32; 2],
    total: [f32; 2],
    output: [Accumulator; HEAD / 8],
}

impl Attention {
    /// Takes in [`TILE`] tokens, from position `first` on. Each is a key and then a value.
    #[inline(always)]
    fn attend(&mut self, block: Block, tokens: Span<Bf16>, first: usize) {
        let (warp, row_sharers) = (block.warp(), block.tile::<4>());
        let mut scores = [Accumulator::default(); 2];
        unroll!(2, |half| {
            unroll!(HEAD / TILE, |part| {
                let keys = MatrixB::load_transposed(
                    warp,
                    tokens.slice(half * 8 * 2 * HEAD + part * TILE..),
                    2 * HEAD,
                );
                scores[half] = warp.mma(self.queries[part], keys, scores[half]);
            });
            unroll!(4, |index| {
                let (row, column) = Accumulator::position(warp, index);
                let is_later = first + half * 8 + column > self.first + row;
                let score = scores[half].0[index] * rsqrt(HEAD as f32);
                scores[half].0[index] = if is_later { f32::NEG_INFINITY } else { score };
            });
        });
        unroll!(2, |row| {
            let pair = |from: Accumulator| from.0[2 * row].max(from.0[2 * row + 1]);
            let largest = row_sharers
                .reduce(pair(scores[0]).max(pair(scores[1])), f32::max)
                .max(self.largest[row]);
            let fading = exp(self.largest[row] - largest);
            (self.largest[row], self.total[row]) = (largest, self.total[row] * fading);
            unroll!(2, |column| {
                let index = 2 * row + column;
                unroll!(2, |half| {
                    scores[half].0[index] = exp(scores[half].0[index] - largest);
                    self.total[row] += scores[half].0[index];
                });
                unroll!(HEAD / 8, |part| {
                    self.output[part].0[index] *= fading;
                });
            });
        });
        let weights = MatrixA::from_products(scores[0], scores[1]);
        unroll!(HEAD / 8, |part| {
            let values = MatrixB::load(warp, tokens.slice(HEAD + part * 8..), 2 * HEAD);
            self.output[part] = warp.mma(weights, values, self.output[part]);
        });
    }

    #[inline(always)]
    fn store(self, block: Block, rows: Span<f32>) {
        let total = |row: usize| block.tile::<4>().reduce(self.total[row], |a, b| a + b);
        let (upper, lower) = (total(0), total(1));
        unroll!(HEAD / 8, |part| {
            let [a, b, c, d] = self.output[part].0;
            Accumulator([a / upper, b / upper, c / lower, d / lower]).store(
                block.warp(),
                rows.slice(part * 8..),
                HEAD,
            );
        });
    }
}

/// Causal attention over a sequence that is cut among the ranks. Each warp has [`TILE`] of this rank's `queries`.
///
/// Each rank's `tokens`, its keys and values, go round the ring. They pass through the two halves of `transit` in turn, so
/// that the next rank's are on their way while the warps multiply.
#[kernel(max_threads = THREADS)]
pub fn attention(
    block: Block,
    comm: DevComm,
    queries: Span<Bf16>,
    tokens: View<Bf16>,
    transit: View<Bf16>,
    output: Span<f32>,
) -> Result<()> {
    let (world, gin, warp) = (comm.world(), comm.gin(0)?, block.warp());
    let (me, ranks, len) = (world.me().rank(), world.size(), tokens.len() / (2 * HEAD));
    let tile = block.index() * warp.count() + warp.index();
    let query = |part: usize| {
        MatrixA::load(warp, queries.row(tile, TILE * HEAD).slice(part * TILE..), HEAD)
    };
    let mut attention = Attention {
        queries: [query(0), query(1), query(2), query(3)],
        first: me * len + tile * TILE,
        largest: [f32::NEG_INFINITY; 2],
        total: [0.0; 2],
        output: Default::default(),
    };

    let mut here = tokens;
    for step in 0..ranks {
        // Each half has its own signals, so that a block which runs ahead cannot stand in for a slow one.
        let (half, earlier) = (step % 2, (step / 2 * block.count()) as u64);
        let (filled, emptied) = (comm.signal(half)?, comm.signal(2 + half)?);
        let (next, goes_on) = (transit.row(half, tokens.len()), step + 1 < ranks);
        if goes_on {
            gin.wait(block, emptied, earlier)?;
            gin.put(
                block,
                world.neighbour(1),
                next.share_of(block),
                here.share_of(block),
                filled.add(1),
            )?;
        }
        // A rank's own tokens come first, so every row has a score before a tile that is all masked.
        let start = (me + ranks - step) % ranks * len;
        for index in 0..len / TILE {
            if start + index * TILE <= attention.first {
                attention.attend(
                    block,
                    here.local().row(index, TILE * 2 * HEAD),
                    start + index * TILE,
                );
            }
        }
        gin.flush(block)?;
        if step > 0 {
            gin.signal(block, world.neighbour(-1), comm.signal(2 + (1 - half))?.add(1))?;
        }
        if goes_on {
            gin.wait(block, filled, earlier + block.count() as u64)?;
            here = next;
        }
    }
    attention.store(block, output.row(tile, TILE * HEAD));
    Ok(())
}
