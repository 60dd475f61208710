//! The progress engine: one thread that serves some contexts through one transport.

mod check;
mod context;
pub(crate) mod fuzz;
mod gauge;
mod ring;
mod spec;

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};

use self::context::Context;
pub use self::gauge::Gauge;
pub use self::spec::{ContextSpec, Owner};
use crate::clock::Instant;
use crate::idle::Idler;
use crate::transport::{Event, Token};
use crate::{Transport, Waker, Windows};

/// At the end, how long peers may go without taking any of what is left to send.
const LINGER: Duration = Duration::from_secs(2);
/// While alert, the rings are read this many times for each poll of the transport, which costs a
/// system call.
const SWEEPS_PER_POLL: usize = 32;
/// An engine that is never idle still does its housekeeping this often.
const ROUNDS_PER_TENDING: u32 = 4096;

enum Command {
    Open(ContextSpec),
    Close { devcomm: u32 },
    AfterPosted(Arc<dyn Send + Sync>),
    End,
}

/// An engine thread. Dropping it sends what is left, and ends the thread.
pub struct Engine {
    handle: Handle,
    thread: Option<JoinHandle<()>>,
}

/// Gives an engine its orders. Once the engine has ended, they do nothing.
#[derive(Clone)]
pub struct Handle {
    commands: Sender<Command>,
    waker: Waker,
}

impl Engine {
    /// Starts the thread. It polls without napping for `alert` after any work, and calls `lost` with
    /// the rank, and the cause unless it simply closed, when a peer's connection breaks.
    pub fn spawn(
        mut transport: impl Transport,
        windows: Arc<Windows>,
        alert: Duration,
        lost: impl Fn(usize, Option<&str>) + Send + 'static,
    ) -> io::Result<Self> {
        let (idler, (commands, queued)) = (Idler::new(alert)?, crossbeam_channel::unbounded());
        let waker = idler.waker();
        transport.set_waker(waker.clone());
        let worker = Worker {
            transport,
            contexts: Vec::new(),
            opened: 0,
            windows,
            events: Vec::new(),
            lost,
            ending: None,
        };
        let thread = std::thread::Builder::new().name("warpwire-proxy".into());
        let thread = thread.spawn(move || worker.run(&queued, idler))?;
        Ok(Self { handle: Handle { commands, waker }, thread: Some(thread) })
    }

    /// The way to give it orders.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }
}

impl Handle {
    /// Starts serving a context.
    pub fn open(&self, context: ContextSpec) {
        self.send(Command::Open(context));
    }

    /// Stops serving a devcomm's contexts, once what they hold is complete. No kernel uses them.
    pub fn close(&self, devcomm: u32) {
        self.send(Command::Close { devcomm });
    }

    /// Drops `guard` once every descriptor that has been published so far has completed.
    pub fn after_posted(&self, guard: Arc<dyn Send + Sync>) {
        self.send(Command::AfterPosted(guard));
    }

    /// Makes the thread alert, since a kernel is about to start.
    pub fn wake(&self) {
        self.waker.wake();
    }

    fn send(&self, command: Command) {
        let _ = self.commands.send(command);
        self.wake();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.handle.send(Command::End);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Worker<T, L> {
    /// Dropped before the contexts, whose memory it may be using.
    transport: T,
    /// In the order of their numbers.
    contexts: Vec<Context>,
    opened: u64,
    windows: Arc<Windows>,
    events: Vec<Event>,
    lost: L,
    /// Once it has been told to end: when it last made progress.
    ending: Option<Instant>,
}

impl<T: Transport, L: Fn(usize, Option<&str>)> Worker<T, L> {
    fn run(mut self, commands: &Receiver<Command>, mut idler: Idler) {
        let mut busy_rounds = 0_u32;
        loop {
            commands.try_iter().for_each(|command| self.obey(command));
            if self.round() {
                idler.worked();
                self.ending = self.ending.map(|_| Instant::now());
                busy_rounds = busy_rounds.wrapping_add(1);
                if busy_rounds.is_multiple_of(ROUNDS_PER_TENDING) {
                    self.contexts.retain_mut(Context::tend);
                }
                continue;
            }
            self.contexts.retain_mut(Context::tend);
            if self.ending.is_some_and(|last| {
                last.elapsed() > LINGER + self.transport.patience()
                    || (self.contexts.is_empty() && self.transport.close())
            }) {
                return;
            }
            let watching =
                !self.contexts.is_empty() || self.transport.is_watching() || self.ending.is_some();
            idler.rest(self.transport.readiness(), watching, self.transport.next_timer());
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Open(spec) => {
                self.opened += 1;
                self.transport.open(self.opened, spec.devcomm, spec.index);
                self.contexts.push(Context::new(self.opened, spec));
            }
            Command::Close { devcomm } => {
                self.contexts
                    .iter_mut()
                    .filter(|context| context.devcomm() == devcomm)
                    .for_each(Context::close);
            }
            Command::AfterPosted(guard) => {
                self.contexts.iter_mut().for_each(|context| context.hold(guard.clone()));
            }
            Command::End => {
                self.ending = Some(Instant::now());
                self.contexts.iter_mut().for_each(Context::close);
            }
        }
    }

    fn round(&mut self) -> bool {
        let mut progress = false;
        for _ in 0..SWEEPS_PER_POLL.div_ceil(self.contexts.len().max(1)) {
            for context in &mut self.contexts {
                progress |= context.drain(&self.windows, &mut self.transport);
            }
            if progress {
                break;
            }
        }
        progress |= self.transport.poll(&mut self.events);
        for event in self.events.drain(..) {
            let (Token { context, batch }, failed) = match event {
                Event::Done(token) => (token, None),
                Event::ReadFailed(token, peer) => (token, Some(peer)),
                Event::Lost(peer, cause) => {
                    (self.lost)(peer as usize, cause.as_deref());
                    continue;
                }
            };
            if let Ok(index) =
                self.contexts.binary_search_by_key(&context, |context| context.number)
            {
                self.contexts[index].finish(batch, failed, &mut self.transport);
            }
        }
        progress
    }
}
