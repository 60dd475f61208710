//! All-reduce, residual and RMSNorm in one kernel.
//!
//! A block takes one row at a time. It pushes the row to the same block of every rank, adds up what arrives in rank
//! order, and normalises the result. So there is one hop, and no barrier: a block's rounds use two banks of slots in
//! turn, and no peer can be two rounds ahead.
#![expect(clippy::needless_range_loop, reason = "iterating would put the arrays in local memory")]

use warpwire_device::prelude::*;
use warpwire_device::{E4m3, F16, fma, sqrt};

use crate::collectives::vectors::{clip, load, store};

/// The shared memory of a launch: a sum for each warp.
pub const SHARED_BYTES: usize = 32 * size_of::<f32>();
/// The most threads in a block. More would have too few registers.
pub const THREADS: usize = 256;
/// The signals of each block, one for each bank.
pub const BANKS: usize = 2;
/// How the message of ranks that disagree begins. Its numbers are a peer, its label and this rank's.
pub const DISAGREEMENT: &str = "ranks disagree on a norm";

/// Ranks whose vectors a thread loads before it uses any.
const IN_FLIGHT: usize = 4;
/// The vectors of a row that a thread takes at once. A row has one block, so only this hides their latency.
const BATCH: usize = 4;

type Batch = [Vec16; BATCH];

/// A loop over either of those that is unrolled however long it is, so that its arrays stay in registers.
macro_rules! four_times {
    (|$index:ident| $body:block) => {
        four_times!($index, $body, 0 1 2 3)
    };
    ($index:ident, $body:block, $($value:literal)*) => {{$(
        let $index: usize = $value;
        $body
    )*}};
}
const _: () = assert!(IN_FLIGHT == 4 && BATCH == 4);

/// A call's arrays, as bytes.
#[derive(Clone, Copy, Param)]
#[repr(C)]
pub struct Rows {
    /// This rank's part of the sum.
    pub input: Span<u8>,
    /// What is added to the sum.
    pub residual: Span<u8>,
    /// One row.
    pub weight: Span<u8>,
    /// Gets the normalised rows.
    pub output: Span<u8>,
    /// Gets the rows before they are normalised.
    pub new_residual: Span<u8>,
    /// If there is one, the output is divided by it, and is FP8.
    pub scale: Span<f32>,
    /// How many rows there are.
    pub count: usize,
    /// What is added to the mean square.
    pub epsilon: f32,
    /// One for F16, and zero for BF16.
    pub is_f16: u32,
}

/// The vectors in a slot, for rows of `bytes`. The first line holds a label and the round.
pub const fn slot_vectors(bytes: usize) -> usize {
    8 + bytes.div_ceil(128) * 8
}

