//! A process's place in a job that a launcher started.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::time::Duration;

use super::secret::{self, Secret};
use super::{Link, launchers};
use crate::{OrCannot, Result, check_place, error, variables};

/// Describes one rank's place in a job: enough to find the others over TCP. It stands for the `ncclUniqueId`, rank
/// and size that `ncclCommInitRank` takes.
#[derive(Clone)]
pub struct Job {
    rank: usize,
    size: usize,
    root: String,
    /// Empty for the user's secret.
    key: String,
    /// What tells the job from others that have the same secret, if a launcher says.
    identity: String,
}

impl Job {
    /// Describes rank `rank` of a job of `size` ranks. Nothing is checked until the rank connects.
    ///
    /// Rank 0 listens at `root`, a `host:port`, much as with `NCCL_COMM_ID`: on that address alone if it is numeric
    /// or `localhost`, and otherwise on all of its addresses. Only ranks that have `key` can join.
    ///
    /// An empty `key` stands for the user's secret: `WARPWIRE_JOB_KEY` if it is set, and else the
    /// file `~/.warpwire/key`, which is made on first use. Any other should be long and random.
    pub fn new(rank: usize, size: usize, root: impl Into<String>, key: impl Into<String>) -> Self {
        Self { rank, size, root: root.into(), key: key.into(), identity: String::new() }
    }

    /// Reads the job from the launcher's variables, or returns `None` if this process was not started as a rank.
    /// NCCL has no equivalent; it is like torch's `env://`.
    ///
    /// `WARPWIRE_RANK`, `WARPWIRE_WORLD_SIZE`, `WARPWIRE_ROOT` and `WARPWIRE_JOB_KEY` are the
    /// arguments of [`new`](Self::new). Each that is not set comes from the first of these launchers
    /// that is found, so torchrun or mpirun may run inside a Slurm step:
    ///
    /// | Launcher | Rank and size | Rank 0's host, if the job has several |
    /// |---|---|---|
    /// | torchrun, or any that serves torch's `env://` | `RANK`, `WORLD_SIZE` | `MASTER_ADDR` |
    /// | Open MPI | `OMPI_COMM_WORLD_RANK`, `OMPI_COMM_WORLD_SIZE` | Set `WARPWIRE_ROOT` |
    /// | MPICH (Hydra) | `PMI_RANK`, `PMI_SIZE` | Set `WARPWIRE_ROOT` |
    /// | srun | `SLURM_PROCID`, `SLURM_STEP_NUM_TASKS` | The first of `SLURM_STEP_NODELIST` |
    ///
    /// A job on one host listens on loopback alone. The port, from 20000 to 28999, follows from the
    /// job's ids; set `WARPWIRE_ROOT` if it is taken.
    ///
    /// The key comes from those ids and the user's secret, as in [`new`](Self::new). Hosts that share no
    /// home need `WARPWIRE_JOB_KEY`, except under Open MPI 4, which gives each job a secret.
    ///
    /// # Errors
    /// `Invalid` if a variable that is needed is malformed or out of range, or if the variables show that this
    /// process is one of several, but not how to find the others.
    pub fn from_env() -> Result<Option<Self>> {
        let found = launchers::find_here()?;
        if found.is_none() {
            launchers::warn_of_unused_tasks();
        }
        Ok(found.map(|launchers::Found { rank, size, root, key, identity }| Self {
            rank,
            size,
            root,
            key,
            identity,
        }))
    }

    /// Returns this process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Returns the number of ranks in the job.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns the `host:port` at which rank 0 listens.
    pub fn root(&self) -> &str {
        &self.root
    }

    /// Returns the environment variables that give another process this rank. They include the key, which is empty
    /// if the user's secret cannot be read.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let key = (variables::JOB_KEY, key_of(self).unwrap_or_default());
        place_variables(self.rank, self.size, &self.root).into_iter().chain([key]).collect()
    }
}

