//! Shapes, hosts and orders of calls.

use warpwire::{ErrorKind, MoeShape, Prefill, PrefillLayout};

use super::model::Model;
use super::{Batch, SHAPE, in_small_steps, job_on_hosts};
use crate::common::{Setup, assert_error, assert_same};
use crate::routes::Route;

#[test]
fn ranks_that_send_or_receive_nothing() {
    job_on_hosts(3, |rank, hosts| {
        let prefill = in_small_steps(rank, SHAPE)?;
        let mut models = [[29, 0, 7], [0; 3], [5; 3], [9; 3]].map(|n| Model::random(SHAPE, &n, 1));
        models[2].ids.iter_mut().for_each(|ids| ids.fill(-1));
        models[3].ids.iter_mut().for_each(|ids| ids.fill(10));
        models
            .into_iter()
            .try_for_each(|model| Batch::new(rank, &prefill, model, 0)?.run_and_check(hosts))
    });
}

#[test]
fn a_token_crosses_once_for_each_host() {
    job_on_hosts(5, |rank, hosts| {
        let (prefill, me) = (in_small_steps(rank, SHAPE)?, rank.rank());
        let model = Model::random(SHAPE, &[29, 13, 20, 1, 17], 2);
        Batch::new(rank, &prefill, model.clone(), 0)?.run_and_check(hosts)?;

        let (mut direct, mut network) = (0, 0);
        for (source, token) in (0..5).flat_map(|s| model.tokens(s).map(move |t| (s, t))) {
            let home = hosts.iter().find(|host| host.contains(&source)).unwrap();
            for host in hosts.iter().filter(|host| model.reaches(source, token, host)) {
                let gateway = host.start + (source - home.start) % host.len();
                let others = host.clone().filter(|&rank| rank != gateway);
                direct += others.filter(|&r| model.reaches(source, token, &(r..r + 1))).count();
                network += usize::from(host != home);
            }
        }
        let traffic = prefill.traffic(&rank.stream)?;
        let all = rank.all_gather(&[traffic.direct_bytes, traffic.network_bytes])?;
        let total = |kind: usize| all.iter().map(|bytes| bytes[kind] as usize).sum::<usize>();
        let bytes = 3 * 2 * SHAPE.hidden + 4 * SHAPE.topk;
        assert_eq!([total(0), total(1)], [direct * bytes, network * bytes]);
        assert!(hosts[prefill.host_of(me).unwrap()].contains(&me));
        Ok(())
    });
}

#[test]
fn odd_shapes_and_addresses() {
    let shape = |experts, hidden, topk, max_tokens| MoeShape { experts, hidden, topk, max_tokens };
    Setup::any_route().only(&[Route::Direct, Route::Mixed]).each(3, |route, setup| {
        setup.run(3, |rank| {
            for (shape, skew) in [
                (shape(2048, 2880, 8, 5), 0),
                (shape(1, 1, 1, 150), 0),
                (shape(40, 7176, 32, 3), 0),
                (shape(4, 3601, 2, 3), 0),
                (SHAPE, 1),
            ] {
                let prefill = Prefill::builder(shape).sms(2).build(rank)?;
                let model = Model::random(shape, &[shape.max_tokens, 2, shape.max_tokens - 1], 3);
                Batch::new(rank, &prefill, model, skew)?.run_and_check(&route.hosts(3))?;
            }
            Ok(())
        });
    });
}

#[test]
fn one_rank_and_many() {
    for (ranks, route, hosts) in
        [(1, Route::Direct, 1), (6, Route::Mixed, 3), (34, Route::Direct, 1)]
    {
        // More flows than a warp has lanes are more ranks than a GPU has queues.
        let setup = if ranks > 32 { Setup::emulated() } else { Setup::mapped() }.alone();
        let shape = MoeShape { experts: 70, hidden: 8, topk: 12, max_tokens: 6 };
        let groups: Vec<_> =
            (0..hosts).map(|h| h * ranks / hosts..(h + 1) * ranks / hosts).collect();
        setup.with(|job| route.configure(job, ranks).hosts(hosts)).run(ranks, |rank| {
            let prefill = Prefill::builder(shape).sms(1).build(rank)?;
            Batch::new(rank, &prefill, Model::random(shape, &vec![6; ranks], 4), 0)?
                .run_and_check(&groups)
        });
    }
}

