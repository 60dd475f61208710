//! Inputs for the MoE tests, and a plain reference for what must come of them.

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
    /// Ids can repeat, and can be -1.
    pub(super) fn random(shape: MoeShape, count: usize, seed: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let (elements, selections) = (0..count * shape.hidden, 0..count * shape.topk);
        Self {
            shape,
            x: elements.map(|_| Bf16::from_f32(random.i8(..).into())).collect(),
            ids: selections.clone().map(|_| random.i64(-1..shape.experts as i64)).collect(),
            weights: selections.map(|_| random.f32()).collect(),
        }
    }

    /// The rows that go to `expert`.
    pub(super) fn rows_for(&self, expert: usize) -> impl Iterator<Item = &[Bf16]> {
        let ids = self.ids.chunks(self.shape.topk);
        let rows = self.x.chunks(self.shape.hidden).zip(ids);
        rows.filter_map(move |(row, ids)| ids.contains(&(expert as i64)).then_some(row))
    }

    /// The result of combine: the selections are added in order, in `f32`, and rounded once.
    pub(super) fn combined(&self) -> Vec<f32> {
        let MoeShape { hidden, topk, .. } = self.shape;
        let element = |(at, &x): (usize, &Bf16)| {
            let slots = (at / hidden * topk..).take(topk).filter(|&slot| self.ids[slot] != -1);
            let sum = slots.fold(0.0, |sum, slot| {
                expert_output(self.ids[slot] as usize, x).to_f32().mul_add(self.weights[slot], sum)
            });
            bf16::from_f32(sum).to_f32()
        };
        self.x.iter().enumerate().map(element).collect()
    }
}
