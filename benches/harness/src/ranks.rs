//! The flags that the commands of a job share, and running a command on every rank.

use std::io;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use warpwire::{Builder, Communicator, DeviceKind, ErrorKind, Job, MAX_RANKS, Rendezvous};
use warpwire_runtime::layer;

use crate::console::describe;
use crate::setup::{RanksAs, Setup};

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// Ranks, as threads of this process. Under a launcher, the process is one rank of that job
    /// [default: 1 for moe, and else 2]
    #[arg(long, value_name = "R", value_parser = from_one_to(MAX_RANKS))]
    ranks: Option<usize>,
    /// Where kernels run; auto is WARPWIRE_DEVICE, or else a GPU if there is one
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    device: Device,
    /// Treat the ranks as this many hosts, which reach each other through the network
    /// [default: WARPWIRE_HOSTS, or 1]
    #[arg(long, value_name = "N", value_parser = from_one_to(MAX_RANKS))]
    hosts: Option<usize>,
    /// The route between hosts; a named one is used, or the command fails. auto is WARPWIRE_NET, or
    /// else the plugin if there is one, or else the first of fabric, verbs and tcp that works
    #[arg(long, value_enum, default_value_t = Net::Auto)]
    net: Net,
    /// Timed repetitions [default: more on a GPU than on the emulator]
    #[arg(long, value_name = "N", value_parser = from_one_to(1_000_000))]
    pub(crate) iters: Option<usize>,
    /// Print one JSON document
    #[arg(long)]
    pub(crate) json: bool,
    /// Take any route that works, whatever WARPWIRE_NET says
    #[arg(skip)]
    any_route: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Device {
    Auto,
    Cuda,
    Cpu,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Net {
    Auto,
    Tcp,
    Verbs,
    VerbsSoft,
    Gdaki,
    GdakiSoft,
    Fabric,
    Plugin,
}

/// The ranks of a command, before they connect.
pub(crate) struct Ranks<'a> {
    flags: &'a Flags,
    builder: Builder,
    job: Option<Job>,
    pub(crate) count: usize,
}

impl Flags {
    /// There are `default` ranks unless `--ranks` or a launcher says otherwise.
    pub(crate) fn ranks(&self, default: usize) -> Result<Ranks<'_>> {
        let job = Job::from_env()?;
        let count = job.as_ref().map(Job::size).or(self.ranks).unwrap_or(default);
        if let Some(asked) = self.ranks {
            ensure!(asked == count, "--ranks is {asked}, but the launcher started {count} ranks");
        }
        let mut builder = self.builder()?;
        if self.any_route {
            // A rank must still be heard after it has waited out the deadlines of a broken link.
            let timeout = number(&builder, "WARPWIRE_TIMEOUT_MS")?;
            builder = builder.timeout(Duration::from_millis(timeout as u64) * 3);
        }
        Ok(Ranks { flags: self, builder, job, count })
    }

    /// For a command that connects its ranks again by routes of its own choice.
    pub(crate) fn without_network(&self) -> Self {
        Self { hosts: Some(1), net: Net::Auto, any_route: true, ..*self }
    }

    /// Whether they, or a launcher, describe a job.
    pub(crate) fn name_a_job(&self) -> Result<bool> {
        Ok(self.ranks.is_some()
            || self.hosts.is_some()
            || self.net != Net::Auto
            || Job::from_env()?.is_some())
    }

    /// How many hosts `ranks` ranks are treated as.
    pub(crate) fn hosts(&self, ranks: usize) -> Result<usize> {
        let hosts = number(&self.builder()?, "WARPWIRE_HOSTS")?;
        Ok(self.hosts.unwrap_or(hosts.min(ranks)))
    }

    pub(crate) fn builder(&self) -> Result<Builder> {
        let mut builder = self.hosts.into_iter().fold(Communicator::builder(), Builder::hosts);
        if self.net != Net::Auto {
            builder = builder.net(name_of(&self.net).parse()?);
        } else if self.any_route {
            builder = builder.set("WARPWIRE_NET", "auto");
        }
        Ok(match self.device {
            Device::Auto => builder,
            Device::Cuda => builder.device(DeviceKind::Cuda),
            Device::Cpu => builder.device(DeviceKind::Cpu),
        })
    }
}

fn number(builder: &Builder, name: &str) -> Result<usize> {
    let setting = builder.settings().get(name)?;
    setting.error.map_or(Ok(()), Err)?;
    Ok(setting.value.unwrap_or_default().trim().parse()?)
}

