//! The hub: one thread on rank 0 that serves every rank's link.

mod admission;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use warpwire_proxy::clock::Instant;

pub(super) use self::admission::turn_away;
use super::round::{self, Part};
use super::wire::{self, Farewell, FromHub, Key, ToHub, Token};
use crate::Result;
use crate::error::Context;

/// How long ranks have to answer a roll call.
const ROLL_PATIENCE: Duration = Duration::from_millis(500);
/// The most callers that are taken between two looks at all sockets.
const CALLERS_PER_TURN: usize = 16;

enum Role {
    Stranger { challenge: Token },
    Member { rank: usize },
}

struct Connection {
    socket: TcpStream,
    pending: Vec<u8>,
    role: Role,
    open: bool,
}

impl Connection {
    fn send(&mut self, frame: &[u8]) {
        self.open = self.open && self.socket.write_all(frame).is_ok();
    }
}

struct Hub {
    /// Closed once every rank has joined.
    listener: Option<TcpListener>,
    key: Key,
    connections: Vec<Connection>,
    joined: Vec<bool>,
    /// The ranks that callers with a wrong key claimed to be.
    refused: BTreeSet<usize>,
    /// Ranks that have left the communicator, one way or another.
    departed: Vec<bool>,
    /// The round under way, by rank, and when its most impatient member gives up.
    parts: BTreeMap<usize, Part>,
    deadline: Option<Instant>,
    /// What has been announced in this turn.
    unpublished: Vec<u8>,
    /// What ranks that join late must still hear.
    news: Vec<u8>,
    /// The roll call under way: when it ends, and who has yet to answer.
    roll: Option<(Instant, BTreeSet<usize>)>,
    /// For each id that some rank has retired, the ranks that may still use it.
    retiring: HashMap<u32, HashSet<usize>>,
}

/// Serves until every rank that joined has closed its link.
pub(super) fn spawn(listener: TcpListener, size: usize, key: Key) -> Result<()> {
    listener.set_nonblocking(true).cannot("set up the listener")?;
    let hub = Hub {
        listener: Some(listener),
        key,
        connections: Vec::new(),
        joined: vec![false; size],
        refused: BTreeSet::new(),
        departed: vec![false; size],
        parts: BTreeMap::new(),
        deadline: None,
        unpublished: Vec::new(),
        news: Vec::new(),
        roll: None,
        retiring: HashMap::new(),
    };
    let thread = std::thread::Builder::new().name("warpwire-hub".into());
    thread.spawn(move || hub.run()).map(drop).cannot("start the hub's thread")
}

