//! `warpwire bench`.

use serde_json::Value;

use crate::process::{Folder, assert_setup};

fn rows<'a>(report: &'a Value, name: &str) -> Vec<&'a Value> {
    report["rows"].as_array().unwrap().iter().filter(|row| row["name"] == name).collect()
}

fn value(row: &Value) -> f64 {
    row["value"].as_f64().unwrap()
}

#[track_caller]
fn assert_complete(report: &Value) {
    for (name, unit) in [("round_trip", "us"), ("copy", "GB/s"), ("put", "GB/s"), ("barrier", "us")]
    {
        let rows = rows(report, name);
        assert!(!rows.is_empty(), "no {name} in {report}");
        assert!(rows.iter().all(|row| row["unit"] == unit && value(row) > 0.0), "{report}");
    }
    assert_eq!(rows(report, "round_trip")[0]["parameters"]["bytes"], 8);
    assert_eq!(rows(report, "barrier")[0]["parameters"]["ranks"], report["ranks"]);

    let (copy, puts) = (value(rows(report, "copy")[0]), rows(report, "put"));
    let ratios = rows(report, "put_over_copy");
    assert_eq!(ratios.len(), puts.len());
    for (put, ratio) in puts.iter().zip(ratios) {
        assert!((value(put) / copy / value(ratio) - 1.0).abs() < 1e-9);
    }
    for blocks in [1, 8, 24] {
        assert!(puts.iter().any(|put| put["parameters"]["blocks"] == blocks));
    }
}

#[test]
fn all_benchmarks_as_threads() {
    let folder = Folder::new();
    for (flags, ranks) in [("", 2), ("--ranks 1", 1), ("--ranks 3", 3)] {
        let report = folder.run(&format!("bench {flags} --iters 2 --json")).json();
        assert_setup(&report, ranks, "threads");
        assert_eq!(report["iters"], 2);
        assert_complete(&report);
    }
}

#[test]
fn all_benchmarks_as_processes() {
    let report = Folder::new().run("run -n 3 -- $BIN bench --iters 1 --json").json();
    assert_setup(&report, 3, "processes");
    assert_complete(&report);
}

#[test]
fn across_a_network() {
    let line = "bench latency bandwidth barrier floors --hosts 2 --net tcp --iters 1 --json";
    let report = Folder::new().run(line).json();
    assert_eq!(report["routes"], serde_json::json!(["direct", "tcp"]));
    for name in ["round_trip", "put", "idle_cpu", "barrier", "socket_round_trip", "host_copy"] {
        assert!(value(rows(&report, name)[0]) > 0.0, "no {name} in {report}");
    }
}

#[test]
fn large_collectives_send_the_least_that_they_can() {
    let report = Folder::new().run("bench collectives --ranks 3 --hosts 2 --iters 1 --json").json();
    assert_eq!([rows(&report, "all_reduce").len(), rows(&report, "all_to_all").len()], [6, 4]);
    let ratios: Vec<_> = rows(&report, "sent_over_least").into_iter().map(value).collect();
    assert_eq!(ratios[4], 1.0);
    assert_eq!(rows(&report, "flat_all_reduce").len(), 2);
}

#[test]
fn the_ring_is_labelled() {
    let printed = ["word_round_trip", "producers=4096", "sends nothing"];
    Folder::new().run("bench ring --ranks 1 --iters 1").succeeds(&printed);
}

#[test]
fn only_what_is_named_runs() {
    let folder = Folder::new();
    let outcome = folder.run("bench barrier latency");
    outcome.succeeds(&["device", "direct", "2, as threads", "round_trip", "barrier"]);
    assert!(!outcome.stdout.contains("GB/s"), "{outcome}");
    folder.run("bench speed").fails(&["speed", "latency"]);
    folder.run("bench --ranks 0").fails(&["--ranks"]);
}
