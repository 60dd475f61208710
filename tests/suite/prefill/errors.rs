//! One rank's mistake is an error on every rank, and strands none.

use warpwire::{ErrorKind, MoeShape, Prefill, Result};

use super::model::Model;
use super::{Batch, SHAPE, in_small_steps, job_on_hosts};
use crate::common::{Rank, SHORT, Setup, assert_error};
use crate::routes::Route;

type Mistake = fn(&mut Batch) -> Result<()>;

/// Runs a batch, before which rank 1 makes `mistake`. A stranded peer would time out instead.
#[track_caller]
fn check(rank: &Rank, model: Model, mistake: Mistake, kind: ErrorKind, words: &str) -> Result<()> {
    let prefill = in_small_steps(rank, SHAPE)?;
    let mut batch = Batch::new(rank, &prefill, model, 0)?;
    let prepared = if rank.rank() == 1 { mistake(&mut batch) } else { Ok(()) };
    let outcome = prepared.and_then(|()| batch.route(1)).and_then(|()| batch.exchange());
    let outcome = outcome.and_then(|()| rank.stream.synchronize());
    match rank.rank() {
        1 => assert_error(outcome, kind, &[words]),
        _ => assert_error(outcome, ErrorKind::PeerFailed, &["gave up on rank"]),
    }
    // The failure can come before the stream has drained.
    let _ = rank.stream.synchronize();
    rank.barrier()
}

#[test]
fn a_bad_id_or_a_token_too_many() {
    job_on_hosts(3, |rank, hosts| {
        for id in [11, -2, 1 << 32] {
            let mut model = Model::random(SHAPE, &[13, 13, 0], 0);
            model.ids[1][9 * SHAPE.topk + 2] = id;
            let words = format!("token 9 selects expert {id}, which is out of range: there are 11");
            check(rank, model, |_| Ok(()), ErrorKind::Kernel, &words)?;
        }
        let words = "topk_idx has 30 tokens, and max_tokens is 29";
        check(rank, Model::random(SHAPE, &[1, 30, 1], 0), |_| Ok(()), ErrorKind::Invalid, words)?;
        let prefill = in_small_steps(rank, SHAPE)?;
        Batch::new(rank, &prefill, Model::random(SHAPE, &[3, 5, 1], 0), 0)?.run_and_check(hosts)
    });
}

#[test]
fn buffers_and_routings_that_do_not_fit() {
    use ErrorKind::{Invalid, Kernel};
    let cases: [(Mistake, ErrorKind, &str); 9] = [
        (
            |b| b.x.slice(1..).map(|x| b.x = x),
            Invalid,
            "x has 655 elements, and should be [2, 328]",
        ),
        (|b| b.rows.slice(1..).map(|rows| b.rows = rows), Invalid, "which is not rows of 328"),
        (|b| b.weights.slice(1..).map(|w| b.weights = w), Invalid, "topk_weights has 7 elements"),
        (|b| b.outputs.slice(..656).map(|y| b.y = y), Invalid, "y and rows overlap"),
        (|b| b.route(0), Invalid, "expert_alignment is 0"),
        (|b| b.exchange(), Invalid, "the routing has not been routed"),
        (
            |b| {
                b.route(1).and_then(|()| {
                    b.prefill.dispatch(&b.rank.stream, &b.routing, 329, &b.x, &b.rows)
                })
            },
            Invalid,
            "a row has 658 bytes; this Prefill takes 1 to 656",
        ),
        (
            |b| b.rows.slice(..5 * 328).map(|rows| b.rows = rows),
            Kernel,
            "this rank receives 6 rows, and its buffer has 5",
        ),
        (
            |b| {
                b.received_ids = b.received_ids.slice(..5 * 4)?;
                b.received_weights.slice(..5 * 4).map(|weights| b.received_weights = weights)
            },
            Kernel,
            "this rank receives 6 rows, and has room to list 5",
        ),
    ];
    let mut model = Model::random(SHAPE, &[2; 3], 0);
    model.ids.iter_mut().for_each(|ids| ids.fill(5));
    Setup::any_route().only(&[Route::Direct, Route::Mixed]).run(3, |rank| {
        cases.iter().try_for_each(|&(mistake, kind, words)| {
            check(rank, model.clone(), mistake, kind, words)
        })
    });
}

