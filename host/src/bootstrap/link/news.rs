//! What a link's thread hears from the hub, and whom it tells.

use std::io::BufReader;
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use crate::Error;
use crate::bootstrap::Answer;
use crate::bootstrap::wire::{self, Farewell, FromHub, ToHub};

/// News that a rank has stopped taking part.
#[derive(Clone)]
pub(crate) struct Departure {
    pub(crate) rank: usize,
    /// The one devcomm concerned, or `None` for the whole communicator.
    pub(crate) devcomm: Option<u64>,
    pub(crate) how: Farewell,
    pub(crate) at: Instant,
}

/// Hears of departures on the link's thread.
pub(crate) trait Watcher: Send + Sync {
    fn departed(&self, departure: &Departure);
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
    pub(super) watchers: Vec<Weak<dyn Watcher>>,
    /// The hub has passed rank 0's departure on. `departures` can have it sooner, from `fail`.
    pub(super) root_announced: bool,
    closing: bool,
}

pub(super) struct Shared {
    socket: TcpStream,
    /// Keeps the frames of different threads apart.
    sending: Mutex<()>,
    pub(super) state: Mutex<State>,
    pub(super) changed: Condvar,
    pub(super) retired: OnceLock<Box<dyn Fn(u32) + Send + Sync>>,
}

/// Passes a parent's news on to a child, whose first ranks are these `members`.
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
    pub(super) fn new(socket: TcpStream) -> Self {
        let (sending, state, changed, retired) = Default::default();
        Self { socket, sending, state, changed, retired }
    }

    /// If the hub is gone, the link's thread says so.
    pub(super) fn send(&self, message: &ToHub) {
        let _alone = self.sending.lock();
        let _ = wire::send(&self.socket, message);
    }

    /// Ends the link's thread.
    pub(super) fn close(&self) {
        self.state.lock().closing = true;
        let _alone = self.sending.lock();
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    pub(super) fn listen(&self) {
        let mut incoming = BufReader::new(&self.socket);
        while let Ok(message) = wire::receive(&mut incoming, wire::FRAME_LIMIT) {
            match message {
                FromHub::Answer(answer) => self.state.lock().answer = Some(answer),
                FromHub::TimedOut { missing } => self.state.lock().missing = Some(missing),
                FromHub::Fatal(error) => self.state.lock().fatal = Some(error),
                FromHub::Departed { rank, devcomm, how } => {
                    self.state.lock().root_announced |= rank == 0 && devcomm.is_none();
                    self.note(rank, devcomm, how);
                }
                FromHub::Retired { id } => self.retired.get().iter().for_each(|free| free(id)),
                FromHub::RollCall => self.send(&ToHub::Present),
                FromHub::Silent(ranks) => self.state.lock().silent = Some(ranks),
                FromHub::Challenge { .. } | FromHub::Welcome { .. } | FromHub::WrongKey => break,
            }
            self.changed.notify_all();
        }
        if !self.state.lock().closing {
            self.note(0, None, Farewell::Lost);
        }
    }

    pub(super) fn note(&self, rank: usize, devcomm: Option<u64>, how: Farewell) {
        let mut state = self.state.lock();
        let mut known = state.departures.iter().filter(|old| old.rank == rank);
        if known.any(|old| old.devcomm.is_none() || old.devcomm == devcomm) {
            return;
        }
        let departure = Departure { rank, devcomm, how, at: Instant::now() };
        let watchers: Vec<_> = state.watchers.iter().filter_map(Weak::upgrade).collect();
        watchers.iter().for_each(|watcher| watcher.departed(&departure));
        state.departures.push(departure);
        drop(state);
        self.changed.notify_all();
    }
}