/// Sums the ranks' rows through `staging`, which has a slot for each block, bank and rank.
#[kernel(max_threads = 256, signals_per_block = 2)]
pub fn all_reduce_norm(
    block: Block,
    comm: DevComm,
    rows: Rows,
    staging: View<Vec16>,
) -> Result<()> {
    let (world, gin, sums) = (comm.world(), comm.gin(0)?, block.shared_memory().take::<f32>(32));
    let (me, width) = (world.me(), slot_vectors(rows.weight.len()));
    let label = (rows.count as u64) << 1 | u64::from(rows.is_f16);
    let (even, odd) =
        (comm.signal(BANKS * block.index())?, comm.signal(BANKS * block.index() + 1)?);
    let (mut evens, mut odds) = (gin.shadow(even), gin.shadow(odd));

    // Even with no rows, the ranks compare their calls.
    for row in block.deal(rows.count.max(1)) {
        let (bank, signal, round) = if evens == odds { (0, even, evens) } else { (1, odd, odds) };
        let slots = staging.row(BANKS * block.index() + bank, world.size() * width);
        let (mine, input) = (slots.row(me.rank(), width), rows.of(rows.input, row));
        let header: Vec16 = bytemuck::cast([label, round + 1]);
        for columns in rows.batches(block) {
            let batch = columns.load(input);
            for to in world.peers().filter_map(|peer| mine.on(peer)) {
                columns.store_whole(clip(to, 8..8 + rows.vectors()), batch);
                if columns.first == 0 {
                    to.store(0, header);
                }
            }
        }
        block.sync();
        for steps in block.each(world.size()).filter(|steps| *steps > 0) {
            let peer = world.neighbour(steps as i32);
            if mine.on(peer).is_some() {
                gin.signal(block.thread(), peer, signal.add(1))?;
            }
        }
        if comm.direct().size() < world.size() {
            // The source is written again only after the peer's next message, which shows that this one has arrived.
            for peer in world.peers().filter(|peer| mine.on(*peer).is_none()) {
                gin.put(block, peer, mine, mine, signal.add(1))?;
            }
        }
        let (slots, others) = (slots.local(), world.size() as u64 - 1);
        let header_of = |rank: usize| -> [u64; 2] { bytemuck::cast(slots.load(rank * width)) };
        if block.is_leader() {
            gin.expect(signal, others);
        }
        (evens, odds) = if bank == 0 { (evens + others, odds) } else { (evens, odds + others) };
        gin.wait_among(block, signal, round + others, |peer| {
            header_of(peer.rank())[1] != round + 1
        })?;

        // The last threads have the least of a row to do.
        for peer in (block.size() - 1 - block.thread_rank()..world.size()).step_by(block.size()) {
            let [theirs, _] = header_of(peer);
            if theirs != label {
                return Err(fault!(
                    "ranks disagree on a norm: rank {} has {}, and this rank {}",
                    peer,
                    theirs,
                    label
                ));
            }
        }
        rows.normalise(
            block,
            row,
            sums,
            #[inline(always)]
            |columns| {
                let (mut totals, mut first) = ([[-0.0; 8]; BATCH], 0);
                while first < world.size() {
                    let mut queue = [Batch::default(); IN_FLIGHT];
                    four_times!(|i| {
                        let start = (first + i) * width + 8;
                        queue[i] = columns.load_whole(clip(slots, start..start + rows.vectors()));
                    });
                    four_times!(|i| {
                        if first + i < world.size() {
                            four_times!(|j| {
                                totals[j] = add(totals[j], rows.widen(queue[i][j]));
                            });
                        }
                    });
                    first += IN_FLIGHT;
                }
                let mut batch = Batch::default();
                four_times!(|j| {
                    batch[j] = rows.narrow(totals[j]);
                });
                batch
            },
        );
    }
    Ok(())
}

/// Does the rest, for an `input` that has been summed already. That can be `new_residual`.
#[kernel(max_threads = 256, never_waits)]
pub fn add_norm(block: Block, _: DevComm, rows: Rows) -> Result<()> {
    let sums = block.shared_memory().take::<f32>(32);
    for row in block.deal(rows.count) {
        let input = rows.of(rows.input, row);
        rows.normalise(
            block,
            row,
            sums,
            #[inline(always)]
            |columns| columns.load(input),
        );
    }
    Ok(())
}

#[inline(always)]
fn add(mut total: [f32; 8], more: [f32; 8]) -> [f32; 8] {
    for i in 0..8 {
        total[i] += more[i];
    }
    total
}

#[inline(always)]
fn warp_sum(warp: Warp, mut value: f32) -> f32 {
    for step in 0..5 {
        value += warp.shuffle(value, warp.thread_rank() ^ (1 << step));
    }
    value
}

/// A thread's batch of a row's vectors. Past the end of a row, loads give zeros and stores do nothing.
#[derive(Clone, Copy)]
struct Columns {
    first: u32,
    step: u32,
}

impl Columns {
    #[inline(always)]
    fn at(self, index: usize) -> usize {
        (self.first + index as u32 * self.step) as usize
    }

    #[inline(always)]
    fn load_whole(self, row: Span<Vec16>) -> Batch {
        let mut batch = Batch::default();
        four_times!(|j| {
            if self.at(j) < row.len() {
                batch[j] = row.load(self.at(j));
            }
        });
        batch
    }

    #[inline(always)]
    fn store_whole(self, row: Span<Vec16>, batch: Batch) {
        four_times!(|j| {
            if self.at(j) < row.len() {
                row.store(self.at(j), batch[j]);
            }
        });
    }

    #[inline(always)]
    fn load(self, row: Span<u8>) -> Batch {
        match row.cast() {
            Some(row) => self.load_whole(row),
            None => [
                load(row, self.at(0)),
                load(row, self.at(1)),
                load(row, self.at(2)),
                load(row, self.at(3)),
            ],
        }
    }

    #[inline(always)]
    fn store(self, row: Span<u8>, batch: Batch) {
        match row.cast() {
            Some(row) => self.store_whole(row, batch),
            None => {
                four_times!(|j| {
                    store(row, self.at(j), batch[j]);
                });
            }
        }
    }
}

