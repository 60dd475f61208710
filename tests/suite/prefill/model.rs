//! What prefill must give, worked out plainly.

use std::ops::Range;

use warpwire::{Bf16, MoeShape};

/// The selections of every rank's tokens.
#[derive(Clone)]
pub(super) struct Model {
    pub(super) shape: MoeShape,
    pub(super) ids: Vec<Vec<i64>>,
    pub(super) weights: Vec<Vec<f32>>,
    seed: u64,
}

impl Model {
    /// Some ids are -1, and some are repeated.
    pub(super) fn random(shape: MoeShape, counts: &[usize], seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut ids, mut weights) = (Vec::new(), Vec::new());
        for len in counts.iter().map(|count| count * shape.topk) {
            ids.push((0..len).map(|_| rng.i64(-2..shape.experts as i64).max(-1)).collect());
            weights.push((0..len).map(|_| rng.f32() + 0.5).collect());
        }
        Self { shape, ids, weights, seed }
    }

    pub(super) fn tokens(&self, source: usize) -> Range<usize> {
        0..self.ids[source].len() / self.shape.topk
    }

    pub(super) fn experts(&self, rank: usize) -> Range<usize> {
        let each = self.shape.experts.div_ceil(self.ids.len());
        (rank * each).min(self.shape.experts)..((rank + 1) * each).min(self.shape.experts)
    }

    pub(super) fn selects(&self, source: usize, token: usize, experts: Range<usize>) -> bool {
        let ids = &self.ids[source][token * self.shape.topk..][..self.shape.topk];
        ids.iter().any(|&id| experts.contains(&(id as usize)))
    }

    pub(super) fn reaches(&self, source: usize, token: usize, ranks: &Range<usize>) -> bool {
        ranks.clone().any(|rank| self.selects(source, token, self.experts(rank)))
    }

    /// The source and token of each row of `rank`.
    pub(super) fn arrivals(&self, rank: usize) -> Vec<(usize, usize)> {
        let all =
            (0..self.ids.len()).flat_map(|source| self.tokens(source).map(move |t| (source, t)));
        all.filter(|&(source, token)| self.selects(source, token, self.experts(rank))).collect()
    }

    /// A token's selections among `experts`, counted from the first of those, with repeats merged.
    pub(super) fn merged(
        &self,
        source: usize,
        token: usize,
        experts: Range<usize>,
    ) -> Vec<(i64, f32)> {
        let slots = token * self.shape.topk..(token + 1) * self.shape.topk;
        let (ids, weights) = (&self.ids[source][slots.clone()], &self.weights[source][slots]);
        let merge = |(k, &id): (usize, &i64)| {
            if ids[..k].contains(&id) || !experts.contains(&(id as usize)) {
                return (-1, 0.0);
            }
            let twins = ids.iter().zip(weights).filter(|twin| *twin.0 == id);
            (id - experts.start as i64, twins.map(|twin| twin.1).sum())
        };
        ids.iter().enumerate().map(merge).collect()
    }

    /// A row that differs for each `salt`, source and token.
    pub(super) fn row(
        &self,
        salt: usize,
        (source, token): (usize, usize),
        width: usize,
    ) -> Vec<Bf16> {
        let seed = self.seed << 48 | (salt << 40 | source << 24 | token) as u64;
        let mut rng = fastrand::Rng::with_seed(seed);
        (0..width).map(|_| Bf16::from_f32(rng.f32() * 8.0 - 4.0)).collect()
    }

    /// A token's sum, where each rank returns the [`row`](Self::row) salted with that rank.
    pub(super) fn combined(
        &self,
        hosts: &[Range<usize>],
        source: usize,
        token: usize,
    ) -> Vec<Bf16> {
        let width = self.shape.hidden;
        let rows_of = |ranks: &Range<usize>| {
            let holders =
                ranks.clone().filter(|&rank| self.selects(source, token, self.experts(rank)));
            holders.map(|rank| self.row(rank, (source, token), width)).collect::<Vec<_>>()
        };
        let sum = |rows: Vec<Vec<Bf16>>| {
            let column = |at: usize| rows.iter().fold(0.0, |sum, row| sum + row[at].to_f32());
            (0..width).map(|at| Bf16::from_f32(column(at))).collect::<Vec<_>>()
        };
        let (home, others): (Vec<_>, Vec<_>) =
            hosts.iter().partition(|host| host.contains(&source));
        sum(others.into_iter().map(|host| sum(rows_of(host))).chain(rows_of(home[0])).collect())
    }
}
