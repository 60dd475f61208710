//! The metrics and the timeline.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};
use warpwire::{
    Builder, Collectives, Communicator, ErrorKind, Grid, Requirements, Result, Transfer,
};
use warpwire_suite::teams::WORLD;
use warpwire_suite::{barriers, queues};

use super::children::{Process, child_case};
use super::{HANG_GUARD, Root};
use crate::common::{Rank, Setup, assert_error};
use crate::routes::Route;
use crate::script::{Player, barrier, flush, get, put, put_value, signal, wait};

const AWKWARD: &str = "a \"b\" \\ c\nd}";

fn writing(job: Builder, folder: &Path) -> Builder {
    let path = |name| folder.join(name).display().to_string();
    job.set("WARPWIRE_METRICS", path("{rank}.prom")).set("WARPWIRE_TRACE", path("{rank}.json"))
}

pub(crate) fn metrics(folder: &Path, rank: usize) -> String {
    fs::read_to_string(folder.join(format!("{rank}.prom"))).unwrap()
}

/// The sum of the samples of `name` that have all of `labels`, which are as in `peer=1 kind=put`.
pub(crate) fn sum(metrics: &str, name: &str, labels: &str) -> f64 {
    let wanted = |line: &&str| {
        let has = |label: &str| line.contains(&format!("{}\"", label.replace('=', "=\"")));
        line.starts_with(&format!("warpwire_{name}{{")) && labels.split_whitespace().all(has)
    };
    let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    metrics.lines().filter(wanted).map(value).sum()
}

/// The whole trace, and its events of one phase.
fn trace(folder: &Path, rank: usize, phase: &str) -> (Value, Vec<Value>) {
    let text = fs::read(folder.join(format!("{rank}.json"))).unwrap();
    let all: Value = serde_json::from_slice(&text).unwrap();
    let events = all["traceEvents"].as_array().unwrap().iter().filter(|one| one["ph"] == phase);
    let events = events.cloned().collect();
    (all, events)
}

#[test]
fn collectives_and_messages_show_with_their_bytes_in_graphs_too() {
    Setup::any_route().only(&[Route::Direct, Route::Tcp]).each(2, |_, setup| {
        let folder = tempfile::tempdir().unwrap();
        setup.with(|job| writing(job, folder.path())).run(2, |rank| {
            let (all, stream) = (Collectives::new(rank)?, &rank.stream);
            let (part, whole) = (rank.buffer::<f32>(10)?, rank.buffer::<f32>(20)?);
            let graph = stream.capture(|| all.all_gather(stream, &whole, &part))?;
            (0..2).try_for_each(|_| stream.replay(&graph))?;
            all.batch(
                stream,
                &[
                    Transfer::send(&part, rank.next()),
                    Transfer::recv(&whole.slice(..10)?, rank.next()),
                ],
            )?;
            stream.synchronize()
        });
        let text = metrics(folder.path(), 0);
        for (labels, calls, bytes) in
            [("kind=collective", 2, 160), ("peer=1 kind=send", 1, 40), ("peer=1 kind=recv", 1, 40)]
        {
            let found =
                ["calls_total", "call_bytes_total"].map(|name| sum(&text, name, labels) as u32);
            assert_eq!(found, [calls, bytes], "{labels}");
        }
        let slices =
            trace(folder.path(), 0, "X").1.into_iter().filter(|one| one["args"]["line"].is_null());
        let slices = Vec::from_iter(slices.map(|one| json!([one["name"], one["args"]["bytes"]])));
        assert_eq!(
            json!(slices),
            json!([["all_gather", 80], ["all_gather", 80], ["send", 40], ["recv", 40]])
        );
    });
}

