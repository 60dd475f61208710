//! Finds out when the NIC is done with what kernels have posted. A kernel can end without a flush, and
//! memory that is deregistered under a request breaks the whole queue pair.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use warpwire_abi::gdaki::{Fixed, Queue, ReadyIndex};
use warpwire_abi::mlx5::{SLOT_BYTES, Syndrome, Tail};
use warpwire_bootstrap::{OrCannot, Result};
use warpwire_task::clock::Instant;
use warpwire_task::{Idler, Runner, Step, Task, Waker};

use super::{Devcomms, Queues};

const PAUSE: Duration = Duration::from_micros(200);
/// At shutdown, how long to wait for a NIC that completes none of the remaining requests.
const LINGER: Duration = Duration::from_secs(2);

type Guard = Arc<dyn Send + Sync>;

/// A task of its own, because reading a GPU's memory can block. Dropping it waits for what is left.
pub(super) struct Drainer {
    handle: Drain,
    _runner: Runner,
}

/// Sends the drainer the guards to drop. `None` tells it to shut down.
#[derive(Clone)]
pub(crate) struct Drain(Sender<Option<Guard>>, Waker);

struct Worker {
    devcomms: Arc<Devcomms>,
    queued: Receiver<Option<Guard>>,
    /// The guards that arrived while it was waiting on behalf of earlier ones.
    orders: Vec<Option<Guard>>,
}

impl Drainer {
    pub(super) fn start(devcomms: Arc<Devcomms>) -> Result<Self> {
        let (idler, (orders, queued)) =
            (Idler::new(Duration::ZERO).cannot("make an event")?, channel());
        let handle = Drain(orders, idler.waker());
        let runner = Runner::start(Worker { devcomms, queued, orders: Vec::new() }, idler);
        Ok(Self { handle, _runner: runner.cannot("start GDAKI's thread")? })
    }

    pub(super) fn handle(&self) -> Drain {
        self.handle.clone()
    }
}

impl Drain {
    /// Drops `guard` once every request that has been posted so far has completed.
    pub(crate) fn after_posted(&self, guard: Guard) {
        let _ = self.0.send(Some(guard));
        self.1.wake();
    }
}

impl Drop for Drainer {
    fn drop(&mut self) {
        let _ = self.handle.0.send(None);
    }
}

impl Task for Worker {
    fn name(&self) -> &'static str {
        "warpwire-drain"
    }

    fn step(&mut self) -> Step {
        let Self { devcomms, queued, orders } = self;
        orders.extend(queued.try_iter());
        if orders.is_empty() {
            return Step::Idle { watching: false, timer: None };
        }
        let due = std::mem::take(orders);
        let ending = due.iter().any(Option::is_none);
        for queues in devcomms.all() {
            let given_up = |stalled: Duration| {
                orders.extend(queued.try_iter());
                stalled > LINGER && (ending || orders.iter().any(Option::is_none))
            };
            if let Err(cause) = settle(&queues, given_up) {
                tracing::warn!(%cause, "cannot read GDAKI's queues");
            }
        }
        if ending { Step::Finished } else { Step::Worked }
    }
}

/// What the host can see of a queue.
struct Progress {
    completions: u64,
    peer: u64,
    /// The positions up to which requests have been written, have had their doorbell rung, and are known to kernels
    /// to have completed.
    ready: u64,
    rung: u64,
    completed: u64,
}

/// Waits until the requests written so far have completed, or until `given_up` accepts the time since the last
/// progress.
fn settle(queues: &Queues, mut given_up: impl FnMut(Duration) -> bool) -> Result<()> {
    let goals: Vec<_> = look(queues)?.iter().map(|queue| queue.ready).collect();
    let (mut before, mut since) = (u64::MAX, Instant::now());
    loop {
        // After a fault, requests whose doorbell has not been rung may never be.
        let (faulted, mut left) = (queues.status.fault().is_some(), 0);
        for (queue, &goal) in look(queues)?.iter().zip(&goals) {
            left += outstanding(queues, queue, if faulted { goal.min(queue.rung) } else { goal })?;
        }
        if left < before {
            (before, since) = (left, Instant::now());
        }
        if left == 0 || given_up(since.elapsed()) {
            return Ok(());
        }
        std::thread::sleep(PAUSE.max(since.elapsed() / 16).min(LINGER / 16));
    }
}

fn look(queues: &Queues) -> Result<Vec<Progress>> {
    let mut bytes = vec![0; queues.shape.queues * size_of::<Queue>()];
    queues.memory.control.read_at(queues.shape.queue(0), &mut bytes)?;
    let progress = |queue: &[u8]| {
        let word = |offset: usize| bytemuck::pod_read_unaligned::<u64>(&queue[offset..][..8]);
        let (ready_index, completed) = (
            ReadyIndex::unpack(word(offset_of!(Queue, ready_index))),
            word(offset_of!(Queue, completed)),
        );
        let ready = completed.wrapping_add_signed(
            ready_index.ready.wrapping_sub(completed as u32).cast_signed().into(),
        );
        let completions = word(offset_of!(Queue, fixed) + offset_of!(Fixed, completions));
        let peer = word(offset_of!(Queue, fixed) + offset_of!(Fixed, peer));
        Progress {
            completions,
            peer,
            ready,
            rung: ready - u64::from(ready_index.unrung),
            completed,
        }
    };
    Ok(bytes.chunks(size_of::<Queue>()).map(progress).collect())
}

/// How many of the requests before `goal` have no completion yet.
fn outstanding(queues: &Queues, queue: &Progress, goal: u64) -> Result<u64> {
    if queue.completed >= goal {
        return Ok(0);
    }
    let (arena, depth) = (&queues.memory.arena, queues.shape.depth);
    let mut ring = vec![0; depth * SLOT_BYTES];
    arena.read_at((queue.completions - arena.address) as usize, &mut ring)?;
    let word = |position: u64, offset: u64| {
        bytemuck::pod_read_unaligned(
            &ring[position as usize % depth * SLOT_BYTES + offset as usize..][..4],
        )
    };
    let outcome =
        |position: u64| Tail(word(position, Tail::OFFSET)).outcome(position, depth as u32);
    // Report a failed completion here, since no kernel may be left to poll it.
    if let Some(failed) = (queue.completed..goal).find(|position| outcome(*position) == Some(false))
    {
        let syndrome = Syndrome::decode(word(failed, Syndrome::OFFSET));
        queues.unanswered(queue.peer as usize).store(syndrome.0.into(), Ordering::Relaxed);
    }
    Ok((queue.completed..goal).rev().take_while(|position| outcome(*position).is_none()).count()
        as u64)
}
