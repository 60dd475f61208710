//! The job that every test starts, and what it must give.

use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::process::{Folder, Outcome, Running, binary};

const MOE: &str = "moe --device cpu --experts 32 --tokens 16 --hidden 1024 --iters 1 --json";

/// Finds a program of the Debian package `package`.
#[track_caller]
pub(crate) fn tool(names: &[&str], package: &str) -> PathBuf {
    let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    let mut places = names
        .iter()
        .flat_map(|name| std::env::split_paths(&path).map(move |folder| folder.join(name)));
    places
        .find(|place| place.is_file())
        .unwrap_or_else(|| panic!("{} is missing: apt-get install {package}", names[0]))
}

/// Makes `launcher` run the job, with `variables` and with none of the launcher that may have
/// started the tests.
pub(crate) fn under(folder: &Folder, mut launcher: Command, variables: &str) -> Running {
    launcher.arg(binary()).args(MOE.split(' ')).args(["--output", "launched"]);
    Running::start(isolate(folder, &mut launcher, variables))
}

/// The same for `warpwire doctor`.
pub(crate) fn doctor(folder: &Folder, mut launcher: Command, variables: &str) -> Running {
    launcher.arg(binary()).args(["doctor", "--json"]);
    Running::start(isolate(folder, &mut launcher, variables))
}

/// One rank, with `variables`.
pub(crate) fn rank(folder: &Folder, variables: &str) -> Running {
    under(folder, Command::new("env"), variables)
}

fn isolate<'a>(folder: &Folder, command: &'a mut Command, variables: &str) -> &'a mut Command {
    command.current_dir(folder.path("")).env_clear().env("HOME", folder.path(""));
    command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("TMPDIR", folder.path("")).env("WARPWIRE_TIMEOUT_MS", "120000");
    command.envs(variables.split_whitespace().map(|word| word.split_once('=').unwrap()))
}

/// Checks that `processes`, of which the first has rank 0, were one job of `ranks` on `routes`, and
/// that its output is that of as many threads on the direct route. Gives the first's outcome.
#[track_caller]
pub(crate) fn check(
    folder: &Folder,
    processes: Vec<Running>,
    ranks: usize,
    routes: &[&str],
) -> Outcome {
    let mut outcomes: Vec<_> = processes.into_iter().map(Running::finish).collect();
    let report = outcomes[0].json();
    for other in &outcomes[1..] {
        assert_eq!(other.succeeds(&[]).stdout, "");
    }
    assert_eq!(report["ranks"], ranks);
    assert_eq!(report["ranks_as"], "processes");
    assert_eq!(report["routes"], json!(routes));

    let mut threads = folder.command(&format!("{MOE} --ranks {ranks} --output direct"));
    let report = Running::start(isolate(folder, &mut threads, "")).finish().json();
    assert_eq!(report["routes"], json!(["direct"]));
    assert!(folder.read("launched") == folder.read("direct"), "the outputs differ");
    outcomes.swap_remove(0)
}
