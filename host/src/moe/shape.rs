//! The sizes and the format of a call.

use std::ops::Range;

use warpwire_bootstrap::ensure;
use warpwire_kernels::moe::{Format, Layout, MAX_EXPERTS, MAX_TOPK};

use crate::Result;

/// The sizes of a layer's all-to-all. They are the same on all ranks, and each is at least one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MoeShape {
    /// Experts on all ranks together.
    pub experts: usize,
    /// Elements in a token.
    pub hidden: usize,
    /// Experts that a token selects: up to 32.
    pub topk: usize,
    /// The most tokens that one rank dispatches in one call.
    pub max_tokens: usize,
}

/// How a dispatch sends and delivers its rows.
///
/// In the FP8 formats, each group of 128 elements has a scale, and an element is about its
/// [`E4m3`](crate::E4m3) times that. A row's last group can be shorter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MoeFormat {
    /// As they are.
    Bf16,
    /// A scale is an `f32`: the group's largest magnitude, or 1e-4 if that is more, over 448.
    Fp8,
    /// That scale, rounded up to a power of two.
    Fp8PowerOfTwo,
    /// The exponent byte of that power of two. Four fill a `u32`, the first in its low byte.
    Fp8Ue8m0,
}

impl MoeShape {
    /// The experts of `rank`, of `ranks`. Expert `e` lives on rank `e / ceil(experts / ranks)`, so
    /// the last ranks can have fewer, or none.
    pub fn experts_of(self, rank: usize, ranks: usize) -> Range<usize> {
        let share = self.experts.div_ceil(ranks.max(1));
        let first = |rank: usize| rank.saturating_mul(share).min(self.experts);
        first(rank)..first(rank.saturating_add(1))
    }

    pub(super) fn layout(
        self,
        [ranks, blocks]: [usize; 2],
        format: MoeFormat,
        masking: bool,
    ) -> Result<Layout> {
        let Self { experts, hidden, topk, max_tokens } = self;
        for (name, value, most) in [
            ("the number of ranks", ranks, crate::MAX_RANKS),
            ("experts", experts, MAX_EXPERTS),
            ("hidden", hidden, 1 << 24),
            ("topk", topk, MAX_TOPK),
            ("max_tokens", max_tokens, 1 << 24),
        ] {
            ensure!((1..=most).contains(&value), "{name} is {value}; it can be 1 to {most}");
        }
        let rows = experts.div_ceil(ranks) * ranks * max_tokens;
        ensure!(
            rows < 1 << 31,
            "{experts} experts with {max_tokens} tokens need {rows} rows; the limit is 2^31"
        );
        // The kernels count selections, and pieces of 256 elements, in 32 bits.
        let selections = ranks * max_tokens * topk;
        ensure!(
            selections * hidden.div_ceil(256) < 1 << 30,
            "{selections} selections of {hidden} elements are too many; the limit is 2^38 elements"
        );
        let format = match format {
            MoeFormat::Bf16 => Format::Bf16,
            MoeFormat::Fp8 => Format::Fp8,
            MoeFormat::Fp8PowerOfTwo => Format::Fp8PowerOfTwo,
            MoeFormat::Fp8Ue8m0 => Format::Fp8Ue8m0,
        };
        Ok(Layout::new([ranks, blocks], [experts, hidden, topk, max_tokens], format, masking))
    }
}