impl Hub {
    fn run(mut self) {
        while !self.joined[0] || self.members().next().is_some() {
            let Ok(readable) = self.readable() else { return };
            for (index, _) in readable.into_iter().enumerate().filter(|(_, ready)| *ready) {
                if let Err(cause) = self.read(index) {
                    tracing::debug!(%cause, "closing a control connection");
                    self.connections[index].open = false;
                }
            }
            for _ in 0..CALLERS_PER_TURN {
                if !self.accept() {
                    break;
                }
            }
            if let Some((_, silent)) =
                self.roll.take_if(|(end, silent)| silent.is_empty() || *end <= Instant::now())
            {
                self.announce(&FromHub::Silent(silent.into_iter().collect()));
            }
            if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
                self.explain_refusals();
                let missing = (0..self.joined.len()).filter(|rank| !self.parts.contains_key(rank));
                self.announce(&FromHub::TimedOut { missing: missing.collect() });
            }
            self.sweep();
        }
    }

    /// Publishes, and drops the connections that have closed. Each can lead to the other.
    fn sweep(&mut self) {
        loop {
            let closed: Vec<_> = self.connections.extract_if(.., |one| !one.open).collect();
            for connection in closed {
                if let Role::Member { rank } = connection.role {
                    self.depart(rank, None, Farewell::Lost);
                }
            }
            if self.unpublished.is_empty() {
                return;
            }
            self.publish();
        }
    }

    /// Each with its rank.
    fn members(&mut self) -> impl Iterator<Item = (usize, &mut Connection)> {
        self.connections.iter_mut().filter_map(|connection| match connection.role {
            Role::Member { rank } => Some((rank, connection)),
            Role::Stranger { .. } => None,
        })
    }

    /// Sleeps until something happens, and says which connections can be read.
    fn readable(&self) -> io::Result<Vec<bool>> {
        let sockets = self
            .connections
            .iter()
            .map(|connection| PollFd::new(&connection.socket, PollFlags::IN));
        let listener = self.listener.iter().map(|listener| PollFd::new(listener, PollFlags::IN));
        let mut watched: Vec<_> = sockets.chain(listener).collect();
        let next = self.deadline.into_iter().chain(self.roll.as_ref().map(|roll| roll.0)).min();
        let left = next.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        rustix::io::retry_on_intr(|| poll(&mut watched, left.as_ref()))?;
        Ok(watched[..self.connections.len()].iter().map(|fd| !fd.revents().is_empty()).collect())
    }

    fn read(&mut self, index: usize) -> io::Result<()> {
        let mut bytes = [0; 16 << 10];
        let connection = &mut self.connections[index];
        match connection.socket.read(&mut bytes)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => connection.pending.extend_from_slice(&bytes[..count]),
        }
        loop {
            let Connection { pending, role, .. } = &mut self.connections[index];
            let known = matches!(role, Role::Member { .. });
            let limit = if known { wire::FRAME_LIMIT } else { wire::HANDSHAKE_LIMIT };
            match (&*role, wire::take(pending, limit)?) {
                (_, None) => return Ok(()),
                (
                    &Role::Stranger { challenge },
                    Some(ToHub::Hello { version, rank, size, nonce, proof }),
                ) => {
                    let socket = &self.connections[index].socket;
                    admission::welcome(socket, self.key, [challenge, nonce], proof)
                        .inspect_err(|cause| self.note_refusal(rank, cause))?;
                    self.admit(index, version, rank, size)?;
                }
                (&Role::Member { rank }, Some(ToHub::Round { part, timeout })) => {
                    self.bring(rank, part, timeout)
                }
                (&Role::Member { rank }, Some(ToHub::Depart { devcomm, how })) => {
                    self.depart(rank, devcomm, how)
                }
                (Role::Member { .. }, Some(ToHub::CallRoll)) if self.roll.is_some() => {}
                (Role::Member { .. }, Some(ToHub::CallRoll)) => {
                    let present = (0..self.departed.len()).filter(|&rank| !self.departed[rank]);
                    self.roll = Some((Instant::now() + ROLL_PATIENCE, present.collect()));
                    self.announce(&FromHub::RollCall);
                }
                (&Role::Member { rank }, Some(ToHub::Present)) => self.strike_off(rank),
                (&Role::Member { rank }, Some(ToHub::Retire { id })) => {
                    let present =
                        || (0..self.departed.len()).filter(|&rank| !self.departed[rank]).collect();
                    self.retiring.entry(id).or_insert_with(present);
                    self.release(rank, Some(id));
                }
                _ => return Err(io::Error::other("a message out of turn")),
            }
        }
    }

    fn bring(&mut self, rank: usize, part: Part, timeout: Duration) {
        self.parts.insert(rank, part);
        self.deadline = self.deadline.into_iter().chain(Instant::now().checked_add(timeout)).min();
        if self.parts.len() == self.joined.len() {
            self.deadline = None;
            let parts = std::mem::take(&mut self.parts).into_values().collect();
            let answers = round::settle(parts, wire::ANSWER_LIMIT).into_iter();
            let frames: Vec<_> = answers.map(|one| wire::frame(&FromHub::Answer(one))).collect();
            // An answer follows all earlier news.
            self.publish();
            self.members().for_each(|(rank, member)| member.send(&frames[rank % frames.len()]));
        }
    }

    fn depart(&mut self, rank: usize, devcomm: Option<u64>, how: Farewell) {
        if !self.departed[rank] {
            self.departed[rank] = devcomm.is_none();
            self.announce(&FromHub::Departed { rank, devcomm, how });
            if devcomm.is_none() {
                self.release(rank, None);
                self.strike_off(rank);
            }
        }
    }

    fn strike_off(&mut self, rank: usize) {
        if let Some((_, silent)) = &mut self.roll {
            silent.remove(&rank);
        }
    }

    /// `rank` is done with one id, or with all.
    fn release(&mut self, rank: usize, only: Option<u32>) {
        let free = self.retiring.extract_if(|id, users| {
            only.is_none_or(|only| only == *id) && users.remove(&rank) && users.is_empty()
        });
        for (id, _) in free.collect::<Vec<_>>() {
            self.announce(&FromHub::Retired { id });
        }
    }

    fn announce(&mut self, message: &FromHub) {
        self.unpublished.extend(wire::frame(message));
    }

    /// Sends all that has been announced in one write to each member. When a large job ends, there is
    /// news of every rank for every rank.
    fn publish(&mut self) {
        let frames = std::mem::take(&mut self.unpublished);
        if frames.is_empty() {
            return;
        }
        // Rank 0 hears last, since its process, and so this thread, may end as soon as it has.
        let mut members: Vec<_> = self.members().collect();
        members.sort_by_key(|(rank, _)| *rank == 0);
        members.into_iter().for_each(|(_, member)| member.send(&frames));
        if self.joined.contains(&false) {
            self.news.extend(frames);
        }
    }
}
