//! The bootstrap root: a task on rank 0, or on its successor, that serves every rank's link.

mod admission;
mod connection;
mod probes;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use warpwire_task::clock::Instant;

pub(super) use self::admission::turn_away;
use self::connection::{Connection, Role};
use self::probes::Probes;
use super::reactor::{ROOT_SERVERS, Task};
use super::round::{self, Part};
use super::wire::{self, DepartureKind, FromRoot, Key, ToRoot};
use crate::{MAX_RANKS, OrCannot, Result, limits};

/// How long ranks have to answer a roll call.
const ROLL_PATIENCE: Duration = Duration::from_millis(500);
/// The most connections that are accepted between two polls of all sockets.
const CALLERS_PER_TURN: usize = 16;

struct Root {
    /// The rank in whose process it runs.
    host: usize,
    /// Closed once every rank has joined.
    listener: Option<TcpListener>,
    key: Key,
    connections: Vec<Connection>,
    joined: Vec<bool>,
    /// The ranks that callers with a wrong key claimed to be.
    refused: BTreeSet<usize>,
    /// Ranks that have left the communicator, one way or another.
    departed: Vec<Option<DepartureKind>>,
    /// Those of them that will send nothing more.
    ended: Vec<bool>,
    /// Ranks whose goodbye to an earlier bootstrap root may not have been repeated yet.
    resuming: Vec<bool>,
    probes: Probes,
    /// The parts of the round under way, by rank. `deadline` is the earliest of their senders' deadlines.
    parts: BTreeMap<usize, Part>,
    deadline: Option<Instant>,
    /// The frames that have been announced since the last `publish`.
    unpublished: Vec<u8>,
    /// What ranks that join late must still hear.
    news: Vec<u8>,
    /// The roll call under way: when it ends, and who has yet to answer.
    roll: Option<(Instant, BTreeSet<usize>)>,
    /// For each id that some rank has retired, the ranks that may still use it.
    retiring: HashMap<u32, HashSet<usize>>,
}

/// Starts a bootstrap root on rank 0, which serves until every rank that joined has closed its link.
pub(super) fn spawn(listener: TcpListener, size: usize, key: Key) -> Result<()> {
    ROOT_SERVERS.spawn(Root::new(listener, (0, size), key)?)
}

/// Starts a bootstrap root in any process. The first rank to join says how many there are.
pub(super) fn spawn_for_any_size(listener: TcpListener, key: Key) -> Result<()> {
    spawn(listener, 0, key)
}

/// Starts a bootstrap root on rank `host`, after an earlier one has ended. Only `host` and the `awaited` ranks are
/// left, and those listen at the given addresses.
pub(super) fn succeed(
    listener: TcpListener,
    (host, size): (usize, usize),
    key: Key,
    awaited: &[(usize, SocketAddr)],
) -> Result<()> {
    warpwire_task::fork::close_in_children(&listener);
    let mut root_server = Root::new(listener, (host, size), key)?;
    let mut left = vec![false; size];
    left[host] = true;
    awaited
        .iter()
        .for_each(|&(rank, address)| left[rank] = root_server.probes.start(rank, address));
    (0..size).filter(|&rank| !left[rank]).for_each(|rank| root_server.write_off(rank));
    ROOT_SERVERS.spawn(root_server)
}

impl Task for Root {
    fn watch<'a>(&'a self, watched: &mut Vec<PollFd<'a>>) -> Option<Duration> {
        watched.extend(self.connections.iter().map(|connection| {
            let room = connection.stalled.map_or(PollFlags::empty(), |_| PollFlags::OUT);
            PollFd::new(&connection.socket, PollFlags::IN | room)
        }));
        self.probes.watch(watched);
        watched.extend(self.listener.iter().map(|listener| PollFd::new(listener, PollFlags::IN)));
        let stalled = self.connections.iter().filter_map(|connection| connection.stalled);
        let next = stalled.chain(self.deadline).chain(self.roll.as_ref().map(|roll| roll.0)).min();
        next.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    fn turn(&mut self, events: &[PollFlags]) -> bool {
        let (connections, probes) = events.split_at(self.connections.len());
        for (index, _) in connections.iter().enumerate().filter(|(_, events)| !events.is_empty()) {
            if let Err(cause) = self.read(index) {
                tracing::debug!(%cause, "closing a control connection");
                self.connections[index].open = false;
            }
        }
        for rank in self.probes.ended(probes, &self.joined) {
            self.write_off(rank);
        }
        for _ in 0..CALLERS_PER_TURN {
            if !self.accept() {
                break;
            }
        }
        if let Some((_, silent)) =
            self.roll.take_if(|(end, silent)| silent.is_empty() || *end <= Instant::now())
        {
            self.announce(&FromRoot::Silent(silent.into_iter().collect()));
        }
        if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
            self.explain_refusals();
            let missing = (0..self.joined.len()).filter(|rank| !self.parts.contains_key(rank));
            self.announce(&FromRoot::TimedOut { missing: missing.collect() });
        }
        self.sweep();
        let awaits_host = self.joined.get(self.host) != Some(&true) && self.listener.is_some();
        awaits_host || self.members().next().is_some()
    }
}

