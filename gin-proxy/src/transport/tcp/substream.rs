//! One substream's connections to all peers, driven by one task.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::connection::{Connection, Order};
use super::landing::Landing;
use super::receive::Receiving;
use super::{Shared, Socket};

/// In place of a connection's index, in an event.
const SWITCHBOARD: u64 = u64::MAX;

pub(super) struct Substream {
    index: usize,
    /// `None` once closed.
    connections: Vec<Option<Connection>>,
    /// For each rank, the connection to send on.
    by_peer: Vec<Option<usize>>,
    /// The connections that may have something to do. Work grows with these, not with the peers.
    active: Vec<usize>,
    is_active: Vec<bool>,
    /// The connections that raise no events.
    polled: Vec<usize>,
    epoll: OwnedFd,
    landing: Landing,
    shared: Arc<Shared>,
    losses_seen: u64,
    closing: bool,
    /// The switchboard has become readable.
    pub(super) is_called: bool,
}

impl Substream {
    pub(super) fn new(index: usize, shared: Arc<Shared>) -> io::Result<Self> {
        Ok(Self {
            index,
            connections: Vec::new(),
            by_peer: vec![None; shared.peers.len()],
            active: Vec::new(),
            is_active: Vec::new(),
            polled: Vec::new(),
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            landing: Landing::new(shared.receive_ring.as_ref())?,
            shared,
            losses_seen: 0,
            closing: false,
            is_called: false,
        })
    }

    pub(super) fn add(&mut self, peer: u32, socket: Socket) -> io::Result<()> {
        let index = self.connections.len();
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        match socket.prepare()? {
            Some(fd) => epoll::add(&self.epoll, fd, EventData::new_u64(index as u64), flags)?,
            None => self.polled.push(index),
        }
        self.connections.push(Some(Connection::new(peer, socket)));
        self.is_active.push(false);
        self.by_peer[peer as usize].get_or_insert(index);
        Ok(())
    }

    /// Adds a connection while it runs. If that fails, the peer is lost.
    pub(super) fn join(&mut self, peer: u32, socket: Socket) {
        match self.add(peer, socket) {
            Ok(()) => self.activate(self.connections.len() - 1),
            Err(cause) => self.shared.lose(peer, &cause),
        }
    }

    /// Has its polls watch the switchboard too, which so costs no system call of its own.
    pub(super) fn watch(&self, switchboard: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, switchboard, EventData::new_u64(SWITCHBOARD), EventFlags::IN)?)
    }

    fn activate(&mut self, index: usize) {
        if !std::mem::replace(&mut self.is_active[index], true) {
            self.active.push(index);
        }
    }

    pub(super) fn order(&mut self, peer: u32, order: Order) {
        let index = self.by_peer[peer as usize];
        match index.and_then(|index| Some((index, self.connections[index].as_mut()?))) {
            Some((index, connection)) if !connection.said_goodbye => {
                connection.order(order);
                self.activate(index);
            }
            _ => order.abandon(peer),
        }
    }

    /// Sends what has been ordered, ahead of the next poll. That will meet any error again.
    pub(super) fn flush(&mut self) {
        for &index in &self.active {
            self.connections[index].as_mut().map(Connection::flush);
        }
    }

    /// Does what can be done without blocking, and says whether that was anything.
    pub(super) fn poll(&mut self) -> bool {
        let mut events = [MaybeUninit::uninit(); 64];
        let events = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
            .map(|(events, _)| events);
        for event in events.unwrap_or_default() {
            let index = event.data.u64() as usize;
            self.is_called |= event.data.u64() == SWITCHBOARD;
            if let Some(Some(connection)) = self.connections.get_mut(index) {
                let either = !connection.socket.tells_direction();
                connection.readable |= either || { event.flags } != EventFlags::OUT;
                connection.writable |= either || { event.flags } != EventFlags::IN;
                connection.may_end |= !(EventFlags::IN | EventFlags::OUT).contains(event.flags);
                self.activate(index);
            }
        }
        for at in 0..self.polled.len() {
            if let Some(connection) = &mut self.connections[self.polled[at]] {
                (connection.readable, connection.writable) = (true, true);
                self.activate(self.polled[at]);
            }
        }
        // This acquires `Shared::lose`.
        let losses = self.shared.losses.load(Ordering::Acquire);
        if std::mem::replace(&mut self.losses_seen, losses) != losses {
            (0..self.connections.len()).for_each(|index| self.activate(index));
        }
        let mut progress = self.landing.reap();
        let mut active = std::mem::take(&mut self.active);
        active.retain(|&index| {
            progress |= self.serve(index);
            self.is_active[index] = self.connections[index]
                .as_ref()
                .is_some_and(|connection| connection.readable || connection.receiver.is_waiting());
            self.is_active[index]
        });
        self.active = active;
        progress
    }

    fn serve(&mut self, index: usize) -> bool {
        let Some(connection) = &mut self.connections[index] else { return false };
        let peer = connection.peer;
        if !self.shared.peers[peer as usize].lost.load(Ordering::Acquire) {
            let mut receiving = Receiving {
                connection,
                landing: &mut self.landing,
                shared: &self.shared,
                substream: self.index,
            };
            match receiving.run() {
                // What the peer sent before it went may still be unread, and reading finds the end too.
                Ok(progress) if !connection.receiver.heard_goodbye => {
                    return connection.flush().unwrap_or_else(|_| connection.stop_sending())
                        || progress;
                }
                Ok(_) => {}
                // A peer closes as soon as it hears our goodbye.
                Err(_) if connection.said_goodbye => {}
                Err(cause) => self.shared.lose(peer, &cause),
            }
        }
        self.connections[index] = None;
        self.shared.peers[peer as usize].ended[self.index].store(true, Ordering::Release);
        true
    }

    pub(super) fn readiness(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub(super) fn is_watching(&self) -> bool {
        !self.active.is_empty() || !self.polled.is_empty() || self.landing.is_waiting()
    }

    /// Whether anything is under way. Only a poll can tell that of connections without events.
    pub(super) fn has_work(&mut self) -> bool {
        (!self.polled.is_empty() && self.poll())
            || !self.active.is_empty()
            || self.landing.is_waiting()
    }

    /// Says goodbye after all that is queued, and says whether every peer has closed its end. To close
    /// ours sooner could reset the connection, and lose bytes that were still on their way.
    pub(super) fn close(&mut self) -> bool {
        if !std::mem::replace(&mut self.closing, true) {
            for index in 0..self.connections.len() {
                // A rank's connection to itself has one end that only receives.
                if let Some(connection) = self.connections[index]
                    .as_mut()
                    .filter(|connection| self.by_peer[connection.peer as usize] == Some(index))
                {
                    connection.say_goodbye();
                    self.activate(index);
                }
            }
        }
        // The substream holds the memory that its deliveries point to.
        self.connections.iter().all(Option::is_none) && !self.landing.is_waiting()
    }
}
