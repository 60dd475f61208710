//! One rank's mistake is an error on every rank, and strands none.

use warpwire::{Bf16, ErrorKind, Moe, MoeFormat, MoeShape, Result};

use super::model::Tokens;
use super::{Layer, SHAPE, Step, inputs};
use crate::common::{Rank, SHORT, assert_error, layer_job};

/// Runs a layer in which rank 1 makes `mistake`. A stranded peer would time out instead.
#[track_caller]
fn check(
    rank: &Rank,
    all: &[Tokens],
    mistake: impl FnOnce(&Layer, &mut Step) -> Result<()>,
    (kind, words): (ErrorKind, &str),
) -> Result<()> {
    let layer = Layer::new(rank, SHAPE)?;
    let mut step = layer.new_step(all)?;
    let run = |step: &mut Step| layer.dispatch(step).and_then(|()| layer.combine(step));
    if rank.rank() == 1 {
        let outcome = mistake(&layer, &mut step).and_then(|()| run(&mut step));
        assert_error(outcome.and_then(|()| rank.stream.synchronize()), kind, &[words]);
    } else {
        let outcome = run(&mut step).and_then(|()| rank.stream.synchronize());
        assert_error(outcome, ErrorKind::PeerFailed, &["gave up on rank"]);
    }
    // The failure can come before the stream has drained, and before the reason has come.
    let _ = rank.stream.synchronize();
    rank.barrier()?;
    let error = layer.dispatch(&mut step).expect_err("the Moe is poisoned");
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    Ok(())
}

fn check_a_new_layer_works(rank: &Rank) -> Result<()> {
    let (layer, all) = (Layer::new(rank, SHAPE)?, inputs(SHAPE, &[3, 13, 1], 1));
    layer.check(&mut layer.new_step(&all)?, &all)
}

#[test]
fn an_id_out_of_range() {
    layer_job(3, |rank| {
        for id in [11, -2, 1 << 32, i64::MIN] {
            let mut all = inputs(SHAPE, &[13, 13, 0], 0);
            all[1].ids[9 * SHAPE.topk + 2] = id;
            let words =
                format!("token 9 selects expert {id}, which is out of range: there are 11 experts");
            check(rank, &all, |_, _| Ok(()), (ErrorKind::Kernel, &words))?;
        }
        check_a_new_layer_works(rank)
    });
}

#[test]
fn one_token_over_capacity() {
    layer_job(3, |rank| {
        let error = (ErrorKind::Invalid, "x has 14 tokens, and max_tokens is 13");
        check(rank, &inputs(SHAPE, &[13, 14, 13], 0), |_, _| Ok(()), error)?;
        check_a_new_layer_works(rank)
    });
}

#[test]
fn buffers_of_the_wrong_size() {
    type Shorten = fn(&mut Step) -> Result<()>;
    let cases: [(Shorten, &str); 4] = [
        (
            |step| step.x.slice(1..).map(|x| step.x = x),
            "x has 655 elements, which is not rows of 328",
        ),
        (
            |step| step.ids.slice(1..).map(|ids| step.ids = ids),
            "topk_idx has 7 elements, and should be [2, 4]",
        ),
        (
            |step| step.weights.slice(1..).map(|weights| step.weights = weights),
            "topk_weights has 7 elements",
        ),
        (
            |step| step.y.slice(1..).map(|y| step.y = y),
            "y has 655 elements, and should be [2, 328]",
        ),
    ];
    let all = inputs(SHAPE, &[2; 3], 0);
    layer_job(3, |rank| {
        for (shorten, words) in cases {
            check(rank, &all, |_, step| shorten(step), (ErrorKind::Invalid, words))?;
        }
        let short_outputs = |layer: &Layer, step: &mut Step| {
            layer.dispatch(step)?;
            let outputs = step.outputs.slice(1..)?;
            layer.moe.combine(&rank.stream, &step.batch, &outputs, &step.weights, &step.y)
        };
        check(
            rank,
            &all,
            short_outputs,
            (ErrorKind::Invalid, "outputs has 51167 elements, and should be [156, 328]"),
        )
    });
}

#[test]
fn a_batch_that_is_empty_or_anothers() {
    let all = inputs(SHAPE, &[2; 3], 0);
    layer_job(3, |rank| {
        let words = "the batch has not been dispatched";
        check(rank, &all, |layer, step| layer.combine(step), (ErrorKind::Invalid, words))?;
        let other = Moe::new(rank, SHAPE)?;
        let swap = |_: &Layer, step: &mut Step| {
            other.batch(SHAPE, MoeFormat::Bf16).map(|batch| step.batch = batch)
        };
        check(rank, &all, swap, (ErrorKind::Invalid, "the batch belongs to another Moe"))
    });
}

#[test]
fn a_rank_that_never_dispatches() {
    layer_job(2, |rank| {
        let layer = Layer::with(rank, Moe::builder().timeout(SHORT), SHAPE)?;
        if rank.rank() == 0 {
            layer.dispatch(&mut layer.new_step(&inputs(SHAPE, &[2; 2], 0))?)?;
            let words =
                ["rank 0 timed out after 0.1 s in `dispatch`: waiting for ", "moe/dispatch.rs:"];
            assert_error(rank.stream.synchronize(), ErrorKind::Timeout, &words);
        }
        rank.barrier()
    });
}