impl Root {
    fn new(listener: TcpListener, (host, size): (usize, usize), key: Key) -> Result<Self> {
        listener.set_nonblocking(true).cannot("set up the listener")?;
        Ok(Self {
            host,
            listener: Some(listener),
            key,
            connections: Vec::new(),
            joined: vec![false; size],
            refused: BTreeSet::new(),
            departed: vec![None; size],
            ended: vec![false; size],
            resuming: vec![host != 0; size],
            probes: Probes::default(),
            parts: BTreeMap::new(),
            deadline: None,
            unpublished: Vec::new(),
            news: Vec::new(),
            roll: None,
            retiring: HashMap::new(),
        })
    }

    /// Takes the number of ranks from the first that joins, if it is not known yet.
    fn learn_size(&mut self, size: usize) {
        if self.joined.is_empty() && (1..=MAX_RANKS).contains(&size) {
            // If they are lacking, `accept` reports it.
            let _ = limits::make_room(size, "the links to the ranks");
            (self.joined, self.departed) = (vec![false; size], vec![None; size]);
            (self.ended, self.resuming) = (vec![false; size], vec![false; size]);
        }
    }

    /// Publishes, and drops the connections that have closed. Each can lead to the other.
    fn sweep(&mut self) {
        loop {
            self.publish();
            let closed: Vec<_> = self.connections.extract_if(.., |one| !one.open).collect();
            if closed.is_empty() {
                return;
            }
            for connection in closed {
                match connection.role {
                    Role::Member { rank } if self.resuming[rank] => self.write_off(rank),
                    Role::Member { rank } => self.end(rank, DepartureKind::Lost),
                    Role::Stranger { .. } => {}
                }
            }
        }
    }

    /// The members' connections, each with its rank.
    fn members(&mut self) -> impl Iterator<Item = (usize, &mut Connection)> {
        self.connections.iter_mut().filter_map(|connection| match connection.role {
            Role::Member { rank } => Some((rank, connection)),
            Role::Stranger { .. } => None,
        })
    }

    fn present(&self) -> impl Iterator<Item = usize> {
        (0..self.departed.len()).filter(|&rank| self.departed[rank].is_none())
    }