/// Joins the other ranks of `job`.
pub fn connect(job: &Job, timeout: Duration) -> Result<Link> {
    check_place(job.rank, job.size)?;
    let key = if job.size == 1 { Secret::of_process()?.text } else { key_of(job)? };
    let key = key.as_bytes();
    match open_root(job)? {
        (_, Some(listener)) => Link::host(listener, job.size, key, timeout),
        (addresses, None) => Link::join(&addresses, (job.rank, job.size), key, timeout),
    }
}

/// Returns the key that the ranks prove to each other: the job's secret, mixed with its identity if it has one. So
/// a `Job::new` that is given this key can join the same job.
pub fn key_of(job: &Job) -> Result<String> {
    let secret = if job.key.is_empty() { Secret::of_user()?.text } else { job.key.clone() };
    Ok(match job.identity.as_bytes() {
        [] => secret,
        identity => secret::mix(secret.as_bytes(), identity),
    })
}

/// Resolves rank 0's addresses and, on rank 0, opens the listener there.
pub fn open_root(job: &Job) -> Result<(Vec<SocketAddr>, Option<TcpListener>)> {
    let Job { rank, size, root, .. } = job;
    check_place(*rank, *size)?;
    let addresses = resolve(root)?;
    if *rank != 0 {
        return Ok((addresses, None));
    }
    // A host's own name often resolves to loopback there, which other hosts could not reach.
    let exact = root.parse::<SocketAddr>().is_ok() || root.starts_with("localhost:");
    let places: Vec<_> =
        addresses.iter().map(|&at| if exact { at } else { everywhere(at) }).collect();
    let listener = super::bind(&places[..]).cannot(format_args!("listen at {root}"))?;
    Ok((addresses, Some(listener)))
}

/// The job's settings by name, if this process is a rank.
pub fn launcher_settings() -> impl Iterator<Item = (&'static str, String)> {
    let found = launchers::find_here().into_iter().flatten();
    found.flat_map(|found| {
        let key = (!found.key.is_empty()).then_some((variables::JOB_KEY, found.key));
        place_variables(found.rank, found.size, &found.root).into_iter().chain(key)
    })
}

fn place_variables(rank: usize, size: usize, root: &str) -> [(&'static str, String); 3] {
    [
        ("WARPWIRE_RANK", rank.to_string()),
        ("WARPWIRE_WORLD_SIZE", size.to_string()),
        ("WARPWIRE_ROOT", root.to_owned()),
    ]
}

/// Leaves the key out.
impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of {} at {}", self.rank, self.size, self.root)
    }
}

fn resolve(root: &str) -> Result<Vec<SocketAddr>> {
    let found = root.to_socket_addrs();
    Ok(found
        .map_err(|cause| error!(Invalid, source: cause, "rank 0's address `{root}` is no host:port: {cause}"))?
        .collect())
}

/// Listens for ranks on the first of this machine's `addresses`, and on the others of its family. Returns the listener, its
/// port, and those addresses.
pub(super) fn listen_on(addresses: &[IpAddr]) -> Result<(TcpListener, u16, Vec<IpAddr>)> {
    let best = SocketAddr::new(addresses.first().copied().unwrap_or(Ipv4Addr::LOCALHOST.into()), 0);
    let alike = Vec::from_iter(
        addresses.iter().copied().filter(|address| address.is_ipv4() == best.is_ipv4()),
    );
    let (listener, port) = listen(if alike.len() > 1 { everywhere(best) } else { best })?;
    Ok((listener, port, alike))
}

pub(super) fn listen(place: SocketAddr) -> Result<(TcpListener, u16)> {
    let listener = super::bind(place).cannot(format_args!("listen at {}", place.ip()))?;
    let port = listener.local_addr().cannot("read the listener's address")?.port();
    Ok((listener, port))
}

pub(super) fn everywhere(address: SocketAddr) -> SocketAddr {
    let any = if address.is_ipv4() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED)
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    SocketAddr::new(any, address.port())
}
