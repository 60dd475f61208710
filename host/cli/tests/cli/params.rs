//! `warpwire params`, and what other commands make of the settings.

use serde_json::{Value, json};

use crate::process::{Folder, run};

fn value_and_source(report: &Value, name: &str) -> Value {
    let all = report["settings"].as_array().unwrap();
    let setting = all.iter().find(|setting| setting["name"] == name).unwrap();
    json!([setting["value"], setting["source"]])
}

#[test]
fn each_value_has_its_source_and_the_key_is_hidden() {
    let folder = Folder::new();
    let mut command = folder.command("params --json");
    command.env("WARPWIRE_SEED", "7").env("WARPWIRE_CHAOS", "").env("WARPWIRE_JOB_KEY", "sesame");
    command.envs([("OMPI_COMM_WORLD_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "1")]);
    let report = run(&mut command).json();
    for (name, expected) in [
        ("WARPWIRE_SEED", json!(["7", "environment"])),
        ("WARPWIRE_CHAOS", json!([null, "default"])),
        ("WARPWIRE_PROXY_THREADS", json!(["1", "default"])),
        ("WARPWIRE_WORLD_SIZE", json!(["1", "launcher"])),
        ("WARPWIRE_JOB_KEY", json!(["<hidden>", "environment"])),
    ] {
        assert_eq!(value_and_source(&report, name), expected, "{name}");
    }
    assert!(!report.to_string().contains("sesame"));
    folder.run("params WARPWIRE_TCP_SOCKETS").succeeds(&["Sockets to each peer", "1 to 17"]);
}

#[test]
fn a_bad_value_is_an_error() {
    let folder = Folder::new();
    let words = "WARPWIRE_PROXY_THREADS is `65`, from the environment: it can be 1 to 64";
    let bad = |command| run(folder.command(command).env("WARPWIRE_PROXY_THREADS", "65"));
    bad("bench barrier").fails(&[words]);
    let listed = bad("params");
    assert!(!listed.status.success() && listed.stderr.contains(words), "{listed}");
    assert!(listed.stdout.contains("65  BAD"), "{listed}");
    folder.run("params timeout").fails(&["the nearest is WARPWIRE_TIMEOUT_MS"]);
}

#[test]
fn a_misspelt_name_gets_one_warning() {
    let folder = Folder::new();
    for command in ["params", "bench barrier --iters 1"] {
        let outcome = run(folder.command(command).env("WARPWIRE_PROXY_TREADS", "2"));
        let warning = "WARPWIRE_PROXY_TREADS is no setting; the nearest is WARPWIRE_PROXY_THREADS";
        assert!(outcome.status.success(), "{outcome}");
        assert_eq!(outcome.stderr.matches(warning).count(), 1, "{outcome}");
    }
}

#[test]
fn every_documented_default_means_that_default() {
    let folder = Folder::new();
    let all = Vec::from_iter(warpwire::Settings::default().iter());
    let spelt_out = || all.iter().map(|setting| (setting.name, setting.default));
    let report = run(folder.command("params --json").envs(spelt_out())).json();
    for setting in &all {
        assert_eq!(value_and_source(&report, setting.name)[0], json!(setting.value), "{setting:?}");
    }
    let short =
        [("WARPWIRE_INTERFACES", "all"), ("WARPWIRE_CHAOS", "0"), ("WARPWIRE_TRACE", "OFF")];
    for net in ["tcp", "verbs-soft"] {
        let mut command =
            folder.command("moe --experts 2 --tokens 1 --iters 1 --json --device cpu");
        command.args(["--ranks", "2", "--hosts", "2", "--net", net]);
        let report = run(command.envs(spelt_out()).envs(short)).json();
        assert_eq!((&report["routes"], &report["chaos"]), (&json!(["direct", net]), &json!(false)));
    }
    assert_eq!(folder.names(), ["sample"]);
    let seed_zero = warpwire::Communicator::builder().chaos(0).settings();
    assert!(seed_zero.get("WARPWIRE_CHAOS").unwrap().value.is_some());
}
