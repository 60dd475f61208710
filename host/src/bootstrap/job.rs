//! A process's place in a job that a launcher started.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::time::Duration;

use super::Link;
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

    /// The job in `WARPWIRE_RANK`, `WARPWIRE_WORLD_SIZE`, `WARPWIRE_ROOT` and `WARPWIRE_JOB_KEY`,
    /// or `None` if this process was not started as a rank.
    pub fn from_env() -> Result<Option<Self>> {
        fn required<T: std::str::FromStr<Err: std::fmt::Display>>(name: &str) -> Result<T> {
            settings::read(name)?
                .ok_or_else(|| error!(Invalid, "this process is a rank, but {name} is not set"))
        }
        let (rank, size) = ("WARPWIRE_RANK", "WARPWIRE_WORLD_SIZE");
        if settings::read::<usize>(rank)?.is_none() && settings::read::<usize>(size)?.is_none() {
            return Ok(None);
        }
        let (rank, size) = (required(rank)?, required(size)?);
        Ok(Some(Self {
            rank,
            size,
            root: required("WARPWIRE_ROOT")?,
            key: required("WARPWIRE_JOB_KEY")?,
        }))
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Ranks in the job.
    pub fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn connect(&self, timeout: Duration) -> Result<Link> {
        let Self { rank, size, root, key } = self;
        check_place(*rank, *size)?;
        ensure!(!key.is_empty(), "the job key is empty");
        let addresses = resolve(root)?;
        if *rank != 0 {
            return Link::join(&addresses, (*rank, *size), key.as_bytes(), timeout);
        }
        // A host's own name often resolves to loopback there, which other hosts could not reach.
        let exact = root.parse::<SocketAddr>().is_ok() || root.starts_with("localhost:");
        let places: Vec<_> =
            addresses.iter().map(|&at| if exact { at } else { everywhere(at) }).collect();
        let listener = TcpListener::bind(&places[..]).cannot(format_args!("listen at {root}"))?;
        Link::host(listener, *size, key.as_bytes(), timeout)
    }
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

fn everywhere(address: SocketAddr) -> SocketAddr {
    let any = if address.is_ipv4() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED)
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    SocketAddr::new(any, address.port())
}
