//! Making the connections, and proving that both ends belong to the job.
//!
//! The key is fresh for each communicator, and a greeting names both ends and is accepted once, so a
//! recorded one is of no use. Nothing is encrypted.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Interface;

pub(super) const GREETING_BYTES: usize = 20 + blake3::OUT_LEN;
/// The most connections that may be waiting to send their greeting. Past that, the oldest is dropped.
pub(super) const MOST_STRANGERS: usize = 1024;
/// An address that stays silent this long is passed over, if there are others to try.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

/// Who is connecting to whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Greeting {
    /// The rank that dials.
    pub from: u32,
    /// The rank that listens.
    pub to: u32,
    /// The engine, which is the same on both.
    pub engine: u32,
    /// The substream.
    pub substream: u32,
}

impl Greeting {
    fn fields(self) -> [u8; 20] {
        bytemuck::cast(
            [warpwire_abi::VERSION, self.from, self.to, self.engine, self.substream]
                .map(u32::to_le),
        )
    }

    /// What the rank that dials sends.
    pub(super) fn hello(self, key: &[u8; 32]) -> Vec<u8> {
        [&self.fields()[..], self.proof(key, "dial").as_bytes()].concat()
    }

    pub(super) fn proof(self, key: &[u8; 32], role: &str) -> blake3::Hash {
        blake3::keyed_hash(key, &[role.as_bytes(), &self.fields()].concat())
    }

    /// The greeting in `bytes`, if its version and its proof are right.
    pub(super) fn verify(bytes: &[u8], key: &[u8; 32]) -> Option<Self> {
        let (fields, proof) = bytes.split_first_chunk::<20>()?;
        let [_, from, to, engine, substream] =
            bytemuck::cast::<_, [u32; 5]>(*fields).map(u32::from_le);
        let greeting = Self { from, to, engine, substream };
        (greeting.fields() == *fields && greeting.proof(key, "dial") == *proof).then_some(greeting)
    }
}

/// Connects to the first of `addresses` at which the right rank answers. The error lists what was tried.
pub fn dial(
    addresses: &[SocketAddr],
    greeting: Greeting,
    key: &[u8; 32],
    timeout: Duration,
) -> io::Result<TcpStream> {
    if addresses.is_empty() {
        return Err(io::Error::other("it listens on no address that can be reached from here"));
    }
    let attempt = |address: &SocketAddr, patience: Duration| {
        let mut socket = TcpStream::connect_timeout(address, patience)?;
        socket.set_read_timeout(Some(patience))?;
        socket.write_all(&greeting.hello(key))?;
        let mut proof = [0; blake3::OUT_LEN];
        match socket.read_exact(&mut proof) {
            Ok(()) if greeting.proof(key, "answer") == proof => Ok(socket),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                Err(io::ErrorKind::TimedOut.into())
            }
            _ => Err(io::Error::other("something answered that is not that rank of this job")),
        }
    };
    let patience =
        if addresses.len() == 1 { timeout } else { PATIENCE.min(timeout / addresses.len() as u32) };
    let mut failures = Vec::new();
    for address in addresses {
        match attempt(address, patience) {
            Ok(socket) => return Ok(socket),
            Err(cause) => failures.push((address.to_string(), cause)),
        }
    }
    Err(all_failed(failures))
}

/// Lists what was tried, and keeps the last error as the source.
pub(super) fn all_failed(mut failures: Vec<(String, io::Error)>) -> io::Error {
    let tried = Vec::from_iter(failures.iter().map(|(what, cause)| format!("{what}: {cause}")));
    let last = failures.pop().map_or(io::ErrorKind::NotFound.into(), |(_, cause)| cause);
    warpwire_rdma::explained(format!("tried {}", tried.join("; ")), last)
}

/// A rank's listeners. They are open only during set-up, unless a switchboard takes them.
pub struct Listeners(pub(super) Vec<TcpListener>);

impl Listeners {
    /// Listens on each of `interfaces` that allows it. The error lists what was tried.
    pub fn open(interfaces: &[Interface]) -> io::Result<Self> {
        let (mut listeners, mut failures) = (Vec::new(), Vec::new());
        for Interface { name, address } in interfaces {
            let opened = TcpListener::bind((*address, 0)).and_then(|listener| {
                listener.set_nonblocking(true)?;
                rustix::net::listen(&listener, i32::MAX)?;
                Ok(listener)
            });
            match opened {
                Ok(listener) => listeners.push(listener),
                Err(cause) => failures.push((format!("{name} {address}"), cause)),
            }
        }
        if listeners.is_empty() {
            return Err(all_failed(failures));
        }
        Ok(Self(listeners))
    }

    /// Where they listen, best first.
    pub fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        self.0.iter().map(TcpListener::local_addr).collect()
    }

    /// Accepts each of `expected` once, until all have come or `stop` is set. Junk, silence and wrong
    /// keys are dropped, and hold nothing up.
    pub fn accept(
        &self,
        mut expected: HashSet<Greeting>,
        key: &[u8; 32],
        stop: &AtomicBool,
    ) -> io::Result<Vec<(Greeting, TcpStream)>> {
        let (mut accepted, mut strangers) = (Vec::new(), Vec::<(TcpStream, Vec<u8>)>::new());
        while !expected.is_empty() && !stop.load(Ordering::Relaxed) {
            let listeners = self.0.iter().map(|listener| PollFd::new(listener, PollFlags::IN));
            let mut watched: Vec<_> = listeners
                .chain(strangers.iter().map(|(socket, _)| PollFd::new(socket, PollFlags::IN)))
                .collect();
            rustix::io::retry_on_intr(|| {
                poll(&mut watched, Some(&Timespec { tv_sec: 0, tv_nsec: 20_000_000 }))
            })?;
            for listener in &self.0 {
                match listener.accept() {
                    Ok((socket, _)) => {
                        socket.set_nonblocking(true)?;
                        strangers.push((socket, Vec::new()));
                    }
                    Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => return Err(cause),
                    Err(_) => {}
                }
            }
            strangers.drain(..strangers.len().saturating_sub(MOST_STRANGERS));
            for (mut socket, mut heard) in std::mem::take(&mut strangers) {
                let missing = (GREETING_BYTES - heard.len()) as u64;
                match (&socket).take(missing).read_to_end(&mut heard) {
                    Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                        strangers.push((socket, heard))
                    }
                    _ => match Greeting::verify(&heard, key)
                        .filter(|greeting| expected.remove(greeting))
                    {
                        Some(greeting) => {
                            socket.write_all(greeting.proof(key, "answer").as_bytes())?;
                            accepted.push((greeting, socket));
                        }
                        None => tracing::debug!("dropped a connection that is not from this job"),
                    },
                }
            }
        }
        Ok(accepted)
    }
}
