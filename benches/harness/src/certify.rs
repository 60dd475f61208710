//! `warpwire certify`: checks a job on its own hardware, and writes a report that can be sent to others.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use warpwire::{Builder, Communicator, Route, SettingSource};

use crate::bench::soak;
use crate::console;
use crate::output::Output;
use crate::ranks::{Failure, Flags, all_or_failure, expects_fabric, from_one_to, gather};
use crate::setup::Setup;
use crate::survey::Survey;

/// No check begins later than this. One that fails takes up to a timeout more, and five minutes have to do.
const LAST_START: Duration = Duration::from_secs(210);
/// The settings that can hold a secret.
const PRIVATE: [&str; 2] = ["WARPWIRE_JOB_KEY", "WARPWIRE_PLUGIN_OPTIONS"];

/// The arguments of `warpwire certify`.
#[derive(clap::Args)]
#[group(id = "certify")]
#[command(mut_arg("ranks", |ranks| ranks.help("Ranks, as threads of this process. Under a launcher, the process is one rank of that job [default: one for each GPU, and at least 2]")))]
pub struct Args {
    /// Where rank 0 writes the report, as JSON
    #[arg(long, value_name = "FILE", default_value = "warpwire-report.json")]
    output: PathBuf,
    /// How long each route is checked for. It takes at least one round
    #[arg(long, value_name = "S", default_value_t = 30, value_parser = from_one_to(60))]
    seconds: usize,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    /// Each kind of machine, with the number of ranks on such machines.
    machines: BTreeMap<String, usize>,
    /// Those of rank 0 that do not have their default.
    settings: BTreeMap<&'static str, String>,
    seed: u64,
    survey: Option<Survey>,
    checks: Vec<Check>,
    /// Whether it has ended, with nothing broken.
    passed: bool,
}

#[derive(Serialize)]
struct Check {
    name: String,
    status: Status,
    detail: String,
    setup: Option<Setup>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Passed,
    Absent,
    Failed,
    /// It was under way when the report was last written, or there was no time to begin it.
    Unfinished,
}

/// Runs the command.
pub fn main(args: &Args) -> Result<()> {
    let (began, flags) = (Instant::now(), args.flags.without_network());
    let ranks = flags.ranks(warpwire::gpus().map_or(0, <[_]>::len).max(2))?;
    let output = ranks.include_first().then(|| Output::new(&args.output, None)).transpose();
    let output = output.map_err(|cause| ranks.withdraw(cause))?;
    let outcome =
        ranks.run("certify", &[("--seconds", args.seconds.to_string())], |job, setup| {
            // It is written before each step, in case that ends the process.
            let save = |report: &Report| match output.as_ref().filter(|_| job.rank() == 0) {
                Some(output) => {
                    output.write((serde_json::to_string_pretty(report)? + "\n").as_bytes())
                }
                None => Ok(()),
            };
            let (builder, mut report) = (args.flags.builder()?, Report::begin(job, &args.flags)?);
            save(&report)?;
            let survey = report.survey.insert(Survey::take(job, &args.flags, setup.ranks_as)?);
            let (links_work, hosts) = (survey.works(), survey.hosts());
            let pretended = if hosts > 1 { args.flags.hosts(job.size())? } else { 2 };
            let mut networks = Vec::new();
            networks
                .extend(builder.settings().get("WARPWIRE_PLUGIN")?.value.map(|_| Route::Plugin));
            networks.extend(expects_fabric(job, &builder)?.then_some(Route::Fabric));
            networks.extend([Route::Tcp, Route::Verbs, Route::Gdaki]);
            let networks = networks.into_iter().filter(|_| job.size() > 1);
            let mut ways =
                vec![("default".to_owned(), args.flags.hosts(job.size())?, builder.clone())];
            for route in networks.filter(|route| !survey.uses(&route.to_string())) {
                ways.push((
                    route.to_string(),
                    pretended,
                    builder.clone().hosts(pretended).net(route).set("WARPWIRE_NVLINK", "host"),
                ));
            }
            for (name, hosts, builder) in ways {
                let is_late = job.all_gather(&[u8::from(began.elapsed() > LAST_START)])?[0] == [1];
                let detail = if is_late {
                    "there was no time left"
                } else {
                    "the process ended during this check"
                };
                report.checks.push(Check {
                    name: name.clone(),
                    status: Status::Unfinished,
                    detail: detail.into(),
                    setup: None,
                });
                save(&report)?;
                if !is_late {
                    let time = Duration::from_secs(args.seconds as u64);
                    let check = check(job, (name, &builder), (&setup, hosts), (report.seed, time))?;
                    report.checks.pop();
                    report.checks.push(check);
                }
            }
            report.passed = links_work
                && report
                    .checks
                    .iter()
                    .all(|check| matches!(check.status, Status::Passed | Status::Absent));
            save(&report).map(|()| report)
        })?;
    let Some(report) = outcome else { return Ok(()) };
    console::report(&report, args.flags.json)?;
    console::print_aside(&format!(
        "The report is in {}. It names hosts and addresses, but has no key.\n",
        args.output.display()
    ));
    ensure!(report.passed, "not every check has passed");
    Ok(())
}

