//! What a link hears from the bootstrap root, and whom it tells.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use warpwire_task::Backlog;
use warpwire_task::fork::{self, Process};

use super::GRACE;
use super::ledger::Ledger;
use super::listen::{Listener, Settling};
use super::succession::Successors;
use crate::reactor::LINKS;
use crate::wire::{self, DepartureKind, FromRoot, ToRoot};
use crate::{Answer, Error, Result};

/// How long the answer to a roll call waits for the socket. If another thread is sending, its message counts as the
/// answer.
const ANSWER_PATIENCE: Duration = Duration::from_millis(50);

/// News that a rank has stopped taking part.
#[derive(Clone)]
pub struct Departure {
    /// The rank that departed.
    pub rank: usize,
    /// The one devcomm concerned, or `None` for the whole communicator.
    pub devcomm: Option<u64>,
    /// Whether it left, failed or was lost.
    pub how: DepartureKind,
    /// When this rank heard of it.
    pub at: Instant,
}

/// Hears of departures, one at a time, mostly on the links' thread.
pub trait Watcher: Send + Sync {
    /// Is called for each departure, one at a time.
    fn departed(&self, departure: &Departure);

    /// Nothing more will come from `rank`, which has departed before.
    fn gone(&self, _rank: usize) {}
}

#[derive(Default)]
pub(super) struct State {
    pub(super) answer: Option<Answer>,
    /// The ranks that missed a round. The others are out of step with them for good.
    pub(super) missing: Option<Vec<usize>>,
    pub(super) fatal: Option<Error>,
    /// The result of the last roll call.
    pub(super) silent: Option<Vec<usize>>,
    pub(super) departures: Vec<Departure>,
    /// The ranks that will send nothing more. All that the first `gone` of them sent has landed.
    pub(super) ended: Vec<usize>,
    pub(super) gone: usize,
    pub(super) watchers: Vec<Weak<dyn Watcher>>,
    /// The rank that runs the bootstrap root, and those that can take over.
    pub(super) root_server: usize,
    pub(super) successors: Option<Successors>,
    /// That rank has just taken over, and may have said its goodbye to the old bootstrap root.
    pub(super) root_server_is_new: bool,
    /// The departures that this rank has announced, to repeat to a bootstrap root that takes over.
    pub(super) told: Vec<(Option<u64>, DepartureKind)>,
    /// This rank's departure, as the bootstrap root has broadcast it. `departures` can have it sooner, from `fail`.
    announced: Option<DepartureKind>,
    pub(super) ledger: Ledger,
    closing: bool,
}

pub(super) struct Shared {
    pub(super) rank: usize,
    pub(super) process: Process,
    /// The lock keeps the frames of different threads apart.
    socket: Mutex<Option<Arc<TcpStream>>>,
    pub(super) state: Mutex<State>,
    pub(super) changed: Condvar,
    pub(super) retired: OnceLock<Box<dyn Fn(u32) + Send + Sync>>,
    /// Where puts from the network wait until the GPU takes them, if they have to.
    pub(super) receive_ring: Mutex<Option<Weak<dyn Backlog>>>,
}

/// Passes departures from a parent communicator on to a child, whose first ranks are these `members` of the parent.
pub(super) struct Forward {
    pub(super) to: Arc<Shared>,
    pub(super) members: Vec<usize>,
}

impl Watcher for Forward {
    fn departed(&self, departure: &Departure) {
        let member = self.members.iter().position(|&rank| rank == departure.rank);
        if let (Some(rank), None) = (member, departure.devcomm) {
            self.to.note(rank, None, departure.how.clone());
        }
    }
}

impl Shared {
    pub(super) fn new(rank: usize) -> Arc<Self> {
        let (socket, state, changed, retired, receive_ring) = Default::default();
        Arc::new(Self {
            rank,
            process: Process::current(),
            socket,
            state,
            changed,
            retired,
            receive_ring,
        })
    }

    /// Talks to the bootstrap root at the other end of `socket` from now on.
    pub(super) fn connect(self: &Arc<Self>, socket: TcpStream) -> Result<()> {
        fork::close_in_children(&socket);
        let (socket, mut current) = (Arc::new(socket), self.socket.lock());
        if !self.stays_open(Duration::ZERO) {
            return Ok(());
        }
        *current = Some(socket.clone());
        LINKS.spawn(Listener { shared: self.clone(), socket, pending: Vec::new() })
    }

    /// Sends `message` to the bootstrap root. Errors are ignored, since the links' thread reports a root that is
    /// gone.
    pub(super) fn send(&self, message: &ToRoot) {
        if !self.process.is_ancestor() {
            self.socket.lock().iter().for_each(|socket| _ = wire::send(&**socket, message));
        }
    }