    fn read(&mut self, index: usize) -> io::Result<()> {
        let Connection { socket, pending, role, .. } = &mut self.connections[index];
        let before = pending.len();
        wire::read_some(socket, pending)?;
        if let (&mut Role::Member { rank }, true) = (role, pending.len() > before) {
            self.strike_off(rank);
        }
        loop {
            let Connection { pending, role, .. } = &mut self.connections[index];
            let known = matches!(role, Role::Member { .. });
            let limit = if known { wire::FRAME_LIMIT } else { wire::HANDSHAKE_LIMIT };
            match (&*role, wire::take(pending, limit)?) {
                (_, None) => return Ok(()),
                (
                    &Role::Stranger { challenge },
                    Some(ToRoot::Hello { version, rank, size, nonce, proof }),
                ) => {
                    let socket = &self.connections[index].socket;
                    admission::welcome(socket, self.key, [challenge, nonce], proof)
                        .inspect_err(|cause| self.note_refusal(rank, cause))?;
                    self.learn_size(size);
                    self.admit(index, version, rank, size)?;
                }
                (&Role::Member { rank }, Some(ToRoot::Round { part, timeout })) => {
                    self.bring(rank, part, timeout)
                }
                (&Role::Member { rank }, Some(ToRoot::Depart { devcomm, how })) => {
                    self.depart(rank, devcomm, how)
                }
                (Role::Member { .. }, Some(ToRoot::CallRoll)) if self.roll.is_some() => {}
                (Role::Member { .. }, Some(ToRoot::CallRoll)) => {
                    self.roll = Some((Instant::now() + ROLL_PATIENCE, self.present().collect()));
                    self.announce(&FromRoot::RollCall);
                }
                (&Role::Member { rank }, Some(ToRoot::Present)) => self.strike_off(rank),
                (&Role::Member { rank }, Some(ToRoot::Retire { id })) => {
                    if !self.retiring.contains_key(&id) {
                        self.retiring.insert(id, self.present().collect());
                    }
                    self.release(rank, Some(id));
                }
                (&Role::Member { rank }, Some(ToRoot::Resumed)) => {
                    self.resuming[rank] = false;
                    if rank == self.host {
                        self.announce(&FromRoot::HostResumed);
                    }
                }
                (&Role::Member { rank }, Some(ToRoot::End)) if self.resuming[rank] => {
                    self.write_off(rank)
                }
                (&Role::Member { rank }, Some(ToRoot::End)) => self.end(rank, DepartureKind::Lost),
                (&Role::Member { rank }, Some(ToRoot::LastCalls(calls))) => {
                    self.announce(&FromRoot::LastCalls { rank, calls })
                }
                (Role::Member { .. }, Some(ToRoot::Expel { rank, reason })) => {
                    if self.departed.get(rank) == Some(&None) {
                        self.depart(rank, None, DepartureKind::Failed(reason));
                    }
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
            let frames: Vec<Arc<[u8]>> =
                answers.map(|one| wire::frame(&FromRoot::Answer(one)).into()).collect();
            // An answer follows all earlier news.
            self.publish();
            self.members()
                .for_each(|(rank, member)| member.queue(frames[rank % frames.len()].clone()));
        }
    }

    fn depart(&mut self, rank: usize, devcomm: Option<u64>, how: DepartureKind) {
        let is_news = |earlier| devcomm.is_none() && how.supersedes(earlier);
        if self.departed[rank].as_ref().is_none_or(is_news) {
            self.departed[rank] = devcomm.is_none().then(|| how.clone());
            self.announce(&FromRoot::Departed { rank, devcomm, how });
            if devcomm.is_none() {
                self.release(rank, None);
                self.strike_off(rank);
            }
        }
    }

    /// Announces that `rank` will send nothing more. If it has not departed yet, it departs as `how` says.
    fn end(&mut self, rank: usize, how: DepartureKind) {
        self.depart(rank, None, how);
        if !std::mem::replace(&mut self.ended[rank], true) {
            self.announce(&FromRoot::Ended { rank });
        }
    }

    /// Ends `rank`, which went while one bootstrap root was replacing another. Its goodbye may have been lost, so
    /// this counts as no failure.
    fn write_off(&mut self, rank: usize) {
        self.joined[rank] = true;
        self.end(rank, DepartureKind::Left { after: None });
    }

    fn strike_off(&mut self, rank: usize) {
        if let Some((_, silent)) = &mut self.roll {
            silent.remove(&rank);
        }
    }

    /// Notes that `rank` is done with the id `only`, or with all, and announces the ids that no rank uses any more.
    fn release(&mut self, rank: usize, only: Option<u32>) {
        let free = self.retiring.extract_if(|id, users| {
            only.is_none_or(|only| only == *id) && users.remove(&rank) && users.is_empty()
        });
        for (id, _) in free.collect::<Vec<_>>() {
            self.announce(&FromRoot::Retired { id });
        }
    }

    fn announce(&mut self, message: &FromRoot) {
        self.unpublished.extend(wire::frame(message));
    }

    /// Sends all that has been announced in one write to each member. When a large job ends, there is
    /// news of every rank for every rank.
    fn publish(&mut self) {
        let frames: Arc<[u8]> = std::mem::take(&mut self.unpublished).into();
        if self.joined.contains(&false) {
            self.news.extend_from_slice(&frames);
        }
        // The root's own rank hears last, since its process, and so this task, may end as soon as it has.
        let (host, mut all_sent) = (self.host, true);
        let mut members: Vec<_> = self.members().collect();
        members.sort_by_key(|(rank, _)| *rank == host);
        for (rank, member) in members {
            member.queue(frames.clone());
            if rank != host || all_sent {
                all_sent &= member.flush();
            } else {
                member.stalled = None;
            }
        }
    }
}