impl Rows {
    #[inline(always)]
    fn vectors(&self) -> usize {
        self.weight.len().div_ceil(16)
    }

    #[inline(always)]
    fn of(&self, array: Span<u8>, row: usize) -> Span<u8> {
        clip(array, row * self.weight.len()..(row + 1) * self.weight.len())
    }

    #[inline(always)]
    fn batches(&self, block: Block) -> impl Iterator<Item = Columns> {
        let (first, step) = (block.thread_rank() as u32, block.size() as u32);
        let (vectors, start) = (self.vectors() as u32, Columns { first, step });
        let next = |it: &Columns| Some(Columns { first: it.at(BATCH) as u32, ..*it });
        core::iter::successors(Some(start), next).take_while(move |it| it.first < vectors)
    }

    /// Adds the residual to the row whose vectors `sum` gives, and writes both outputs.
    #[inline(always)]
    fn normalise(&self, block: Block, row: usize, sums: Span<f32>, sum: impl Fn(Columns) -> Batch) {
        let (residual, new_residual) =
            (self.of(self.residual, row), self.of(self.new_residual, row));
        let scale = if self.scale.is_empty() { 1.0 } else { self.scale.load(0) };
        let (warp, mut squares) = (block.warp(), 0.0);
        for columns in self.batches(block) {
            let (old, mut new) = (columns.load(residual), sum(columns));
            four_times!(|j| {
                new[j] = self.narrow(add(self.widen(new[j]), self.widen(old[j])));
                let values = self.widen(new[j]);
                for i in 0..8 {
                    squares = fma(values[i], values[i], squares);
                }
            });
            columns.store(new_residual, new);
        }
        let squares = warp_sum(warp, squares);
        if warp.is_leader() {
            sums.store(warp.index(), squares);
        }
        block.sync();
        let lane = warp.thread_rank();
        let squares = warp_sum(warp, if lane < warp.count() { sums.load(lane) } else { 0.0 });
        let hidden = self.weight.len() / 2;
        let factor = 1.0 / (sqrt(squares / hidden as f32 + self.epsilon) * scale);

        for columns in self.batches(block) {
            let (mut batch, weights) = (columns.load(new_residual), columns.load(self.weight));
            four_times!(|j| {
                let (mut values, weights) = (self.widen(batch[j]), self.widen(weights[j]));
                for i in 0..8 {
                    values[i] = values[i] * factor * weights[i];
                }
                if self.scale.is_empty() {
                    batch[j] = self.narrow(values);
                } else {
                    let output = clip(self.output, row * hidden..(row + 1) * hidden);
                    store_fp8(output, columns.at(j), values);
                }
            });
            if self.scale.is_empty() {
                columns.store(self.of(self.output, row), batch);
            }
        }
        block.sync();
    }

    #[inline(always)]
    fn widen(&self, Vec16(words): Vec16) -> [f32; 8] {
        let mut values = [0.0; 8];
        for i in 0..4 {
            let half = |shift: u32| F16::from_bits((words[i] >> shift) as u16).to_f32();
            [values[2 * i], values[2 * i + 1]] =
                if self.is_f16 == 0 { Bf16::unpack(words[i]) } else { [half(0), half(16)] };
        }
        values
    }

    #[inline(always)]
    fn narrow(&self, values: [f32; 8]) -> Vec16 {
        let mut words = [0; 4];
        for i in 0..4 {
            let (pair, half) =
                ([values[2 * i], values[2 * i + 1]], |one| u32::from(F16::from_f32(one).to_bits()));
            words[i] = if self.is_f16 == 0 {
                Bf16::pack(pair)
            } else {
                half(pair[0]) | half(pair[1]) << 16
            };
        }
        Vec16(words)
    }
}

#[inline(always)]
fn store_fp8(row: Span<u8>, column: usize, [a, b, c, d, e, f, g, h]: [f32; 8]) {
    let word = u64::from(E4m3::pack([e, f, g, h])) << 32 | u64::from(E4m3::pack([a, b, c, d]));
    let bytes = clip(row, 8 * column..8 * column + 8);
    match bytes.cast::<u64>().filter(|whole| whole.len() == 1) {
        Some(whole) => whole.store(0, word),
        None => store(bytes, 0, bytemuck::cast([word, 0])),
    }
}
