//! `warpwire doctor`.

use serde_json::Value;

use crate::process::{Folder, run};

fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()
}

#[test]
fn what_is_present_works() {
    let folder = Folder::new();
    let (report, gpus) = (folder.run("doctor --json").json(), warpwire::gpus().unwrap_or_default());
    assert_eq!(report["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(report["gpus"].as_array().unwrap().len(), gpus.len());
    assert_eq!(check(&report, "emulator")["status"], "works");
    assert_eq!(check(&report, "gpu")["status"], if gpus.is_empty() { "absent" } else { "works" });
    folder.run("doctor").succeeds(&["cores", "emulator   works"]);
}

#[test]
fn each_route_works_or_has_a_cause_and_a_remedy() {
    let folder = Folder::new();
    let report =
        run(folder.command("doctor --json").env("WARPWIRE_VERBS_LIBRARY", "libabsent.so")).json();
    for route in ["tcp", "verbs-soft", "gdaki-soft"] {
        assert_eq!(check(&report, route)["status"], "works", "{report}");
    }
    for route in ["verbs", "gdaki"].map(|route| check(&report, route)) {
        assert_eq!(route["status"], "absent");
        assert!(route["detail"].as_str().unwrap().contains("cannot load libabsent.so"));
        assert!(route["remedy"].as_str().unwrap().contains("it needs"));
    }
}

#[test]
fn no_gpu_is_a_finding() {
    let folder = Folder::new();
    let report = run(folder.command("doctor --json").env("CUDA_VISIBLE_DEVICES", "")).json();
    let gpu = check(&report, "gpu");
    assert_eq!(gpu["status"], "absent");
    assert!(gpu["detail"].as_str().unwrap().contains("no usable CUDA GPU"));
    assert!(gpu["remedy"].is_string());
}

#[test]
fn a_broken_check_fails_with_its_cause() {
    let folder = Folder::new();
    let outcome = run(folder.command("doctor --json").env("WARPWIRE_SEED", "soon"));
    assert_eq!(outcome.status.code(), Some(1), "{outcome}");
    let report = serde_json::from_str(&outcome.stdout).unwrap();
    let emulator = check(&report, "emulator");
    assert_eq!(emulator["status"], "broken");
    assert!(emulator["detail"].as_str().unwrap().contains("WARPWIRE_SEED"));
}
