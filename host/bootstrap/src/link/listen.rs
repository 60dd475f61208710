//! A link's tasks on the thread that all links share.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use warpwire_task::Backlog;

use super::news::Shared;
use super::{Instant, succession};
use crate::reactor::Task;
use crate::wire::{self, DepartureKind};

/// How long to wait after a rank has ended. It has seen its last puts arrive, but they may still be passing through
/// this rank's route, and the news of a failure that made it leave may still be on its way.
const SETTLING: Duration = Duration::from_millis(250);
const RECEIVE_RING_NAP: Duration = Duration::from_millis(10);
/// If the receive ring took this long to drain, more puts may have backed up in the sockets, so the wait starts
/// again.
const STALLED: Duration = Duration::from_millis(200);

/// Reads what the bootstrap root sends.
pub(super) struct Listener {
    pub(super) shared: Arc<Shared>,
    pub(super) socket: Arc<TcpStream>,
    pub(super) pending: Vec<u8>,
}

impl Listener {
    fn read(&mut self) -> io::Result<()> {
        wire::read_some(&self.socket, &mut self.pending)?;
        while let Some(message) = wire::take(&mut self.pending, wire::FRAME_LIMIT)? {
            self.shared.hear(message)?;
        }
        Ok(())
    }
}

impl Task for Listener {
    fn watch<'a>(&'a self, watched: &mut Vec<PollFd<'a>>) -> Option<Duration> {
        watched.push(PollFd::new(&self.socket, PollFlags::IN));
        None
    }

    fn turn(&mut self, _: &[PollFlags]) -> bool {
        let connected = self.read().is_ok();
        if !connected && self.shared.stays_open(Duration::ZERO) {
            let state = self.shared.state.lock();
            let (root_server, is_new) = (state.root_server, state.root_server_is_new);
            drop(state);
            self.shared.note(
                root_server,
                None,
                if is_new { DepartureKind::Left { after: None } } else { DepartureKind::Lost },
            );
            self.shared.note_end(root_server);
            succession::begin(self.shared.clone());
        }
        connected
    }
}

/// Declares the ranks that have ended gone, once all that they sent has landed.
pub(super) struct Settling {
    shared: Arc<Shared>,
    due: Instant,
    /// How many of the ended ranks this wait covers, once it has started.
    ranks: Option<usize>,
    /// How many entries had been pushed to this rank's receive ring when `due` passed.
    position: Option<u32>,
}

impl Settling {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, due: Instant::now() + SETTLING, ranks: None, position: None }
    }

    fn has_landed(&mut self, receive_ring: &dyn Backlog) -> bool {
        receive_ring.has_applied(*self.position.get_or_insert_with(|| receive_ring.pushed()))
    }
}

impl Task for Settling {
    fn watch(&self, _: &mut Vec<PollFd<'_>>) -> Option<Duration> {
        let left = self.due.saturating_duration_since(Instant::now());
        Some(if self.ranks.is_some() { left.max(RECEIVE_RING_NAP) } else { Duration::ZERO })
    }

    fn turn(&mut self, _: &[PollFlags]) -> bool {
        let shared = self.shared.clone();
        let Some(ranks) = self.ranks else {
            let ranks = Some(shared.state.lock().ended.len());
            *self = Self { ranks, ..Self::new(shared) };
            return true;
        };
        let receive_ring =
            || shared.receive_ring.lock().as_ref().and_then(std::sync::Weak::upgrade);
        if !shared.stays_open(Duration::ZERO) {
            return false;
        }
        if Instant::now() < self.due
            || receive_ring().is_some_and(|receive_ring| !self.has_landed(&*receive_ring))
        {
            return true;
        }
        self.ranks = None;
        if self.position.is_some() && self.due.elapsed() > STALLED {
            return true;
        }
        shared.declare_gone(ranks)
    }
}