#[test]
fn counts_are_exact_for_each_peer_and_context_and_the_timeline_is_in_order() {
    Setup::any_route().each(3, |_, setup| {
        let folder = tempfile::tempdir().unwrap();
        let routes = setup.with(|job| writing(job, folder.path())).run(3, |rank| {
            // The second devcomm adds to what the first has left.
            for _ in 0..2 {
                let player = Player::with(rank, 4000, Requirements::new().contexts(2))?;
                player.play(&[
                    put(rank.next(), 1000, 0, 1000).adding(0, 1).on(1),
                    put_value(rank.next(), 2000, 7),
                    get(rank.previous(), 3000, 0, 300),
                    signal(rank.previous(), 1, 5),
                    wait(0, 1).on(1),
                    barrier(WORLD, 0..2),
                    flush(),
                    barrier(WORLD, 0..2),
                ])?;
                rank.barrier()?;
            }
            Ok(rank.route(rank.next()).unwrap().to_string())
        });
        for (rank, route) in routes.iter().enumerate() {
            let (text, next, previous) =
                (metrics(folder.path(), rank), (rank + 1) % 3, (rank + 2) % 3);
            for (name, labels, expected) in [
                ("operations_total", format!("context=1 peer={next} route={route} kind=put"), 2),
                ("operations_total", format!("context=1 peer={next} kind=signal"), 2),
                ("operations_total", format!("context=0 peer={previous} kind=signal"), 2),
                ("operations_total", format!("rank={rank}"), 10),
                ("transferred_bytes_total", format!("context=1 peer={next} kind=put"), 2000),
                ("transferred_bytes_total", format!("context=0 peer={next} kind=put"), 16),
                ("transferred_bytes_total", format!("peer={previous} kind=get"), 600),
                ("waits_total", "context=1 peer=any kind=wait_signal".into(), 2),
                ("waits_total", "kind=barrier".into(), 4),
                ("errors_total", String::new(), 0),
                ("communicator_open", String::new(), 0),
            ] {
                assert_eq!(
                    sum(&text, name, &labels),
                    f64::from(expected),
                    "{name} {labels} in\n{text}"
                );
            }
            assert!(sum(&text, "wait_seconds_total", "") > 0.0, "{text}");

            let (all, mut slices) = trace(folder.path(), rank, "X");
            slices.retain(|slice| slice["name"] != "flush" && slice["name"] != "stall");
            let names = ["put", "put", "get", "signal", "wait_signal", "barrier", "barrier"];
            assert_eq!(Vec::from_iter(slices.iter().map(|one| &one["name"])), names.repeat(2));
            let args = &slices[0]["args"];
            let seen = ["context", "peer", "route", "bytes", "signal"].map(|name| &args[name]);
            assert_eq!(json!(seen), json!([1, next, route, 1000, true]));
            let time = |slice: &Value, name: &str| slice[name].as_f64().unwrap();
            for pair in slices.windows(2) {
                assert!(
                    time(&pair[0], "ts") + time(&pair[0], "dur") <= time(&pair[1], "ts") + 0.01
                );
            }
            let began = time(&all, "baseTimeNanoseconds") / 1e9 + time(&slices[0], "ts") / 1e6;
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
            assert!((now - began).abs() < 3600.0, "the first put is at {began}, and it is {now}");
        }
    });
}

#[test]
fn a_full_queue_shows_as_stalls_and_depth_and_a_full_timeline_keeps_its_end() {
    Setup::any_route().only(&[Route::ChaosStaged]).each(2, |_, setup| {
        let folder = tempfile::tempdir().unwrap();
        let setup = setup.with(|job| writing(job, folder.path()).set("WARPWIRE_TRACE_EVENTS", 20));
        // Staging is free only once its put has gone, and chaos mode delays that.
        setup.with(|job| job.set("WARPWIRE_STAGING_BYTES", 8192)).run(2, |rank| {
            let player = Player::new(rank, 8192)?;
            let mut steps = vec![put(rank.next(), 4096, 0, 4096); 60];
            steps.extend([flush(), barrier(WORLD, 0..1)]);
            player.play(&steps).map(drop)
        });
        let text = metrics(folder.path(), 0);
        assert!(sum(&text, "stalls_total", "context=0 peer=1") > 0.0, "{text}");
        assert!(sum(&text, "stall_seconds_total", "peer=1") > 0.0, "{text}");
        assert!(sum(&text, "queue_depth_peak", "context=0") >= 1.0, "{text}");
        assert_eq!(sum(&text, "queue_depth", ""), 0.0);
        let (all, slices) = trace(folder.path(), 0, "X");
        let acts =
            ["operations_total", "stalls_total", "waits_total"].map(|name| sum(&text, name, ""));
        assert_eq!((slices.len(), &slices[19]["name"]), (20, &json!("barrier")));
        assert_eq!(all["eventsLost"].as_f64(), Some(acts.iter().sum::<f64>() - 20.0));
    });
}

#[test]
fn a_full_send_queue_of_gdaki_shows_as_stalls() {
    Setup::any_route().only(&[Route::Gdaki]).each(2, |_, setup| {
        let folder = tempfile::tempdir().unwrap();
        setup.with(|job| writing(job, folder.path())).run(2, |rank| {
            // Far more threads reserve at once than there are slots.
            let wanted = Requirements::new().signals(257).barriers(1).queue_depth(16);
            let (inbox, devcomm) = (rank.window("inbox", 2 * 256)?, rank.devcomm(wanted)?);
            if rank.rank() == 0 {
                let call = queues::storm([queues::BY_ALL, 1, queues::NOBODY], &inbox);
                devcomm.launch(&rank.stream, Grid::new(2, 128), call)?;
            }
            rank.run(&devcomm, barriers::meet(0))
        });
        let text = metrics(folder.path(), 0);
        assert!(sum(&text, "stalls_total", "context=0 peer=1 route=gdaki-soft") > 0.0, "{text}");
    });
}

