//! Launches the progress kernel, which drains the receive ring when none of the application's kernels does.

use std::sync::{Arc, Weak};
use std::time::Duration;

use warpwire_bootstrap::{OrCannot, Result};
use warpwire_kernels::progress::{THREADS, progress};
use warpwire_proxy::ReceiveRing;
use warpwire_task::Backlog;
use warpwire_task::{Idler, Runner, Step, Task};

use super::Network;
use crate::control::Control;
use crate::queue::{Awaited, Grid, Queue, Resources, Waiter};

/// How long the application's kernels get to drain the ring before the progress kernel is launched.
const GRACE: Duration = Duration::from_micros(100);
/// A block takes one large delivery at a time, and waits out PCIe's latency for each. So a backlog of this many slots gets more blocks.
const BACKLOG: u32 = 16;
const MOST_BLOCKS: usize = 4;
/// The task sleeps after this many polls with no new delivery. Until then, waking it costs the proxy nothing.
const LOOKS_BEFORE_RESTING: u32 = 50;

pub(super) struct ProgressKernel {
    /// Dropped first, which ends the task.
    _alive: Arc<()>,
    _runner: Runner,
}

struct Worker {
    stream: Queue,
    resources: Arc<Resources>,
    receive_ring: Arc<ReceiveRing>,
    control: Weak<Control>,
    alive: Weak<()>,
    /// The receive ring's tail at the last poll, and for how many polls it has not moved.
    pushed: u32,
    quiet: u32,
}

impl ProgressKernel {
    pub(super) fn start(network: &Network, receive_ring: Arc<ReceiveRing>) -> Result<Self> {
        let resources = Arc::new(Resources::for_progress(
            network.device,
            network.proxy,
            network.receive_ring_memory.clone(),
        )?);
        let (stream, alive) = (Queue::new(network.device, None)?, Arc::new(()));
        let idler = Idler::new(Duration::ZERO).cannot("make an event")?;
        receive_ring.set_progress(idler.waker());
        let (control, pushed) = (network.control.clone(), receive_ring.pushed());
        let worker = Worker {
            stream,
            resources,
            receive_ring,
            control,
            alive: Arc::downgrade(&alive),
            pushed,
            quiet: 0,
        };
        Ok(Self {
            _alive: alive,
            _runner: Runner::start(worker, idler).cannot("start the progress kernel's thread")?,
        })
    }
}

impl Task for Worker {
    fn name(&self) -> &'static str {
        "warpwire-recv"
    }

    fn step(&mut self) -> Step {
        if self.alive.strong_count() == 0 {
            return Step::Finished;
        }
        let pushed = self.receive_ring.pushed();
        let same = std::mem::replace(&mut self.pushed, pushed) == pushed;
        self.quiet = if same { self.quiet.saturating_add(1) } else { 0 };
        if self.quiet > LOOKS_BEFORE_RESTING && self.receive_ring.has_applied(pushed) {
            return Step::Idle { watching: false, timer: None };
        }
        std::thread::sleep(GRACE);
        if self.receive_ring.has_applied(pushed) {
            return Step::Worked;
        }
        let is_behind =
            !self.receive_ring.has_applied(self.receive_ring.pushed().wrapping_sub(BACKLOG));
        let blocks = if is_behind && self.stream.cuda().is_some() { MOST_BLOCKS } else { 1 };
        let launched = self.stream.launch(&self.resources, Grid::new(blocks, THREADS), &progress());
        let Err(cause) =
            launched.and_then(|()| self.stream.synchronize(&mut Waiter::new(Awaited::default())))
        else {
            return Step::Worked;
        };
        if let Some(control) = self.control.upgrade() {
            control.link.fail(None, &format!("its progress kernel failed: {cause}"));
        }
        Step::Finished
    }
}
