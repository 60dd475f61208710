//! `warpwire bench soak`: random operations over each route in turn, with every byte checked and an
//! eye on what the process holds.

mod collectives;
mod growth;
mod model;
mod plan;
mod report;
mod routes;
mod steps;
mod streamed;
mod transfers;

use std::ops::AddAssign;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};
use warpwire::{Communicator, Stream};
use warpwire_harness_kernels::script;

use self::growth::Watch;
use self::report::{Report, Run};
use self::routes::Way;
pub(crate) use self::routes::connect;
use crate::console;
use crate::ranks::{Flags, from_one_to, gather};
use crate::setup::Setup;

/// The part of a route's time that is its warm-up.
const WARM_UP: f64 = 0.25;

#[derive(clap::Args)]
#[group(id = "soak")]
#[command(mut_arg("iters", |iters| iters.help("Rounds on each route after one to warm up, in place of --seconds")))]
#[command(mut_arg("ranks", |ranks| ranks.help("Ranks, as threads of this process. Under a launcher, the process is one rank of that job [default: 3]")))]
#[command(mut_arg("net", |net| net.help("The only route to soak. auto is WARPWIRE_NET, or else all that there are")))]
pub(crate) struct Args {
    /// How long to run. The routes share the time, and each takes at least two rounds
    #[arg(long, value_name = "S", default_value_t = 60, value_parser = from_one_to(100_000_000))]
    #[arg(conflicts_with = "iters")]
    seconds: usize,
    /// Chooses the operations [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub(crate) operations: usize,
    /// What the operations were given to move.
    moved_bytes: usize,
    /// What was compared, guards and untouched bytes included.
    pub(crate) checked_bytes: usize,
}

impl AddAssign for Totals {
    fn add_assign(&mut self, more: Self) {
        self.operations += more.operations;
        self.moved_bytes += more.moved_bytes;
        self.checked_bytes += more.checked_bytes;
    }
}

pub(crate) fn main(args: &Args) -> Result<()> {
    let net = args.flags.builder()?.settings().get("WARPWIRE_NET")?.value;
    let arguments = [
        ("--seconds", args.seconds.to_string()),
        ("--seed", args.seed.map_or("none".to_owned(), |seed| seed.to_string())),
        ("--hosts", args.flags.hosts(warpwire::MAX_RANKS)?.to_string()),
        ("--net", net.unwrap_or_default()),
    ];
    growth::keep_no_spare_heap();
    let flags = args.flags.without_network();
    let report = flags.ranks(3)?.run("bench soak", &arguments, |job, mut setup| {
        let seed = job.all_gather(&[args.seed.unwrap_or(fastrand::u32(..).into())])?[0][0];
        let (ways, absent) = routes::find(job, &args.flags)?;
        let each = Duration::from_secs(args.seconds as u64) / ways.len() as u32;
        let soak = Soak { seed, each, rounds: flags.iters, progress: super::progress_bar(job)? };
        let mut runs = Vec::new();
        for way in &ways {
            let comm = way.connect(job)?;
            setup.include(Setup::survey(&comm, setup.ranks_as, way.hosts)?);
            let run = soak.run(&comm, way, &setup);
            let run = run.with_context(|| format!("{} failed, with --seed {seed}", way.name));
            // The job hears first, so that this rank's error is the one that is shown.
            runs.push(or_abort(&comm, or_abort(job, run))?);
            drop(comm);
            job.barrier()?;
        }
        Ok(Report { setup, seed, runs, absent })
    })?;
    report.map_or(Ok(()), |report| console::report(&report, flags.json))
}

struct Soak {
    seed: u64,
    /// The time of each route, unless `rounds` is given.
    each: Duration,
    rounds: Option<usize>,
    progress: ProgressBar,
}

impl Soak {
    /// Collective.
    fn run(&self, comm: &Communicator, way: &Way, setup: &Setup) -> Result<Run> {
        let began = Instant::now();
        let watch = Watch { comm, ranks_per_process: setup.ranks_per_process() };
        if setup.emulated() {
            transfers::crowd(comm)?;
        }
        // Each route gets other operations, and the same ones whichever others run.
        let seed = way.hosts as u64 + way.route as u64 * (1 << 32);
        let mut rank = steps::Rank::new(comm, self.seed ^ fastrand::Rng::with_seed(seed).u64(..))?;
        self.progress.set_length(100);

        let (mut rounds, mut warm) = (0, None);
        let (warm_up_steps, after_warm_up) = loop {
            rank.round()?;
            rounds += 1;
            let done = match self.rounds {
                Some(wanted) => rounds as f64 / (1 + wanted) as f64,
                None => comm.all_gather(&[began.elapsed().div_duration_f64(self.each)])?[0][0],
            };
            self.progress.set_message(format!("{}, step {}", way.name, rank.steps));
            self.progress.set_position((100.0 * done.min(1.0)) as u64);
            match warm {
                None if done >= WARM_UP || self.rounds.is_some() => {
                    warm = Some((rank.steps, watch.look()?));
                }
                Some(warm) if done >= 1.0 => break warm,
                _ => {}
            }
        };
        let (seconds, steps) = (began.elapsed().as_secs_f64(), rank.steps);
        let at_end = watch.check(after_warm_up);
        let at_end =
            at_end.with_context(|| format!("from step {warm_up_steps} to step {steps}"))?;

        let mut totals = Totals::default();
        gather(comm, &rank.totals)?.into_iter().for_each(|one| totals += one);
        let (route, hosts) = (way.name.clone(), way.hosts);
        Ok(Run { route, hosts, seconds, steps, warm_up_steps, totals, after_warm_up, at_end })
    }
}

/// Collective: runs rounds, with no eye on leaks, until another would end after `time`. Gives this rank's totals.
pub(crate) fn exercise(comm: &Communicator, seed: u64, time: Duration) -> Result<Totals> {
    let began = Instant::now();
    let run = || {
        let (mut rank, mut rounds) = (steps::Rank::new(comm, seed)?, 0);
        loop {
            rank.round()?;
            rounds += 1;
            if comm.all_gather(&[u8::from(began.elapsed() / rounds * (rounds + 1) > time)])?[0]
                == [1]
            {
                return Ok(rank.totals);
            }
        }
    };
    or_abort(comm, run())
}

/// Collective: runs what `enqueue` enqueues to its end on all ranks. Ranks that are threads on one GPU
/// can hold each other up if one copies or allocates while the kernels of others wait for it.
fn together(
    comm: &Communicator,
    stream: &Stream,
    enqueue: impl FnOnce() -> warpwire::Result<()>,
) -> Result<()> {
    stream.synchronize()?;
    comm.barrier()?;
    enqueue()?;
    stream.synchronize()?;
    Ok(comm.barrier()?)
}

/// Ends the peers' waits if `outcome` is an error, and tells them why.
fn or_abort<T>(comm: &Communicator, outcome: Result<T>) -> Result<T> {
    outcome.inspect_err(|error| comm.abort(&console::describe(error)))
}

fn compare(what: &str, found: &[u8], due: &[u8]) -> Result<()> {
    if found == due {
        return Ok(());
    }
    let wrong = Vec::from_iter((0..due.len()).filter(|&at| found[at] != due[at]));
    let (at, last) = (wrong[0], wrong[wrong.len() - 1]);
    bail!(
        "mismatch: byte {at} of {what} is {:#04x}, and should be {:#04x}; {} are wrong, up to byte {last}",
        found[at],
        due[at],
        wrong.len()
    )
}
