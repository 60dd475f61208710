//! A rank's connection to the bootstrap root.

mod exit;
mod join;
mod ledger;
mod listen;
mod news;
mod succession;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use warpwire_task::clock::{self, Instant};

pub use self::exit::exiting;
pub use self::news::{Departure, Watcher};
use self::news::{Forward, Shared, State};
use super::wire::{self, DepartureKind, Key, ToRoot};
use super::{Answer, Part};
use crate::{Error, Result, error, name_ranks};

const BROKE: &str = "its connection broke: ";

/// How long after a deadline the bootstrap root's own timeout message may still arrive. It names the missing ranks.
const GRACE: Duration = Duration::from_secs(1);

/// A rank's control connection to the bootstrap root, and the news that has come over it.
pub struct Link {
    /// This rank.
    pub rank: usize,
    /// How many ranks the communicator has.
    pub size: usize,
    /// This rank's address and the bootstrap root's.
    pub(super) ends: (SocketAddr, SocketAddr),
    key: Key,
    shared: Arc<Shared>,
    lease: Arc<Lease>,
}

/// Keeps the link open. While one lives, peers expect that the rank's kernels may still send, even if it has left.
pub struct Lease(Arc<Shared>);

/// Why a round failed.
pub enum Broken {
    /// A rank that it needed is gone.
    Departed(Departure),
    /// It timed out, or the connection failed.
    Other(Error),
}

impl Link {
    /// Sends `part` for a round, and waits for the bootstrap root's answer. The caller makes one such call at a
    /// time.
    pub fn exchange(&self, call: &str, part: Part, timeout: Duration) -> Result<Answer, Broken> {
        let deadline = Instant::now() + timeout + GRACE;
        let mut part = Some(part);
        let mut state = self.shared.state.lock();
        loop {
            if let Some(answer) = state.answer.take_if(|_| part.is_none()) {
                return Ok(answer);
            }
            if let Some(fatal) = &state.fatal {
                return Err(Broken::Other(fatal.clone()));
            }
            if let Some(missing) = &state.missing {
                let missing = name_ranks(missing);
                return Err(Broken::Other(error!(
                    Timeout,
                    "{call} timed out after {timeout:?} waiting for {missing}"
                )));
            }
            if let Some(departure) =
                state.departures.iter().find(|departure| departure.devcomm.is_none())
            {
                return Err(Broken::Departed(departure.clone()));
            }
            if let Some(part) = part.take() {
                parking_lot::MutexGuard::unlocked(&mut state, || {
                    self.shared.send(&ToRoot::Round { part, timeout })
                });
            } else if self.shared.changed.wait_for(&mut state, deadline.remaining()).timed_out()
                && deadline.remaining().is_zero()
            {
                state.missing.get_or_insert(vec![0]);
            }
        }
    }

    /// Whether the caller is a forked child of the rank. It must then take none of the link's locks.
    pub fn is_inherited(&self) -> bool {
        self.shared.process.is_ancestor()
    }

    /// Fails with `Invalid` if the caller is a forked child of the rank.
    #[inline]
    pub fn refuse_child(&self) -> Result<()> {
        crate::refuse_child(self.shared.process)
    }

    /// Returns a lease, or `None` in a forked child.
    pub fn lease(&self) -> Option<Arc<Lease>> {
        (!self.is_inherited()).then(|| self.lease.clone())
    }

    /// A rank that has ended counts as gone only once its puts have passed through `receive_ring`.
    pub fn deliver_through(&self, receive_ring: std::sync::Weak<dyn warpwire_task::Backlog>) {
        *self.shared.receive_ring.lock() = Some(receive_ring);
    }

    /// Returns the departure of the first of `ranks` to be gone: it has ended, and all that it sent has landed.
    pub fn first_gone(&self, ranks: &[usize]) -> Option<Departure> {
        let state = self.shared.state.lock();
        let rank = *state.ended[..state.gone].iter().find(|rank| ranks.contains(rank))?;
        state.departures.iter().find(|who| who.rank == rank && who.devcomm.is_none()).cloned()
    }

    /// Returns the fatal error or timeout that has ended collective calls for good. Departures do not count.
    pub fn check(&self) -> Result<()> {
        let state = self.shared.state.lock();
        let timed_out = state.missing.as_ref().map(|missing| {
            error!(Timeout, "a collective call timed out waiting for {}", name_ranks(missing))
        });
        state.fatal.clone().or(timed_out).map_or(Ok(()), Err)
    }

