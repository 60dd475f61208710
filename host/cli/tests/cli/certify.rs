//! `warpwire certify`.

use serde_json::Value;

use crate::process::{Folder, binary, run};

fn statuses(report: &Value) -> Vec<(&str, &str)> {
    let checks = report["checks"].as_array().unwrap().iter();
    checks
        .map(|check| (check["name"].as_str().unwrap(), check["status"].as_str().unwrap()))
        .collect()
}

#[test]
fn a_job_is_checked_on_each_route_and_its_report_has_no_secret() {
    let folder = Folder::new();
    let script = "echo $WARPWIRE_JOB_KEY > key; export WARPWIRE_VERBS_LIBRARY=libabsent.so WARPWIRE_PLUGIN_OPTIONS=hunter2; \
                  \"$0\" certify --seconds 1";
    run(folder.script(2, script).arg(binary()))
        .succeeds(&["default  passed: ", "tcp      passed: "]);
    let [text, key] =
        ["warpwire-report.json", "key"].map(|name| String::from_utf8(folder.read(name)).unwrap());
    assert!(
        key.trim().len() >= 16 && !text.contains(key.trim()) && !text.contains("hunter2"),
        "{text}"
    );
    let report: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(
        statuses(&report),
        [("default", "passed"), ("tcp", "passed"), ("verbs", "absent"), ("gdaki", "absent")]
    );
    assert_eq!(report["settings"]["WARPWIRE_VERBS_LIBRARY"], "libabsent.so");
    assert_eq!(report["survey"]["links"].as_array().unwrap().len(), 2);
    assert_eq!(report["passed"], true);
}

#[test]
fn a_route_that_fails_is_reported_and_the_others_are_still_checked() {
    let folder = Folder::new();
    let mut command =
        folder.command("certify --seconds 1 --hosts 2 --net verbs-soft --output found.json");
    let outcome = run(command
        .env("WARPWIRE_SOFTNIC", "fail=0x13@100")
        .env("WARPWIRE_VERBS_LIBRARY", "libabsent.so"));
    assert_eq!(outcome.status.code(), Some(1), "{outcome}");
    let report: Value = serde_json::from_slice(&folder.read("found.json")).unwrap();
    assert_eq!(statuses(&report)[..2], [("default", "failed"), ("tcp", "passed")]);
    assert!(
        report["checks"][0]["detail"].as_str().unwrap().contains("memory was not accessible"),
        "{report}"
    );
    assert_eq!(report["passed"], false);
}

#[test]
fn a_report_that_cannot_be_written_is_refused_at_once() {
    Folder::new()
        .run("certify --output missing/report.json")
        .fails(&["cannot write missing/report.json"]);
}
