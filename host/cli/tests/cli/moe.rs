//! `warpwire moe` on input that it must handle.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use safetensors::Dtype;
use serde_json::Value;

use crate::layer::{Layer, with_short_sample};
use crate::process::{Folder, assert_setup, run};

#[track_caller]
fn check_file(folder: &Folder, layer: &Layer, experts: usize, ranks: usize) -> Value {
    folder.write("in", &layer.bytes());
    folder.write("out", b"an older file");
    let job = format!("moe --input in --output out --experts {experts} --ranks {ranks} --json");
    let report = folder.run(&job).json();
    layer.assert_gives(experts, &folder.read("out"));
    report
}

#[track_caller]
fn check_generated(folder: &Folder, flags: &str) -> Value {
    let report = folder.run(&format!("moe {flags} --json")).json();
    let (check, load) = (&report["check"], report["load"]["per_expert"].as_array().unwrap());
    assert!(check["rounds"].as_u64().unwrap() >= 2);
    assert!(check["worst_row_error"].as_f64().unwrap() <= check["tolerance"].as_f64().unwrap());
    assert_eq!(check["tolerance"], if flags.contains("fp8") { 0.07 } else { 0.01 });
    assert_eq!(report["experts"], load.len());
    // Generated ids are distinct, so every selection is a row.
    let selections = report["tokens"].as_u64().unwrap() * report["topk"].as_u64().unwrap();
    assert_eq!(load.iter().map(|rows| rows.as_u64().unwrap()).sum::<u64>(), selections);
    report
}

fn check_sample(ranks_as: &str, counts: &[usize], start: impl Fn(usize, &str) -> String) {
    let folder = Folder::new();
    let sample = Layer::parse(&folder.read("sample"));
    for &ranks in counts {
        let job = format!("moe --input sample --experts 32 --output y{ranks} --json");
        let report = folder.run(&start(ranks, &job)).json();
        assert_setup(&report, ranks, ranks_as);
        sample.assert_gives(32, &folder.read(&format!("y{ranks}")));
        assert_eq!(report["tokens"], 512);
        assert_eq!(report["load"]["mean"], 128.0);
        assert_eq!(report["expert_bytes"], 512 * 8 * 1024 * 2);
        assert_eq!(report["crossed_bytes"] == 0, ranks == 1);
        for call in ["dispatch", "combine", "dispatch_combine"] {
            assert!(report[call]["us"].as_f64().unwrap() > 0.0);
        }
    }
}

#[test]
fn the_sample_as_threads() {
    check_sample("threads", &[1, 4], |ranks, job| format!("{job} --ranks {ranks}"));
}

#[test]
fn the_sample_as_processes() {
    check_sample("processes", &[3, 8], |ranks, job| format!("run -n {ranks} -- $BIN {job}"));
}

#[test]
fn a_flat_exchange_gives_the_same_bits_on_every_route() {
    let folder = with_short_sample(100);
    let job = "moe --input sample --experts 32 --iters 1 --json --output";
    folder.run(&format!("{job} direct --ranks 4")).json();
    for (start, hosts) in [("", 2), ("", 4), ("run -n 4 -- $BIN ", 2), ("run -n 4 -- $BIN ", 4)] {
        let line = format!("{start}{job} tcp --ranks 4 --hosts {hosts} --net tcp");
        let report = run(folder.command(&line).env("WARPWIRE_MOE_DECODE", "flat")).json();
        assert_eq!(report["routes"], serde_json::json!(["direct", "tcp"]));
        assert!(folder.read("tcp") == folder.read("direct"), "the result of `{line}` differs");
        folder.write("tcp", b"stale");
    }
}

#[test]
fn a_hierarchical_exchange_gives_the_same_bits_for_the_same_hosts() {
    let folder = with_short_sample(100);
    let job = "moe --input sample --experts 32 --iters 1 --ranks 4 --hosts 2 --json --output";
    folder.run(&format!("run -n 4 -- $BIN {job} tcp --net tcp")).json();
    Layer::parse(&folder.read("sample")).assert_gives_within(0.01, 32, &folder.read("tcp"));
    let line = format!("{job} nic --net verbs-soft");
    run(folder.command(&line).env("WARPWIRE_MOE_DECODE", "hierarchical")).json();
    assert!(folder.read("nic") == folder.read("tcp"));
}

#[test]
fn the_sample_in_fp8_is_the_same_on_any_ranks_and_route_and_in_chaos() {
    let folder = with_short_sample(100);
    let job = "moe --input sample --experts 32 --dtype fp8 --iters 1 --json --output";
    let report = folder.run(&format!("{job} alone")).json();
    Layer::parse(&folder.read("sample")).assert_gives_within(0.07, 32, &folder.read("alone"));
    // BF16 would be ten times as close.
    assert!(report["check"]["worst_row_error"].as_f64().unwrap() > 0.015);
    for (hosts, chaos) in [(1, None), (3, None), (2, Some(("WARPWIRE_CHAOS", "7")))] {
        let line = format!("{job} y --ranks 3 --hosts {hosts}");
        run(folder.command(&line).envs(chaos)).json();
        assert!(folder.read("y") == folder.read("alone"), "the result of `{line}` differs");
        folder.write("y", b"stale");
    }
}

