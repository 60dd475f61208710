//! `warpwire bench`: the costs of the device API. Every benchmark checks the bytes that it moved.

mod bandwidth;
mod barrier;
mod collectives;
mod compare;
mod discard;
mod floors;
pub mod latency;
mod network;
mod placements;
mod posts;
mod report;
mod ring;
pub(crate) mod soak;
pub mod tune;

use anyhow::{Result, bail};
use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use warpwire::{Collectives, CollectivesBuilder, Communicator, Pod, Route, Stream};

use self::report::{Report, Row};
use crate::ranks::{Flags, from_one_to, name_of};
use crate::setup::Setup;
use crate::{console, timing};

/// The arguments of `warpwire bench`.
#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    job: Option<Job>,
    /// What to measure [default: all]
    #[arg(value_enum)]
    benchmarks: Vec<Benchmark>,
    /// The most SMs that a collective uses [default: the library's]
    #[arg(long, value_name = "N", value_parser = from_one_to(1024))]
    sms: Option<usize>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Subcommand)]
enum Job {
    /// Run warpwire, NVSHMEM, NCCL and the hardware's floors side by side on one GPU, and write a
    /// table and plots
    Compare(compare::Args),
    /// Mix random operations over every route, check every byte, and fail if anything grows
    Soak(soak::Args),
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// The round trip of a put with a signal, between rank 0 and the last rank
    Latency,
    /// Block puts from rank 0 to the last rank, beside a plain copy on rank 0's device; across a
    /// network, up to the receiver's answer
    Bandwidth,
    /// A barrier among all ranks
    Barrier,
    /// What a put with a signal costs the kernel that posts it; only across a network
    Posts,
    /// The ring from a kernel to the proxy, with a transport that sends nothing
    Ring,
    /// All-reduce and all-to-all among all ranks, on windows and on ordinary buffers; on hosts of
    /// several ranks, beside the flat all-reduce
    Collectives,
    /// All-reduce by each algorithm, around the sizes at which the best one changes
    Algorithms,
    /// What the hardware takes without the library: a flag between kernels; across a network, a
    /// socket on loopback and a copy to host memory
    Floors,
}

/// Runs `warpwire bench`: the chosen benchmarks, the comparison or the soak, and prints the report.
pub fn main(args: &Args) -> Result<()> {
    match &args.job {
        Some(Job::Compare(args)) => return compare::main(args),
        Some(Job::Soak(args)) => return soak::main(args),
        None => {}
    }
    let wanted = |one: &&Benchmark| args.benchmarks.is_empty() || args.benchmarks.contains(one);
    let chosen: Vec<_> = Benchmark::value_variants().iter().filter(wanted).collect();
    let names: Vec<_> = chosen.iter().copied().map(name_of).collect();

    let builder = args.sms.into_iter().fold(Collectives::builder(), CollectivesBuilder::sms);
    let ranks = args.flags.ranks(2)?;
    let report = ranks.run("bench", &[("the benchmarks", names.join(" "))], |comm, setup| {
        let iters = args.flags.iters.unwrap_or(if setup.is_fast() { 21 } else { 3 });
        comm.load_kernels(&["warpwire_harness_kernels::bench", "warpwire_harness_kernels::posts"])?;
        let progress = progress_bar(comm)?;
        let bench = Bench { comm, setup: &setup, stream: comm.stream()?, iters, progress };
        let mut rows = Vec::new();
        for benchmark in &chosen {
            rows.extend(match benchmark {
                Benchmark::Latency => latency::run(&bench)?,
                Benchmark::Bandwidth if over_network(comm)? => network::run(&bench)?,
                Benchmark::Bandwidth => bandwidth::run(&bench)?,
                Benchmark::Barrier => barrier::run(&bench)?,
                Benchmark::Posts if over_network(comm)? => posts::run(&bench)?,
                Benchmark::Posts if args.benchmarks.is_empty() => continue,
                Benchmark::Posts => bail!("`posts` needs a network route; add --hosts 2"),
                Benchmark::Ring => ring::run(&bench)?,
                Benchmark::Collectives => collectives::run(&bench, builder)?,
                Benchmark::Algorithms => collectives::algorithms(&bench, builder)?,
                Benchmark::Floors if over_network(comm)? => floors::network(&bench)?,
                Benchmark::Floors => floors::direct(&bench)?,
            });
        }
        Ok(Report { setup, iters, rows })
    })?;
    report.map_or(Ok(()), |report| console::report(&report, args.flags.json))
}

/// Collective: whether rank 0 reaches another, last rank through the proxy.
fn over_network(comm: &Communicator) -> Result<bool> {
    let far = comm.size() > 1 && comm.route(comm.size() - 1) != Some(Route::Direct);
    Ok(comm.all_gather(&[u8::from(far)])?[0] == [1])
}

/// What the benchmarks of one rank share.
struct Bench<'a> {
    comm: &'a Communicator,
    setup: &'a Setup,
    stream: Stream,
    iters: usize,
    progress: ProgressBar,
}

impl Bench<'_> {
    /// Collective: the median of this rank's samples, in seconds.
    fn median(
        &self,
        label: String,
        mut sample: impl FnMut() -> Result<std::time::Duration>,
    ) -> Result<f64> {
        self.progress.reset();
        self.progress.set_length(self.iters as u64 + 1);
        self.progress.set_message(label);
        timing::median(self.iters, || {
            // Ranks with nothing to do then wait for one sample at a time, well within the deadline.
            self.comm.barrier()?;
            sample().inspect(|_| self.progress.inc(1))
        })
    }

    /// The rounds in one launch of a kernel that times its own loop.
    fn rounds(&self) -> u64 {
        if self.setup.is_fast() { 1000 } else { 20 }
    }
}

/// Only rank 0 draws it, and only on a terminal.
fn progress_bar(comm: &Communicator) -> Result<ProgressBar> {
    let bar = if comm.rank() == 0 { ProgressBar::no_length() } else { ProgressBar::hidden() };
    let style = ProgressStyle::with_template("{msg:28} {bar:30} {pos}/{len}")?;
    Ok(bar.with_style(style).with_finish(ProgressFinish::AndClear))
}

/// Returns `len` random elements, which are the same on every rank that gives the same `seed`.
fn random<T: Pod>(len: usize, seed: u64) -> Vec<T> {
    let mut data = bytemuck::zeroed_vec(len);
    fastrand::Rng::with_seed(seed).fill(bytemuck::cast_slice_mut(&mut data));
    data
}

fn compare<T: PartialEq>(what: &str, found: &[T], sent: &[T]) -> Result<()> {
    if found != sent {
        let at = found.iter().zip(sent).take_while(|(found, sent)| found == sent).count();
        bail!("mismatch: {what} differs from what was sent, first at {at} of {}", sent.len());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_byte_is_found() {
        let sent = random::<u8>(100, 1);
        let mut found = random::<u8>(100, 1);
        compare("it", &found, &sent).unwrap();
        found[99] ^= 1;
        assert!(compare("it", &found, &sent).unwrap_err().to_string().contains("at 99 of 100"));
        assert!(compare("it", &random::<u8>(100, 2), &sent).is_err());
    }
}