    /// Makes departures from `parent` count here too, while the result lives. Rank `i` here is `members[i]` there.
    pub fn hear_from(&self, parent: &Self, members: Vec<usize>) -> Arc<dyn Watcher> {
        let news = Arc::new(Forward { to: self.shared.clone(), members });
        parent.watch(news.clone());
        news
    }

    /// Tells every rank that this one has failed, in one devcomm or altogether.
    pub fn fail(&self, devcomm: Option<u64>, reason: &str) {
        if self.is_inherited() {
            return;
        }
        let how = DepartureKind::Failed(reason.chars().take(1000).collect());
        self.shared.note(self.rank, devcomm, how.clone());
        self.shared.tell(devcomm, how);
    }

    /// Notes that the network connection to `peer` has closed, or broken for `cause`.
    pub fn lose(&self, peer: usize, cause: Option<&str>) {
        let how = cause
            .map_or(DepartureKind::Lost, |cause| DepartureKind::Failed(format!("{BROKE}{cause}")));
        self.shared.note(peer, None, how);
    }

    /// Returns the cause that [`lose`](Self::lose) was given for `peer`, if any.
    pub fn why_lost(&self, peer: usize) -> Option<String> {
        self.departures(Duration::ZERO, |_| true).into_iter().find_map(|who| match who.how {
            DepartureKind::Failed(why) if who.rank == peer => {
                why.strip_prefix(BROKE).map(str::to_owned)
            }
            _ => None,
        })
    }

    /// Says that this rank is done with a window or devcomm.
    pub fn retire(&self, id: u32) {
        self.shared.send(&ToRoot::Retire { id });
    }

    /// Has the links' thread call `free` with the id of each window or devcomm that all ranks have retired.
    pub fn on_retired(&self, free: impl Fn(u32) + Send + Sync + 'static) {
        self.shared.retired.get_or_init(|| Box::new(free));
    }

    /// A key that only holders of the job key can make from `nonce`.
    pub fn derive_key(&self, nonce: wire::Token) -> [u8; 32] {
        self.key.proof("transport", nonce, nonce).into()
    }

    /// The ranks whose process is still connected but does not answer: it is stopped, or its host is.
    pub fn silent(&self) -> Vec<usize> {
        let root_server_left = |state: &State| {
            state
                .departures
                .iter()
                .any(|who| who.rank == state.root_server && who.devcomm.is_none())
        };
        self.shared.state.lock().silent = None;
        self.shared.send(&ToRoot::CallRoll);
        let mut state = self.shared.state.lock();
        let unanswered = |state: &mut State| state.silent.is_none() && !root_server_left(state);
        clock::within(GRACE, |left| {
            !self.shared.changed.wait_while_for(&mut state, unanswered, left).timed_out()
        });
        state.silent.clone().unwrap_or_else(|| {
            if root_server_left(&state) { Vec::new() } else { vec![state.root_server] }
        })
    }

    /// Tells `watcher` of all departures, past and future.
    pub fn watch(&self, watcher: Arc<dyn Watcher>) {
        let mut state = self.shared.state.lock();
        state.departures.iter().for_each(|departure| watcher.departed(departure));
        state.watchers.retain(|watcher| watcher.strong_count() > 0);
        state.watchers.push(Arc::downgrade(&watcher));
    }

    /// The departures so far, once one is `expected` or `patience` has run out.
    pub fn departures(
        &self,
        patience: Duration,
        expected: impl Fn(&Departure) -> bool,
    ) -> Vec<Departure> {
        if self.is_inherited() {
            return Vec::new();
        }
        let mut state = self.shared.state.lock();
        self.shared.changed.wait_while_for(
            &mut state,
            |state| !state.departures.iter().any(&expected),
            patience,
        );
        state.departures.clone()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        let how = if std::thread::panicking() {
            DepartureKind::Failed("it panicked".into())
        } else {
            let state = self.shared.state.lock();
            let cause = |who: &Departure| match who.how {
                DepartureKind::Left { after } => after,
                _ => who.devcomm.is_none().then_some(who.rank),
            };
            DepartureKind::Left { after: state.departures.iter().find_map(cause) }
        };
        self.shared.say_farewell(how);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        match &self.0 {
            shared if shared.process.is_ancestor() => {}
            shared if exit::keeps(shared) => shared.send(&ToRoot::End),
            shared => shared.close(),
        }
    }
}