#[test]
fn files_are_written_while_a_kernel_waits_and_users_text_stays_text() {
    Setup::any_route().only(&[Route::Direct, Route::Tcp]).each(2, |_, setup| {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        let setup =
            setup.with(|job| writing(job, folder).set("WARPWIRE_INSPECTOR_INTERVAL_MS", 20));
        setup.run(2, |rank| {
            let (_window, player) = (rank.window::<u32>(AWKWARD, 25)?, Player::new(rank, 8)?);
            player.start(&[signal(rank.next(), 1, 1), wait(0, 1)])?;
            let (started, read) = (Instant::now(), || metrics(folder, rank.rank()));
            while sum(&read(), "operations_total", "") == 0.0 {
                assert!(started.elapsed() < HANG_GUARD, "no signal is in\n{}", read());
                std::thread::sleep(Duration::from_millis(5));
            }
            assert!(read().contains(r#",window="a \"b\" \\ c\nd}"} 100"#), "{}", read());
            assert_eq!(sum(&read(), "communicator_open", "size=2"), 1.0);
            rank.barrier()?;
            if rank.rank() == 1 {
                player.devcomm.abort(AWKWARD);
            }
            assert!(rank.stream.synchronize().is_err());
            rank.barrier()
        });
        let text = metrics(folder, 0);
        assert_eq!(sum(&text, "errors_total", "kind=wait_signal"), 1.0, "{text}");
        assert!(text.contains(r#",peer="1",reason="a \"b\" \\ c\nd}"} 1"#), "{text}");
        assert_eq!(trace(folder, 0, "X").1[1]["args"]["failed"], true);
        assert!(trace(folder, 0, "i").1.iter().any(|one| one["args"]["reason"] == AWKWARD));
    });
}

#[test]
fn a_rank_keeps_its_file_through_shrink_and_a_new_rank_gets_another() {
    let folder = tempfile::tempdir().unwrap();
    let setup = Setup::mapped().with(|job| writing(job, folder.path()));
    let greet = |comm: &Communicator| {
        let rank = Rank::new(comm)?;
        Player::new(&rank, 8)?.play(&[signal(rank.next(), 0, 1), wait(0, 1)])?;
        comm.barrier()
    };
    setup.run(2, |rank| {
        if rank.rank() == 0 {
            return Ok(());
        }
        let alone = rank.shrink(&[0])?;
        let invitation = alone.invite(1)?;
        let job = invitation.jobs().remove(0);
        std::thread::scope(|scope| {
            scope.spawn(|| greet(&setup.builder.join(&job).unwrap()).unwrap());
            greet(&alone.grow(invitation)?)
        })
    });
    let texts = [0, 1, 2].map(|number| metrics(folder.path(), number));
    assert_eq!(texts.each_ref().map(|text| text.matches("_open{").count()), [1, 3, 1]);
    assert_eq!(sum(&texts[1], "operations_total", "rank=0 peer=1"), 1.0);
    assert_eq!(sum(&texts[2], "operations_total", "rank=1 peer=0"), 1.0);
}

#[test]
fn threads_share_a_file_but_processes_may_not_and_a_bad_path_is_named() -> Result<()> {
    const TEST: &str =
        "inspector::threads_share_a_file_but_processes_may_not_and_a_bad_path_is_named";
    let clash = |outcome: Result<_>| assert_error(outcome, ErrorKind::Invalid, &["put {rank} in"]);
    if child_case().is_some() {
        clash(Setup::emulated().builder.run(1, Communicator::barrier).map(drop));
        return Ok(());
    }
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    let to = |name: &str| Setup::emulated().with(|job| job.set("WARPWIRE_METRICS", path(name)));
    to("0.prom").run(3, |_| Ok(()));
    assert_eq!(metrics(folder.path(), 0).matches("_open{").count(), 3);

    assert_error(to("no/such").try_run(2, |_| Ok(())), ErrorKind::System, &["no/such"]);
    assert_error(to("").try_run(2, |_| Ok(())), ErrorKind::System, &["not a regular file"]);
    let both = to("one").with(|job| job.set("WARPWIRE_TRACE", path("one")));
    assert_error(both.try_run(1, |_| Ok(())), ErrorKind::Invalid, &["cannot both go"]);

    let (root, shared) = (Root::reserve(), path("0.prom"));
    let place = root.job(1, 2).variables();
    let mut variables = Vec::from_iter(place.iter().map(|(name, value)| (*name, &**value)));
    variables.push(("WARPWIRE_METRICS", &shared));
    let child = Process::start(TEST, 0, &variables, true);
    clash(to("0.prom").builder.join(&root.job(0, 2)).map(drop));
    child.assert_passes();
    Ok(())
}
