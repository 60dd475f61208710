//! Runs each side of a contest as processes of its own, and reads its report.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::contest::{ContestPlan, Link};
use super::mps::Mps;
use crate::bench::report::{Report, Row};

/// The lines of a failed program's stderr that an error repeats.
const LAST_LINES: usize = 12;

/// What a harness prints.
#[derive(Serialize, Deserialize)]
pub(super) struct Baseline {
    pub(super) peer: String,
    pub(super) rows: Vec<Row>,
}

impl Baseline {
    /// Our own rows called `row`, as the all-reduces of a `peer`.
    pub(super) fn among(ours: &Report, row: &str, peer: &str) -> Self {
        let rows = ours.rows.iter().filter(|one| one.name == row);
        let rows = rows.map(|one| Row { name: "all_reduce".to_owned(), ..one.clone() });
        Self { peer: peer.to_owned(), rows: rows.collect() }
    }
}

pub(super) struct Sides {
    /// The words that started this command, which may begin with an interpreter.
    warpwire: Vec<OsString>,
    script: PathBuf,
    builds: TempDir,
    /// The emulator needs none.
    mps: Option<Mps>,
}

impl Sides {
    pub(super) fn new(peers: &Path, emulated: bool) -> Result<Self> {
        let script = peers.join("run");
        ensure!(
            script.is_file(),
            "{} is missing; --peers names the folder benches/peers of warpwire's source",
            script.display()
        );
        let mps = (!emulated).then(Mps::start).transpose();
        let mps = mps.context("the comparison needs an NVIDIA GPU with MPS")?;
        let mut words = std::env::args_os();
        let program = words.next();
        let warpwire =
            program.into_iter().chain(words.take_while(|word| word != "bench")).collect();
        Ok(Self { warpwire, script, builds: tempfile::tempdir()?, mps })
    }

    /// Builds the harnesses, all at once, and gives their names. Meanwhile the driver compiles our
    /// kernels for each route into its cache.
    pub(super) fn prepare(&self, plans: &[&ContestPlan]) -> Vec<Result<&'static str>> {
        let harnesses =
            BTreeSet::from_iter(plans.iter().filter_map(|plan| Some(plan.harness()?.0)));
        let hosts = plans.iter().filter(|_| self.mps.is_some());
        let hosts =
            BTreeSet::from_iter(hosts.map(|plan| if plan.link == Link::Direct { 1 } else { 2 }));
        std::thread::scope(|scope| {
            for hosts in hosts {
                let net = if hosts == 1 { "auto" } else { "tcp" };
                let ours = format!("barrier --iters 1 --hosts {hosts} --net {net}");
                // A failure here comes again in the contest, which reports it.
                scope.spawn(move || self.bench(2, 100, &ours).is_ok());
            }
            let build =
                |harness| stdout_of(self.script().args(["--build", harness])).map(|_| harness);
            let builds =
                Vec::from_iter(harnesses.into_iter().map(|one| scope.spawn(move || build(one))));
            builds
                .into_iter()
                .map(|build| build.join().unwrap_or_else(|why| resume_unwind(why)))
                .collect()
        })
    }

    pub(super) fn theirs(&self, plan: &ContestPlan, words: &str) -> Result<Baseline> {
        self.report_of(self.script().args(words.split(' ')), plan.share())
    }

    pub(super) fn ours(&self, plan: &ContestPlan) -> Result<Report> {
        let report = self.bench(plan.ranks, plan.share(), plan.ours)?;
        let setup = &report.setup;
        ensure!(
            setup.emulated() || (setup.mps && setup.ranks_per_device == plan.ranks),
            "the ranks should share one GPU under MPS, as the peer's do, but ran so:\n{setup}"
        );
        Ok(report)
    }

    /// Runs `warpwire bench` as `ranks` processes, each with `share` percent of the GPU.
    fn bench(&self, ranks: usize, share: usize, words: &str) -> Result<Report> {
        let (program, arguments) =
            self.warpwire.split_first().context("the command has no name")?;
        let mut command = Command::new(program);
        command.args(arguments).args(["run", "-n", &ranks.to_string(), "--"]);
        command.args(&self.warpwire).arg("bench").args(words.split(' '));
        command.args(["--json", "--device", if self.mps.is_some() { "cuda" } else { "cpu" }]);
        command.env_remove("WARPWIRE_HOSTS");
        self.report_of(&mut command, share)
    }

    fn script(&self) -> Command {
        let mut command = Command::new(&self.script);
        if std::env::var_os("PEERS_BUILD").is_none() {
            command.env("PEERS_BUILD", self.builds.path());
        }
        command
    }

    fn report_of<T: DeserializeOwned>(&self, command: &mut Command, share: usize) -> Result<T> {
        if let Some(mps) = &self.mps {
            mps.serve(command).env("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", share.to_string());
        }
        let stdout = stdout_of(command)?;
        serde_json::from_slice(&stdout)
            .with_context(|| format!("`{}` printed no report", line(command)))
    }
}

fn stdout_of(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run `{}`", line(command)))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    let lines = Vec::from_iter(stderr.lines());
    let last = lines[lines.len().saturating_sub(LAST_LINES)..].join("\n");
    ensure!(output.status.success(), "`{}` failed ({}):\n{last}", line(command), output.status);
    Ok(output.stdout)
}

fn line(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    Vec::from_iter(words.map(|word| word.to_string_lossy())).join(" ")
}
