//! The inputs of each checked round. They differ from round to round, so that a stale row shows.

use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};

use super::memory::MOST_SETS;
use super::tokens::{Sizes, Tokens};

/// The ranks of a process share it.
pub(super) struct Workload {
    pub(super) sizes: Sizes,
    /// The tokens of a file, which are round 0.
    given: Option<Tokens>,
    /// Each round's tokens are made on first use, after the check that they fit in memory.
    rounds: [OnceLock<Tokens>; MOST_SETS + 1],
}

impl Workload {
    pub(super) fn given(tokens: Tokens, experts: usize, ranks: usize) -> Self {
        let Tokens { hidden, topk, .. } = tokens;
        let sizes = Sizes { experts, tokens: tokens.len(), hidden, topk, ranks };
        Self { sizes, given: Some(tokens), rounds: Default::default() }
    }

    pub(super) fn generated(
        experts: usize,
        ranks: usize,
        tokens_per_rank: usize,
        hidden: usize,
        topk: usize,
    ) -> Result<Self> {
        ensure!(topk <= experts, "--topk is {topk}, but there are only {experts} experts");
        let tokens = tokens_per_rank.checked_mul(ranks).with_context(|| {
            format!("{tokens_per_rank} tokens on each of {ranks} ranks cannot fit in memory")
        })?;
        let sizes = Sizes { experts, tokens, hidden, topk, ranks };
        Ok(Self { sizes, given: None, rounds: Default::default() })
    }

    pub(super) fn round(&self, round: usize) -> &Tokens {
        let slot = &self.rounds[round];
        match &self.given {
            Some(given) if round == 0 => given,
            Some(given) => slot.get_or_init(|| given.with_columns_rotated(round)),
            None => slot.get_or_init(|| Tokens::random(self.sizes, round as u64)),
        }
    }

    /// What must be equal in all processes of a job.
    pub(super) fn identity(&self) -> Vec<(&'static str, String)> {
        let digest = |Tokens { x, ids, weights, .. }: &Tokens| {
            let mut hasher = blake3::Hasher::new();
            hasher.update(bytemuck::cast_slice(x)).update(bytemuck::cast_slice(ids));
            let hash = hasher.update(bytemuck::cast_slice(weights)).finalize();
            format!("tensors with digest {}", &hash.to_hex()[..16])
        };
        let Sizes { experts, hidden, topk, .. } = self.sizes;
        vec![
            ("--experts", experts.to_string()),
            ("--input", self.given.as_ref().map_or("none".to_owned(), digest)),
            ("--tokens", self.sizes.tokens_of(0).len().to_string()),
            ("--hidden", hidden.to_string()),
            ("--topk", topk.to_string()),
        ]
    }
}