/// Collective: the soak's operations for `time`, among the ranks of `job` as `builder` connects them.
fn check(
    job: &Communicator,
    (name, builder): (String, &Builder),
    (outer, hosts): (&Setup, usize),
    (seed, time): (u64, Duration),
) -> Result<Check> {
    let mut setup = None;
    let outcome = match all_or_failure(job, soak::connect(job, builder).map_err(Into::into))? {
        Ok(comm) => {
            setup = Some(Setup::survey(&comm, outer.ranks_as, hosts)?);
            all_or_failure(job, soak::exercise(&comm, seed, time))?
        }
        Err(failure) => Err(failure),
    };
    let (status, detail) = match outcome {
        Ok(_) if name != "default" && setup.as_ref().is_some_and(|setup| !setup.uses(&name)) => {
            (Status::Absent, "no two ranks would use it".to_owned())
        }
        Ok(totals) => {
            let all = gather(job, &(totals.operations, totals.checked_bytes))?;
            let (operations, bytes) =
                all.into_iter().fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
            (
                Status::Passed,
                format!("{operations} operations, and {} compared", console::bytes(bytes as f64)),
            )
        }
        Err(Failure { cause, is_absent: true })
            if ["verbs", "gdaki"].contains(&&*name) && setup.is_none() =>
        {
            (Status::Absent, cause)
        }
        Err(Failure { cause, .. }) => (Status::Failed, cause),
    };
    Ok(Check { name, status, detail, setup })
}

impl Report {
    /// Collective.
    fn begin(job: &Communicator, flags: &Flags) -> Result<Self> {
        let gpu = job.gpu().map_or("no GPU".to_owned(), |gpu| {
            format!("{}, CUDA {}.{}", gpu.name, gpu.driver.0, gpu.driver.1)
        });
        let kernel = sysinfo::System::kernel_version().unwrap_or_default();
        let mut machines = BTreeMap::new();
        for machine in gather(job, &format!("{}, Linux {kernel}, {gpu}", std::env::consts::ARCH))? {
            *machines.entry(machine).or_default() += 1;
        }
        let settings = flags.builder()?.settings();
        let given = settings
            .iter()
            .filter(|one| one.source != SettingSource::Default && !PRIVATE.contains(&one.name));
        Ok(Self {
            version: env!("CARGO_PKG_VERSION"),
            machines,
            settings: given.filter_map(|one| Some((one.name, one.value?))).collect(),
            seed: job.all_gather(&[u64::from(fastrand::u32(..))])?[0][0],
            survey: None,
            checks: Vec::new(),
            passed: false,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.survey.iter().try_for_each(|survey| writeln!(f, "{survey}"))?;
        writeln!(
            f,
            "The contract, stream-ordered calls, collectives and MoE, with seed {}:",
            self.seed
        )?;
        for Check { name, status, detail, .. } in &self.checks {
            let status = match status {
                Status::Passed => "passed",
                Status::Absent => "absent",
                Status::Failed => "FAILED",
                Status::Unfinished => "NOT RUN",
            };
            writeln!(f, "{name:<8} {status}: {}", detail.replace('\n', "\n         "))?;
        }
        Ok(())
    }
}
