//! An error names its cause: the ranks that a timeout lacked, its setting, or an earlier fault.

use std::time::Duration;

use warpwire::{
    Bf16, Collectives, Communicator, ErrorKind, Moe, MoeFormat, MoeShape, Prefill, ReduceOp,
    Requirements, Result, Rma, TopK, Transfer,
};
use warpwire_suite::faults::{self, FAULT};
use warpwire_suite::signals;
use warpwire_suite::support::THREADS;

use crate::common::{Rank, SHORT, Setup, assert_error};
use crate::routes::{Route, Routes};

const SHAPE: MoeShape = MoeShape { experts: 4, hidden: 16, topk: 1, max_tokens: 1 };
/// The deadline of waits that something else must end.
const LONG: Duration = Duration::from_secs(40);
const OWN_SETTING: &str = "to wait longer, raise the `timeout` of the devcomm's requirements";

fn routes() -> Routes {
    Setup::any_route().only(&[Route::Direct, Route::Mixed, Route::Tcp, Route::GdakiSoft])
}

/// Only rank 0 makes `call`.
#[track_caller]
fn alone(rank: &Rank, lacking: &str, call: impl FnOnce() -> Result<()>) -> Result<()> {
    if rank.rank() == 0 {
        call()?;
        assert_error(rank.stream.synchronize(), ErrorKind::Timeout, &[lacking, OWN_SETTING]);
    }
    rank.barrier()
}

#[test]
fn collectives_transfers_and_rma_name_all_who_are_late() {
    routes().run(3, |rank| {
        let new = || Collectives::builder().staging_bytes(1 << 16).timeout(SHORT).build(rank);
        let (all, pairs, data) = (new()?, new()?, rank.buffer::<f32>(2)?);
        let rma = Rma::builder().timeout(SHORT).build(rank)?;
        // A collective waits for its own host's ranks before it asks the other hosts.
        let is_direct = |peer| rank.route(peer) == Some(warpwire::Route::Direct);
        let late = if is_direct(1) && !is_direct(2) { "for rank 1" } else { "ranks 1 and 2" };
        alone(rank, late, || all.all_reduce(&rank.stream, &data, &data, ReduceOp::Sum))?;
        let receives = [Transfer::recv(&data.slice(..1)?, 1), Transfer::recv(&data.slice(1..)?, 2)];
        alone(rank, "ranks 1 and 2", || pairs.batch(&rank.stream, &receives))?;
        alone(rank, "ranks 1 and 2", || rma.wait_signal(&rank.stream, [1, 2], 0, 1))
    });
}

/// Rank 2 sends its part, and ranks 1 and 3 do not. The rounds before go round the banks.
#[test]
fn decode_names_those_who_are_late_and_no_other() {
    routes().run(4, |rank| {
        for (rounds, combines) in [(0, false), (2, true)] {
            let builder = Moe::builder().sms(2).timeout(10 * SHORT);
            let moe = builder.build(rank, builder.window_bytes(SHAPE, 4)?)?;
            let (stream, mut batch) = (&rank.stream, moe.batch(SHAPE, MoeFormat::Bf16)?);
            let (x, ids, weights) = (rank.buffer::<Bf16>(16)?, rank.buffer(1)?, rank.buffer(1)?);
            // Every rank has sent before any waits, so only the last call can time out.
            let meet = || stream.synchronize().and_then(|()| rank.barrier());
            for call in 0..2 * rounds + usize::from(combines) {
                let sent = match call % 2 {
                    0 => moe.send_dispatch(stream, &x, &ids, &mut batch)?,
                    _ => moe.send_combine(stream, &batch, &batch.rows()?, &weights, &x)?,
                };
                meet().and_then(|()| moe.receive(stream, sent))?;
            }
            let sent = match (rank.rank() % 2, combines) {
                (0, false) => Some(moe.send_dispatch(stream, &x, &ids, &mut batch)?),
                (0, true) => {
                    Some(moe.send_combine(stream, &batch, &batch.rows()?, &weights, &x)?)
                }
                _ => None,
            };
            meet()?;
            // On this host, rank 1 is the agent of rank 3.
            let late = if moe.is_hierarchical() { "for rank 1 " } else { "ranks 1 and 3" };
            alone(rank, late, || moe.receive(stream, sent.unwrap()))?;
        }
        Ok(())
    });
}

