//! Inputs for the MoE tests, and a plain reference for what must come of them.

use std::collections::BTreeMap;

use half::bf16;
use warpwire::{Bf16, MoeShape};
use warpwire_suite::experts::expert_output;

/// One rank's input to one call.
#[derive(Clone)]
pub(super) struct Tokens {
    pub(super) shape: MoeShape,
    pub(super) x: Vec<Bf16>,
    pub(super) ids: Vec<i64>,
    pub(super) weights: Vec<f32>,
}

impl Tokens {
    /// Whole numbers, and weights in eighths: every sum is then exact in `f32`, in any order. Ids
    /// can repeat, and can be -1.
    pub(super) fn random(shape: MoeShape, count: usize, seed: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let (elements, selections) = (0..count * shape.hidden, 0..count * shape.topk);
        Self {
            shape,
            x: elements.map(|_| Bf16::from_f32(random.i8(..).into())).collect(),
            ids: selections.clone().map(|_| random.i64(-1..shape.experts as i64)).collect(),
            weights: selections.map(|_| f32::from(random.u8(1..=8)) / 8.0).collect(),
        }
    }

    /// Each token's row, and the total weight of each expert that it selects.
    fn selections(&self) -> impl Iterator<Item = (&[Bf16], BTreeMap<usize, f32>)> {
        let MoeShape { hidden, topk, .. } = self.shape;
        let choices = self.ids.chunks(topk).zip(self.weights.chunks(topk));
        self.x.chunks(hidden).zip(choices).map(|(row, (ids, weights))| {
            let mut experts = BTreeMap::new();
            for (&id, weight) in ids.iter().zip(weights).filter(|(id, _)| **id != -1) {
                *experts.entry(id as usize).or_default() += weight;
            }
            (row, experts)
        })
    }

    /// The rows that go to `expert`.
    pub(super) fn rows_for(&self, expert: usize) -> impl Iterator<Item = &[Bf16]> {
        let ids = self.ids.chunks(self.shape.topk);
        let rows = self.x.chunks(self.shape.hidden).zip(ids);
        rows.filter_map(move |(row, ids)| ids.contains(&(expert as i64)).then_some(row))
    }

    /// The result of combine: each rank's sum is rounded to BF16, and so is the sum of those.
    pub(super) fn combined(&self, ranks: usize) -> Vec<f32> {
        let round = |value: f32| bf16::from_f32(value).to_f32();
        let mut y = Vec::new();
        for (row, experts) in self.selections() {
            for &element in row {
                let mut sums = vec![0.0; ranks];
                for (&expert, weight) in &experts {
                    let rank = expert / self.shape.experts.div_ceil(ranks);
                    sums[rank] += weight * expert_output(expert, element).to_f32();
                }
                y.push(round(sums.into_iter().map(round).sum()));
            }
        }
        y
    }
}
