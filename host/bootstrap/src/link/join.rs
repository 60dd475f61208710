//! Making a link: reaching the bootstrap root, and proving that both ends belong to the job.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use warpwire_task::clock::Instant;

use super::news::Shared;
use super::{Lease, Link};
use crate::wire::{self, FromRoot, Key, ToRoot};
use crate::{OrCannot, Result, error, limits, root_server, secret};

impl Link {
    /// Starts the bootstrap root, and joins it as rank 0.
    pub fn host(listener: TcpListener, size: usize, key: &[u8], timeout: Duration) -> Result<Self> {
        limits::make_room(size, format_args!("rank 0's links to {size} ranks"))
            .inspect_err(|cause| root_server::turn_away(&listener, size, Key::new(key), cause))?;
        let address = listener.local_addr().cannot("read the listener's address")?;
        // Connected first, so that the bootstrap root never waits for a rank 0 that could not come.
        let socket = TcpStream::connect(address).cannot(format_args!("connect to {address}"))?;
        root_server::spawn(listener, size, Key::new(key))?;
        Self::greet(socket, (0, size), key, timeout)
    }

    /// Joins the bootstrap root at one of `root`'s addresses, which may not be listening yet.
    pub(crate) fn join(
        root: &[SocketAddr],
        place: (usize, usize),
        key: &[u8],
        timeout: Duration,
    ) -> Result<Self> {
        limits::make_room(1, "the link to rank 0")?;
        let started = Instant::now();
        loop {
            let mut failures = Vec::new();
            if let Some(socket) = dial(root, timeout, &mut failures) {
                return Self::greet(socket, place, key, timeout);
            }
            if started.elapsed() >= timeout {
                let (rank, failures) = (place.0, failures.join("; "));
                return Err(error!(
                    Timeout,
                    "rank {rank} could not reach rank 0 in {timeout:?} ({failures})"
                ));
            }
            std::thread::sleep(
                (started.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(200)),
            );
        }
    }

    /// Joins a bootstrap root that is known to have been listening, so that a refused connection is not retried.
    pub fn join_now(
        root: &[SocketAddr],
        place: (usize, usize),
        key: &[u8],
        timeout: Duration,
    ) -> Result<Self> {
        let mut failures = Vec::new();
        match dial(root, timeout, &mut failures) {
            Some(socket) => Self::greet(socket, place, key, timeout),
            None => Err(failures.join("; ")).cannot("reach rank 0, which may have ended"),
        }
    }

    fn greet(
        socket: TcpStream,
        (rank, size): (usize, usize),
        key: &[u8],
        timeout: Duration,
    ) -> Result<Self> {
        let key = Key::new(key);
        let root = socket.peer_addr().cannot("read rank 0's address")?;
        let ends = (socket.local_addr().cannot("read this rank's address")?, root);
        match handshake(&socket, (rank, size), key, timeout) {
            Ok(true) => {}
            Ok(false) => {
                return Err(error!(
                    Mismatch,
                    "rank {rank} and rank 0 at {root} have different job keys; {}. If another job \
                     listens there, set WARPWIRE_ROOT to a free port",
                    secret::REMEDY
                ));
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                return Err(error!(
                    Timeout,
                    "rank 0 at {root} did not answer rank {rank} in {timeout:?}"
                ));
            }
            Err(cause) => return Err(cause).cannot(format_args!("greet rank 0 at {root}")),
        }

        let shared = Shared::new(rank);
        shared.connect(socket)?;
        Ok(Self { rank, size, ends, key, lease: Arc::new(Lease(shared.clone())), shared })
    }
}

/// Runs the nonce handshake with the bootstrap root, and says whether both ends have the key.
pub(super) fn handshake(
    socket: &TcpStream,
    (rank, size): (usize, usize),
    key: Key,
    timeout: Duration,
) -> io::Result<bool> {
    let nonce = wire::random_token().map_err(io::Error::other)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))?;
    let FromRoot::Challenge { nonce: challenge } = wire::receive(socket, wire::HANDSHAKE_LIMIT)?
    else {
        return Err(io::Error::other("it does not speak warpwire's protocol"));
    };
    let (version, proof) = (warpwire_abi::VERSION, key.proof("member", challenge, nonce).into());
    wire::send(socket, &ToRoot::Hello { version, rank, size, nonce, proof })?;
    let answer = wire::receive(socket, wire::HANDSHAKE_LIMIT)?;
    socket.set_read_timeout(None)?;
    Ok(
        matches!(answer, FromRoot::Welcome { proof } if key.proof("root", challenge, nonce) == proof),
    )
}

fn dial(root: &[SocketAddr], timeout: Duration, failures: &mut Vec<String>) -> Option<TcpStream> {
    for address in root {
        let connected = TcpStream::connect_timeout(address, timeout / root.len() as u32);
        // While nobody listens on a local port, TCP can connect a socket to itself.
        match connected.and_then(|socket| Ok((socket.local_addr()?, socket))) {
            Ok((local, _)) if local == *address => {}
            Ok((_, socket)) => return Some(socket),
            Err(cause) => failures.push(format!("{address}: {cause}")),
        }
    }
    None
}
