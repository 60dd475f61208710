//! The tokens of all ranks, and how tokens and experts are divided among ranks.

use std::collections::BTreeSet;
use std::ops::Range;

use fastrand::Rng;
use serde::Serialize;
use warpwire::{Bf16, MoeShape};

#[derive(Clone, Copy, Serialize)]
pub(super) struct Sizes {
    pub(super) experts: usize,
    /// On all ranks together.
    pub(super) tokens: usize,
    pub(super) hidden: usize,
    pub(super) topk: usize,
    #[serde(skip)]
    pub(super) ranks: usize,
}

impl Sizes {
    /// Consecutive tokens share a rank, and the first ranks take the remainder.
    pub(super) fn tokens_of(self, rank: usize) -> Range<usize> {
        let first =
            |rank: usize| rank * (self.tokens / self.ranks) + rank.min(self.tokens % self.ranks);
        first(rank)..first(rank + 1)
    }

    pub(super) fn experts_per_rank(self) -> usize {
        self.experts.div_ceil(self.ranks)
    }

    pub(super) fn shape(self) -> MoeShape {
        let Self { experts, hidden, topk, .. } = self;
        MoeShape { experts, hidden, topk, max_tokens: self.tokens_of(0).len().max(1) }
    }
}

/// Every value is finite, and every id is an expert's or -1.
#[derive(Clone)]
pub(super) struct Tokens {
    pub(super) hidden: usize,
    pub(super) topk: usize,
    pub(super) x: Vec<Bf16>,
    pub(super) ids: Vec<i64>,
    pub(super) weights: Vec<f32>,
}

impl Tokens {
    /// Bell-shaped values of variance 1, distinct experts, and weights that sum to 1.
    pub(super) fn random(sizes: Sizes, seed: u64) -> Self {
        let Sizes { experts, tokens, hidden, topk, .. } = sizes;
        let mut rng = Rng::with_seed(seed);
        let mut value = || (rng.f32() + rng.f32() + rng.f32() - 1.5) * 2.0;
        let x = (0..tokens * hidden).map(|_| Bf16::from_f32(value())).collect();
        let (mut ids, mut weights) = (Vec::new(), Vec::new());
        for token in 0..tokens {
            while ids.len() < (token + 1) * topk {
                let id = rng.i64(0..experts as i64);
                if !ids[token * topk..].contains(&id) {
                    ids.push(id);
                }
            }
            // No weight is so small that its expert could be lost within the tolerance.
            let scores: Vec<_> = (0..topk).map(|_| 0.5 + rng.f32()).collect();
            let total: f32 = scores.iter().sum();
            weights.extend(scores.iter().map(|score| score / total));
        }
        Self { hidden, topk, x, ids, weights }
    }

    /// Other rows with the same routing.
    pub(super) fn with_columns_rotated(&self, by: usize) -> Self {
        let mut rotated = self.clone();
        rotated.x.chunks_mut(self.hidden).for_each(|row| row.rotate_left(by % self.hidden));
        rotated
    }

    pub(super) fn len(&self) -> usize {
        self.ids.len() / self.topk
    }

    pub(super) fn row(&self, token: usize) -> &[Bf16] {
        &self.x[token * self.hidden..][..self.hidden]
    }

    /// The experts that `token` names, repeats included, with their weights.
    pub(super) fn selections(&self, token: usize) -> impl Iterator<Item = (usize, f32)> {
        let slots = token * self.topk..(token + 1) * self.topk;
        slots.filter_map(|slot| Some((usize::try_from(self.ids[slot]).ok()?, self.weights[slot])))
    }

    /// For each of `experts`, the tokens that it must receive.
    pub(super) fn senders(&self, experts: Range<usize>) -> Vec<Vec<usize>> {
        let mut senders = vec![Vec::new(); experts.len()];
        for token in 0..self.len() {
            for (expert, _) in self.selections(token).filter(|(id, _)| experts.contains(id)) {
                let list = &mut senders[expert - experts.start];
                if list.last() != Some(&token) {
                    list.push(token);
                }
            }
        }
        senders
    }

    /// The rows that leave `rank` in a dispatch: one for each other rank that a token needs.
    pub(super) fn rows_leaving(&self, sizes: Sizes, rank: usize) -> usize {
        let peers_of = |token| {
            let homes = self.selections(token).map(|(id, _)| id / sizes.experts_per_rank());
            let mut peers: Vec<_> = homes.filter(|&home| home != rank).collect();
            peers.sort_unstable();
            peers.dedup();
            peers.len()
        };
        sizes.tokens_of(rank).map(peers_of).sum()
    }

    /// The rows that cross between ranks in decode's dispatch and in its combine, for the tokens of `rank`. They
    /// pass through `via(home)` on their way to and from the experts of `home`.
    pub(super) fn decode_rows(
        &self,
        sizes: Sizes,
        rank: usize,
        via: impl Fn(usize) -> usize,
    ) -> [usize; 2] {
        let mut rows = [0; 2];
        for token in sizes.tokens_of(rank) {
            let experts = BTreeSet::from_iter(self.selections(token).map(|(id, _)| id));
            let homes = Vec::from_iter(experts.iter().map(|id| id / sizes.experts_per_rank()));
            let mut agents = BTreeSet::from_iter(homes.iter().map(|&home| via(home)));
            agents.remove(&rank);
            let onward = || homes.iter().filter(|&&home| via(home) != home);
            rows[0] += agents.len() + BTreeSet::from_iter(onward()).len();
            rows[1] += agents.len() + onward().count();
        }
        rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZES: Sizes = Sizes { experts: 5, tokens: 8, hidden: 16, topk: 5, ranks: 3 };

    #[test]
    fn tokens_divide_evenly_and_in_order() {
        assert_eq!([0, 1, 2].map(|rank| SIZES.tokens_of(rank)), [0..3, 3..6, 6..8]);
        let few = Sizes { tokens: 1, ..SIZES };
        assert_eq!([0, 1, 2].map(|rank| few.tokens_of(rank).len()), [1, 0, 0]);
    }

    #[test]
    fn random_tokens_are_a_routers_and_follow_their_seed() {
        let tokens = Tokens::random(SIZES, 0);
        assert!(tokens.senders(0..5).iter().all(|senders| senders.len() == 8));
        for weights in tokens.weights.chunks(5) {
            assert!((weights.iter().sum::<f32>() - 1.0).abs() < 1e-6);
        }
        assert_eq!(tokens.x, Tokens::random(SIZES, 0).x);
        assert_ne!(tokens.x, Tokens::random(SIZES, 1).x);
    }
}
