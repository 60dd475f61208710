//! The hierarchical exchange.

use std::collections::BTreeSet;

use warpwire::{ErrorKind, Moe, MoeBuilder, MoeFormat, MoeShape, Result, Route as Net};

use super::{Layer, SHAPE, inputs};
use crate::common::{Rank, SHORT, Setup, assert_error};
use crate::placement::{crossing, hosts_of};
use crate::routes::{Route, Routes};

fn hierarchical() -> MoeBuilder {
    Moe::builder().hierarchical(true)
}

/// Runs five layers of as many shapes through one window, so that each bank is used again. Odd ranks split their calls.
fn check_layers(rank: &Rank) -> Result<()> {
    let shapes = [
        SHAPE,
        MoeShape { experts: 40, hidden: 1104, topk: 8, max_tokens: 5 },
        MoeShape { experts: 70, hidden: 3, topk: 32, max_tokens: 9 },
        MoeShape { experts: 2, hidden: 17, topk: 1, max_tokens: 1 },
        SHAPE,
    ];
    let bytes = shapes.map(|shape| hierarchical().window_bytes(shape, rank.size()).unwrap());
    let moe = hierarchical().build(rank, bytes.into_iter().fold(0, usize::max))?;
    assert!(moe.is_hierarchical());
    let layer = Layer::around(rank, moe)?;
    for (round, shape) in shapes.into_iter().enumerate() {
        let count = |rank| shape.max_tokens * ((rank + round) % 4) / 3;
        let all = inputs(shape, &Vec::from_iter((0..rank.size()).map(count)), round);
        let mut step = layer.step(layer.moe.batch(shape, MoeFormat::Bf16)?, &all, round % 2)?;
        if rank.rank().is_multiple_of(2) {
            layer.check(&mut step, &all)?;
            continue;
        }
        layer.receive(layer.send_dispatch(&mut step)?)?;
        layer.receive(layer.send_combine(&step)?)?;
        layer.check_dispatched(&step, &all)?;
        layer.check_combined(&step, &all)?;
    }
    Ok(())
}

#[test]
fn sums_follow_the_hosts_on_every_route() {
    use Route::*;
    let routes = [Tcp, ChaosMixed, TcpStaged, GdakiSoft, GdakiSoftMixed, VerbsSoft];
    Setup::any_route().only(&routes).each(5, |_, setup| {
        setup.with(|job| job.hosts(2)).run(5, check_layers);
    });
}

#[test]
fn ranks_can_lie_on_hosts_of_any_size_in_any_order() {
    let keys = [Some(5), Some(0), Some(6), None, Some(1), None, Some(3), Some(2), Some(4)];
    Routes::all(Setup::emulated()).only(&[Route::ChaosMixed]).alone().each(9, |_, setup| {
        setup.with(|job| job.hosts(3).proxy_threads(1)).run(9, |parent| {
            let key = keys[parent.rank()];
            let Some(child) = parent.split(key.map(|_| 0), key.unwrap_or(0))? else {
                return Ok(());
            };
            let rank = &Rank::new(&child)?;
            assert_eq!(hosts_of(rank)?, [vec![0, 5, 6], vec![1], vec![2, 3, 4]]);
            check_layers(rank)
        });
    });
}

#[test]
fn a_window_that_is_just_large_enough_serves_the_agents_too() {
    for (ranks, hidden, topk) in [(2, 1, 32), (2, 64, 2), (4, 8, 32), (34, 64, 32)] {
        let shape = MoeShape { experts: 70, hidden, topk, max_tokens: 3 };
        let all = inputs(shape, &vec![3; ranks], 0);
        let setup = Setup::emulated().alone();
        setup.with(|job| job.hosts(2).set("WARPWIRE_TCP_SOCKETS", 1)).run(ranks, |rank| {
            let layer = Layer::with(rank, hierarchical().sms(1), shape)?;
            layer.check(&mut layer.new_step(&all)?, &all)
        });
    }
}

