//! A socket to each peer, for what cannot go over a queue pair: recovery, goodbyes, and the news
//! that a process has died, which its NIC would not give.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::{SendFlags, send};

use super::queue::End;

const MESSAGE_BYTES: usize = 20;

/// A step in the recovery of a queue pair. Each end takes them in this order, and the last two as often as it must.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// My end has stopped.
    Halted,
    /// It expected this PSN next, if its NIC can tell. It will start again from `first`.
    Settled { expected: Option<u32>, first: u32 },
    /// Its port is down, so another queue pair takes its place.
    Moved(End),
    /// It is connected again, to this end of yours.
    Ready(End),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Message {
    Recovery {
        devcomm: u32,
        queue: u32,
        step: Step,
    },
    /// A request of mine has failed for good, with this completion status.
    GaveUp(u32),
    /// All my work is complete, and I am leaving.
    Goodbye,
}

impl Message {
    fn encode(self) -> [u8; MESSAGE_BYTES] {
        let words = match self {
            Self::Recovery { devcomm, queue, step } => match step {
                Step::Halted => [1, devcomm, queue, 0, 0],
                Step::Settled { expected, first } => {
                    [2, devcomm, queue, expected.unwrap_or(u32::MAX), first]
                }
                Step::Ready(End { port, number }) => [3, devcomm, queue, port.into(), number],
                Step::Moved(End { port, number }) => [6, devcomm, queue, port.into(), number],
            },
            Self::GaveUp(status) => [4, status, 0, 0, 0],
            Self::Goodbye => [5, 0, 0, 0, 0],
        };
        bytemuck::cast(words.map(u32::to_le))
    }

    fn decode(bytes: [u8; MESSAGE_BYTES]) -> io::Result<Self> {
        let [kind, devcomm, queue, expected, first] =
            bytemuck::cast::<_, [u32; 5]>(bytes).map(u32::from_le);
        let recovery = |step| Self::Recovery { devcomm, queue, step };
        let end = End { port: expected as u8, number: first };
        Ok(match kind {
            1 => recovery(Step::Halted),
            2 => recovery(Step::Settled {
                expected: (expected != u32::MAX).then_some(expected),
                first,
            }),
            3 => recovery(Step::Ready(end)),
            4 => Self::GaveUp(devcomm),
            5 => Self::Goodbye,
            6 => recovery(Step::Moved(end)),
            _ => return Err(io::Error::other(format!("it sent a message of unknown kind {kind}"))),
        })
    }
}

struct Line {
    socket: TcpStream,
    unread: Vec<u8>,
    unsent: Vec<u8>,
}

pub(super) struct Control {
    me: u32,
    lines: HashMap<u32, Line>,
    epoll: OwnedFd,
    /// What this rank has told itself.
    own: Vec<Message>,
}

impl Control {
    pub(super) fn new(me: u32, sockets: Vec<(u32, TcpStream)>) -> io::Result<Self> {
        let (epoll, mut lines) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, HashMap::new());
        for (peer, socket) in sockets.into_iter().filter(|(peer, _)| *peer != me) {
            socket.set_nonblocking(true)?;
            socket.set_nodelay(true)?;
            let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
            epoll::add(&epoll, &socket, EventData::new_u64(peer.into()), flags)?;
            lines.insert(peer, Line { socket, unread: Vec::new(), unsent: Vec::new() });
        }
        Ok(Self { me, lines, epoll, own: Vec::new() })
    }

    pub(super) fn send(&mut self, peer: u32, message: Message) {
        if peer == self.me {
            self.own.push(message);
        } else if let Some(line) = self.lines.get_mut(&peer) {
            line.unsent.extend(message.encode());
            line.flush();
        }
    }

    /// What has come. An error ends a peer's messages.
    pub(super) fn receive(&mut self) -> Vec<(u32, io::Result<Message>)> {
        let mut heard: Vec<_> = self.own.drain(..).map(|message| (self.me, Ok(message))).collect();
        let mut events = [MaybeUninit::uninit(); 64];
        let events = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()));
        for event in events.map(|(events, _)| events).unwrap_or_default() {
            let peer = event.data.u64() as u32;
            let Some(line) = self.lines.get_mut(&peer) else { continue };
            line.flush();
            let end = line.socket.read_to_end(&mut line.unread).err();
            let (whole, _) = line.unread.as_chunks();
            heard.extend(whole.iter().map(|bytes| (peer, Message::decode(*bytes))));
            line.unread.drain(..size_of_val(whole));
            let end = end.unwrap_or_else(|| ErrorKind::UnexpectedEof.into());
            if end.kind() != ErrorKind::WouldBlock {
                heard.push((peer, Err(end)));
            }
        }
        heard
    }

    /// Closes the socket to `peer`, and returns whether it was still open. For this rank itself, which has no
    /// socket, that is always true.
    pub(super) fn hang_up(&mut self, peer: u32) -> bool {
        self.lines.remove(&peer).is_some() || peer == self.me
    }

    /// The peers that have not hung up.
    pub(super) fn peers(&self) -> Vec<u32> {
        self.lines.keys().copied().collect()
    }

    pub(super) fn readiness(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Line {
    /// If the socket is broken, reading it says so.
    fn flush(&mut self) {
        while !self.unsent.is_empty()
            && let Ok(count) = send(&self.socket, &self.unsent, SendFlags::NOSIGNAL)
        {
            self.unsent.drain(..count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_the_wire_and_junk_is_refused() {
        let settled = |expected| Step::Settled { expected, first: 9 };
        let end = End { port: 1, number: 0xab_cdef };
        let steps = [
            Step::Halted,
            settled(None),
            settled(Some(0xff_ffff)),
            Step::Moved(end),
            Step::Ready(end),
        ];
        let steps = steps.map(|step| Message::Recovery { devcomm: 3, queue: 4, step });
        for message in steps.into_iter().chain([Message::GaveUp(12), Message::Goodbye]) {
            assert_eq!(Message::decode(message.encode()).unwrap(), message);
        }
        assert!(Message::decode([0; MESSAGE_BYTES]).is_err());
    }
}
