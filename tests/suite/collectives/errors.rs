//! Ranks that disagree, and calls that are refused.

use std::time::Duration;

use warpwire::{Collectives, DType, ErrorKind, Operand, ReduceOp, Result, Transfer, Window};

use crate::common::{Rank, SHORT, Setup, assert_error};
use crate::routes::Route;

type Call = fn(&Rank, &Collectives, &Window<f32>, bool) -> Result<()>;

fn sum(rank: &Rank, all: &Collectives, data: impl Into<Operand>) -> Result<()> {
    let data = data.into();
    all.all_reduce(&rank.stream, &data, &data, ReduceOp::Sum)
}

/// The last rank is odd. A rank that hears of it from another first must still be told what it is.
#[test]
fn ranks_that_disagree_are_told_on_what() {
    let cases: [(Call, &[&str]); 10] = [
        (
            |rank, all, data, odd| {
                let data = Operand::from(&data.slice(..8)?);
                sum(rank, all, if odd { data.times(2_f32) } else { data })
            },
            &["which collective comes next", "premultiplied sum"],
        ),
        (
            |rank, all, data, odd| sum(rank, all, &data.slice(..8 + usize::from(odd))?),
            &["the size", "8", "9"],
        ),
        // They choose different kernels.
        (
            |rank, all, data, odd| sum(rank, all, &data.slice(..if odd { 1 << 18 } else { 0 })?),
            &["the size", "262144"],
        ),
        (
            |rank, all, data, odd| {
                sum(
                    rank,
                    all,
                    Operand::from(data).with_dtype(if odd { DType::I32 } else { DType::F32 }),
                )
            },
            &["the element type", "F32", "I32"],
        ),
        (
            |rank, all, data, odd| {
                all.all_reduce(
                    &rank.stream,
                    data,
                    data,
                    if odd { ReduceOp::Avg } else { ReduceOp::Max },
                )
            },
            &["the reduction", "Avg", "Max"],
        ),
        (|rank, all, data, odd| all.broadcast(&rank.stream, data, usize::from(odd)), &["the root"]),
        (
            |rank, all, data, odd| {
                if odd { all.barrier(&rank.stream) } else { sum(rank, all, data) }
            },
            &["which collective", "barrier", "all_reduce"],
        ),
        (
            |rank, all, data, odd| {
                if odd { sum(rank, all, &data.local()) } else { sum(rank, all, data) }
            },
            &["the output", "a buffer", "a window"],
        ),
        (
            |rank, all, data, odd| {
                all.broadcast(&rank.stream, &data.slice(usize::from(odd)..)?.slice(..200_000)?, 0)
            },
            &["another window or offset"],
        ),
        (
            |rank, all, data, odd| {
                let other = if odd { 5 } else { 4 };
                let (to, from) = (data.slice(..3 + 2 * other)?, data.slice(100..111)?);
                let splits =
                    |other| [0, 1, 2].map(|peer| if peer == rank.rank() { 3 } else { other });
                all.all_to_all_uneven(&rank.stream, &to, &from, &splits(other), &splits(4))
            },
            &["the size", "4", "5"],
        ),
    ];
    Setup::any_route().only(&[Route::Direct, Route::Mixed, Route::ChaosStaged]).run(3, |rank| {
        let (data, mut found) = (rank.window::<f32>("data", 1 << 18)?, 0);
        for (call, words) in cases {
            let collectives = Collectives::builder().staging_bytes(1 << 20).build(rank)?;
            // A call of several launches can itself meet the fault of its first.
            let outcome = call(rank, &collectives, &data, rank.rank() == 2);
            let error = rank.stream.synchronize().and(outcome).expect_err(words[0]);
            let kind = if error.kind() == ErrorKind::Mismatch {
                error.kind()
            } else {
                ErrorKind::PeerFailed
            };
            found += usize::from(
                rank.all_gather(&[u8::from(kind == ErrorKind::Mismatch)])?.contains(&vec![1]),
            );
            assert_error::<()>(Err(error), kind, &[&["ranks disagree on"], words].concat());
            assert_error(collectives.barrier(&rank.stream), kind, words);
        }
        assert_eq!(found, cases.len());
        Ok(())
    });
}

#[test]
fn a_message_of_the_wrong_size_or_type_fails_its_receiver_and_frees_its_sender() {
    Setup::any_route().only(&[Route::Direct, Route::Tcp]).run(2, |rank| {
        let data = rank.buffer::<f32>(10_000)?;
        for (wrong, words) in [
            (
                Operand::from(&data.slice(1..)?),
                "rank 0 gave 10000 elements, and this rank expects 9999",
            ),
            (Operand::from(&data).with_dtype(DType::U32), "rank 0 gave F32, and this rank U32"),
        ] {
            let collectives = super::cramped(rank, super::ALGORITHMS[1])?;
            if rank.rank() == 0 {
                collectives.send(&rank.stream, &data, 1)?;
                assert_error(rank.stream.synchronize(), ErrorKind::PeerFailed, &["rank 1"]);
            } else {
                collectives.recv(&rank.stream, wrong, 0)?;
                assert_error(rank.stream.synchronize(), ErrorKind::Mismatch, &[words]);
            }
        }
        Ok(())
    });
}

