//! A listener on every rank, so that the survivors can find each other when the bootstrap root is gone.
//!
//! No thread serves a recovery listener. The OS queues connections in its backlog until the rank enters the
//! [membership agreement](super::membership), and refuses them once the rank has died.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use parking_lot::Mutex;

use super::wire::Key;
use super::{Link, Token, job};
use crate::{OrCannot, Result, error};

const PROBE_PATIENCE: Duration = Duration::from_secs(2);

/// This rank's recovery listener, before it knows the others'.
pub struct RecoveryListener {
    listener: TcpListener,
    /// A loopback address in a job of several machines stands for rank 0's machine.
    pub address: SocketAddr,
}

/// This rank's recovery listener, and the addresses of every rank's.
///
/// Communicators that shrink from the one that opened the listeners use the same ones, so ranks can meet even if a
/// shrink has succeeded on only some. A *candidate* is a rank's number in the communicator that opened them, which
/// it keeps through shrinks.
pub struct RecoveryListeners {
    pub(super) listener: TcpListener,
    pub(super) key: Key,
    pub(super) me: usize,
    pub(super) addresses: Vec<SocketAddr>,
    /// Whether a test connection to another machine worked. Behind a firewall every peer would look dead, and each
    /// rank would go on alone.
    pub(super) reachable: Result<()>,
    pub(super) history: Mutex<History>,
}

#[derive(Default)]
pub(super) struct History {
    /// The generation of the last view.
    pub(super) generation: u64,
    /// The candidates that earlier views have left out. They never return.
    pub(super) out: BTreeSet<usize>,
}

impl Link {
    /// Returns the address from which this rank reaches rank 0, and what to bind so that all ranks reach it there.
    pub fn listening_address(&self, one_machine: bool) -> (IpAddr, IpAddr) {
        let own = self.ends.0;
        let hidden = own.ip().is_loopback() && !one_machine;
        (own.ip(), if hidden { job::everywhere(own) } else { own }.ip())
    }

    /// Returns where to dial such an `address` of a rank on another machine. If it is loopback, that is rank 0's.
    pub fn as_seen_from_here(&self, mut address: SocketAddr) -> SocketAddr {
        if address.ip().is_loopback() {
            address.set_ip(self.ends.1.ip());
        }
        address
    }
}

impl RecoveryListener {
    /// Listens on the address from which this rank reaches rank 0.
    pub fn open(link: &Link, one_machine: bool) -> Result<Self> {
        let (own, bound) = link.listening_address(one_machine);
        let listener = listen(bound)?;
        let ready = || {
            listener.set_nonblocking(true)?;
            listener.local_addr()
        };
        let port = ready().cannot("set up the listener for recovery")?.port();
        Ok(Self { listener, address: SocketAddr::new(own, port) })
    }

    /// Adds every rank's address, and tests the connection to one of the `remote` ranks, which are those on other
    /// machines. `nonce` is the same on all ranks.
    pub fn among(
        self,
        link: &Link,
        mut addresses: Vec<SocketAddr>,
        remote: &[usize],
        nonce: Token,
    ) -> RecoveryListeners {
        for &rank in remote {
            addresses[rank] = link.as_seen_from_here(addresses[rank]);
        }
        let probe = |&rank: &usize| {
            let at = addresses[rank];
            TcpStream::connect_timeout(&at, PROBE_PATIENCE).map(drop).map_err(|cause| {
                error!(
                    Unavailable,
                    "cannot shrink: rank {rank} never could be reached at {at}: {cause}"
                )
            })
        };
        let reachable = remote.get(link.rank % remote.len().max(1)).map_or(Ok(()), probe);
        RecoveryListeners {
            listener: self.listener,
            key: Key::new(&link.derive_key(nonce)),
            me: link.rank,
            addresses,
            reachable,
            history: Mutex::default(),
        }
    }
}

impl RecoveryListeners {
    /// Opens a listener for a new bootstrap root, at the IP address of this rank's recovery listener, and returns
    /// it with its port.
    pub fn listen_beside(&self) -> Result<(TcpListener, u16)> {
        let port_of = |listener: &TcpListener| listener.local_addr().cannot("read an address");
        let listener = listen(port_of(&self.listener)?.ip())?;
        let port = port_of(&listener)?.port();
        Ok((listener, port))
    }

    /// Whether the ranks can call each other, as far as this one has tried.
    pub fn are_reachable(&self) -> bool {
        self.reachable.is_ok()
    }

    /// Returns the address of the listener that `candidate` has opened on `port` with `listen_beside`.
    pub fn beside(&self, candidate: usize, port: u16) -> SocketAddr {
        SocketAddr::new(self.addresses[candidate].ip(), port)
    }
}

fn listen(address: IpAddr) -> Result<TcpListener> {
    super::bind((address, 0)).cannot(format_args!("listen at {address}"))
}
