//! `warpwire tune`, and the file that it writes.

use serde_json::{Value, json};

use crate::process::Folder;

const TUNE: &str = "WARPWIRE_LINKS=saved/links.json tune --device cpu --json";
const ALL_REDUCE: &str =
    "WARPWIRE_LINKS=links.json bench collectives --device cpu --ranks 3 --iters 1 --json";

fn saved(folder: &Folder) -> Value {
    serde_json::from_slice(&folder.read("saved/links.json")).unwrap()
}

/// A file of the first format, for three emulated ranks.
fn file(barrier_us: f64) -> String {
    let figures = json!({"launch_us": 1, "barrier_us": barrier_us, "gb_s": 1, "sm_gb_s": 1, "copy_us": 1e9, "copy_gb_s": 1});
    let entry = json!({"device": "emulator", "ranks_on_device": 3, "route": "direct", "one_machine": true, "figures": figures});
    json!({"format": 1, "direct": [entry], "network": []}).to_string()
}

#[test]
fn it_saves_the_links_that_the_job_has_and_keeps_the_others() {
    let folder = Folder::new();
    let report = folder.run(&format!("{TUNE} --ranks 2 --dry-run")).json();
    assert!(
        report["direct"]["gb_s"].as_f64() > Some(0.0) && report["network"].is_null(),
        "{report}"
    );
    assert!(!folder.path("saved").exists());

    let first = folder.run(&format!("{TUNE} --ranks 3 --hosts 2 --net tcp")).json();
    assert_eq!(saved(&folder)["direct"][0]["figures"], first["direct"]);
    assert_eq!(saved(&folder)["network"][0]["figures"], first["network"]);
    for check in first["checks"].as_array().unwrap() {
        assert!(
            check["predicted_us"].as_f64() > Some(0.0) && check["measured_us"].as_f64() > Some(0.0),
            "{check}"
        );
    }

    let second = folder.run(&format!("{TUNE} --ranks 3")).json();
    let file = saved(&folder);
    assert_eq!(file["direct"].as_array().unwrap().len(), 1);
    assert_eq!(
        [&file["direct"][0]["figures"], &file["network"][0]["figures"]],
        [&second["direct"], &first["network"]]
    );
}

#[test]
fn saved_figures_decide_the_algorithm() {
    // One hop sends half as much again as two, among three ranks, and has one barrier fewer.
    for (barrier_us, sent_over_least) in [(1e-6, 1.0), (1e9, 1.5)] {
        let folder = Folder::new();
        folder.write("links.json", format!("\u{feff}{}\r\n", file(barrier_us)).as_bytes());
        let report = folder.run(ALL_REDUCE).json();
        let mut rows = report["rows"].as_array().unwrap().iter();
        let row = rows
            .find(|row| row["name"] == "sent_over_least" && row["parameters"]["bytes"] == 1 << 20);
        assert_eq!(row.unwrap()["value"], sent_over_least);
    }
}

#[test]
fn a_wrong_file_is_named_and_left_alone() {
    let folder = Folder::new();
    folder.run(ALL_REDUCE).fails(&["WARPWIRE_LINKS", "links.json", "does not exist"]);
    for (text, words) in [
        ("{".to_owned(), "not a file of link figures"),
        (file(0.0), "barrier_us is 0"),
        (json!({"format": 2}).to_string(), "format 2"),
    ] {
        folder.write("links.json", text.as_bytes());
        folder.run(ALL_REDUCE).fails(&["links.json", words]);
        folder.run("WARPWIRE_LINKS=links.json tune --device cpu").fails(&["links.json", words]);
        assert_eq!(folder.read("links.json"), text.as_bytes());
    }
}

#[test]
fn predictions_say_what_they_are() {
    let folder = Folder::new();
    folder.run("tune --predict").succeeds(&["Predictions, not measurements", " 1024  all_reduce"]);
    let report = folder.run("tune --predict --json").json();
    let lines = report["predictions"].as_array().unwrap().iter();
    for line in lines.filter(|line| line["call"] == "all_reduce" && line["bytes"] == 1 << 30) {
        assert_eq!(
            line["algorithm"],
            if line["gpus"] == 8 { "two_hops" } else { "hierarchical" },
            "{line}"
        );
    }
}
