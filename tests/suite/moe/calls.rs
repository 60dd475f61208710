//! Any sequence of calls, on any buffers.

use warpwire::{Bf16, MoeFormat, Result};

use super::{Layer, SHAPE, inputs};
use crate::common::{assert_same, layer_job};

#[test]
fn token_counts_can_change_while_a_batch_is_reused() {
    layer_job(3, |rank| {
        let layer = Layer::new(rank, SHAPE)?;
        let mut batch = layer.moe.batch(SHAPE, MoeFormat::Bf16)?;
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
    layer_job(2, |rank| {
        let layer = Layer::new(rank, SHAPE)?;
        [1, 2, 4].into_iter().try_for_each(|skew| {
            let all = inputs(SHAPE, &[13, 6], skew);
            layer
                .check(&mut layer.step(layer.moe.batch(SHAPE, MoeFormat::Bf16)?, &all, skew)?, &all)
        })
    });
}

#[test]
fn outputs_can_replace_the_rows_and_y_can_replace_x() {
    let all = inputs(SHAPE, &[13, 6, 11], 0);
    layer_job(3, |rank| {
        let layer = Layer::new(rank, SHAPE)?;
        let mut step = layer.new_step(&all)?;
        (step.outputs, step.y) = (step.batch.rows()?, step.x.clone());
        layer.dispatch(&mut step)?;
        layer.combine(&step)?;
        layer.check_combined(&step, &all)
    });
}

#[test]
fn two_batches_can_be_in_flight_and_return_in_either_order() {
    layer_job(3, |rank| {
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
    layer_job(3, |rank| {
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
fn a_graph_replays_with_new_tokens_between_ordinary_calls_and_after_a_resume() {
    let counts = [13, 4, 9];
    layer_job(3, |rank| {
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
            } else if round == 4 {
                let windows = warpwire::WindowSet::new().keep_all(rank);
                windows.suspend()?;
                assert_eq!(rank.window_memory().device, 0);
                windows.resume()?;
            }
            rank.stream.replay(&graph)?;
            layer.check_dispatched(&step, &all)?;
            layer.check_combined(&step, &all)?;
        }
        Ok(())
    });
}

#[test]
fn outputs_can_lie_in_a_window_and_a_batch_in_the_callers_memory() {
    let all = inputs(SHAPE, &[13, 6, 11], 0);
    layer_job(3, |rank| {
        let layer = Layer::new(rank, SHAPE)?;
        let memory =
            rank.buffer_from(&vec![0xa5; layer.moe.batch_bytes(SHAPE, MoeFormat::Bf16)?])?;
        let mut step = layer.step(layer.moe.batch_in(SHAPE, MoeFormat::Bf16, &memory)?, &all, 0)?;
        let window = rank.window::<Bf16>("outputs", 8 + 4 * 3 * SHAPE.max_tokens * SHAPE.hidden)?;
        let window = window.slice(8..8 + step.outputs.len())?;
        step.outputs = window.local();
        layer.dispatch(&mut step)?;
        layer.run_experts(&step)?;
        layer.moe.combine(&rank.stream, &step.batch, &window, &step.weights, &step.y)?;
        layer.check_dispatched(&step, &all)?;
        layer.check_combined(&step, &all)
    });
}

#[test]
fn statistics_add_up_the_counts_while_they_are_set() {
    let all = inputs(SHAPE, &[13, 6, 11], 0);
    layer_job(3, |rank| {
        let layer = Layer::new(rank, SHAPE)?;
        let mut step = layer.new_step(&all)?;
        let totals = rank.buffer_from(&vec![100; step.batch.counts().len()])?;
        for totals in [Some(&totals), Some(&totals), None] {
            step.batch.set_statistics(totals)?;
            layer.dispatch(&mut step)?;
        }
        let rows = |expert| all.iter().flat_map(|tokens| tokens.rows_for(expert)).count() as i32;
        let expected = step.batch.local_experts().map(|expert| 100 + 2 * rows(expert));
        assert_same(&rank.read(&totals)?, &Vec::from_iter(expected), ());
        Ok(())
    });
}

#[test]
fn a_token_goes_once_to_a_rank_and_returns_once_from_each_expert() {
    let mut all = inputs(SHAPE, &[2, 0, 0], 0);
    all[0].ids = vec![4, 5, 5, 7, 0, 1, 10, -1];
    let sent = layer_job(3, |rank| {
        let layer = Layer::new(rank, SHAPE)?;
        layer.check(&mut layer.new_step(&all)?, &all)?;
        layer.moe.bytes_sent(&rank.stream)
    });
    // Each of two peers also gets the shape, and the selections.
    let (row, shape) = (2 * SHAPE.hidden as u64, 2 * 32);
    assert_eq!(sent, [2 * row + shape + 2 * 8 * 4, 3 * row + shape, row + shape]);
}
