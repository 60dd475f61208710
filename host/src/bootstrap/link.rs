//! A rank's connection to the hub.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::hub;
use super::wire::{self, Farewell, FromHub, Key, ToHub};
use crate::error::{Context, error, name_ranks};
use crate::{Error, Result};

/// How long after a deadline the hub's own verdict may still arrive. It names the missing ranks.
const GRACE: Duration = Duration::from_secs(1);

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
struct State {
    gathered: Option<Vec<Vec<u8>>>,
    /// The ranks that missed an all-gather. The others are out of step with them for good.
    missing: Option<Vec<usize>>,
    fatal: Option<Error>,
    /// The result of the last roll call.
    silent: Option<Vec<usize>>,
    departures: Vec<Departure>,
    watchers: Vec<Weak<dyn Watcher>>,
    /// The hub has passed rank 0's departure on. `departures` can have it sooner, from `fail`.
    root_announced: bool,
    closing: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    retired: OnceLock<Box<dyn Fn(u32) + Send + Sync>>,
}

pub(crate) struct Link {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// This rank's address and the hub's.
    pub(super) ends: (SocketAddr, SocketAddr),
    key: Key,
    socket: Arc<Mutex<TcpStream>>,
    shared: Arc<Shared>,
}

/// Why an all-gather failed.
pub(crate) enum Broken {
    Departed(Departure),
    Other(Error),
}

impl Link {
    /// Starts the hub, and joins it as rank 0.
    pub(crate) fn host(
        listener: TcpListener,
        size: usize,
        key: &[u8],
        timeout: Duration,
    ) -> Result<Self> {
        let address = listener.local_addr().cannot("read the listener's address")?;
        // Connected first, so that the hub never waits for a rank 0 that could not come.
        let socket = TcpStream::connect(address).cannot(format_args!("connect to {address}"))?;
        hub::spawn(listener, size, Key::new(key))?;
        Self::greet(socket, (0, size), key, timeout)
    }

    /// Joins the hub at one of `root`'s addresses, which may not be listening yet.
    pub(super) fn join(
        root: &[SocketAddr],
        place: (usize, usize),
        key: &[u8],
        timeout: Duration,
    ) -> Result<Self> {
        let started = Instant::now();
        loop {
            let mut failures = Vec::new();
            if let Some(socket) = dial(root, timeout, &mut failures) {
                return Self::greet(socket, place, key, timeout);
            }
            if started.elapsed() >= timeout {
                let (rank, failures) = (place.0, failures.join("; "));
                return Err(error!(
                    Timeout,
                    "rank {rank} could not reach rank 0 in {timeout:?} ({failures})"
                ));
            }
            std::thread::sleep(
                (started.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(200)),
            );
        }
    }

    /// Joins a hub that is known to have been listening, so that a refusal is final.
    pub(crate) fn join_now(
        root: &[SocketAddr],
        place: (usize, usize),
        key: &[u8],
        timeout: Duration,
    ) -> Result<Self> {
        let mut failures = Vec::new();
        match dial(root, timeout, &mut failures) {
            Some(socket) => Self::greet(socket, place, key, timeout),
            None => Err(failures.join("; ")).cannot("reach the new rank 0"),
        }
    }

