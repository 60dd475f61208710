//! Finding each other by an id that one process makes and hands to all ranks, as NCCL's programs do.
//!
//! That process need not be rank 0, or a rank at all. So it runs a bootstrap root that only introduces the ranks,
//! and they then make their own on rank 0.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::secret::{self, Secret};
use super::wire::{self, Key, Token};
use super::{Link, job, root_server};
use crate::{Result, check_place, error, reword};

/// The address and the nonce of a meeting of ranks, like `ncclUniqueId`. It serves for one communicator.
pub type UniqueId = [u8; 128];

const MAGIC: [u8; 8] = *b"warpwire";
/// As many as fit if they are IPv6.
const MOST_ADDRESSES: usize = 5;
/// The maker of an id is listening already, so this does not depend on how late a rank may be.
const DIALLING: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct Contents {
    magic: [u8; 8],
    nonce: Token,
    port: u16,
    addresses: Vec<IpAddr>,
}

impl Contents {
    /// Others may be able to read the id, as in PyTorch's store, so it admits nobody without the user's secret.
    fn key(&self) -> Result<String> {
        Ok(secret::mix(Secret::of_user()?.text.as_bytes(), &self.nonce))
    }
}

/// Starts to listen for ranks at this machine's `addresses`, the best first, and returns the id that leads there.
pub fn open_meeting(addresses: &[IpAddr]) -> Result<UniqueId> {
    let (listener, port, mut addresses) = job::listen_on(addresses)?;
    addresses.truncate(MOST_ADDRESSES);
    let contents = Contents { magic: MAGIC, nonce: wire::random_token()?, port, addresses };
    root_server::spawn_for_any_size(listener, Key::new(contents.key()?.as_bytes()))?;
    let (mut id, bytes) = ([0; 128], wire::encode(&contents));
    id[..bytes.len()].copy_from_slice(&bytes);
    Ok(id)
}

/// Joins the meeting that `id` leads to. The link's rounds complete when all `size` ranks have come.
pub fn join_meeting(id: &UniqueId, rank: usize, size: usize) -> Result<Link> {
    check_place(rank, size)?;
    let contents = wire::decode(id).ok().filter(|contents: &Contents| contents.magic == MAGIC);
    let contents = contents.ok_or_else(|| {
        error!(
            Invalid,
            "the unique id was not made by warpwire; every process of a job must run on it"
        )
    })?;
    let places = contents.addresses.iter().map(|&address| SocketAddr::new(address, contents.port));
    Link::join_now(&Vec::from_iter(places), (rank, size), contents.key()?.as_bytes(), DIALLING)
        .map_err(|cause| {
            reword(cause, |cause| {
                let cause = cause.replace("rank 0", "the maker of the unique id");
                format!("{cause} (an id serves for one communicator)")
            })
        })
}

impl Link {
    /// On rank 0 of a meeting: opens the listener of the ranks' own bootstrap root, and returns it with the address
    /// that the others pass to [`locate_root`](Self::locate_root).
    pub fn open_root(&self, one_machine: bool) -> Result<(TcpListener, SocketAddr)> {
        let own = SocketAddr::new(
            if one_machine { Ipv4Addr::LOCALHOST.into() } else { self.ends.0.ip() },
            0,
        );
        let hidden = own.ip().is_loopback() && !one_machine;
        let (listener, port) = job::listen(if hidden { job::everywhere(own) } else { own })?;
        Ok((listener, SocketAddr::new(own.ip(), port)))
    }

    /// Among several machines, a loopback address stands for the machine that holds the meeting.
    pub fn locate_root(&self, given: SocketAddr, one_machine: bool) -> SocketAddr {
        let hidden = given.ip().is_loopback() && !one_machine;
        if hidden { SocketAddr::new(self.ends.1.ip(), given.port()) } else { given }
    }
}
