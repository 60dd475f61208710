//! A process's place in a job that a launcher started.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::time::Duration;

use super::{Link, launchers};
use crate::communicator::check_place;
use crate::error::{Context, ensure, error};
use crate::{Result, settings};

/// One rank's place in a job: enough to find the others over TCP.
#[derive(Clone)]
pub struct Job {
    rank: usize,
    size: usize,
    root: String,
    key: String,
}

impl Job {
    /// Rank `rank` of `size`. Rank 0 listens at `root`, a `host:port`: on that address alone if it
    /// is numeric or `localhost`, and else on all of its own. Only ranks that have `key` can join.
    pub fn new(rank: usize, size: usize, root: impl Into<String>, key: impl Into<String>) -> Self {
        Self { rank, size, root: root.into(), key: key.into() }
    }

    /// The job that started this process, or `None` if it was not started as a rank.
    ///
    /// `WARPWIRE_RANK`, `WARPWIRE_WORLD_SIZE`, `WARPWIRE_ROOT` and `WARPWIRE_JOB_KEY` are the
    /// arguments of [`new`](Self::new). Each that is not set comes from the first of these launchers
    /// that is found, so torchrun or mpirun may run inside a Slurm step:
    ///
    /// | Launcher | Rank and size | Rank 0's host, if the job has several |
    /// |---|---|---|
    /// | torchrun | `RANK`, `WORLD_SIZE` | `MASTER_ADDR` |
    /// | Open MPI | `OMPI_COMM_WORLD_RANK`, `OMPI_COMM_WORLD_SIZE` | Set `WARPWIRE_ROOT` |
    /// | MPICH (Hydra) | `PMI_RANK`, `PMI_SIZE` | Set `WARPWIRE_ROOT` |
    /// | srun | `SLURM_PROCID`, `SLURM_STEP_NUM_TASKS` | The first of `SLURM_STEP_NODELIST` |
    ///
    /// A job on one host listens on loopback alone. The port, from 20000 to 28999, follows from the
    /// job's ids; set `WARPWIRE_ROOT` if it is taken.
    ///
    /// Only Open MPI before version 5 gives its jobs a secret. Under the others the key follows
    /// from the ids too. It then keeps jobs apart, but **whoever can reach the port and guess the ids
    /// can join**, and read and write the job's windows. Set `WARPWIRE_JOB_KEY` wherever the network
    /// or the host's other users are not trusted. Rank 0 logs a warning if such a job spans hosts.
    pub fn from_env() -> Result<Option<Self>> {
        let Some(found) = launchers::find_here()? else { return Ok(None) };
        if found.exposed && found.rank == 0 {
            tracing::warn!(
                "this job spans hosts, and its key follows from ids that others can guess; \
                 set WARPWIRE_JOB_KEY to the same secret on every rank"
            );
        }
        Ok(Some(Self::new(found.rank, found.size, found.root, found.key)))
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Ranks in the job.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The environment that gives another process this place. It holds the key.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        vec![
            (settings::RANK.0.name, self.rank.to_string()),
            (settings::WORLD_SIZE.0.name, self.size.to_string()),
            (settings::ROOT.0.name, self.root.clone()),
            (settings::JOB_KEY.0.name, self.key.clone()),
        ]
    }

    pub(crate) fn connect(&self, timeout: Duration) -> Result<Link> {
        let key = self.key.as_bytes();
        match self.open()? {
            (_, Some(listener)) => Link::host(listener, self.size, key, timeout),
            (addresses, None) => Link::join(&addresses, (self.rank, self.size), key, timeout),
        }
    }

    /// Rank 0's addresses, and on rank 0 its listener.
    pub(crate) fn open(&self) -> Result<(Vec<SocketAddr>, Option<TcpListener>)> {
        let Self { rank, size, root, key } = self;
        check_place(*rank, *size)?;
        ensure!(!key.is_empty(), "the job key is empty");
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
}

/// The job's settings by name, if this process is a rank.
pub(crate) fn launcher_settings() -> impl Iterator<Item = (&'static str, String)> {
    let found = launchers::find_here().into_iter().flatten();
    found.flat_map(|found| Job::new(found.rank, found.size, found.root, found.key).variables())
}

/// Leaves the key out.
impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of {} at {}", self.rank, self.size, self.root)
    }
}

pub(super) fn resolve(root: &str) -> Result<Vec<SocketAddr>> {
    let found = root.to_socket_addrs();
    Ok(found
        .map_err(|cause| error!(Invalid, "rank 0's address `{root}` is no host:port: {cause}"))?
        .collect())
}

pub(super) fn everywhere(address: SocketAddr) -> SocketAddr {
    let any = if address.is_ipv4() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED)
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    SocketAddr::new(any, address.port())
}