    fn greet(
        socket: TcpStream,
        (rank, size): (usize, usize),
        key: &[u8],
        timeout: Duration,
    ) -> Result<Self> {
        let (key, nonce) = (Key::new(key), wire::random_token()?);
        let root = socket.peer_addr().cannot("read rank 0's address")?;
        let ends = (socket.local_addr().cannot("read this rank's address")?, root);
        let handshake = || {
            socket.set_nodelay(true)?;
            socket.set_read_timeout(Some(timeout))?;
            socket.set_write_timeout(Some(timeout))?;
            let FromHub::Challenge { nonce: challenge } =
                wire::receive(&socket, wire::HANDSHAKE_LIMIT)?
            else {
                return Err(io::Error::other("it does not speak warpwire's protocol"));
            };
            let (version, proof) =
                (warpwire_abi::VERSION, key.proof("member", challenge, nonce).into());
            wire::send(&socket, &ToHub::Hello { version, rank, size, nonce, proof })?;
            let answer = wire::receive(&socket, wire::HANDSHAKE_LIMIT)?;
            socket.set_read_timeout(None)?;
            Ok(
                matches!(answer, FromHub::Welcome { proof } if key.proof("hub", challenge, nonce) == proof),
            )
        };
        match handshake() {
            Ok(true) => {}
            Ok(false) => {
                return Err(error!(
                    Mismatch,
                    "rank {rank} and rank 0 at {root} have different job keys"
                ));
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                return Err(error!(
                    Timeout,
                    "rank 0 at {root} did not answer rank {rank} in {timeout:?}"
                ));
            }
            Err(cause) => return Err(cause).cannot(format_args!("greet rank 0 at {root}")),
        }

        let shared = Arc::new(Shared::default());
        let (incoming, listener) = (socket.try_clone().cannot("share a socket")?, shared.clone());
        let socket = Arc::new(Mutex::new(socket));
        let outgoing = socket.clone();
        let thread = std::thread::Builder::new().name("warpwire-link".into());
        thread
            .spawn(move || listener.listen(&incoming, &outgoing))
            .cannot("start the link's thread")?;
        Ok(Self { rank, size, ends, key, socket, shared })
    }

    /// Every rank's `part`, in rank order. The caller makes one such call at a time.
    pub(crate) fn all_gather(
        &self,
        call: &str,
        part: Vec<u8>,
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, Broken> {
        let deadline = Instant::now() + timeout + GRACE;
        let mut part = Some(part);
        let mut state = self.shared.state.lock();
        loop {
            if let Some(parts) = state.gathered.take_if(|_| part.is_none()) {
                return Ok(parts);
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
                    self.send(&ToHub::Gather { part, timeout })
                });
            } else if self.shared.changed.wait_until(&mut state, deadline).timed_out() {
                state.missing.get_or_insert(vec![0]);
            }
        }
    }

    /// What has ended collective calls for good, other than a departure.
    pub(crate) fn check(&self) -> Result<()> {
        let state = self.shared.state.lock();
        let timed_out = state.missing.as_ref().map(|missing| {
            error!(Timeout, "a collective call timed out waiting for {}", name_ranks(missing))
        });
        state.fatal.clone().or(timed_out).map_or(Ok(()), Err)
    }

    /// While the result lives, a failure in `parent` counts here too. Our first ranks are its `members`.
    pub(crate) fn hear_from(&self, parent: &Self, members: Vec<usize>) -> Arc<dyn Watcher> {
        let news = Arc::new(Forward { to: self.shared.clone(), members });
        parent.watch(news.clone());
        news
    }

    /// Tells every rank that this one has failed, in one devcomm or altogether.
    pub(crate) fn fail(&self, devcomm: Option<u64>, reason: &str) {
        let how = Farewell::Failed(reason.chars().take(1000).collect());
        self.shared.note(self.rank, devcomm, how.clone());
        self.send(&ToHub::Depart { devcomm, how });
    }

    /// Notes that the network connection to `peer` has closed, or broken for `cause`.
    pub(crate) fn lose(&self, peer: usize, cause: Option<&str>) {
        let how = cause.map_or(Farewell::Lost, |cause| {
            Farewell::Failed(format!("its connection broke: {cause}"))
        });
        self.shared.note(peer, None, how);
    }

    /// Says that this rank is done with a window or devcomm.
    pub(crate) fn retire(&self, id: u32) {
        self.send(&ToHub::Retire { id });
    }

    /// Has the link's thread call `free` when all ranks are done with one.
    pub(crate) fn on_retired(&self, free: impl Fn(u32) + Send + Sync + 'static) {
        self.shared.retired.get_or_init(|| Box::new(free));
    }

    /// A key that only holders of the job key can make from `nonce`.
    pub(crate) fn derive_key(&self, nonce: wire::Token) -> [u8; 32] {
        self.key.proof("transport", nonce, nonce).into()
    }

    /// The ranks whose process is still connected but does not answer: it is stopped, or its host is.
    pub(crate) fn silent(&self) -> Vec<usize> {
        let hub_left = |state: &State| {
            state.departures.iter().any(|who| who.rank == 0 && who.devcomm.is_none())
        };
        self.shared.state.lock().silent = None;
        self.send(&ToHub::CallRoll);
        let mut state = self.shared.state.lock();
        self.shared.changed.wait_while_for(
            &mut state,
            |state| state.silent.is_none() && !hub_left(state),
            GRACE,
        );
        state.silent.clone().unwrap_or_else(|| if hub_left(&state) { Vec::new() } else { vec![0] })
    }

    /// Tells `watcher` of all departures, past and future.
    pub(crate) fn watch(&self, watcher: Arc<dyn Watcher>) {
        let mut state = self.shared.state.lock();
        state.departures.iter().for_each(|departure| watcher.departed(departure));
        state.watchers.retain(|watcher| watcher.strong_count() > 0);
        state.watchers.push(Arc::downgrade(&watcher));
    }

    /// The departures so far, once one is `expected` or `patience` has run out.
    pub(crate) fn departures(
        &self,
        patience: Duration,
        expected: impl Fn(&Departure) -> bool,
    ) -> Vec<Departure> {
        let mut state = self.shared.state.lock();
        self.shared.changed.wait_while_for(
            &mut state,
            |state| !state.departures.iter().any(&expected),
            patience,
        );
        state.departures.clone()
    }

    /// If the hub is gone, the link's thread says so.
    fn send(&self, message: &ToHub) {
        let _ = wire::send(&*self.socket.lock(), message);
    }
}