#[test]
fn processes_on_software_nics_give_the_sample_the_same_bits_as_on_tcp() {
    let folder = with_short_sample(100);
    for mode in ["decode", "prefill"] {
        let job = "moe --input sample --experts 32 --dtype fp8 --hosts 2 --iters 1 --json";
        for net in ["tcp", "verbs-soft", "gdaki-soft"] {
            let line = format!("run -n 3 -- $BIN {job} --mode {mode} --net {net} --output {net}");
            let report =
                run(folder.command(&line).env("WARPWIRE_SOFTNIC", "reorder,late-reads")).json();
            assert_eq!(report["routes"], serde_json::json!(["direct", net]));
            assert!(folder.read(net) == folder.read("tcp"), "the result of `{line}` differs");
        }
    }
}

#[test]
fn generated_input_of_awkward_sizes() {
    let folder = Folder::new();
    for flags in [
        "--ranks 2 --experts 32 --tokens 9 --hidden 2880 --topk 4",
        "--ranks 3 --experts 8 --tokens 33 --hidden 1 --topk 3",
        "--ranks 2 --experts 2048 --tokens 8 --hidden 40 --topk 32",
        "--ranks 5 --experts 3 --tokens 7 --hidden 67 --topk 2",
        "--ranks 2 --experts 1 --tokens 0 --hidden 8",
        // Rows this short often cancel, which is no mismatch.
        "--ranks 4 --experts 8 --tokens 200 --hidden 2 --topk 8",
    ] {
        check_generated(&folder, flags);
        check_generated(&folder, &format!("{flags} --dtype fp8"));
    }
}

#[test]
fn flags_are_followed() {
    let folder = Folder::new();
    let job = "--experts 4 --tokens 5 --hidden 24 --topk 2";
    assert_setup(&check_generated(&folder, job), 1, "threads");
    let flags = "--ranks 3 --iters 2 --device cpu --mode decode --dtype bf16 --net auto --hosts 1";
    let report = check_generated(&folder, &format!("{job} {flags}"));
    assert_eq!(report["device"], "cpu");
    assert_eq!([&report["tokens"], &report["hidden"], &report["iters"]], [15, 24, 2]);
    let launched = folder.run(&format!("run -n 2 -- $BIN moe {job} --ranks 2 --json")).json();
    assert_setup(&launched, 2, "processes");
}

#[test]
fn the_text_says_what_ran() {
    let job = "moe --experts 4 --tokens 5 --hidden 24 --ranks 2";
    let parts = ["device", "direct", "2, as threads", "passed", "dispatch + combine", "crossed"];
    Folder::new().run(job).succeeds(&parts);
}

#[test]
fn every_dtype_at_unaligned_addresses() {
    use Dtype::{BF16, F16, F32, F64, I32, I64};
    let (folder, mut layer) = (Folder::new(), Layer::random(11, 50, 3, 6));
    let other = Layer::random(3, 1, 1, 1).tensor("x").clone();
    layer.0.insert("attention".to_owned(), other);
    for dtypes in [[BF16, I64, F32], [F16, I32, F64], [F32, I64, F16], [F32, I32, BF16]] {
        for (name, dtype) in ["x", "topk_idx", "topk_weights"].into_iter().zip(dtypes) {
            layer.tensor(name).dtype = dtype;
        }
        check_file(&folder, &layer, 6, 2);
    }
}

#[test]
fn ids_that_select_nothing_or_repeat() {
    let (folder, mut layer) = (Folder::new(), Layer::random(12, 64, 4, 6));
    let special = [-1, -1, -1, -1, 5, 5, 5, 5, 0, -1, 0, 3].map(f64::from);
    layer.tensor("topk_idx").values[..12].copy_from_slice(&special);
    let report = check_file(&folder, &layer, 6, 3);

    // Each rank has four tokens and two experts.
    // A token goes once to each other rank, and comes back once from each expert there.
    let crossings = layer.experts_of_tokens().into_iter().enumerate().map(|(token, experts)| {
        let away: BTreeSet<_> =
            experts.into_iter().filter(|expert| expert / 2 != token / 4).collect();
        away.len() + away.iter().map(|expert| expert / 2).collect::<BTreeSet<_>>().len()
    });
    let least = crossings.sum::<usize>() * 64 * 2;
    assert_eq!(report["least_crossed_bytes"], least);
    assert_eq!(report["crossed_bytes"], least + 3 * 2 * (32 + 4 * 4 * 4));

    // One rank receives all, and then none receives any.
    for id in [4.0, -1.0] {
        layer.tensor("topk_idx").values.fill(id);
        check_file(&folder, &layer, 6, 3);
    }
}

#[test]
fn no_tokens_or_fewer_than_ranks() {
    let folder = Folder::new();
    for tokens in [0, 1, 3] {
        check_file(&folder, &Layer::random(tokens, 64, 2, 8), 8, 4);
    }
}

#[test]
fn an_output_too_large_for_one_gather() {
    // Rank 0 has more than 4 Mi elements, and rank 1 has fewer.
    check_file(&Folder::new(), &Layer::random(3, (2 << 20) + 8, 1, 2), 2, 2);
}

#[test]
fn the_output_is_an_ordinary_file() {
    let folder = Folder::new();
    let layer = Layer::random(2, 64, 2, 4);
    folder.write("target", b"");
    symlink("target", folder.path("out")).unwrap();
    check_file(&folder, &layer, 4, 1);

    assert!(folder.path("out").is_symlink());
    let mode = |name| fs::metadata(folder.path(name)).unwrap().permissions().mode();
    assert_eq!(mode("target"), mode("in"));
    assert_eq!(folder.names(), ["in", "out", "sample", "target"]);
}
