//! Staging that the first large calls allocate.

use std::sync::atomic::{AtomicBool, Ordering};

use warpwire::__private::growing;
use warpwire::{Collectives, CollectivesBuilder, ErrorKind, ReduceOp, Result, Transfer, WindowSet};

use crate::common::{Rank, SHORT, Setup, assert_error, assert_same, layer_job, patterned};
use crate::routes::Route;

/// Too many for one block on any route, and for the low-latency kernel.
const LARGE: usize = 500_000;

fn builder() -> CollectivesBuilder {
    Collectives::builder().sms(2).staging_bytes(16 << 20)
}

fn check_maximum(rank: &Rank, all: &Collectives, round: usize, len: usize) -> Result<()> {
    let data = rank.buffer_from(&patterned(rank.rank(), round, len))?;
    all.all_reduce(&rank.stream, &data, &data, ReduceOp::Max)?;
    let everyone = (0..rank.size()).map(|from| patterned(from, round, len));
    let most = everyone.reduce(|a, b| a.iter().zip(b).map(|(a, b)| b.max(*a)).collect());
    assert_same(&rank.read(&data)?, &most.unwrap(), round);
    Ok(())
}

#[test]
fn only_the_first_large_call_allocates_and_all_sizes_stay_right() {
    layer_job(3, |rank| {
        let bytes = || rank.window_memory().device;
        let all = growing(builder(), || false).build(rank)?;
        let mut held = vec![bytes()];
        for (round, len) in [0, 1000, LARGE, 1000, LARGE + 1, 1].into_iter().enumerate() {
            check_maximum(rank, &all, round, len)?;
            held.push(bytes());
        }
        assert!(held[0] <= 10 << 20 && held[3] >= held[0] + (7 << 20), "{held:?}");
        assert_eq!(held, [&[held[0]; 3][..], &[held[3]; 4]].concat());
        Ok(())
    });
}

#[test]
fn an_uneven_all_to_all_grows_on_all_ranks_whatever_each_sends() {
    layer_job(2, |rank| {
        let (all, me) = (growing(builder(), || false).build(rank)?, rank.rank());
        let (input, output) = (patterned(0, 0, LARGE * (1 - me)), rank.buffer::<u32>(LARGE * me)?);
        let splits = [[LARGE * me, 0], [0, LARGE * (1 - me)]];
        let input = rank.buffer_from(&input)?;
        all.all_to_all_uneven(&rank.stream, &output, &input, &splits[0], &splits[1])?;
        assert_same(&rank.read(&output)?, &patterned(0, 0, LARGE * me), me);
        Ok(())
    });
}

#[test]
fn a_rank_that_would_grow_alone_is_told_of_the_mismatch() {
    Setup::any_route().only(&[Route::Direct, Route::Tcp]).run(2, |rank| {
        let all = growing(builder(), || false).build(rank)?;
        let error = check_maximum(rank, &all, 0, [5, LARGE][rank.rank()]).expect_err("it differs");
        assert!(error.to_string().contains("ranks disagree on the size"), "{error}");
        Ok(())
    });
}

#[test]
fn the_wait_for_a_late_rank_ends_at_the_deadline_or_when_interrupted() {
    static OVER: AtomicBool = AtomicBool::new(false);
    let cases: [(fn() -> bool, _, _); 2] =
        [(|| false, ErrorKind::Timeout, "rank 1"), (|| true, ErrorKind::Aborted, "interrupted")];
    for (interrupt, kind, words) in cases {
        OVER.store(false, Ordering::Relaxed);
        Setup::any_route().only(&[Route::Direct]).run(2, |rank| {
            let all = growing(builder(), interrupt).build(rank)?;
            if rank.rank() == 0 {
                if kind == ErrorKind::Timeout {
                    all.set_timeout(SHORT)?;
                }
                let outcome = check_maximum(rank, &all, 0, LARGE);
                OVER.store(true, Ordering::Relaxed);
                assert_error(outcome, kind, &[words]);
            }
            while !OVER.load(Ordering::Relaxed) {
                std::thread::sleep(SHORT / 20);
            }
            Ok(())
        });
    }
}

/// Too many for the narrow slots.
const LONG: usize = 100_000;

fn check_message(rank: &Rank, all: &Collectives, [from, to]: [usize; 2], len: usize) -> Result<()> {
    let (sent, got) = (patterned(from, len, len), rank.buffer::<u32>(len)?);
    let source = rank.buffer_from(&sent)?;
    let ends = [(from, Transfer::send(&source, to)), (to, Transfer::recv(&got, from))];
    let own = ends.into_iter().filter(|end| end.0 == rank.rank()).map(|end| end.1);
    all.batch(&rank.stream, &Vec::from_iter(own))?;
    let got = rank.read(&got)?;
    if to == rank.rank() {
        assert_same(&got, &sent, (from, to, len));
    }
    Ok(())
}

#[test]
fn only_the_receiver_of_a_long_message_allocates_and_all_lengths_stay_right() {
    Setup::any_route().main().run(3, |rank| {
        let all = growing(builder(), || false).build(rank)?;
        let before = rank.window_memory().device;
        for len in [1, LONG, 0, LONG + 1, 30_000, 8 * LONG, 1] {
            check_message(rank, &all, [0, 2], len)?;
        }
        let rdma = (0..3).filter_map(|peer| rank.route(peer)).any(|route| {
            use warpwire::Route::*;
            // libfabric's providers for tests cannot reach a GPU's windows, so those have no keys.
            !(matches!(route, Direct | Tcp | Plugin) || (route == Fabric && rank.gpu().is_some()))
        });
        assert_eq!(rank.window_memory().device > before, rank.rank() == 2 && !rdma);
        for ends in [[1, 2], [2, 1], [0, 0], [0, 0], [2, 1]] {
            check_message(rank, &all, ends, LONG)?;
        }
        Ok(())
    });
}

#[test]
fn a_long_message_for_a_short_receive_is_a_mismatch_and_so_is_the_reverse() {
    Setup::any_route().only(&[Route::Direct, Route::Tcp]).run(2, |rank| {
        for lens in [[LONG, 5], [20_000, LONG]] {
            let all = growing(builder(), || false).build(rank)?;
            let outcome = check_message(rank, &all, [0, 1], lens[rank.rank()]);
            if rank.rank() == 1 {
                assert_error(outcome, ErrorKind::Mismatch, &["the size"]);
            }
        }
        Ok(())
    });
}

#[test]
fn staging_that_has_grown_on_some_ranks_can_be_suspended() {
    Setup::any_route().only(&[Route::Direct, Route::Tcp]).run(2, |rank| {
        let all = growing(builder(), || false).build(rank)?;
        check_message(rank, &all, [0, 1], LONG)?;
        WindowSet::new().keep_all(rank).suspend()?;
        assert_eq!(rank.window_memory().device, 0);
        WindowSet::new().keep_all(rank).resume()?;
        [[0, 1], [1, 0]].into_iter().try_for_each(|ends| check_message(rank, &all, ends, LONG))
    });
}
