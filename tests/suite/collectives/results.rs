//! Every collective against a model, by every algorithm, and in every place that operands can be.

use warpwire::{Algorithm, Collectives, DType, Operand, ReduceOp, Result};

use super::cases::Kind::*;
use super::cases::{Case, KINDS, arena};
use super::model::{BITWISE_OPS, DTYPES, OPS, from_fp8, reduced};
use super::{ALGORITHMS, cramped, planned_for_gpus};
use crate::common::{Rank, Setup, assert_same, layer_job};
use crate::routes::Route;

/// `rounds` random cases of each kind, by each algorithm.
fn random_cases(rank: &Rank, rounds: usize, most_bytes: usize) -> Result<()> {
    let (arena, mut seed) = (arena(rank, most_bytes)?, 1000 * rank.size());
    for algorithm in ALGORITHMS {
        let collectives = cramped(rank, algorithm)?;
        let networked =
            (0..rank.size()).any(|peer| rank.route(peer) != Some(warpwire::Route::Direct));
        let kinds = match algorithm {
            Algorithm::Hierarchical if networked => {
                &[AllReduce, Reduce, ReduceScatter, AllGather, Broadcast][..]
            }
            Algorithm::CopyEngines if !networked => &[AllGather, AllToAll].repeat(2),
            Algorithm::Hierarchical | Algorithm::CopyEngines => &[],
            _ => &KINDS,
        };
        let most_bytes =
            if networked && algorithm == Algorithm::LowLatency { 100 } else { most_bytes };
        for kind in kinds.repeat(rounds) {
            seed += 1;
            Case::random(kind, most_bytes, rank.size(), seed).check(rank, &collectives, &arena)?;
        }
    }
    Ok(())
}

#[test]
fn every_collective_is_right_on_every_route() {
    layer_job(3, |rank| random_cases(rank, 2, 2500));
}

#[test]
fn any_number_of_ranks_will_do() {
    for (ranks, rounds) in [(1, 4), (2, 6), (5, 4), (9, 1)] {
        Setup::mapped().run(ranks, |rank| random_cases(rank, rounds, 6000));
    }
    Setup::any_route().only(&[Route::ChaosMixed]).run(5, |rank| random_cases(rank, 1, 1500));
}

#[test]
fn the_default_sizes_and_choices_are_right_too() {
    Setup::any_route().only(&[Route::Direct, Route::Mixed]).run(3, |rank| {
        let collectives = planned_for_gpus(Collectives::builder()).build(rank)?;
        let (chosen, arena) = (
            [4 * 70, 64 << 20].map(|bytes| collectives.algorithm(bytes)),
            arena(rank, 4 * 175_001)?,
        );
        let direct = (0..3).all(|peer| rank.route(peer) == Some(warpwire::Route::Direct));
        assert_eq!(
            chosen,
            [
                Algorithm::LowLatency,
                if direct { Algorithm::TwoHops } else { Algorithm::Hierarchical }
            ]
        );
        let kinds = [AllReduce, Broadcast, AllToAll].into_iter().enumerate();
        for ((seed, kind), count) in kinds.flat_map(|kind| [70, 175_001].map(|n| (kind, n))) {
            let case = Case::random(kind, 0, 3, seed + count);
            Case { count, dtype: DType::I32, ..case }.check(rank, &collectives, &arena)?;
        }
        Ok(())
    });
}

#[test]
fn every_type_has_every_reduction() {
    Setup::mapped().run(3, |rank| {
        let arena = arena(rank, 8 * 99)?;
        for algorithm in [ALGORITHMS[0], ALGORITHMS[2]] {
            let collectives = cramped(rank, algorithm)?;
            let pairs = DTYPES.into_iter().flat_map(|dtype| OPS.map(|op| (dtype, op)));
            let integers = DTYPES.into_iter().filter(|dtype| dtype.is_integer());
            let pairs = pairs.chain(integers.flat_map(|dtype| BITWISE_OPS.map(|op| (dtype, op))));
            for (seed, (dtype, op)) in pairs.enumerate() {
                let case = Case { dtype, op, count: 99, ..Case::random(AllReduce, 0, 3, seed) };
                case.check(rank, &collectives, &arena)?;
            }
        }
        Ok(())
    });
}

/// Owners read the inputs where they lie only if all are the same part of a window.
#[test]
fn inputs_in_windows_are_reduced_rightly_whether_or_not_the_ranks_agree_on_them() {
    Setup::mapped().run(3, |rank| {
        // Only large calls pull. These have several pieces.
        let builder = Collectives::builder().algorithm(Algorithm::TwoHops).sms(1);
        let (collectives, arena) =
            (builder.staging_bytes(3 << 20).build(rank)?, arena(rank, 360_100)?);
        let odd = usize::from(rank.rank() == 1);
        let inputs = [(true, 0), (true, 4), (odd == 0, 0), (true, 16 * odd)];
        let all = inputs.into_iter().flat_map(|input| {
            [AllReduce, Reduce, ReduceScatter].into_iter().map(move |kind| (input, kind))
        });
        for (seed, ((window, skew), kind)) in all.enumerate() {
            let mut case = Case::random(kind, 0, 3, seed);
            case.dtype = [DType::F32, DType::Bf16, DType::F16, DType::I32][seed % 4];
            let count =
                if kind == ReduceScatter { 360_000 } else { 1_080_000 } / case.dtype.size() + 1;
            (case.op, case.count, case.windows[0], case.skews[0]) =
                (OPS[seed % 2], count, window, skew);
            // Results for a buffer are pulled too.
            case.windows[1] = seed % 2 == 1;
            case.check(rank, &collectives, &arena)?;
        }
        Ok(())
    });
}

