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

    /// The rank, out of `ranks`, that selection `slot` names.
    pub(super) fn home(&self, slot: usize, ranks: usize) -> Option<usize> {
        usize::try_from(self.ids[slot]).ok().map(|id| id / self.shape.experts.div_ceil(ranks))
    }

    /// The result of combine: the selections are added in order, in `f32`, and rounded. Those on each of the
    /// `summing` hosts are first added and rounded in the same way, and then stand where the first of them did.
    pub(super) fn combined(&self, ranks: usize, summing: &[Vec<usize>]) -> Vec<f32> {
        let MoeShape { hidden, topk, .. } = self.shape;
        let host = |slot| {
            let home = self.home(slot, ranks)?;
            summing.iter().position(|host| host.contains(&home))
        };
        let rounded = |sum| bf16::from_f32(sum).to_f32();
        let element = |(at, &x): (usize, &Bf16)| {
            let slots = (at / hidden * topk..).take(topk).filter(|&slot| self.ids[slot] != -1);
            let add = |sum, slot: usize| {
                expert_output(self.ids[slot] as usize, x).to_f32().mul_add(self.weights[slot], sum)
            };
            rounded(slots.clone().fold(0.0, |sum, slot| {
                let there = slots.clone().filter(|&other| host(other) == host(slot));
                match host(slot) {
                    None => add(sum, slot),
                    Some(_) if there.clone().next() != Some(slot) => sum,
                    Some(_) => sum + rounded(there.fold(0.0, add)),
                }
            }))
        };
        self.x.iter().enumerate().map(element).collect()
    }
}
