//! A non-blocking, authenticated connection between two survivors, during membership agreement.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::Serialize;
use serde::de::DeserializeOwned;
use warpwire_task::fork::close_in_children;

use super::wire::{self, Key};

/// Enough for two lists of all ranks.
const MESSAGE_LIMIT: usize = 32 << 10;

pub(super) struct Line {
    socket: TcpStream,
    key: Key,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    /// The peer's candidate number. An accepted connection has none until the peer's greeting comes.
    pub(super) candidate: Option<usize>,
    pub(super) heard: bool,
}

impl Line {
    pub(super) fn accepted(socket: TcpStream, key: Key) -> io::Result<Self> {
        close_in_children(&socket);
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        let (outgoing, incoming) = Default::default();
        Ok(Self { socket, key, outgoing, incoming, candidate: None, heard: false })
    }

    pub(super) fn dial(candidate: usize, address: SocketAddr, key: Key) -> io::Result<Self> {
        Ok(Self { candidate: Some(candidate), ..Self::accepted(start_connecting(address)?, key)? })
    }

    /// Queues `message`, with a MAC that only a holder of the key can make.
    pub(super) fn post(&mut self, message: &impl Serialize) {
        let body = wire::encode(message);
        self.outgoing.extend(wire::frame(&(self.key.seal(&body).as_bytes(), body)));
    }

    /// Whether the socket has taken all that was posted, which it does only once connected.
    pub(super) fn is_sent(&self) -> bool {
        self.outgoing.is_empty()
    }

    pub(super) fn send(&mut self) -> io::Result<()> {
        if !self.is_sent() {
            let count = unless_blocked(self.socket.write(&self.outgoing))?;
            self.outgoing.drain(..count.unwrap_or(0));
        }
        Ok(())
    }

    /// Adds what has come to `messages`. An error ends the connection, but messages can have come before it.
    pub(super) fn receive<T: DeserializeOwned>(&mut self, messages: &mut Vec<T>) -> io::Result<()> {
        let mut bytes = [0; 4096];
        while let Some(count) = unless_blocked(self.socket.read(&mut bytes))? {
            if count == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.incoming.extend_from_slice(&bytes[..count]);
            while let Some((seal, body)) =
                wire::take::<([u8; 32], Vec<u8>)>(&mut self.incoming, MESSAGE_LIMIT)?
            {
                if self.key.seal(&body) != seal {
                    return Err(io::Error::other("it is not of this job"));
                }
                messages.push(wire::decode(&body)?);
            }
        }
        Ok(())
    }
}

/// A socket that does not block, and that may not be connected yet.
pub(super) fn start_connecting(address: SocketAddr) -> io::Result<TcpStream> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    match rustix::net::connect(&socket, &address) {
        Ok(()) | Err(rustix::io::Errno::INPROGRESS) => Ok(socket.into()),
        Err(cause) => Err(cause.into()),
    }
}

fn unless_blocked(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    use io::ErrorKind::{Interrupted, WouldBlock};
    match outcome {
        Err(cause) if matches!(cause.kind(), WouldBlock | Interrupted) => Ok(None),
        other => other.map(Some),
    }
}
