//! `warpwire doctor`.

use serde_json::Value;

use crate::process::{Folder, binary, run};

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

#[test]
fn under_a_launcher_it_draws_the_job_and_measures_every_link() {
    let folder = Folder::new();
    let script = "WARPWIRE_SOFTNIC=ports=2 \"$0\" doctor --hosts 2 --net verbs-soft";
    let report = run(folder.script(4, &format!("{script} --json")).arg(binary())).json();
    let seats = report["ranks"].as_array().unwrap();
    assert_eq!(Vec::from_iter(seats.iter().map(|seat| &seat["host"])), [0, 0, 1, 1]);
    assert!(
        seats.iter().all(|seat| seat["ports"][1].as_str().unwrap().ends_with("RoCE, standing by)"))
    );
    let links = report["links"].as_array().unwrap();
    let count = |route| links.iter().filter(|link| link["route"] == route).count();
    assert_eq!([count("direct"), count("verbs-soft")], [4, 8]);
    assert!(
        links
            .iter()
            .all(|link| link["gb_per_s"].as_f64().unwrap() > 0.0 && link["error"].is_null())
    );
    run(folder.script(4, script).arg(binary())).succeeds(&[
        "host 1: ",
        "└─ rank 3: ",
        "softnic2:1",
        "verbs-soft: 8 links",
    ]);
}

#[test]
fn a_link_that_breaks_is_marked_with_its_remedy() {
    let folder = Folder::new();
    let script = "[ $WARPWIRE_RANK = 2 ] && export WARPWIRE_SOFTNIC=fail=0x13@24; \
                  \"$0\" doctor --hosts 3 --net verbs-soft";
    let outcome = run(folder.script(3, script).arg(binary()));
    assert_eq!(outcome.status.code(), Some(1), "{outcome}");
    for words in [
        "BROKEN: the verbs-soft link from rank ",
        "to rank 2 (",
        "memory was not accessible",
        "remedy: ",
    ] {
        assert!(outcome.stdout.contains(words), "no `{words}` from {outcome}");
    }
}

#[test]
fn a_link_that_goes_silent_is_marked_too() {
    let folder = Folder::new();
    let script = "[ $WARPWIRE_RANK = 2 ] && export WARPWIRE_SOFTNIC=blackout=9000@24; \
                  WARPWIRE_TIMEOUT_MS=5000 WARPWIRE_RDMA_TIMEOUT=20 \"$0\" doctor --hosts 3 --net verbs-soft";
    let outcome = run(folder.script(3, script).arg(binary()));
    assert_eq!(outcome.status.code(), Some(1), "{outcome}");
    for words in ["BROKEN: the verbs-soft link from rank ", "timed out after 5 s in `get`"] {
        assert!(outcome.stdout.contains(words), "no `{words}` from {outcome}");
    }
}

#[test]
fn a_job_that_cannot_connect_or_lacks_rdma_is_told_why() {
    let folder = Folder::new();
    let mut command = folder.command("doctor --hosts 2 --net verbs-soft");
    let outcome = run(command.env("WARPWIRE_SOFTNIC", "path-mtu=256"));
    assert_eq!(outcome.status.code(), Some(1), "{outcome}");
    assert!(
        outcome.stdout.contains("port softnic0:1 of rank 0 cannot reach port softnic0:1 of rank 1"),
        "{outcome}"
    );
    run(folder.command("doctor --hosts 2").env("WARPWIRE_VERBS_LIBRARY", "libabsent.so"))
        .succeeds(&["absent: TCP is used, since", "cannot load libabsent.so"]);
}
