//! Launches a short kernel to serve the inbox when none of the application's does.

use std::sync::{Arc, Weak};
use std::time::Duration;

use warpwire_bootstrap::{Context, Result};
use warpwire_kernels::relay::{THREADS, relay};
use warpwire_proxy::Inbox;
use warpwire_task::Backlog;
use warpwire_task::{Idler, Runner, Step, Task};

use super::Network;
use crate::control::Control;
use crate::queue::{Awaited, Grid, Queue, Resources, Waiter};

/// How long the application's own waits get to take a delivery.
const GRACE: Duration = Duration::from_micros(100);
/// The task rests after this many quiet looks. Until then, waking it costs the proxy nothing.
const LOOKS_BEFORE_RESTING: u32 = 50;

pub(super) struct Relay {
    /// Dropped first, which ends the task.
    _alive: Arc<()>,
    _runner: Runner,
}

struct Worker {
    stream: Queue,
    resources: Arc<Resources>,
    inbox: Arc<Inbox>,
    control: Weak<Control>,
    alive: Weak<()>,
    /// The inbox's end at the last look, and for how many looks it has been there.
    pushed: u32,
    quiet: u32,
}

impl Relay {
    pub(super) fn start(network: &Network, inbox: Arc<Inbox>) -> Result<Self> {
        let resources = Arc::new(Resources::for_relay(
            network.device,
            network.proxy,
            network.inbox_memory.clone(),
        )?);
        let (stream, alive) = (Queue::new(network.device)?, Arc::new(()));
        let idler = Idler::new(Duration::ZERO).cannot("make an event")?;
        inbox.set_relay(idler.waker());
        let (control, pushed) = (network.control.clone(), inbox.pushed());
        let worker = Worker {
            stream,
            resources,
            inbox,
            control,
            alive: Arc::downgrade(&alive),
            pushed,
            quiet: 0,
        };
        Ok(Self {
            _alive: alive,
            _runner: Runner::start(worker, idler).cannot("start the relay's thread")?,
        })
    }
}

impl Task for Worker {
    fn name(&self) -> &'static str {
        "warpwire-relay"
    }

    fn step(&mut self) -> Step {
        if self.alive.strong_count() == 0 {
            return Step::Finished;
        }
        let pushed = self.inbox.pushed();
        let same = std::mem::replace(&mut self.pushed, pushed) == pushed;
        self.quiet = if same { self.quiet.saturating_add(1) } else { 0 };
        if self.quiet > LOOKS_BEFORE_RESTING && self.inbox.has_applied(pushed) {
            return Step::Idle { watching: false, timer: None };
        }
        std::thread::sleep(GRACE);
        if self.inbox.has_applied(pushed) {
            return Step::Worked;
        }
        let launched = self.stream.launch(&self.resources, Grid::new(1, THREADS), &relay());
        let Err(cause) =
            launched.and_then(|()| self.stream.synchronize(&mut Waiter::new(Awaited::default())))
        else {
            return Step::Worked;
        };
        if let Some(control) = self.control.upgrade() {
            control.link.fail(None, &format!("its relay kernel failed: {cause}"));
        }
        Step::Finished
    }
}