fn dial(root: &[SocketAddr], timeout: Duration, failures: &mut Vec<String>) -> Option<TcpStream> {
    for address in root {
        let connected = TcpStream::connect_timeout(address, timeout / root.len() as u32);
        // While nobody listens on a local port, TCP can connect a socket to itself.
        match connected.and_then(|socket| Ok((socket.local_addr()?, socket))) {
            Ok((local, _)) if local == *address => {}
            Ok((_, socket)) => return Some(socket),
            Err(cause) => failures.push(format!("{address}: {cause}")),
        }
    }
    None
}

impl Drop for Link {
    fn drop(&mut self) {
        let how = if std::thread::panicking() {
            Farewell::Failed("it panicked".into())
        } else {
            let state = self.shared.state.lock();
            let cause = |who: &Departure| match who.how {
                Farewell::Left { after } => after,
                _ => who.devcomm.is_none().then_some(who.rank),
            };
            Farewell::Left { after: state.departures.iter().find_map(cause) }
        };
        self.send(&ToHub::Depart { devcomm: None, how });
        if self.rank == 0 {
            // The hub ends with this process. Let it pass the word on first, or it would look like a crash.
            let mut state = self.shared.state.lock();
            self.shared.changed.wait_while_for(&mut state, |state| !state.root_announced, GRACE);
        }
        self.shared.state.lock().closing = true;
        let _ = self.socket.lock().shutdown(Shutdown::Both);
    }
}

struct Forward {
    to: Arc<Shared>,
    members: Vec<usize>,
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
    fn listen(&self, socket: &TcpStream, outgoing: &Mutex<TcpStream>) {
        while let Ok(message) = wire::receive(socket, wire::FRAME_LIMIT) {
            match message {
                FromHub::Gathered(parts) => self.state.lock().gathered = Some(parts),
                FromHub::TimedOut { missing } => self.state.lock().missing = Some(missing),
                FromHub::Fatal(error) => self.state.lock().fatal = Some(error),
                FromHub::Departed { rank, devcomm, how } => {
                    self.state.lock().root_announced |= rank == 0 && devcomm.is_none();
                    self.note(rank, devcomm, how);
                }
                FromHub::Retired { id } => self.retired.get().iter().for_each(|free| free(id)),
                FromHub::RollCall => drop(wire::send(&*outgoing.lock(), &ToHub::Present)),
                FromHub::Silent(ranks) => self.state.lock().silent = Some(ranks),
                FromHub::Challenge { .. } | FromHub::Welcome { .. } | FromHub::WrongKey => break,
            }
            self.changed.notify_all();
        }
        if !self.state.lock().closing {
            self.note(0, None, Farewell::Lost);
        }
    }

    fn note(&self, rank: usize, devcomm: Option<u64>, how: Farewell) {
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
