//! Prometheus' own checker reads the metrics, and the dashboard's queries.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use warpwire::{Communicator, DeviceKind, Grid, Requirements, Result};
use warpwire_suite::signals;

/// `scripts/test` installs it, if it is not on the PATH.
#[track_caller]
fn promtool_accepts(arguments: &[&str], input: &Path) {
    let ours = Path::new(env!("CARGO_MANIFEST_DIR")).join(".tools/promtool/usr/bin/promtool");
    let mut command = Command::new(if ours.exists() { &*ours } else { Path::new("promtool") });
    command.args(arguments).current_dir(input.parent().unwrap()).stdin(File::open(input).unwrap());
    let output = command.output().expect("promtool is missing; scripts/test installs it");
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{said}\n{}", fs::read_to_string(input).unwrap());
}

#[test]
fn promtool_accepts_the_metrics_and_the_dashboard_shows_them_all() -> Result<()> {
    const AWKWARD: &str = "\"a\" \\ b\n\r\t{c},é=\0";
    let folder = tempfile::tempdir().unwrap();
    let [path, rules] = ["all.prom", "rules.json"].map(|name| folder.path().join(name));
    let job = Communicator::builder().device(DeviceKind::Cpu).hosts(2);
    let job = job.set("WARPWIRE_METRICS", path.display()).set("WARPWIRE_INSPECTOR_INTERVAL_MS", 5);
    let live = job.run_threads(2, |comm| -> Result<_> {
        let (stream, _window) = (comm.stream()?, comm.window::<u8>(AWKWARD, 10)?);
        let devcomm = comm.devcomm(Requirements::new().signals(1))?;
        devcomm.launch(&stream, Grid::new(1, 32), signals::add(1 - comm.rank(), 0, 1))?;
        devcomm.launch(&stream, Grid::new(1, 32), signals::wait(0, 1))?;
        stream.synchronize().and_then(|()| comm.barrier())?;
        devcomm.abort(AWKWARD);
        let mut readings = (0..6000).map(|_| {
            std::thread::sleep(std::time::Duration::from_millis(5));
            fs::read_to_string(&path).unwrap()
        });
        let whole = |text: &String| {
            ["reason=", "window=", "wait_signal"].iter().all(|word| text.contains(word))
        };
        let text = readings.find(whole).expect("the abort never showed");
        comm.barrier().map(|()| text)
    })?;
    promtool_accepts(&["check", "metrics"], &path);
    fs::write(&path, &live[0]).unwrap();
    promtool_accepts(&["check", "metrics"], &path);

    let dashboard: Value = serde_json::from_str(include_str!("../../docs/grafana.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries =
        targets.map(|one| one["expr"].as_str().unwrap().replace("$__rate_interval", "1m"));
    let queries: Vec<_> = queries.collect();
    let listed =
        Vec::from_iter(queries.iter().map(|query| json!({ "record": "r", "expr": query })));
    fs::write(&rules, json!({ "groups": [{ "name": "g", "rules": listed }] }).to_string()).unwrap();
    promtool_accepts(&["check", "rules", "rules.json"], &rules);

    let words =
        queries.iter().flat_map(|query| query.split(|c: char| c != '_' && !c.is_alphabetic()));
    let shown: std::collections::BTreeSet<_> =
        words.filter(|word| word.starts_with("warpwire_")).collect();
    let families =
        live[0].lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    assert_eq!(shown, families.collect());
    let manual = include_str!("../../docs/inspector.md");
    assert!(shown.iter().all(|name| manual.contains(&format!("`{name}`"))), "the manual lacks one");
    Ok(())
}