#[test]
fn a_refused_call_names_its_cause_and_strands_no_peer() {
    let cases: [(Call, &str); 16] = [
        (
            |rank, all, data, _| all.all_reduce(&rank.stream, data, data, ReduceOp::BitOr),
            "BitOr takes integers, and not F32",
        ),
        (
            |rank, all, data, _| sum(rank, all, Operand::from(data).times(2_f64)),
            "the factor is F64, and should be F32",
        ),
        (
            |rank, all, data, _| sum(rank, all, Operand::from(data).times(&data.local())),
            "the factor has 36 bytes, and should have 4",
        ),
        (
            |rank, all, data, _| all.broadcast(&rank.stream, Operand::from(data).times(2_f32), 0),
            "only the input of a sum can have a factor",
        ),
        (|rank, all, data, _| all.broadcast(&rank.stream, data, 2), "root 2 is out of range"),
        (|rank, all, data, _| all.send(&rank.stream, data, 2), "peer 2 is out of range"),
        (
            |rank, all, data, _| all.all_gather(&rank.stream, data, data),
            "has 9 elements, and should have 18",
        ),
        (|rank, all, data, _| all.all_to_all(&rank.stream, data, data), "9 elements do not divide"),
        (
            |rank, all, data, _| sum(rank, all, Operand::from(data).with_dtype(DType::F64)),
            "not whole elements of F64",
        ),
        (
            |rank, all, data, _| {
                all.all_reduce(&rank.stream, &data.cast::<i32>()?, data, ReduceOp::Sum)
            },
            "the output is I32, and should be F32",
        ),
        (
            |rank, all, data, _| {
                all.all_reduce(&rank.stream, &data.slice(1..)?, &data.slice(..8)?, ReduceOp::Sum)
            },
            "overlaps",
        ),
        (
            |rank, all, data, _| all.all_to_all_uneven(&rank.stream, data, data, &[9], &[9]),
            "1 splits for 2 ranks",
        ),
        (
            |rank, all, data, _| {
                all.all_to_all_uneven(&rank.stream, data, data, &[4, 5], &[usize::MAX, 10])
            },
            "should have",
        ),
        (
            |rank, all, data, _| all.all_to_all_uneven(&rank.stream, data, data, &[4, 5], &[5, 4]),
            "sends itself 4 elements, and expects 5",
        ),
        (
            |rank, all, data, _| {
                all.all_to_all_uneven(&rank.stream, &data.slice(..8)?, data, &[3, 5], &[4, 5])
            },
            "their splits differ",
        ),
        (
            |rank, all, data, _| {
                all.batch(
                    &rank.stream,
                    &[Transfer::send(data, 0), Transfer::recv(&data.slice(8..)?, 0)],
                )
            },
            "overlaps another",
        ),
    ];
    Setup::mapped().run(2, |rank| {
        let data = rank.window::<f32>("data", 9)?;
        for (call, words) in cases {
            let collectives = super::cramped(rank, super::ALGORITHMS[0])?;
            if rank.rank() == 1 {
                assert_error(call(rank, &collectives, &data, true), ErrorKind::Invalid, &[words]);
            } else {
                let outcome =
                    sum(rank, &collectives, &data).and_then(|()| rank.stream.synchronize());
                assert_error(outcome, ErrorKind::PeerFailed, &[words]);
            }
            rank.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_never_calls_makes_the_others_time_out() {
    Setup::mapped().run(2, |rank| {
        let data = rank.buffer::<u8>(1)?;
        for receives in [false, true] {
            let collectives = Collectives::builder().timeout(SHORT).build(rank)?;
            if rank.rank() == 0 {
                match receives {
                    true => collectives.recv(&rank.stream, &data, 1)?,
                    false => collectives.barrier(&rank.stream)?,
                }
                assert_error(rank.stream.synchronize(), ErrorKind::Timeout, &["0.1 s", "rank 1"]);
            }
            rank.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn a_new_timeout_holds_for_later_calls() {
    Setup::mapped().run(2, |rank| {
        let collectives = Collectives::new(rank)?;
        assert_error(collectives.set_timeout(Duration::ZERO), ErrorKind::Invalid, &["the timeout"]);
        collectives.set_timeout(SHORT)?;
        if rank.rank() == 0 {
            collectives.barrier(&rank.stream)?;
            assert_error(rank.stream.synchronize(), ErrorKind::Timeout, &["0.1 s", "set_timeout"]);
        }
        rank.barrier()
    });
}

#[test]
fn bad_options_fail_on_all_ranks() {
    Setup::mapped().run(2, |rank| {
        let builder = Collectives::builder();
        let unequal = builder.staging_bytes(rank.rank() << 20).build(rank);
        assert_error(unequal, ErrorKind::Mismatch, &["staging_bytes"]);
        assert_error(builder.sms(0).build(rank), ErrorKind::Invalid, &["one SM"]);
        assert_error(builder.staging_bytes(usize::MAX).build(rank), ErrorKind::Invalid, &["4 GiB"]);
        Ok(())
    });
}
