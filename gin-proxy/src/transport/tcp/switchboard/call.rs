//! The handshake of a new connection, without blocking.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};
use std::task::Poll;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};
use warpwire_task::clock::Instant;

use crate::transport::tcp::connect::{GREETING_BYTES, Greeting, PATIENCE, all_failed};

/// What a rank says to a greeting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Answer {
    Welcome,
    /// It is saying goodbye to its peers.
    Leaving,
    /// It has tried to connect to the caller, in vain.
    CutOff,
}

impl Answer {
    fn proof(self, greeting: Greeting, key: &[u8; 32]) -> blake3::Hash {
        greeting.proof(key, ["answer", "leaving", "cut off"][self as usize])
    }

    pub(super) fn give(
        self,
        socket: &TcpStream,
        greeting: Greeting,
        key: &[u8; 32],
    ) -> io::Result<()> {
        send(socket, self.proof(greeting, key).as_bytes())
    }
}

/// A new socket has room for a whole greeting or answer.
fn send(socket: &TcpStream, message: &[u8]) -> io::Result<()> {
    let sent = net::send(socket, message, SendFlags::NOSIGNAL)?;
    if sent == message.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

/// Reads until `heard` has `bytes`, or the stream has ended.
fn hear(socket: &TcpStream, heard: &mut Vec<u8>, bytes: usize) -> Poll<io::Result<()>> {
    match socket.take((bytes - heard.len()) as u64).read_to_end(heard) {
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
        outcome => Poll::Ready(outcome.map(drop)),
    }
}

/// A connection that has been accepted.
pub(super) struct Incoming {
    pub(super) socket: TcpStream,
    pub(super) heard: Vec<u8>,
}

impl Incoming {
    /// Gives its greeting, or `None` if it is not from this job.
    pub(super) fn advance(&mut self, key: &[u8; 32]) -> Poll<Option<Greeting>> {
        hear(&self.socket, &mut self.heard, GREETING_BYTES)
            .map(|_| Greeting::verify(&self.heard, key))
    }
}

/// Tries a peer's addresses in turn.
pub(super) struct Outgoing {
    pub(super) greeting: Greeting,
    /// The one being tried, and those after it.
    addresses: VecDeque<SocketAddr>,
    socket: Option<TcpStream>,
    /// Until the greeting is sent: when to give the address up. A peer that is slow to answer is waited for, as it would be
    /// on an open connection.
    pub(super) due: Option<Instant>,
    timeout: Duration,
    heard: Vec<u8>,
    failures: Vec<(String, io::Error)>,
}

impl Outgoing {
    pub(super) fn new(greeting: Greeting, addresses: &[SocketAddr], timeout: Duration) -> Self {
        let (addresses, heard, failures) =
            (addresses.iter().copied().collect(), Vec::new(), Vec::new());
        Self { greeting, addresses, socket: None, due: None, timeout, heard, failures }
    }

    /// Goes on as far as it can, and has each new socket watched. The error lists what was tried.
    pub(super) fn advance(
        &mut self,
        key: &[u8; 32],
        watch: impl Fn(&TcpStream) -> io::Result<()>,
    ) -> Poll<io::Result<(Answer, TcpStream, SocketAddr)>> {
        while let Some(&address) = self.addresses.front() {
            match self.socket.take().map_or_else(|| self.open(address, &watch), Ok) {
                Err(cause) => self.failures.push((address.to_string(), cause)),
                Ok(socket) => match self.greet(&socket, key) {
                    Poll::Ready(Ok(answer)) => return Poll::Ready(Ok((answer, socket, address))),
                    Poll::Ready(Err(cause)) => self.failures.push((address.to_string(), cause)),
                    Poll::Pending => {
                        self.socket = Some(socket);
                        return Poll::Pending;
                    }
                },
            }
            self.addresses.pop_front();
        }
        Poll::Ready(Err(all_failed(std::mem::take(&mut self.failures))))
    }

    fn open(
        &mut self,
        address: SocketAddr,
        watch: impl Fn(&TcpStream) -> io::Result<()>,
    ) -> io::Result<TcpStream> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = TcpStream::from(net::socket_with(family, SocketType::STREAM, flags, None)?);
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(cause) => return Err(cause.into()),
        }
        self.due =
            Some(Instant::now() + if self.addresses.len() > 1 { PATIENCE } else { self.timeout });
        self.heard.clear();
        watch(&socket).map(|()| socket)
    }

    fn greet(&mut self, socket: &TcpStream, key: &[u8; 32]) -> Poll<io::Result<Answer>> {
        if let Some(due) = self.due {
            match send(socket, &self.greeting.hello(key)) {
                Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => {
                    return Poll::Ready(Err(cause));
                }
                Err(_) if due.remaining().is_zero() => {
                    return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
                }
                Err(_) => return Poll::Pending,
                Ok(()) => self.due = None,
            }
        }
        std::task::ready!(hear(socket, &mut self.heard, blake3::OUT_LEN))?;
        let mut answers = [Answer::Welcome, Answer::Leaving, Answer::CutOff].into_iter();
        let answer = answers.find(|answer| answer.proof(self.greeting, key) == self.heard[..]);
        Poll::Ready(answer.ok_or_else(|| {
            io::Error::other("something answered that is not that rank of this job")
        }))
    }
}
