//! `warpwire bench compare`: warpwire, NVSHMEM, NCCL and the hardware's floors, side by side.

mod contest;
mod mps;
mod plot;
mod sides;
mod table;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};

use self::contest::{Contest, Opponent};
use self::sides::{Baseline, Sides};
use self::table::Comparison;
use crate::console;
use crate::ranks::name_of;

#[derive(clap::Args)]
pub(super) struct Args {
    /// What to compare [default: all]
    #[arg(value_enum)]
    contests: Vec<Contest>,
    /// The folder for compare.json, compare.md and the plots
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The folder of NVSHMEM's and NCCL's harnesses, which nvcc builds
    #[arg(long, value_name = "DIR", default_value = "benches/peers")]
    peers: PathBuf,
    /// Run warpwire's side on the emulator, and without MPS, to test the command
    #[arg(long, hide = true)]
    emulated: bool,
    /// Print the JSON document instead of the table
    #[arg(long)]
    json: bool,
}

/// What ran is reported even if something else failed.
pub(super) fn main(args: &Args) -> Result<()> {
    let wanted = |one: &Contest| args.contests.is_empty() || args.contests.contains(one);
    let contests = Vec::from_iter(Contest::value_variants().iter().copied().filter(wanted));
    // A signal ends the run after the program in hand, so that no daemon stays behind.
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, interrupted.clone()).context("cannot catch signals")?;
    }
    let sides = Sides::new(&args.peers, args.emulated)?;
    fs::create_dir_all(&args.out).with_context(|| format!("cannot make {}", args.out.display()))?;
    let comparison = race(&sides, &contests, &interrupted)?;
    drop(sides);

    write(&comparison, &contests, &args.out)?;
    console::report(&comparison, args.json)?;
    let failures = &comparison.failures;
    ensure!(failures.is_empty(), "the comparison is incomplete: {}", failures.join("\n"));
    Ok(())
}

fn race(sides: &Sides, contests: &[Contest], interrupted: &AtomicBool) -> Result<Comparison> {
    let style = ProgressStyle::with_template("{msg:36} {bar:30} {pos}/{len} {elapsed}")?;
    let progress = ProgressBar::new(1 + 2 * contests.len() as u64).with_style(style);
    let progress = progress.with_finish(ProgressFinish::AndClear);
    progress.enable_steady_tick(Duration::from_secs(1));
    let begin = |step: String| {
        if progress.is_hidden() {
            console::print_aside(&format!("{:3.0} s: {step}\n", progress.elapsed().as_secs_f64()));
        }
        progress.set_message(step);
    };

    let (mut comparison, mut failures) = (Comparison::default(), Vec::new());
    let mut note = |cause: anyhow::Error| failures.push(format!("{cause:#}"));
    begin("compiling both sides".to_owned());
    let plans = Vec::from_iter(contests.iter().map(|contest| contest.plan()));
    let builds = sides.prepare(&plans).into_iter();
    let built = BTreeSet::from_iter(builds.filter_map(|build| build.map_err(&mut note).ok()));
    progress.inc(1);
    for (&contest, plan) in contests.iter().zip(plans) {
        let goes_on = |side: &str| {
            let goes_on = !interrupted.load(Ordering::Relaxed);
            goes_on.then(|| begin(format!("{}: {side}", name_of(&contest))))
        };
        let ours = goes_on("warpwire").and_then(|()| sides.ours(plan).map_err(&mut note).ok());
        progress.inc(1);
        if let Some(ours) = ours {
            let theirs = match plan.theirs {
                Opponent::Ourselves(row, name) => Some(Baseline::among(&ours, row, name)),
                _ => plan
                    .harness()
                    .filter(|(harness, _)| built.contains(harness) && goes_on("the peer").is_some())
                    .and_then(|(_, words)| sides.theirs(plan, words).map_err(&mut note).ok()),
            };
            comparison.add(contest, ours, theirs);
        }
        progress.inc(1);
    }
    failures.extend(interrupted.load(Ordering::Relaxed).then(|| "it was interrupted".to_owned()));
    comparison.failures = failures;
    Ok(comparison)
}

fn write(comparison: &Comparison, contests: &[Contest], folder: &Path) -> Result<()> {
    let save = |name: &str, text: String| {
        let path = folder.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    save("compare.json", serde_json::to_string_pretty(comparison)? + "\n")?;
    save("compare.md", comparison.to_string())?;
    for contest in contests {
        let route = name_of(contest);
        for work in contest.plan().works {
            let Some((kind, title)) = work.plot else { continue };
            let lines = comparison.rows.iter();
            let lines = lines.filter(|line| line.contest == route && line.ours.name == work.row);
            let title = format!("{title}: {route}, {}", comparison.device);
            if let Some(svg) = plot::draw(&title, work, &Vec::from_iter(lines))? {
                save(&format!("{route}-{kind}.svg"), svg)?;
            }
        }
    }
    Ok(())
}
