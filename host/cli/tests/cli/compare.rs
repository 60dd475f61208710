//! `warpwire bench compare`, with warpwire on the emulator and a script for the peers' harnesses.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::process::Folder;

const PEER: &str = "Other <b>|1.0";

fn folder_with_harness(script: &str) -> Folder {
    let folder = Folder::new();
    folder.write("run", format!("#!/bin/sh\n{script}\n").as_bytes());
    std::fs::set_permissions(folder.path("run"), PermissionsExt::from_mode(0o755)).unwrap();
    folder
}

fn text(folder: &Folder, name: &str) -> String {
    String::from_utf8(folder.read(&format!("out/{name}"))).unwrap()
}

#[test]
fn each_row_meets_the_peers_best_and_lost_ones_stay() {
    let row = |name, parameters, value, unit| json!({"name": name, "parameters": parameters, "value": value, "unit": unit});
    let rows = [
        row("round_trip", json!({"bytes": 8, "add": 0}), 3e9, "us"),
        row("round_trip", json!({"bytes": 8, "add": 1}), 2e9, "us"),
        row("round_trip", json!({"bytes": 256, "threads": 7}), 1.0, "us"),
        row("round_trip", json!({"bytes": 4096}), 1e-3, "us"),
        row("put", json!({"blocks": 8, "tuned": 0}), 2e6, "GB/s"),
        row("put", json!({"blocks": 8, "tuned": 1}), 1e6, "GB/s"),
    ];
    let folder = folder_with_harness("echo \"$*\" >>calls; cat baseline");
    folder.write("baseline", json!({"peer": PEER, "rows": rows}).to_string().as_bytes());
    let report = folder.run("bench compare direct --emulated --peers . --out out --json").json();
    assert_eq!(folder.read("calls"), b"--build nvshmem\nnvshmem 2 latency bandwidth barrier\n");
    assert_eq!(serde_json::from_str::<Value>(&text(&folder, "compare.json")).unwrap(), report);
    assert_eq!(report["reports"]["direct"]["warpwire"]["ranks_as"], "processes");

    let lines = report["rows"].as_array().unwrap();
    let line = |name, key, value| {
        lines.iter().find(|line| line["name"] == name && line["parameters"][key] == value).unwrap()
    };
    let number = |value: &Value| value.as_f64().unwrap();
    let (won, lost) = (line("round_trip", "bytes", 8), line("put", "blocks", 8));
    assert_eq!(won["peer"]["parameters"]["add"], 1);
    assert!((number(&won["peer"]["speedup"]) * number(&won["value"]) / 2e9 - 1.0).abs() < 1e-9);
    assert!((number(&lost["peer"]["speedup"]) * 2e6 / number(&lost["value"]) - 1.0).abs() < 1e-9);
    assert!(line("round_trip", "bytes", 256)["peer"].is_null(), "the threads differ");
    assert_eq!([&won["floor"]["name"], &lost["floor"]["name"]], ["flag_round_trip", "copy"]);

    let table = text(&folder, "compare.md");
    assert_eq!(table.matches("| 2 on the emulator ").count(), lines.len(), "{table}");
    let losses = table.lines().filter(|line| line.contains(" lost ")).map(|line| &line[2..18]);
    assert_eq!(Vec::from_iter(losses), ["round_trip 4 KiB", "put blocks=8 4 M"], "{table}");
    assert!(table.contains(r"| Other \<b>\|1.0 |"), "{table}");

    let plot = text(&folder, "direct-latency.svg");
    for label in ["<svg", "warpwire", "Other &lt;b&gt;|1.0", "floor: a bare flag", "64 KiB", "µs"]
    {
        assert!(plot.contains(label), "no `{label}` in {plot}");
    }
    assert_eq!(plot.matches("<circle").count(), 5 + 2 + 5, "ours, the peer's and the floor's");
    assert!(text(&folder, "direct-bandwidth.svg").contains("GB/s"));
}

#[test]
fn a_failed_harness_is_named_and_our_rows_are_kept() {
    let folder = folder_with_harness("echo 'error: NCCL is missing' >&2; exit 1");
    let outcome = folder.run("bench compare tcp --emulated --peers . --out out");
    assert!(!outcome.status.success() && outcome.stderr.contains("NCCL is missing"), "{outcome}");
    assert_eq!(outcome.stdout, text(&folder, "compare.md"));
    for part in ["| round_trip 8 B", "Incomplete", "--build sockets"] {
        assert!(outcome.stdout.contains(part), "no `{part}` from {outcome}");
    }
    folder.run("bench compare --peers nowhere --out other").fails(&["nowhere/run", "--peers"]);
    assert!(!folder.path("other").exists());
}
