//! Several hosts: even, uneven, and with their ranks in any order. What crosses between them is counted by the inspector.

use warpwire::{Algorithm, Collectives, DType, ReduceOp, Result, Route as Net};

use super::cases::{Case, KINDS, Kind, arena};
use super::model::{DTYPES, OPS};
use super::{ALGORITHMS, cramped};
use crate::common::{Rank, Setup};
use crate::placement::{crossing, hosts_of};
use crate::routes::{Route, Routes};

/// The collectives that `Hierarchical` serves.
const BY_HOSTS: [Kind; 5] =
    [Kind::AllReduce, Kind::Reduce, Kind::ReduceScatter, Kind::AllGather, Kind::Broadcast];
/// Each transport, staging and chaos.
const NETWORKS: [Route; 12] = {
    use Route::*;
    [
        Tcp,
        ChaosMixed,
        TcpStaged,
        Plugin,
        GdakiSoft,
        GdakiSoftMixed,
        VerbsSoft,
        VerbsSoftOutOfOrder,
        Fabric,
        FabricShm,
        FabricChaos,
        OneSided,
    ]
};

/// Runs `kinds` once each, by each of `algorithms`.
fn check(
    rank: &Rank,
    algorithms: &[Algorithm],
    kinds: &[Kind],
    most_bytes: usize,
    mut seed: usize,
) -> Result<()> {
    let arena = arena(rank, most_bytes)?;
    for &algorithm in algorithms {
        let collectives = cramped(rank, algorithm)?;
        for &kind in kinds {
            seed += 1;
            Case::random(kind, most_bytes, rank.size(), seed).check(rank, &collectives, &arena)?;
        }
    }
    Ok(())
}

#[test]
fn hosts_of_several_ranks_get_the_same_bits_by_every_algorithm_on_every_route() {
    Setup::any_route().only(&NETWORKS).each(5, |route, setup| {
        setup.with(|job| job.hosts(2)).run(5, |rank| {
            check(
                rank,
                &[Algorithm::Hierarchical],
                &BY_HOSTS.repeat(2),
                9000,
                100 * route as usize,
            )?;
            check(rank, &[Algorithm::LowLatency], &KINDS, 100, 100 * route as usize)?;
            check(
                rank,
                &[Algorithm::OneHop, Algorithm::TwoHops],
                &BY_HOSTS[..3],
                2000,
                route as usize,
            )
        });
    });
}

#[test]
fn ranks_can_lie_on_hosts_of_any_size_in_any_order() {
    // Three hosts of four ranks, of which the child has four, one and three.
    let keys = [
        Some(5),
        Some(0),
        Some(7),
        Some(2),
        None,
        Some(1),
        None,
        None,
        Some(6),
        None,
        Some(3),
        Some(4),
    ];
    Routes::all(Setup::emulated()).only(&[Route::ChaosMixed]).alone().each(12, |_, setup| {
        setup.with(|job| job.hosts(3).proxy_threads(1)).run(12, |parent| {
            let key = keys[parent.rank()];
            let Some(child) = parent.split(key.map(|_| 0), key.unwrap_or(0))? else {
                return Ok(());
            };
            let rank = &Rank::new(&child)?;
            assert_eq!(hosts_of(rank)?, [vec![0, 2, 5, 7], vec![1], vec![3, 4, 6]]);
            check(rank, &[Algorithm::Hierarchical], &BY_HOSTS.repeat(3), 9000, 0)?;
            check(rank, &[Algorithm::LowLatency], &KINDS.repeat(2), 16, 100)?;
            check(rank, &[Algorithm::TwoHops], &BY_HOSTS, 3000, 200)
        });
    });
}

