//! `warpwire moe --mode prefill`.

use crate::layer::{Layer, with_short_sample};
use crate::process::{Folder, run};

const SAMPLE: &str = "moe --mode prefill --input sample --experts 32 --iters 1 --json";

#[test]
fn the_sample_on_one_host_and_on_several() {
    let folder = Folder::new();
    let sample = Layer::parse(&folder.read("sample"));
    for (start, flags) in [("", "--ranks 4"), ("run -n 3 -- $BIN ", "--hosts 2 --net tcp")] {
        let report = folder.run(&format!("{start}{SAMPLE} {flags} --output y")).json();
        sample.assert_gives(32, &folder.read("y"));
        assert_eq!(report["mode"], "prefill");
        assert_eq!(report["prefill"]["network_bytes"] == 0, start.is_empty());
        assert!(report["prefill"]["window_dispatch_combine"]["us"].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn the_sample_in_fp8_under_chaos() {
    let (folder, line) =
        (with_short_sample(100), format!("{SAMPLE} --dtype fp8 --ranks 4 --hosts 2"));
    let report = run(folder.command(&line).env("WARPWIRE_CHAOS", "1")).json();
    let error = report["check"]["worst_row_error"].as_f64().unwrap();
    assert!((0.01..0.07).contains(&error), "{report}");
}

#[test]
fn generated_input_of_awkward_sizes() {
    let folder = Folder::new();
    for flags in [
        "--ranks 3 --experts 2 --tokens 7 --hidden 131 --dtype fp8",
        "--ranks 2 --experts 8 --tokens 0 --hidden 8",
        "--ranks 2 --experts 8 --tokens 33 --hidden 1 --topk 1 --dtype fp8",
    ] {
        let report = folder.run(&format!("moe --mode prefill --sms 1 {flags} --json")).json();
        assert_eq!(report["prefill"]["sms"], 1);
    }
}