/// The emulator reduces most of a long piece in runs.
#[test]
fn long_pieces_are_reduced_rightly_to_their_ragged_ends() {
    Setup::any_route().only(&[Route::Direct, Route::Mixed]).run(3, |rank| {
        let (arena, mut seed) = (arena(rank, 36_100)?, 0);
        for algorithm in [ALGORITHMS[1], ALGORITHMS[2]] {
            let builder = Collectives::builder().algorithm(algorithm).sms(1);
            let collectives = builder.staging_bytes(1 << 20).build(rank)?;
            for (dtype, sums) in DTYPES.into_iter().flat_map(|one| [(one, true), (one, false)]) {
                seed += 1;
                let case = Case::random(KINDS[seed % 3], 0, 3, seed);
                let op = if sums { ReduceOp::Sum } else { case.op };
                let count = 36_000 / dtype.size() + 1;
                Case { dtype, op, count, ..case }.check(rank, &collectives, &arena)?;
            }
        }
        Ok(())
    });
}

#[test]
fn each_rank_premultiplies_by_its_own_factor() {
    Setup::any_route().only(&[Route::Direct, Route::Mixed]).run(3, |rank| {
        let arena = arena(rank, 8 * 99)?;
        for (turn, algorithm) in ALGORITHMS.into_iter().take(3).enumerate() {
            let collectives = cramped(rank, algorithm)?;
            for (seed, dtype) in DTYPES.into_iter().enumerate() {
                let case = Case::random(KINDS[(seed + turn) % 3], 0, 3, seed + 100 * turn);
                Case { dtype, op: ReduceOp::Sum, premultiplied: true, count: 99, ..case }.check(
                    rank,
                    &collectives,
                    &arena,
                )?;
            }
        }
        Ok(())
    });
}

#[test]
fn fp8_results_are_rounded_to_nearest_even_over_the_whole_range() {
    Setup::mapped().run(2, |rank| {
        let collectives = Collectives::new(rank)?;
        for dtype in [DType::E4m3, DType::E5m2] {
            let numbers = Vec::from_iter((0..=255).filter(|&bits| !from_fp8(dtype, bits).is_nan()));
            let mut random = fastrand::Rng::with_seed(1);
            let inputs = [(); 2]
                .map(|()| Vec::from_iter((0..4000).flat_map(|_| random.choice(&numbers).copied())));
            let (input, output) =
                (rank.buffer_from(&inputs[rank.rank()])?, rank.buffer::<u8>(4000)?);
            let [from, to] = [&input, &output].map(|one| Operand::from(one).with_dtype(dtype));
            for op in [ReduceOp::Sum, ReduceOp::Product] {
                collectives.all_reduce(&rank.stream, &to, &from, op)?;
                let wanted = reduced(dtype, op, &[&inputs[0], &inputs[1]], (&[], &[vec![0, 1]]));
                assert_same(&rank.read(&output)?, &wanted, (dtype, op));
            }
        }
        Ok(())
    });
}

#[test]
fn a_broadcast_keeps_the_bits_of_nans() {
    Setup::mapped().run(3, |rank| {
        let sent = [0xff, 0xff, 0xc1, 0x7f, 0x01, 0x7c, 0x7d, 0xfd].repeat(64);
        for algorithm in ALGORITHMS {
            let collectives = cramped(rank, algorithm)?;
            for dtype in DTYPES {
                let given = if rank.rank() == 1 { sent.clone() } else { vec![0_u8; sent.len()] };
                let data = rank.buffer_from(&given)?;
                collectives.broadcast(&rank.stream, Operand::from(&data).with_dtype(dtype), 1)?;
                assert_same(&rank.read(&data)?, &sent, (algorithm, dtype));
            }
        }
        Ok(())
    });
}

#[test]
fn a_nan_on_any_rank_survives_every_reduction() {
    Setup::mapped().run(3, |rank| {
        let (collectives, output) = (Collectives::new(rank)?, rank.buffer::<f32>(4)?);
        let mut values = [1.0; 4];
        values[rank.rank()] = f32::NAN;
        let input = rank.buffer_from(&values)?;
        for op in OPS {
            collectives.all_reduce(&rank.stream, &output, &input, op)?;
            let nans: Vec<_> = rank.read(&output)?.into_iter().map(f32::is_nan).collect();
            assert_eq!(nans, [true, true, true, false], "{op:?}");
        }
        Ok(())
    });
}

#[test]
fn two_hops_send_no_more_than_they_must() {
    const BYTES: usize = 3000;
    Setup::any_route().only(&[Route::Direct, Route::Mixed]).run(3, |rank| {
        let (collectives, arena) = (cramped(rank, ALGORITHMS[2])?, arena(rank, BYTES)?);
        let least =
            [(AllReduce, 4), (ReduceScatter, 6), (AllGather, 6), (Broadcast, 2), (AllToAll, 6)];
        for (kind, parts) in least {
            for window in [false, true] {
                let case = Case { dtype: DType::U8, count: BYTES, ..Case::random(kind, 0, 3, 1) };
                let before = collectives.bytes_sent(&rank.stream)?;
                Case { windows: [window; 2], skews: [0; 2], ..case }.check(
                    rank,
                    &collectives,
                    &arena,
                )?;
                let sent =
                    rank.all_gather(&[collectives.bytes_sent(&rank.stream)? - before])?.concat();
                assert_eq!(sent.iter().sum::<u64>(), parts * BYTES as u64, "{kind:?}");
                assert!(kind != Broadcast || sent[case.root] == BYTES as u64, "{sent:?}");
            }
        }
        Ok(())
    });
}
