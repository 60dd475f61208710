//! A socket to each peer, for what cannot go over a queue pair: first contact, recovery, goodbyes, and the news
//! that a process has died, which its NIC would not give.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind, Read};
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::{SendFlags, send};

use super::group::LinkOffer;
use super::ports::MAX_PORTS;
use super::queue::End;
use crate::transport::tcp::Directory;
use crate::transport::tcp::switchboard::{Held, Settled, Switchboard};

const MESSAGE_WORDS: usize = 8 + MAX_PORTS;
const MESSAGE_BYTES: usize = 4 * MESSAGE_WORDS;
/// In an event, in place of a peer.
const SWITCHBOARD: u64 = u64::MAX;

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
    /// The next of my links to you in this devcomm, which has not been connected yet.
    Offer(u32, LinkOffer),
    /// I have connected all of them to yours.
    Connected(u32),
    /// A request of mine has failed for good, with this completion status.
    GaveUp(u32),
    /// All my work is complete, and I am leaving.
    Goodbye,
}

impl Held for Message {}

impl Message {
    fn encode(self) -> [u8; MESSAGE_BYTES] {
        let mut words = [0; MESSAGE_WORDS];
        let head = match self {
            Self::Recovery { devcomm, queue, step } => match step {
                Step::Halted => [1, devcomm, queue, 0, 0],
                Step::Settled { expected, first } => {
                    [2, devcomm, queue, expected.unwrap_or(u32::MAX), first]
                }
                Step::Ready(End { port, number }) => [3, devcomm, queue, port.into(), number],
                Step::Moved(End { port, number }) => [6, devcomm, queue, port.into(), number],
            },
            Self::Offer(devcomm, (port, number, mailbox)) => {
                let (address, keys) = mailbox.unwrap_or_default();
                words[6..8].copy_from_slice(&[address as u32, (address >> 32) as u32]);
                words[8..].copy_from_slice(&keys);
                [7, devcomm, mailbox.is_some().into(), port.into(), number]
            }
            Self::Connected(devcomm) => [8, devcomm, 0, 0, 0],
            Self::GaveUp(status) => [4, status, 0, 0, 0],
            Self::Goodbye => [5, 0, 0, 0, 0],
        };
        words[..head.len()].copy_from_slice(&head);
        bytemuck::cast(words.map(u32::to_le))
    }

    fn decode(bytes: [u8; MESSAGE_BYTES]) -> io::Result<Self> {
        let [kind, devcomm, queue, expected, first, _, low, high, keys @ ..] =
            bytemuck::cast::<_, [u32; MESSAGE_WORDS]>(bytes).map(u32::from_le);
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
            7 => {
                let mailbox =
                    (queue != 0).then_some((u64::from(high) << 32 | u64::from(low), keys));
                Self::Offer(devcomm, (end.port, end.number, mailbox))
            }
            8 => Self::Connected(devcomm),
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
    /// Opens the other lines, when they are first needed.
    switchboard: Option<Switchboard<Message>>,
    parted: HashSet<u32>,
    is_leaving: bool,
}

impl Control {
    pub(super) fn new(
        me: u32,
        sockets: Vec<(u32, TcpStream)>,
        directory: Option<Directory>,
    ) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let switchboard = directory.map(|directory| Switchboard::new(directory, 1)).transpose()?;
        if let Some(switchboard) = &switchboard {
            epoll::add(
                &epoll,
                switchboard.readiness(),
                EventData::new_u64(SWITCHBOARD),
                EventFlags::IN,
            )?;
        }
        let (lines, own, parted, is_leaving) = Default::default();
        let mut control = Self { me, lines, epoll, own, switchboard, parted, is_leaving };
        for (peer, socket) in sockets.into_iter().filter(|(peer, _)| *peer != me) {
            control.add(peer, socket)?;
        }
        Ok(control)
    }

    fn add(&mut self, peer: u32, socket: TcpStream) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&self.epoll, &socket, EventData::new_u64(peer.into()), flags)?;
        self.lines.insert(peer, Line { socket, unread: Vec::new(), unsent: Vec::new() });
        Ok(())
    }

    pub(super) fn send(&mut self, peer: u32, message: Message) {
        if peer == self.me {
            self.own.push(message);
        } else if let Some(line) = self.lines.get_mut(&peer) {
            line.unsent.extend(message.encode());
            line.flush();
        } else if let (Some(switchboard), false) =
            (&mut self.switchboard, self.parted.contains(&peer))
        {
            switchboard.hold(peer, 0, message);
        }
    }

    /// Takes a new line, and sends what has waited for it. Without one, gives the news that ends the peer's messages.
    fn take(
        &mut self,
        Settled { peer, sockets, held }: Settled<Message>,
    ) -> Option<io::Result<Message>> {
        match sockets.map(|mut sockets| sockets.pop()) {
            Ok(Some(socket)) => self.add(peer, socket).err().map(Err).or_else(|| {
                let goodbye = self.is_leaving.then_some(Message::Goodbye);
                held.into_iter()
                    .map(|(_, message)| message)
                    .chain(goodbye)
                    .for_each(|message| self.send(peer, message));
                self.parted.contains(&peer).then_some(Ok(Message::Goodbye))
            }),
            Ok(None) => Some(Ok(Message::Goodbye)),
            Err(cause) => Some(Err(cause)),
        }
    }

    /// Whether a line is on its way.
    pub(super) fn is_dialling(&self) -> bool {
        self.switchboard.as_ref().is_some_and(Switchboard::is_busy)
    }

    /// What has come. An error ends a peer's messages.
    pub(super) fn receive(&mut self) -> Vec<(u32, io::Result<Message>)> {
        let mut heard: Vec<_> = self.own.drain(..).map(|message| (self.me, Ok(message))).collect();
        let mut events = [MaybeUninit::uninit(); 64];
        let events = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()));
        let events = events.map(|(events, _)| events).unwrap_or_default();
        if self.is_dialling() || events.iter().any(|event| event.data.u64() == SWITCHBOARD) {
            for settled in self.switchboard.as_mut().map(Switchboard::poll).unwrap_or_default() {
                let peer = settled.peer;
                heard.extend(self.take(settled).map(|news| (peer, news)));
            }
        }
        for event in events {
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

    /// Closes the socket to `peer`, and returns whether it had not been parted from yet. For this rank itself, that is
    /// always true.
    pub(super) fn hang_up(&mut self, peer: u32) -> bool {
        self.lines.remove(&peer);
        peer == self.me || self.parted.insert(peer)
    }

    /// Whether this rank has parted from `peer`.
    pub(super) fn has_parted(&self, peer: u32) -> bool {
        self.parted.contains(&peer)
    }

    /// Says goodbye, and returns whether all have hung up.
    pub(super) fn leave(&mut self) -> bool {
        if !std::mem::replace(&mut self.is_leaving, true) {
            Vec::from_iter(self.lines.keys().copied())
                .into_iter()
                .for_each(|peer| self.send(peer, Message::Goodbye));
        }
        self.switchboard.as_mut().is_none_or(Switchboard::close) && self.lines.is_empty()
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.is_leaving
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
        let offers = [None, Some((0x1234_5678_9abc, [1, 2, 3, 4, 5, 6, 7, 8]))]
            .map(|mailbox| Message::Offer(3, (1, 77, mailbox)));
        for message in steps.into_iter().chain(offers).chain([
            Message::Connected(3),
            Message::GaveUp(12),
            Message::Goodbye,
        ]) {
            assert_eq!(Message::decode(message.encode()).unwrap(), message);
        }
        assert!(Message::decode([0; MESSAGE_BYTES]).is_err());
    }
}