    /// Tells all ranks that this one departs.
    pub(super) fn tell(&self, devcomm: Option<u64>, how: DepartureKind) {
        let mut state = self.state.lock();
        if !state.told.iter().any(|(old, was)| *old == devcomm && !how.supersedes(was)) {
            state.told.push((devcomm, how.clone()));
        }
        drop(state);
        self.send(&ToRoot::Depart { devcomm, how });
    }

    /// Tells all ranks that this one leaves the communicator, when the process may be about to end.
    pub(super) fn say_farewell(&self, how: DepartureKind) {
        self.tell(None, how.clone());
        let mut state = self.state.lock();
        // The bootstrap root ends with its process. Wait for it to broadcast this, or peers would see a crash.
        if state.root_server == self.rank && !state.ended.contains(&self.rank) {
            let untold = |state: &mut State| {
                state.announced.as_ref().is_none_or(|announced| how.supersedes(announced))
            };
            self.changed.wait_while_for(&mut state, untold, GRACE);
        }
    }

    /// Ends the link's tasks.
    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        (state.closing, state.successors) = (true, None);
        drop(state);
        self.changed.notify_all();
        self.socket.lock().take().inspect(|socket| _ = socket.shutdown(Shutdown::Both));
    }

    /// Whether the link is still open after `time`.
    pub(super) fn stays_open(&self, time: Duration) -> bool {
        let mut state = self.state.lock();
        if !time.is_zero() {
            self.changed.wait_while_for(&mut state, |state| !state.closing, time);
        }
        !state.closing
    }

    pub(super) fn hear(self: &Arc<Self>, message: FromRoot) -> io::Result<()> {
        match message {
            FromRoot::Answer(answer) => self.state.lock().answer = Some(answer),
            FromRoot::TimedOut { missing } => self.state.lock().missing = Some(missing),
            FromRoot::Fatal(error) => self.state.lock().fatal = Some(error),
            FromRoot::Departed { rank, devcomm, how } => {
                let mut state = self.state.lock();
                if devcomm.is_none() {
                    state.departures.retain(|old| old.rank != rank || !how.supersedes(&old.how));
                    if rank == self.rank {
                        state.announced = Some(how.clone());
                    }
                }
                self.record(&mut state, Departure { rank, devcomm, how, at: Instant::now() });
            }
            FromRoot::Ended { rank } if rank == self.rank => {}
            FromRoot::Ended { rank } => self.note_end(rank),
            FromRoot::LastCalls { rank, .. } if rank == self.rank => {}
            FromRoot::LastCalls { rank, calls } => self.note_last_calls(rank, &calls),
            FromRoot::Retired { id } => self.retired.get().iter().for_each(|free| free(id)),
            FromRoot::RollCall => {
                if let Some(Some(socket)) = self.socket.try_lock_for(ANSWER_PATIENCE).as_deref() {
                    let _ = wire::send(&**socket, &ToRoot::Present);
                }
            }
            FromRoot::HostResumed => self.state.lock().root_server_is_new = false,
            FromRoot::Silent(ranks) => self.state.lock().silent = Some(ranks),
            FromRoot::Challenge { .. } | FromRoot::Welcome { .. } | FromRoot::WrongKey => {
                return Err(io::Error::other("a message out of turn"));
            }
        }
        self.changed.notify_all();
        Ok(())
    }

    pub(super) fn note(&self, rank: usize, devcomm: Option<u64>, how: DepartureKind) {
        self.record(&mut self.state.lock(), Departure { rank, devcomm, how, at: Instant::now() });
        self.changed.notify_all();
    }

    fn record(&self, state: &mut State, departure: Departure) {
        let mut known = state.departures.iter().filter(|old| old.rank == departure.rank);
        if !known.any(|old| old.devcomm.is_none() || old.devcomm == departure.devcomm) {
            let watchers = state.watchers.iter().filter_map(Weak::upgrade);
            watchers.for_each(|watcher| watcher.departed(&departure));
            state.departures.push(departure);
        }
    }

    /// Notes that `rank`, which has departed, will send nothing more.
    pub(super) fn note_end(self: &Arc<Self>, rank: usize) {
        let mut state = self.state.lock();
        if state.ended.contains(&rank) {
            return;
        }
        state.ended.push(rank);
        if state.ended.len() == state.gone + 1
            && let Err(cause) = LINKS.spawn(Settling::new(self.clone()))
        {
            tracing::warn!(%cause, "waits for rank {rank} will last until their deadline");
        }
    }

    /// Tells the watchers of the first `count` ranks that have ended, and says whether there are more.
    pub(super) fn declare_gone(&self, count: usize) -> bool {
        let mut state = self.state.lock();
        for watcher in state.watchers.iter().filter_map(Weak::upgrade) {
            state.ended[state.gone..count].iter().for_each(|&rank| watcher.gone(rank));
        }
        state.gone = count;
        state.ended.len() > count
    }
}
