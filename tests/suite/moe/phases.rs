//! Calls that are sent first, and received later.

use warpwire::{ErrorKind, Moe, Result, SentCall};

use super::{Layer, SHAPE, Step, inputs};
use crate::common::{Rank, assert_error, layer_job};

impl Layer<'_> {
    pub(super) fn send_dispatch(&self, step: &mut Step) -> Result<SentCall> {
        self.moe.send_dispatch(&self.rank.stream, &step.x, &step.ids, &mut step.batch)
    }

    /// Runs the experts too.
    pub(super) fn send_combine(&self, step: &Step) -> Result<SentCall> {
        self.run_experts(step)?;
        self.moe.send_combine(&self.rank.stream, &step.batch, &step.outputs, &step.weights, &step.y)
    }

    pub(super) fn receive(&self, call: SentCall) -> Result<()> {
        self.moe.receive(&self.rank.stream, call)
    }
}

/// Runs `test` on a flat layer, and on a hierarchical one if there are several hosts.
fn in_both_exchanges(ranks: usize, test: impl Fn(&Rank, &Layer) -> Result<()> + Sync) {
    layer_job(ranks, |rank| {
        test(rank, &Layer::with(rank, Moe::builder().hierarchical(false), SHAPE)?)?;
        let layer = Layer::with(rank, Moe::builder().hierarchical(true), SHAPE)?;
        if layer.moe.is_hierarchical() { test(rank, &layer) } else { Ok(()) }
    });
}

#[test]
fn a_send_ends_although_no_peer_has_begun() {
    let all = inputs(SHAPE, &[13, 2, 8], 0);
    in_both_exchanges(3, |rank, layer| {
        let mut step = layer.new_step(&all)?;
        for dispatching in [true, false] {
            let mut sent = None;
            for turn in 0..rank.size() {
                if turn == rank.rank() {
                    sent = Some(match dispatching {
                        true => layer.send_dispatch(&mut step)?,
                        false => layer.send_combine(&step)?,
                    });
                    // This waits for the kernel, and shows that x is free.
                    rank.stream.write(&step.x, &vec![Default::default(); step.x.len()])?;
                }
                rank.barrier()?;
            }
            layer.receive(sent.unwrap())?;
        }
        layer.check_dispatched(&step, &all)?;
        layer.check_combined(&step, &all)
    });
}

#[test]
fn two_calls_can_be_in_flight_for_ever_and_in_a_graph() {
    // Rank 0 sends little, so that it would run ahead if it could.
    let rounds = Vec::from_iter((0..6).map(|round| inputs(SHAPE, &[round % 2, 13, 13], round)));
    in_both_exchanges(3, |rank, layer| {
        let mut steps = rounds.iter().map(|all| layer.new_step(all)).collect::<Result<Vec<_>>>()?;
        let graph = rank.stream.capture(|| {
            let mut returning = Vec::new();
            for pair in steps.chunks_mut(2) {
                let mut sent = Vec::new();
                for step in &mut *pair {
                    returning.pop().map_or(Ok(()), |call| layer.receive(call))?;
                    sent.push(layer.send_dispatch(step)?);
                }
                for (step, call) in pair.iter().zip(sent) {
                    layer.receive(call)?;
                    returning.insert(0, layer.send_combine(step)?);
                }
            }
            // The last two are received in the other order.
            returning.into_iter().try_for_each(|call| layer.receive(call))
        })?;
        (0..2).try_for_each(|_| rank.stream.replay(&graph))?;
        steps.iter().zip(&rounds).try_for_each(|(step, all)| {
            layer.check_dispatched(step, all)?;
            layer.check_combined(step, all)
        })
    });
}

#[test]
fn calls_out_of_turn_are_errors() {
    type Mistake = fn(&Layer, &mut [Step; 3]) -> Result<()>;
    let cases: [(Mistake, &str); 3] = [
        (
            |layer, steps| {
                steps.iter_mut().try_for_each(|step| layer.send_dispatch(step).map(drop))
            },
            "the one before the last was not received",
        ),
        (
            |layer, [step, ..]| layer.send_dispatch(step).and_then(|_| layer.combine(step)),
            "the batch's last call was not received",
        ),
        (
            |layer, [step, ..]| {
                let (first, second) = (layer.send_dispatch(step)?, layer.send_dispatch(step)?);
                layer.receive(second).and_then(|()| layer.receive(first))
            },
            "the batch has no such call to receive",
        ),
    ];
    let all = inputs(SHAPE, &[2], 0);
    layer_job(1, |rank| {
        for (mistake, words) in cases {
            let layer = Layer::new(rank, SHAPE)?;
            let mut steps = [layer.new_step(&all)?, layer.new_step(&all)?, layer.new_step(&all)?];
            let outcome = mistake(&layer, &mut steps).and_then(|()| rank.stream.synchronize());
            assert_error(outcome, ErrorKind::Kernel, &[words]);
        }
        Ok(())
    });
}