#[test]
fn routings_are_kept_and_graphs_route_anew() {
    job_on_hosts(3, |rank, hosts| {
        let (prefill, model) =
            (in_small_steps(rank, SHAPE)?, |seed| Model::random(SHAPE, &[9, 12, 3], seed));
        let (mut kept, mut replayed) =
            (Batch::new(rank, &prefill, model(5), 0)?, Batch::new(rank, &prefill, model(6), 0)?);
        kept.route(8)?;
        let graph = rank.stream.capture(|| replayed.route(3).and_then(|()| replayed.exchange()))?;
        for seed in [7, 8] {
            replayed.model = model(seed);
            replayed.fill()?;
            rank.stream.replay(&graph)?;
            replayed.check(hosts, 3)?;
        }
        kept.exchange()?;
        kept.check(hosts, 8)
    });
}

#[test]
fn the_layout_counts_each_destination_once() {
    Setup::any_route().only(&[Route::Mixed]).each(3, |route, setup| {
        let (shape, hosts) = (MoeShape { max_tokens: 99, ..SHAPE }, route.hosts(3));
        let model = Model::random(shape, &[99, 0, 33], 9);
        setup.run(3, |rank| {
            let (prefill, me) = (Prefill::new(rank, shape)?, rank.rank());
            let stale = |len| rank.buffer_from(&vec![7; len]);
            let layout = PrefillLayout {
                per_rank: &stale(3)?,
                per_host: &stale(prefill.hosts())?,
                per_expert: &stale(shape.experts)?,
                in_rank: &rank.buffer_from(&vec![7; 3 * model.tokens(me).len()])?,
            };
            let ids = rank.buffer_from(&model.ids[me])?;
            let short = PrefillLayout { per_rank: &stale(2)?, ..layout };
            let refused = prefill.layout(&rank.stream, &ids, short);
            assert_error(refused, ErrorKind::Invalid, &["per_rank has 2 elements"]);
            prefill.layout(&rank.stream, &ids, layout)?;
            let count =
                |goes: &dyn Fn(usize) -> bool| model.tokens(me).filter(|&t| goes(t)).count() as i32;
            let ranks = [0..1, 1..2, 2..3];
            for (counts, groups) in [(layout.per_rank, &ranks[..]), (layout.per_host, &hosts)] {
                let expected = groups.iter().map(|group| count(&|t| model.reaches(me, t, group)));
                assert_eq!(rank.read(counts)?, expected.collect::<Vec<_>>());
            }
            let per_expert = (0..shape.experts).map(|e| count(&|t| model.selects(me, t, e..e + 1)));
            assert_eq!(rank.read(layout.per_expert)?, per_expert.collect::<Vec<_>>());
            let in_rank = model
                .tokens(me)
                .flat_map(|t| ranks.clone().map(|r| u8::from(model.reaches(me, t, &r))));
            assert_same(&rank.read(layout.in_rank)?, &in_rank.collect::<Vec<_>>(), "in_rank");
            Ok(())
        });
    });
}

#[test]
fn the_window_grows_with_tokens_only_by_their_choices_and_places() {
    let bytes = |max_tokens| {
        let shape = MoeShape { experts: 256, hidden: 7168, topk: 8, max_tokens };
        Prefill::builder(shape).sms(16).window_bytes(&[8]).unwrap()
    };
    assert_eq!(bytes(4096) >> 20, 64 + 2);
    assert_eq!(bytes(40_960) - bytes(4096), 8 * (40_960 - 4096) * (8 * 8 + 4));
}

#[test]
fn less_shared_memory_gives_the_same_rows() {
    let shape = MoeShape { experts: 40, hidden: 7176, topk: 8, max_tokens: 19 };
    // Room for one warp, and an L40S's.
    for bytes in [20 << 10, 99 << 10] {
        Setup::mapped().with(|job| job.set("WARPWIRE_SHARED_BYTES", bytes)).run(2, |rank| {
            let prefill = Prefill::builder(shape).sms(2).build(rank)?;
            let model = Model::random(shape, &[19, 11], 4);
            Batch::new(rank, &prefill, model, 0)?.run_and_check(&Route::Direct.hosts(2))
        });
    }
}
