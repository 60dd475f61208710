//! A connection between two ranks at a membership agreement. It never blocks.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::Serialize;
use serde::de::DeserializeOwned;
use warpwire_task::fork::close_in_children;

use super::wire::{self, Key};

/// Enough for two lists of all ranks.
const FD_MESSAGE_LIMIT: usize = 32 << 10;

pub(super) struct Line {
    socket: TcpStream,
    key: Key,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    /// The candidate that was dialled, or that has spoken.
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

    /// Queues `fd_message`, under a seal that takes the key.
    pub(super) fn post(&mut self, fd_message: &impl Serialize) {
        let body = wire::encode(fd_message);
        self.outgoing.extend(wire::frame(&(self.key.seal(&body).as_bytes(), body)));
    }

    /// Whether the system has taken all that was posted, which it does only once connected.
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

    /// Adds what has come to `fd_messages`. An error ends the line; messages can have come before it.
    pub(super) fn receive<T: DeserializeOwned>(
        &mut self,
        fd_messages: &mut Vec<T>,
    ) -> io::Result<()> {
        let mut bytes = [0; 4096];
        while let Some(count) = unless_blocked(self.socket.read(&mut bytes))? {
            if count == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.incoming.extend_from_slice(&bytes[..count]);
            while let Some((seal, body)) =
                wire::take::<([u8; 32], Vec<u8>)>(&mut self.incoming, FD_MESSAGE_LIMIT)?
            {
                if self.key.seal(&body) != seal {
                    return Err(io::Error::other("it is not of this job"));
                }
                fd_messages.push(wire::decode(&body)?);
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