#[test]
fn a_token_crosses_once_to_each_host_and_one_sum_returns() {
    let shape = MoeShape { experts: 48, hidden: 256, topk: 8, max_tokens: 9 };
    let all = inputs(shape, &[9; 6], 0);
    let crossed = crossing(Setup::mapped().alone(), [6, 3], "transferred_bytes_total", |rank| {
        let layer = Layer::new(rank, shape)?;
        layer.check(&mut layer.new_step(&all)?, &all)
    });
    let far_hosts = |(rank, token): (usize, usize)| {
        let homes = (8 * token..8 * token + 8).filter_map(|slot| all[rank].home(slot, 6));
        BTreeSet::from_iter(homes.map(|home| home / 2).filter(|&host| host != rank / 2)).len()
    };
    let rows: usize = (0..6 * 9).map(|token| far_hosts((token / 9, token % 9))).sum();
    // Each of a rank's two agents also gets the shape, the selections twice, the weights, and two notices.
    let routing = 6 * 2 * (32 + 9 * 8 * (4 + 8 + 4) + 2 * 8);
    assert_eq!(crossed as usize, 2 * rows * 2 * shape.hidden + routing);
}

#[test]
fn it_is_the_default_for_a_few_hosts_of_several_ranks_over_tcp() {
    let default = Moe::builder();
    for (ranks, hosts, net, setting, builder, expected) in [
        (4, 2, Net::Tcp, "auto", default, true),
        (8, 4, Net::Tcp, "auto", default, true),
        (10, 5, Net::Tcp, "auto", default, false),
        (3, 2, Net::Tcp, "auto", default, false),
        (4, 2, Net::VerbsSoft, "auto", default, false),
        (4, 2, Net::Tcp, "flat", default, false),
        (2, 2, Net::VerbsSoft, "hierarchical", default, true),
        (2, 2, Net::Tcp, "hierarchical", default.hierarchical(false), false),
        (2, 2, Net::Tcp, "hierarchical", default.masking(true), false),
    ] {
        let setup = Setup::emulated().with(|job| {
            job.hosts(hosts)
                .net(net)
                .set("WARPWIRE_MOE_DECODE", setting)
                .set("WARPWIRE_TCP_SOCKETS", 1)
        });
        let chosen = setup.run(ranks, |rank| Ok(builder.build(rank, 1 << 20)?.is_hierarchical()));
        assert_eq!(chosen, vec![expected; ranks], "{ranks} on {hosts}, {net}, {setting}");
    }
}

#[test]
fn all_ranks_must_ask_for_it_and_none_for_masking() {
    Setup::emulated().with(|job| job.hosts(2)).run(2, |rank| {
        let masking = hierarchical().masking(true).build(rank, 1 << 20);
        assert_error(masking, ErrorKind::Invalid, &["cannot mask ranks"]);
        let uneven = Moe::builder().hierarchical(rank.rank() == 0).build(rank, 1 << 20);
        assert_error(uneven, ErrorKind::Mismatch, &["hierarchical"]);
        Ok(())
    });
}

#[test]
fn ranks_that_receive_in_different_orders_time_out() {
    let all = inputs(SHAPE, &[2; 4], 0);
    Setup::any_route().only(&[Route::Mixed]).run(4, |rank| {
        let layer = Layer::with(rank, Moe::builder().timeout(SHORT), SHAPE)?;
        let mut steps = [layer.new_step(&all)?, layer.new_step(&all)?];
        let sent = [layer.send_dispatch(&mut steps[0])?, layer.send_dispatch(&mut steps[1])?];
        rank.stream.synchronize()?;
        rank.barrier()?;
        let call = sent.into_iter().nth(rank.rank() % 2).unwrap();
        let error = layer.receive(call).and_then(|()| rank.stream.synchronize()).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Timeout | ErrorKind::PeerFailed), "{error}");
        rank.barrier()
    });
}

#[test]
fn a_fault_on_one_host_ends_the_waits_on_all() {
    let mut all = inputs(SHAPE, &[13; 4], 0);
    all[1].ids[5] = 11;
    Setup::any_route().only(&[Route::Mixed]).run(4, |rank| {
        let layer = Layer::new(rank, SHAPE)?;
        let outcome =
            layer.dispatch(&mut layer.new_step(&all)?).and_then(|()| rank.stream.synchronize());
        let kind = if rank.rank() == 1 { ErrorKind::Kernel } else { ErrorKind::PeerFailed };
        assert_error(outcome, kind, &[]);
        rank.barrier()
    });
}
