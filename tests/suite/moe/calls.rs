//! Any sequence of calls, on any buffers.

use warpwire::{Moe, MoeShape, Result};

use super::{Layer, SHAPE, inputs};
use crate::common::{assert_same, job};

#[test]
fn token_counts_can_change_while_a_batch_is_reused() {
    job(3, |rank| {
        let layer = Layer::new(rank, SHAPE)?;
        let mut batch = layer.moe.batch()?;
        let rounds = [[13, 13, 13], [13, 13, 13], [1, 0, 2], [0, 0, 0], [5, 13, 0], [12, 3, 9]];
        for (round, counts) in rounds.iter().enumerate() {
            let all = inputs(SHAPE, counts, round);
            let mut step = layer.step(batch, &all, 0)?;
            layer.check(&mut step, &all)?;
            batch = step.batch;
        }
        Ok(())
    });
}

#[test]
fn buffers_need_only_the_alignment_of_their_elements() {
    job(2, |rank| {
        let layer = Layer::new(rank, SHAPE)?;
        [1, 2, 4].into_iter().try_for_each(|skew| {
            let all = inputs(SHAPE, &[13, 6], skew);
            layer.check(&mut layer.step(layer.moe.batch()?, &all, skew)?, &all)
        })
    });
}

#[test]
fn outputs_can_replace_the_rows_and_y_can_replace_x() {
    let all = inputs(SHAPE, &[13, 6, 11], 0);
    job(3, |rank| {
        let layer = Layer::new(rank, SHAPE)?;
        let mut step = layer.new_step(&all)?;
        (step.outputs, step.y) = (step.batch.rows().clone(), step.x.clone());
        layer.dispatch(&mut step)?;
        layer.combine(&step)?;
        layer.check_combined(&step, &all)
    });
}

#[test]
fn two_batches_can_be_in_flight_and_return_in_either_order() {
    job(3, |rank| {
        let layer = Layer::new(rank, SHAPE)?;
        for order in [[0, 1], [1, 0]] {
            let all =
                [inputs(SHAPE, &[13, 2, 8], order[0]), inputs(SHAPE, &[3, 13, 8], 2 + order[0])];
            let mut steps = [layer.new_step(&all[0])?, layer.new_step(&all[1])?];
            steps.iter_mut().try_for_each(|step| layer.dispatch(step))?;
            order.iter().try_for_each(|&which| layer.combine(&steps[which]))?;
            for (step, all) in steps.iter().zip(&all) {
                layer.check_dispatched(step, all)?;
                layer.check_combined(step, all)?;
            }
        }
        Ok(())
    });
}

#[test]
fn dispatches_can_follow_each_other_and_so_can_combines() {
    // Rank 0 sends little, so that it would run ahead if it could.
    let rounds: Vec<_> = (0..9).map(|round| inputs(SHAPE, &[round % 2, 13, 13], round)).collect();
    job(3, |rank| {
        let layer = Layer::new(rank, SHAPE)?;
        let mut steps = rounds.iter().map(|all| layer.new_step(all)).collect::<Result<Vec<_>>>()?;
        steps.iter_mut().try_for_each(|step| layer.dispatch(step))?;
        steps.iter().zip(&rounds).try_for_each(|(step, all)| layer.check_dispatched(step, all))?;
        steps[2..].iter().try_for_each(|step| layer.combine(step))?;
        steps
            .iter()
            .zip(&rounds)
            .skip(2)
            .try_for_each(|(step, all)| layer.check_combined(step, all))
    });
}

#[test]
fn a_graph_replays_with_new_tokens_and_between_ordinary_calls() {
    let counts = [13, 4, 9];
    job(3, |rank| {
        let layer = Layer::new(rank, SHAPE)?;
        let mut step = layer.new_step(&inputs(SHAPE, &counts, 0))?;
        let graph = rank
            .stream
            .capture(|| layer.dispatch(&mut step).and_then(|()| layer.combine(&step)))?;
        for round in 1..=4 {
            let all = inputs(SHAPE, &counts, round);
            let mine = &all[rank.rank()];
            rank.stream.write(&step.x, &mine.x)?;
            rank.stream.write(&step.ids, &mine.ids)?;
            rank.stream.write(&step.weights, &mine.weights)?;
            if round == 3 {
                layer.dispatch(&mut step)?;
            }
            rank.stream.replay(&graph)?;
            layer.check_dispatched(&step, &all)?;
            layer.check_combined(&step, &all)?;
        }
        Ok(())
    });
}

#[test]
fn inexact_sums_are_the_same_on_every_run() {
    let shape = MoeShape { experts: 1500, hidden: 40, topk: 8, max_tokens: 40 };
    let (mut all, mut random) = (inputs(shape, &[40, 40, 17], 0), fastrand::Rng::with_seed(1));
    // Experts 485 apart give equal outputs. Two of one rank cancel each other with large weights, so
    // that the order of its sum shows even in BF16.
    for tokens in &mut all {
        for (ids, weights) in tokens.ids.chunks_mut(8).zip(tokens.weights.chunks_mut(8)) {
            ids[1] = 500 * random.i64(0..3) + random.i64(0..15);
            ids[5] = ids[1] + 485;
            weights[1] = random.f32() * 1e6;
            weights[5] = -weights[1];
        }
    }
    job(3, |rank| {
        let runs = [usize::MAX, usize::MAX, 2, 1].map(|sms| {
            let layer = Layer::around(rank, Moe::builder(shape).sms(sms).build(rank)?)?;
            let mut step = layer.new_step(&all)?;
            layer.dispatch(&mut step)?;
            layer.combine(&step)?;
            rank.read(&step.y)
        });
        let runs = runs.into_iter().collect::<Result<Vec<_>>>()?;
        assert!(runs[0].iter().all(|element| element.to_f32().is_finite()));
        runs[1..].iter().for_each(|run| assert_same(run, &runs[0], ()));
        Ok(())
    });
}