#[test]
fn ranks_that_disagree_on_a_call() {
    let (bf16, fp8) = (MoeFormat::Bf16, MoeFormat::Fp8);
    layer_job(2, |rank| {
        for (shape, format, words) in [
            (MoeShape { experts: 12, ..SHAPE }, bf16, "experts, and this rank to 1"),
            (MoeShape { hidden: 8, ..SHAPE }, bf16, "dispatched with hidden"),
            (MoeShape { topk: 1, ..SHAPE }, bf16, "dispatched with topk"),
            (MoeShape { max_tokens: 2, ..SHAPE }, bf16, "dispatched with max_tokens"),
            (SHAPE, fp8, "dispatched in another format"),
        ] {
            let (shape, format) = [(SHAPE, bf16), (shape, format)][rank.rank()];
            let (layer, all) = (Layer::new(rank, SHAPE)?, inputs(shape, &[2; 2], 0));
            let mut step = layer.step(layer.moe.batch(shape, format)?, &all, 0)?;
            // Rank 1 only sends, so that rank 0 is the one to find out.
            let sent =
                layer.moe.send_dispatch(&rank.stream, &step.x, &step.ids, &mut step.batch)?;
            rank.stream.synchronize()?;
            rank.barrier()?;
            if rank.rank() == 0 {
                layer.moe.receive(&rank.stream, sent)?;
                assert_error(rank.stream.synchronize(), ErrorKind::Kernel, &["rank 1 disp", words]);
            }
            rank.barrier()?;
        }

        let (layer, all) = (Layer::new(rank, SHAPE)?, inputs(SHAPE, &[2; 2], 0));
        let mut steps = [layer.new_step(&all)?, layer.new_step(&all)?];
        steps.iter_mut().try_for_each(|step| layer.dispatch(step))?;
        let Step { batch, outputs, weights, y, .. } = &steps[rank.rank()];
        let sent = layer.moe.send_combine(&rank.stream, batch, outputs, weights, y)?;
        rank.stream.synchronize()?;
        rank.barrier()?;
        if rank.rank() == 0 {
            layer.moe.receive(&rank.stream, sent)?;
            assert_error(rank.stream.synchronize(), ErrorKind::Kernel, &["combined another batch"]);
        }
        rank.barrier()
    });
}

#[test]
fn an_abort() {
    let all = inputs(SHAPE, &[2; 2], 0);
    layer_job(2, |rank| {
        let abort = |layer: &Layer, _: &mut Step| {
            layer.moe.check().expect("nothing has gone wrong yet");
            layer.moe.abort("no more tokens");
            layer.moe.check()
        };
        check(rank, &all, abort, (ErrorKind::Aborted, "no more tokens"))
    });
}

#[test]
fn a_shape_past_the_limits() {
    layer_job(2, |rank| {
        let (moe, invalid) = (Moe::new(rank, SHAPE)?, ErrorKind::Invalid);
        for (shape, words) in [
            (MoeShape { experts: 0, ..SHAPE }, "experts is 0; it can be 1 to 65536"),
            (MoeShape { hidden: 0, ..SHAPE }, "hidden is 0; it can be 1 to"),
            (MoeShape { topk: 33, ..SHAPE }, "topk is 33; it can be 1 to 32"),
            (MoeShape { max_tokens: 0, ..SHAPE }, "max_tokens is 0; it can be 1 to"),
            (MoeShape { experts: 1 << 16, max_tokens: 1 << 15, ..SHAPE }, "the limit is 2^31"),
            (MoeShape { hidden: 1 << 24, max_tokens: 1 << 24, ..SHAPE }, "the limit is 2^38"),
        ] {
            assert_error(Moe::new(rank, shape), invalid, &[words]);
            assert_error(moe.batch(shape, MoeFormat::Fp8), invalid, &[words]);
        }
        assert_error(Moe::builder().sms(0).build(rank, 1 << 20), invalid, &["at least one SM"]);
        assert_error(Moe::builder().build(rank, 100), invalid, &["100 bytes fits no call"]);

        let wide = MoeShape { hidden: 2 * SHAPE.hidden, ..SHAPE };
        let needed = format!("needs a window of {} bytes", Moe::builder().window_bytes(wide, 2)?);
        assert_error(moe.batch(wide, MoeFormat::Bf16), invalid, &[&needed]);
        let (format, memory) = (MoeFormat::Fp8, rank.buffer(1 << 20)?);
        assert_error(moe.batch_in(SHAPE, format, &memory.slice(..64)?), invalid, &["and got 64"]);
        assert_error(
            moe.batch_in(SHAPE, format, &memory.slice(8..)?),
            invalid,
            &["multiple of 16"],
        );
        let mut batch = moe.batch_in(SHAPE, format, &memory)?;
        assert_error(batch.rows::<Bf16>(), invalid, &["have 1 byte(s), not 2"]);
        assert_error(batch.set_statistics(Some(&rank.buffer(1)?)), invalid, &["totals has 1"]);
        assert_error(moe.mask(&rank.stream, 0), invalid, &["without masking"]);
        Ok(())
    });
}
