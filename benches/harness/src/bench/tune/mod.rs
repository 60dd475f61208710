//! `warpwire tune`: measures the links that the collectives' cost model plans by, saves the figures, and checks the
//! model against real calls.

mod links;
mod predictions;

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Serialize;
use warpwire::__private::{
    DirectLink, Forecast, LinkFile, Links, NetworkLink, Operation, Question, forecast, planning_by,
};
use warpwire::{Collectives, DType};

use super::collectives::{self, Case, Data};
use super::{Bench, progress_bar};
use crate::console;
use crate::ranks::{Flags, gather};
use crate::setup::Setup;

/// The arguments of `warpwire tune`.
#[derive(clap::Args)]
pub struct Args {
    /// Measure, but save nothing
    #[arg(long)]
    dry_run: bool,
    /// Measure nothing, and print the model's predictions for 8 to 1,024 GPUs with NVLink and RDMA
    #[arg(long, conflicts_with = "dry_run")]
    predict: bool,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    setup: Setup,
    /// What this job has no such link for is missing.
    direct: Option<DirectLink>,
    network: Option<NetworkLink>,
    checks: Vec<Check>,
    /// The median, over the checks, of how far the prediction is from the time, as a fraction of that.
    median_error: f64,
    saved_in: Option<PathBuf>,
}

/// A call that was planned by the new figures.
#[derive(Serialize)]
struct Check {
    #[serde(flatten)]
    prediction: Prediction,
    measured_us: f64,
}

#[derive(Serialize)]
struct Prediction {
    call: &'static str,
    /// Of each rank's longer operand.
    bytes: usize,
    algorithm: String,
    sms: usize,
    pieces: u32,
    predicted_us: f64,
}

/// Runs `warpwire tune`, and prints the report.
pub fn main(args: &Args) -> Result<()> {
    if args.predict {
        return console::report(&predictions::Table::new(), args.flags.json);
    }
    let report = args.flags.ranks(2)?.run("tune", &[], |comm, setup| {
        let path = (comm.rank() == 0 && !args.dry_run).then(|| {
            LinkFile::path(comm)?
                .context("there is no home directory to save in; set WARPWIRE_LINKS")
        });
        let path = path.transpose()?;
        // A file that cannot be added to is found before the minutes of measuring.
        path.as_deref().map(LinkFile::read).transpose()?;

        comm.load_kernels(&["warpwire_harness_kernels::tune"])?;
        let iters = args.flags.iters.unwrap_or(if setup.is_fast() { 5 } else { 1 });
        let bench = Bench {
            comm,
            setup: &setup,
            stream: comm.stream()?,
            iters,
            progress: progress_bar(comm)?,
        };
        let (direct, network) = links::measure(&bench)?;
        let assumed = Links::assumed_for(comm);
        let links = Links {
            direct: direct.unwrap_or(assumed.direct),
            network: network.unwrap_or(assumed.network),
        };
        let checks = check(&bench, gather(comm, &links)?[0])?;
        if let Some(path) = &path {
            let mut file = LinkFile::read(path)?;
            file.record(comm, direct, network);
            file.write(path)?;
        }
        let mut errors = Vec::from_iter(checks.iter().map(|check| check.error().abs()));
        errors.sort_by(f64::total_cmp);
        Ok(Report {
            setup,
            direct,
            network,
            checks,
            median_error: errors[errors.len() / 2],
            saved_in: path,
        })
    })?;
    report.map_or(Ok(()), |report| console::report(&report, args.flags.json))
}

/// Collective: times all-reduces and all-to-alls on buffers, as `links` plan them.
fn check(bench: &Bench<'_>, links: Links) -> Result<Vec<Check>> {
    let all = planning_by(Collectives::builder(), links).build(bench.comm)?;
    let most = if bench.comm.gpu().is_some() { 26 } else { 18 };
    let mut checks = Vec::new();
    for (operation, sums) in [(Operation::AllReduce, Some(DType::F32)), (Operation::AllToAll, None)]
    {
        for log in (10..=most).step_by(4) {
            let data = Data::new(bench, sums, 1 << log)?;
            let parts = if sums.is_some() { 1 } else { bench.comm.size() };
            let question = Question {
                operation,
                dtype: DType::F32,
                count: data.bytes / 4 / parts,
                window: false,
            };
            let case = Case { sums, bytes: data.bytes, window: false };
            let (seconds, _) = collectives::measure(bench, &all, case, &data)?;
            let prediction = Prediction::new(operation, data.bytes, forecast(&all, question));
            checks.push(Check { prediction, measured_us: seconds * 1e6 });
        }
    }
    Ok(checks)
}

impl Check {
    fn error(&self) -> f64 {
        self.prediction.predicted_us / self.measured_us - 1.0
    }
}

impl Prediction {
    const HEAD: &str = "call                 size  algorithm     SMs  pieces  predicted, us";

    fn new(
        operation: Operation,
        bytes: usize,
        Forecast { algorithm, sms, pieces, micros }: Forecast,
    ) -> Self {
        Self {
            call: operation.name(),
            bytes,
            algorithm: algorithm.to_string(),
            sms,
            pieces,
            predicted_us: micros,
        }
    }
}

impl fmt::Display for Prediction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { call, algorithm, sms, pieces, predicted_us, .. }, size) =
            (self, console::bytes(self.bytes as f64));
        write!(
            f,
            "{call:<14} {size:>10}  {algorithm:<12} {sms:>4} {pieces:>7} {predicted_us:>14.1}"
        )
    }
}

/// Writes a link's figures under their names in the file.
fn write_figures(f: &mut fmt::Formatter<'_>, name: &str, figures: &impl Serialize) -> fmt::Result {
    write!(f, "{name:<8}")?;
    for (name, value) in serde_json::json!(figures).as_object().into_iter().flatten() {
        write!(f, "  {name} {:.2}", value.as_f64().unwrap_or_default())?;
    }
    writeln!(f)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.setup)?;
        self.direct.iter().try_for_each(|link| write_figures(f, "direct", link))?;
        self.network.iter().try_for_each(|link| write_figures(f, "network", link))?;
        writeln!(f, "\n{}  measured, us   error", Prediction::HEAD)?;
        for check in &self.checks {
            writeln!(
                f,
                "{} {:>13.1} {:>+6.0}%",
                check.prediction,
                check.measured_us,
                100.0 * check.error()
            )?;
        }
        writeln!(
            f,
            "\nThe model's median error is {:.0}%. All results were checked.",
            100.0 * self.median_error
        )?;
        match &self.saved_in {
            Some(path) => writeln!(f, "The figures are saved in {}.", path.display()),
            None => writeln!(f, "Nothing was saved."),
        }
    }
}
