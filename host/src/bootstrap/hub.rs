//! The hub: one thread on rank 0 that serves every rank's link.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::wire::{self, Farewell, FromHub, Key, ToHub, Token};
use crate::Result;
use crate::error::{Context, error};

/// A member's link always reads, so one that takes no bytes for this long is stopped or gone.
const WRITE_PATIENCE: Duration = Duration::from_secs(5);
/// How long ranks have to answer a roll call.
const ROLL_PATIENCE: Duration = Duration::from_millis(500);
/// Connections that may be waiting to say hello, beyond one for each rank. The oldest makes room.
const SPARE_STRANGERS: usize = 64;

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
    /// Ranks that have left the communicator, one way or another.
    departed: Vec<bool>,
    /// The all-gather under way, and when its most impatient member gives up.
    parts: Vec<Option<Vec<u8>>>,
    deadline: Option<Instant>,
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
        departed: vec![false; size],
        parts: vec![None; size],
        deadline: None,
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
            self.accept();
            if let Some((_, silent)) =
                self.roll.take_if(|(end, silent)| silent.is_empty() || *end <= Instant::now())
            {
                self.announce(&FromHub::Silent(silent.into_iter().collect()));
            }
            if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
                let missing = (0..self.parts.len()).filter(|&rank| self.parts[rank].is_none());
                self.announce(&FromHub::TimedOut { missing: missing.collect() });
            }
            while let Some(index) = self.connections.iter().position(|connection| !connection.open)
            {
                if let Role::Member { rank } = self.connections.remove(index).role {
                    self.depart(rank, None, Farewell::Lost);
                }
            }
        }
    }

    fn members(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.connections
            .iter_mut()
            .filter(|connection| matches!(connection.role, Role::Member { .. }))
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

    fn accept(&mut self) {
        let Some(listener) = &self.listener else { return };
        let greeted = listener.accept().and_then(|(socket, _)| {
            socket.set_nodelay(true)?;
            socket.set_write_timeout(Some(WRITE_PATIENCE))?;
            let challenge = wire::random_token().map_err(io::Error::other)?;
            wire::send(&socket, &FromHub::Challenge { nonce: challenge })?;
            Ok(Connection {
                socket,
                pending: Vec::new(),
                role: Role::Stranger { challenge },
                open: true,
            })
        });
        match greeted {
            Ok(connection) => self.connections.push(connection),
            Err(cause) if cause.raw_os_error() == Some(rustix::io::Errno::MFILE.raw_os_error()) => {
                self.listener = None;
                self.announce(&FromHub::Fatal(error!(
                    System,
                    "rank 0 cannot accept a rank: {cause}"
                )));
            }
            Err(_) => {}
        }
        if self.connections.len() > self.joined.len() + SPARE_STRANGERS {
            let mut all = self.connections.iter_mut();
            if let Some(oldest) =
                all.find(|connection| matches!(connection.role, Role::Stranger { .. }))
            {
                oldest.open = false;
            }
        }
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
                    if self.key.proof("member", challenge, nonce) != proof {
                        wire::send(socket, &FromHub::WrongKey)?;
                        return Err(io::Error::other("wrong job key"));
                    }
                    let proof = self.key.proof("hub", challenge, nonce).into();
                    wire::send(socket, &FromHub::Welcome { proof })?;
                    self.admit(index, version, rank, size)?;
                }
                (&Role::Member { rank }, Some(ToHub::Gather { part, timeout })) => {
                    self.gather(rank, part, timeout)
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

    /// Makes a stranger that has the key a member. If it does not fit the job, all are told why.
    fn admit(&mut self, index: usize, version: u32, rank: usize, size: usize) -> io::Result<()> {
        let differ = |what: &str, ours: usize, theirs: usize| {
            error!(
                Mismatch,
                "ranks disagree on the {what}: rank 0 has {ours}; rank {rank} has {theirs}"
            )
        };
        let objection = if version != warpwire_abi::VERSION {
            Some(differ("protocol version", warpwire_abi::VERSION as usize, version as usize))
        } else if size != self.joined.len() {
            Some(differ("world size", self.joined.len(), size))
        } else if self.joined.get(rank) != Some(&false) {
            Some(error!(Mismatch, "two processes claim to be rank {rank}"))
        } else {
            None
        };
        if let Some(objection) = &objection {
            self.announce(&FromHub::Fatal(objection.clone()));
        }
        self.connections[index].send(&self.news);
        if let Some(objection) = objection {
            return Err(io::Error::other(objection));
        }
        self.connections[index].role = Role::Member { rank };
        self.joined[rank] = true;
        if !self.joined.contains(&false) {
            self.listener = None;
        }
        Ok(())
    }

    fn gather(&mut self, rank: usize, part: Vec<u8>, timeout: Duration) {
        self.parts[rank] = Some(part);
        self.deadline = self.deadline.into_iter().chain(Instant::now().checked_add(timeout)).min();
        if self.parts.iter().all(Option::is_some) {
            self.deadline = None;
            let parts = self.parts.iter_mut().filter_map(Option::take).collect();
            let frame = wire::frame(&FromHub::Gathered(parts));
            self.members().for_each(|member| member.send(&frame));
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
        let frame = wire::frame(message);
        // Rank 0 hears last, since its process, and so this thread, may end as soon as it has.
        let mut members: Vec<_> = self.members().collect();
        members.sort_by_key(|member| matches!(member.role, Role::Member { rank: 0 }));
        members.into_iter().for_each(|member| member.send(&frame));
        if self.joined.contains(&false) {
            self.news.extend(frame);
        }
    }
}
