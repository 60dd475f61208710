//! The sizes and the format of a call.

use std::ops::Range;

use warpwire_bootstrap::ensure;
use warpwire_kernels::moe::{Format, Layout, MAX_EXPERTS, MAX_TOPK};

use crate::Result;

/// Gives the sizes of a layer's all-to-all. They must be the same on all ranks, and each at least one.
///
/// [`Moe`](crate::Moe) also needs fewer than 2^31 rows in a batch, and fewer than about 2^38 elements in `ranks *
/// max_tokens * topk * hidden`. [`Prefill`](crate::Prefill) needs `ranks * max_tokens` to be at most 2^30.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MoeShape {
    /// The number of experts on all ranks together: up to 65,536.
    pub experts: usize,
    /// The number of elements in a token: up to 2^24.
    pub hidden: usize,
    /// The number of experts that a token selects: up to 32.
    pub topk: usize,
    /// The most tokens that one rank dispatches in one call: up to 2^24.
    pub max_tokens: usize,
}

/// Says in which format a dispatch sends and delivers its rows, as DeepEP's `use_fp8`, `round_scale` and
/// `use_ue8m0` do.
///
/// In the FP8 formats, each group of 128 elements has a scale, and an element is about its
/// [`E4m3`](crate::E4m3) times that. A row's last group can be shorter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MoeFormat {
    /// Rows stay BF16, and have no scales.
    Bf16,
    /// FP8, where a scale is an `f32`: the group's largest magnitude, or 1e-4 if that is more, over 448.
    Fp8,
    /// FP8, with each scale rounded up to a power of two.
    Fp8PowerOfTwo,
    /// FP8, with each scale rounded up to a power of two and stored as its exponent byte. Four fill a `u32`, the
    /// first in its low byte.
    Fp8Ue8m0,
}

impl MoeShape {
    /// Returns the ids of the experts on `rank`, in a job of `ranks` ranks. Expert `e` lives on rank `e /
    /// ceil(experts / ranks)`, so the last ranks can have fewer, or none.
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
