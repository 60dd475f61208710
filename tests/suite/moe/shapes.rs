//! Any sizes, and any choice of experts.

use warpwire::{Moe, MoeFormat, MoeShape, Result};

use super::model::Tokens;
use super::{Layer, SHAPE, inputs};
use crate::common::{Rank, layer_job};

#[track_caller]
fn check(rank: &Rank, all: &[Tokens]) -> Result<()> {
    let layer = Layer::new(rank, all[0].shape)?;
    layer.check(&mut layer.new_step(all)?, all)
}

/// Checks each shape with full and partly full ranks.
fn check_shapes(ranks: usize, shapes: &[MoeShape]) {
    layer_job(ranks, |rank| {
        let sizes = shapes.iter().map(|&shape| Moe::builder().window_bytes(shape, ranks).unwrap());
        let layer = Layer::around(rank, Moe::builder().build(rank, sizes.max().unwrap())?)?;
        // The shapes share the window, and no rank waits for another in between.
        let all = Vec::from_iter(shapes.iter().map(|&shape| {
            let counts = (0..ranks).map(|rank| shape.max_tokens.div_ceil(1 + rank % 3));
            inputs(shape, &Vec::from_iter(counts), 0)
        }));
        let mut steps = all.iter().map(|all| layer.new_step(all)).collect::<Result<Vec<_>>>()?;
        steps
            .iter_mut()
            .try_for_each(|step| layer.dispatch(step).and_then(|()| layer.combine(step)))?;
        steps.iter().zip(&all).try_for_each(|(step, all)| {
            layer.check_dispatched(step, all)?;
            layer.check_combined(step, all)
        })
    });
}

/// Checks three ranks whose selections are `id(token, k)`, and returns each rank's `y`.
fn check_ids(id: impl Fn(usize, usize) -> i64) -> Vec<Vec<f32>> {
    let mut all = inputs(SHAPE, &[13, 13, 5], 0);
    for (index, slot) in all.iter_mut().flat_map(|tokens| tokens.ids.iter_mut().enumerate()) {
        *slot = id(index / SHAPE.topk, index % SHAPE.topk);
    }
    layer_job(3, |rank| {
        let layer = Layer::new(rank, SHAPE)?;
        let mut step = layer.new_step(&all)?;
        layer.check(&mut step, &all)?;
        layer.read_y(&step)
    })
}

#[test]
fn any_number_of_ranks() {
    [1, 3, 4, 5, 7].into_iter().for_each(|ranks| check_shapes(ranks, &[SHAPE]));
}

#[test]
fn any_hidden_size() {
    check_shapes(3, &[1, 7, 8, 1027, 2880, 7168].map(|hidden| MoeShape { hidden, ..SHAPE }));
}

#[test]
fn from_one_expert_to_2048() {
    check_shapes(3, &[1, 2, 2048].map(|experts| MoeShape { experts, hidden: 24, ..SHAPE }));
}

#[test]
fn from_one_selection_to_32() {
    check_shapes(
        3,
        &[(1, 11), (32, 11), (32, 200)].map(|(topk, experts)| MoeShape { topk, experts, ..SHAPE }),
    );
}

#[test]
fn from_one_token_to_many_for_each_block() {
    check_shapes(2, &[1, 300].map(|max_tokens| MoeShape { max_tokens, hidden: 40, ..SHAPE }));
}

#[test]
fn memory_grows_in_proportion_to_the_tokens() {
    let shape = |max_tokens| MoeShape { experts: 32, hidden: 7168, topk: 8, max_tokens };
    layer_job(1, |rank| {
        let moe = Moe::new(rank, shape(80))?;
        let window = |tokens| Moe::builder().window_bytes(shape(tokens), 1).unwrap() as f64;
        let batch = |tokens| moe.batch_bytes(shape(tokens), MoeFormat::Fp8).unwrap() as f64;
        for growth in [window(80) / window(8), window(1280) / window(128), batch(80) / batch(8)] {
            assert!((9.9..=10.0).contains(&growth), "{growth}");
        }
        Ok(())
    });
}

#[test]
fn the_last_ranks_can_have_no_experts() {
    let experts = layer_job(4, |rank| {
        let layouts = [2, 5].map(|experts| {
            let all = inputs(MoeShape { experts, ..SHAPE }, &[13, 2, 7, 13], 0);
            let layer = Layer::new(rank, all[0].shape)?;
            let mut step = layer.new_step(&all)?;
            layer.check(&mut step, &all).map(|()| step.batch.local_experts())
        });
        layouts.into_iter().collect::<Result<Vec<_>>>()
    });
    assert_eq!(experts, [[0..1, 0..2], [1..2, 2..4], [2..2, 4..5], [2..2, 5..5]]);
}

#[test]
fn ranks_can_offer_different_numbers_of_sms() {
    let all = inputs(SHAPE, &[13, 9, 13], 0);
    layer_job(3, |rank| {
        let layer = Layer::with(rank, Moe::builder().sms(3 - rank.rank()), SHAPE)?;
        layer.check(&mut layer.new_step(&all)?, &all)
    });
}

#[test]
fn one_rank_or_all_can_have_no_tokens() {
    layer_job(3, |rank| {
        [[13, 0, 4], [0, 0, 1], [0; 3]]
            .iter()
            .try_for_each(|counts| check(rank, &inputs(SHAPE, counts, 0)))
    });
}

#[test]
fn one_rank_can_receive_everything_and_the_others_nothing() {
    let y = check_ids(|_, k| 4 + k as i64);
    assert!(y.concat().iter().any(|&element| element != 0.0));
}

#[test]
fn ids_of_minus_one_give_zeros() {
    assert_eq!(check_ids(|_, _| -1).concat(), vec![0.0; 31 * SHAPE.hidden]);
}

#[test]
fn a_repeated_id_is_sent_once_and_its_weights_add() {
    let all = &inputs(SHAPE, &[13], 0)[0];
    // Expert 0 changes nothing, so the answer needs no model.
    let total: f32 = all.weights[..SHAPE.topk].iter().sum();
    let first =
        all.x[..SHAPE.hidden].iter().map(|x| half::bf16::from_f32(total * x.to_f32()).to_f32());
    let y = check_ids(|token, k| if token == 0 { 0 } else { [9, 2, 9, token as i64 % 11][k] });
    assert_eq!(y[0][..SHAPE.hidden], first.collect::<Vec<_>>());
}