#[test]
fn ranks_that_make_different_calls() {
    Setup::any_route().only(&[Route::Direct, Route::Tcp]).run(2, |rank| {
        let (prefill, other) = (in_small_steps(rank, SHAPE)?, in_small_steps(rank, SHAPE)?);
        let batch = || Batch::new(rank, &prefill, Model::random(SHAPE, &[4, 4], 0), 0);
        let mut batches = [batch()?, batch()?];
        batches.iter_mut().try_for_each(|batch| batch.route(1))?;
        let Batch { routing, x, rows, .. } = &batches[rank.rank()];
        prefill.dispatch(&rank.stream, routing, SHAPE.hidden, x, rows)?;
        // A rank can hear of the other's fault before it finds its own.
        let error = rank.stream.synchronize().expect_err("the routings differ");
        assert_ne!(error.kind(), ErrorKind::Timeout);
        let found = error.to_string().contains("is in a different prefill call");
        assert!(rank.all_gather(&[u8::from(found)])?.concat().contains(&1), "{error}");

        if rank.rank() == 0 {
            let refused = other.dispatch(&rank.stream, routing, SHAPE.hidden, x, rows);
            assert_error(refused, ErrorKind::Invalid, &["the routing belongs to another Prefill"]);
        }
        rank.barrier()
    });
}

#[test]
fn a_rank_that_never_comes() {
    Setup::any_route().only(&[Route::Direct, Route::Tcp]).run(2, |rank| {
        let prefill = Prefill::builder(SHAPE).timeout(SHORT).build(rank)?;
        let mut batch = Batch::new(rank, &prefill, Model::random(SHAPE, &[2; 2], 0), 0)?;
        if rank.rank() == 0 {
            batch.route(1)?;
            let words = ["rank 0 timed out after 0.1 s in `route`: ", "moe/prefill/"];
            assert_error(rank.stream.synchronize(), ErrorKind::Timeout, &words);
        }
        rank.barrier()
    });
}

#[test]
fn an_abort() {
    Setup::mapped().run(2, |rank| {
        let abort: Mistake = |batch| {
            batch.prefill.check().expect("nothing has gone wrong yet");
            batch.prefill.abort("no more tokens");
            batch.prefill.check()
        };
        check(rank, Model::random(SHAPE, &[2; 2], 0), abort, ErrorKind::Aborted, "no more tokens")
    });
}

#[test]
fn options_past_the_limits_or_at_odds() {
    Setup::mapped().run(2, |rank| {
        for (builder, words) in [
            (Prefill::builder(MoeShape { experts: 0, ..SHAPE }), "experts is 0; it can be 1 to"),
            (Prefill::builder(MoeShape { topk: 33, ..SHAPE }), "topk is 33; it can be 1 to 32"),
            (Prefill::builder(MoeShape { max_tokens: 1 << 40, ..SHAPE }), "1 to 16777216"),
            (Prefill::builder(SHAPE).step_bytes(0), "step_bytes is 0"),
            (Prefill::builder(SHAPE).sms(0), "needs at least one SM"),
        ] {
            assert_error(builder.window_bytes(&[2]), ErrorKind::Invalid, &[words]);
            assert_error(builder.build(rank), ErrorKind::Invalid, &[words]);
        }
        assert_error(Prefill::builder(SHAPE).window_bytes(&[]), ErrorKind::Invalid, &["not 0"]);
        let at_odds = Prefill::builder(SHAPE).step_bytes(1 + rank.rank()).build(rank);
        assert_error(at_odds, ErrorKind::Mismatch, &["step_bytes"]);
        Ok(())
    });
}
