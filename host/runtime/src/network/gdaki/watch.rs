//! The task that rings doorbells for a rank's kernels and reports its queues' failures. It makes no CUDA call, so
//! nothing can block it.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use warpwire_abi::mlx5::Syndrome;
use warpwire_bootstrap::{OrCannot, Result};
use warpwire_rdma::Nic;
use warpwire_task::{Idler, Runner, Step, Task};

use super::{Devcomms, Queues};
use crate::network::Losses;

/// While it is busy with doorbells, it looks for failures this often.
const TENDING: Duration = Duration::from_millis(1);

pub(super) struct Watcher {
    /// Dropped first, which ends the task.
    _alive: Arc<()>,
    runner: Runner,
}

struct Worker {
    devcomms: Arc<Devcomms>,
    nic: Arc<Nic>,
    losses: Losses,
    tended: Instant,
    alive: Weak<()>,
}

impl Watcher {
    pub(super) fn start(
        devcomms: Arc<Devcomms>,
        nic: Arc<Nic>,
        losses: Losses,
        alert: Duration,
    ) -> Result<Self> {
        let (idler, alive) = (Idler::new(alert).cannot("make an event")?, Arc::new(()));
        let worker =
            Worker { devcomms, nic, losses, tended: Instant::now(), alive: Arc::downgrade(&alive) };
        Ok(Self {
            _alive: alive,
            runner: Runner::start(worker, idler).cannot("start GDAKI's thread")?,
        })
    }

    pub(super) fn wake(&self) {
        self.runner.wake();
    }
}

impl Task for Worker {
    fn name(&self) -> &'static str {
        "warpwire-gdaki"
    }

    fn step(&mut self) -> Step {
        if self.alive.strong_count() == 0 {
            return Step::Finished;
        }
        let all = self.devcomms.all();
        let doorbells = all.iter().flat_map(|queues| &queues.assisted);
        // SAFETY: the queues hold the memory.
        let rang = doorbells.fold(false, |rang, doorbell| unsafe { doorbell.serve() } | rang);
        if self.tended.elapsed() >= TENDING {
            self.tended = Instant::now();
            let gone = std::mem::take(&mut *self.devcomms.gone.lock());
            all.iter().for_each(|queues| tend(queues, &gone, &self.nic, &self.losses));
        }
        if rang { Step::Worked } else { Step::Idle { watching: !all.is_empty(), timer: None } }
    }

    fn has_work(&mut self) -> bool {
        let any_gone = !self.devcomms.gone.lock().is_empty();
        self.devcomms.all().iter().any(|queues| {
            let mut unanswered = (0..queues.shape.ranks).map(|peer| queues.unanswered(peer));
            // SAFETY: the queues hold the memory.
            queues.assisted.iter().any(|doorbell| unsafe { doorbell.is_asked() })
                || any_gone
                || queues.owner.needs_tending()
                || unanswered.any(|word| word.load(Ordering::Relaxed) != 0)
        })
    }
}

/// Halts the queue pairs to the ranks that are `gone`. Reports the peers that stopped answering, and then the kernel's
/// fault, of which they may be the cause.
fn tend(queues: &Queues, gone: &[usize], nic: &Nic, losses: &Losses) {
    if !gone.is_empty() {
        for (peer, pair) in queues.pairs.lock().iter().filter(|(peer, _)| gone.contains(peer)) {
            pair.halt().unwrap_or_else(|cause| {
                tracing::debug!("cannot halt a queue pair to rank {peer}: {cause}")
            });
        }
    }
    for peer in 0..queues.shape.ranks {
        let word = queues.unanswered(peer);
        if let syndrome @ 1.. = word.load(Ordering::Relaxed) {
            word.store(0, Ordering::Relaxed);
            let why = format!("port {nic} reports {}{}", Syndrome(syndrome as u16), nic.reports());
            losses.lose(peer, Some(&why));
        }
    }
    queues.owner.tend();
}
