//! What follows a row's sum: the residual and the norm.

use warpwire_device::prelude::*;
use warpwire_device::{E4m3, F16, fma, sqrt};

use super::columns::{BATCH, Batch, Columns};
use crate::collectives::vectors::{clip, unrolled};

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

impl Rows {
    #[inline(always)]
    pub(super) fn vectors(&self) -> usize {
        self.weight.len().div_ceil(16)
    }

    #[inline(always)]
    pub(super) fn of(&self, array: Span<u8>, row: usize) -> Span<u8> {
        clip(array, row * self.weight.len()..(row + 1) * self.weight.len())
    }

    #[inline(always)]
    pub(super) fn accumulate(&self, totals: &mut [[f32; 8]; BATCH], batch: Batch) {
        unrolled!(|j in 0 1 2 3| {
            totals[j] = add(totals[j], self.widen(batch[j]));
        });
    }

    /// Adds the residual to the row whose vectors `sum` gives, and writes both outputs.
    #[inline(always)]
    pub(super) fn normalise(
        &self,
        block: Block,
        row: usize,
        sums: Span<f32>,
        sum: impl Fn(&Self, Columns) -> Result<Batch>,
    ) -> Result<()> {
        // Each type gets its own code. Otherwise every value would be converted both ways.
        match self.is_f16 {
            0 => Self { is_f16: 0, ..*self }.normalise_as(block, row, sums, sum),
            _ => Self { is_f16: 1, ..*self }.normalise_as(block, row, sums, sum),
        }
    }

    #[inline(always)]
    fn normalise_as(
        &self,
        block: Block,
        row: usize,
        sums: Span<f32>,
        sum: impl Fn(&Self, Columns) -> Result<Batch>,
    ) -> Result<()> {
        let (residual, new_residual) =
            (self.of(self.residual, row), self.of(self.new_residual, row));
        let scale = if self.scale.is_empty() { 1.0 } else { self.scale.load(0) };
        let (warp, mut squares) = (block.warp(), 0.0);
        let mut last = (Columns::first(block), Batch::default(), Batch::default());
        for columns in Columns::of(block, self.vectors()) {
            let (mut new, old) = (sum(self, columns)?, columns.load(residual));
            let weights = columns.load(self.weight);
            unrolled!(|j in 0 1 2 3| {
                new[j] = self.narrow(add(self.widen(new[j]), self.widen(old[j])));
                let values = self.widen(new[j]);
                for i in 0..8 {
                    squares = fma(values[i], values[i], squares);
                }
            });
            columns.store(new_residual, new);
            last = (columns, new, weights);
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

        // Backwards, so that the last batch need not be loaded again.
        loop {
            let (columns, batch, weights) = last;
            let mut values = [[0.0; 8]; BATCH];
            unrolled!(|j in 0 1 2 3| {
                let (new, weights) = (self.widen(batch[j]), self.widen(weights[j]));
                for i in 0..8 {
                    values[j][i] = new[i] * factor * weights[i];
                }
            });
            let [a, b, c, d] = values;
            if self.scale.is_empty() {
                let batch = [self.narrow(a), self.narrow(b), self.narrow(c), self.narrow(d)];
                columns.store(self.of(self.output, row), batch);
            } else {
                let output = clip(self.output, row * hidden..(row + 1) * hidden);
                columns.store(output, [fp8(a), fp8(b), fp8(c), fp8(d)]);
            }
            let Some(before) = columns.before() else { break };
            last = (before, before.load(new_residual), before.load(self.weight));
        }
        block.sync();
        Ok(())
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
    pub(super) fn narrow(&self, values: [f32; 8]) -> Vec16 {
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
fn fp8([a, b, c, d, e, f, g, h]: [f32; 8]) -> u64 {
    u64::from(E4m3::pack([e, f, g, h])) << 32 | u64::from(E4m3::pack([a, b, c, d]))
}