#[test]
fn prefill_names_its_late_neighbours() {
    Setup::any_route().only(&[Route::Direct, Route::Tcp]).run(3, |rank| {
        let prefill = Prefill::builder(SHAPE).timeout(SHORT).build(rank)?;
        let sent = TopK { ids: &rank.buffer(1)?, weights: &rank.buffer(1)? };
        let received = TopK { ids: &rank.buffer(3)?, weights: &rank.buffer(3)? };
        let mut routing = prefill.routing()?;
        alone(rank, "ranks 1 and 2", || {
            prefill.route(&rank.stream, sent, received, 1, &mut routing)
        })
    });
}

/// Rank 1 is merely late, which must not hide that rank 2 has failed.
#[test]
fn decode_watches_every_rank_that_it_lacks() {
    routes().run(3, |rank| {
        let builder = Moe::builder().sms(2).timeout(LONG);
        let moe = builder.build(rank, builder.window_bytes(SHAPE, 3)?)?;
        if rank.rank() == 0 {
            let mut batch = moe.batch(SHAPE, MoeFormat::Bf16)?;
            moe.dispatch(&rank.stream, &rank.buffer(16)?, &rank.buffer(1)?, &mut batch)?;
            assert_error(rank.stream.synchronize(), ErrorKind::PeerFailed, &["gave up on rank 2"]);
        } else if rank.rank() == 2 {
            moe.abort("it has had enough");
        }
        rank.barrier()
    });
}

/// A wait that gave up without a fault is no part of a later one's report.
#[test]
fn a_wait_for_anybody_says_so() {
    Setup::mapped().run(3, |rank| {
        let devcomm = rank.devcomm(Requirements::new().signals(2).timeout(SHORT))?;
        alone(rank, "it can be this rank, or ranks 1 and 2", || {
            rank.launch(&devcomm, signals::try_wait_for(1, &rank.buffer(THREADS)?))?;
            rank.launch(&devcomm, signals::wait(0, 1))
        })
    });
}

#[test]
fn a_host_call_names_what_set_its_deadline() {
    let _admission = Setup::mapped().admit();
    let ended = std::sync::Barrier::new(2);
    let builder = Communicator::builder().timeout(Duration::from_secs(3));
    let outcomes = builder.run_threads(2, |comm| {
        let outcome = (comm.rank() == 0).then(|| comm.barrier());
        ended.wait();
        Result::<_>::Ok(outcome)
    });
    let words = "waiting for rank 1; to wait longer, raise the communicator's `timeout`, which \
                 overrides WARPWIRE_TIMEOUT_MS";
    assert_error(outcomes.unwrap().remove(0).unwrap(), ErrorKind::Timeout, &[words]);
}

/// Rank 0 never looks at its kernel. Rank 1 hears of the fault all the same, and starts afresh.
#[test]
fn a_fault_that_nobody_has_seen_is_the_error_of_a_host_call() {
    routes().run(3, |rank| {
        let devcomm = rank.devcomm(Requirements::new().signals(1).timeout(LONG))?;
        match rank.rank() {
            0 => {
                rank.launch(&devcomm, faults::one_thread_fails(FAULT, &rank.buffer(1)?))?;
                let words = ["rank 0 faulted at", "the input -7", "after that, ranks disagree"];
                assert_error(rank.barrier(), ErrorKind::Kernel, &words);
            }
            1 => {
                let outcome = rank.run(&devcomm, signals::wait(0, 1));
                assert_error(outcome, ErrorKind::PeerFailed, &["gave up on rank 0"]);
                // The watchdog's news has passed the bootstrap root, and so is ahead of any answer to rank 2.
                while !devcomm.check().unwrap_err().to_string().contains("the input -7") {}
                assert_error(
                    rank.devcomm(Requirements::new()),
                    ErrorKind::Mismatch,
                    &["which call"],
                );
            }
            _ => assert_error(rank.barrier(), ErrorKind::PeerFailed, &["rank 0 ", "the input -7"]),
        }
        rank.barrier()
    });
}