#[test]
fn partials_of_every_type_and_reduction_are_rounded_once() {
    Setup::any_route().only(&[Route::Mixed]).run(5, |rank| {
        let arena = arena(rank, 8 * 700)?;
        for (turn, algorithm) in ALGORITHMS[..4].iter().enumerate() {
            let collectives = Collectives::builder().algorithm(*algorithm).build(rank)?;
            let ops = OPS.map(|op| (op, false)).into_iter().chain([(ReduceOp::Sum, true)]);
            let all = ops.flat_map(|op| DTYPES.map(|dtype| (dtype, op)));
            // The two flat algorithms share their code, and take the cases in turn.
            let wanted = |seed: usize| {
                !(1..3).contains(&turn) || (seed + seed / DTYPES.len() + turn).is_multiple_of(2)
            };
            for (seed, (dtype, (op, premultiplied))) in all.enumerate().filter(|one| wanted(one.0))
            {
                let case = Case::random(BY_HOSTS[(seed + turn) % 3], 0, 5, seed);
                Case { dtype, op, premultiplied, count: 699, ..case }.check(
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
fn small_calls_on_many_hosts_take_several_rounds() {
    for (ranks, hosts) in [(21, 10), (67, 67)] {
        let setup = Setup::emulated()
            .alone()
            .with(|job| job.hosts(hosts).net(Net::Tcp).set("WARPWIRE_TCP_SOCKETS", 1));
        setup.run(ranks, |rank| {
            let builder =
                Collectives::builder().algorithm(Algorithm::LowLatency).staging_bytes(8 << 20);
            let (collectives, arena) = (builder.build(rank)?, arena(rank, 40)?);
            assert_eq!(collectives.algorithm(40), Algorithm::LowLatency);
            let kinds = if hosts > 64 { &[Kind::AllToAll][..] } else { &KINDS[..8] };
            kinds.iter().enumerate().try_for_each(|(seed, &kind)| {
                let case = Case::random(kind, 0, ranks, seed);
                Case { dtype: DType::Bf16, count: 19, ..case }.check(rank, &collectives, &arena)
            })
        });
    }
}

/// Makes one large call of `kind` with the default choices, and returns its bytes between hosts over the least.
fn over_least(setup: Setup, [ranks, hosts]: [usize; 2], kind: Kind, dtype: DType) -> f64 {
    const BYTES: usize = 768 << 10;
    let is_divided = matches!(kind, Kind::ReduceScatter | Kind::AllGather);
    let part = if is_divided { BYTES / ranks / 4 * 4 } else { BYTES };
    let crossed = crossing(setup, [ranks, hosts], "transferred_bytes_total", |rank| {
        let case = Case {
            dtype,
            op: ReduceOp::Sum,
            count: part / dtype.size(),
            ..Case::random(kind, 0, ranks, 1)
        };
        let arena = rank.window("arena", 2 * (BYTES + 256))?;
        case.check(rank, &super::planned_for_gpus(Collectives::builder()).build(rank)?, &arena)
    });
    // Each host but one has to give or get all of the data once, and in an all-reduce both.
    let least = (hosts - 1)
        * part
        * if is_divided { ranks } else { 1 + usize::from(kind == Kind::AllReduce) };
    crossed / least as f64
}

#[test]
fn large_calls_send_hardly_more_between_hosts_than_they_must() {
    let shapes = [[4, 2], [5, 2], [3, 3], [6, 3], [7, 3], [16, 8], [19, 8]];
    let mut turn = 0;
    // Each route takes every kind, and each shape does too.
    Routes::all(Setup::emulated()).only(&NETWORKS).alone().each(4, |_, setup| {
        for (index, kind) in BY_HOSTS.into_iter().enumerate() {
            let shape = shapes[(turn + index) % shapes.len()];
            let setup = setup.clone().with(|job| job.set("WARPWIRE_TCP_SOCKETS", 2));
            let ratio = over_least(setup, shape, kind, DType::F32);
            assert!(
                (1.0..=1.1).contains(&ratio),
                "{kind:?} on {shape:?} sent {ratio} times the least"
            );
        }
        turn += 1;
    });
}

#[test]
fn only_the_partials_of_a_16_bit_sum_are_wider() {
    let ratio = over_least(Setup::mapped().alone(), [6, 2], Kind::AllReduce, DType::Bf16);
    assert!((1.5..1.51).contains(&ratio), "{ratio}");
}

#[test]
fn a_small_calls_messages_grow_with_the_logarithm_of_the_hosts() {
    for (shape, each) in [([2, 2], 1), ([12, 2], 1), ([16, 8], 7), ([32, 16], 8), ([32, 32], 10)] {
        let setup = Setup::emulated().alone().with(|job| job.set("WARPWIRE_TCP_SOCKETS", 1));
        let messages = crossing(setup, shape, "operations_total", |rank| {
            let builder = super::planned_for_gpus(Collectives::builder());
            let (collectives, arena) = (builder.build(rank)?, arena(rank, 4)?);
            [Kind::AllReduce, Kind::AllToAll].into_iter().try_for_each(|kind| {
                let case =
                    Case { dtype: DType::F32, count: 1, ..Case::random(kind, 0, shape[0], 1) };
                case.check(rank, &collectives, &arena)
            })
        });
        assert_eq!(messages as usize, 2 * shape[1] * each, "{shape:?}");
    }
}