impl Ranks<'_> {
    /// Whether rank 0 runs in this process.
    pub(crate) fn include_first(&self) -> bool {
        self.job.as_ref().is_none_or(|job| job.rank() == 0)
    }

    /// Gives up before the work has begun. Other processes of the job are told why, since they
    /// would otherwise wait for this one until their deadline.
    pub(crate) fn withdraw(&self, cause: anyhow::Error) -> anyhow::Error {
        if let Some(Ok(comm)) = self.job.as_ref().map(|job| self.builder.join(job)) {
            comm.abort(&describe(&cause));
        }
        cause
    }

    /// Runs `work` on this process's ranks, once all ranks are known to have the same `command`,
    /// flags and `arguments`. Gives the result of rank 0, if that is one of them.
    pub(crate) fn run<T: Send>(
        &self,
        command: &str,
        arguments: &[(&str, String)],
        work: impl Fn(&Communicator, Setup) -> Result<T> + Sync,
    ) -> Result<Option<T>> {
        let Flags { net, iters, .. } = self.flags;
        let shared = [
            ("the command", command.to_owned()),
            ("--net", name_of(net)),
            ("--iters", iters.map_or("the default".to_owned(), |iters| iters.to_string())),
        ];
        let ranks_as = if self.job.is_some() { RanksAs::Processes } else { RanksAs::Threads };
        let rank = |comm: &Communicator| {
            agree(comm, &shared)?;
            agree(comm, arguments)?;
            let setup = Setup::survey(comm, ranks_as, self.flags.hosts(comm.size())?)?;
            let net = name_of(net);
            ensure!(
                net == "auto" || setup.uses(&net),
                "--net {net} would not be used: all ranks are on one host; add --hosts"
            );
            work(comm, setup)
        };
        // Peers are told an error's plain text, which would leave out its causes.
        let results = self
            .builder
            .run(self.count, |comm| rank(comm).map_err(|error| anyhow!(describe(&error))))?;
        Ok(results.into_iter().next().filter(|_| self.include_first()))
    }
}

/// Collective: fails on all ranks unless they gave the same values.
fn agree(comm: &Communicator, fields: &[(&str, String)]) -> Result<()> {
    let all: Vec<Vec<String>> =
        gather(comm, &fields.iter().map(|field| field.1.clone()).collect())?;
    for (rank, values) in all.iter().enumerate() {
        for (((name, _), first), value) in fields.iter().zip(&all[0]).zip(values) {
            if value != first {
                bail!("ranks disagree on {name}: rank 0 has {first}, and rank {rank} has {value}");
            }
        }
    }
    Ok(())
}

/// Collective: every rank's value, in rank order.
pub(crate) fn gather<T>(comm: &Communicator, mine: &T) -> Result<Vec<T>>
where
    T: Serialize + DeserializeOwned,
{
    let parts = comm.all_gather(&serde_json::to_vec(mine)?)?;
    parts.iter().map(|part| Ok(serde_json::from_slice(part)?)).collect()
}

/// Collective: a new communicator of the ranks of `job`.
pub(crate) fn connect_again(
    job: &Communicator,
    builder: &Builder,
) -> warpwire::Result<Communicator> {
    builder.connect(&mut Through(job))
}

struct Through<'a>(&'a Communicator);

impl Rendezvous for Through<'_> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn secret(&self) -> Option<[u8; 32]> {
        Some(layer::shared_secret(self.0))
    }

    /// The job has a deadline of its own.
    fn all_gather(&mut self, part: &[u8], _: Duration) -> io::Result<Vec<Vec<u8>>> {
        self.0.all_gather(part).map_err(io::Error::other)
    }
}

/// Why something failed on some rank.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) cause: String,
    /// The machine lacks what it needs.
    pub(crate) is_absent: bool,
}

/// Collective: gives `mine` if all ranks have succeeded, and else one failure to all. That is a rank's own if there is one,
/// and not what it has heard of a peer's.
pub(crate) fn all_or_failure<T>(job: &Communicator, mine: Result<T>) -> Result<Result<T, Failure>> {
    let told = mine.as_ref().err().map(|error| {
        let kind = error.downcast_ref().map(warpwire::Error::kind);
        let is_absent = kind == Some(ErrorKind::Unavailable);
        (kind == Some(ErrorKind::PeerFailed), Failure { cause: describe(error), is_absent })
    });
    match gather(job, &told)?.into_iter().flatten().min_by_key(|(is_hearsay, _)| *is_hearsay) {
        Some((_, failure)) => Ok(Err(failure)),
        None => mine.map(Ok),
    }
}

/// Parses a count.
pub fn from_one_to(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}

/// A value as it is written on the command line.
pub(crate) fn name_of(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// Collective: whether any rank has an EFA or Slingshot NIC, or has been given a provider of libfabric.
pub(crate) fn expects_fabric(job: &Communicator, builder: &Builder) -> Result<bool> {
    Ok(gather(job, &crate::fabric_provider(builder)?.is_some())?.contains(&true))
}
