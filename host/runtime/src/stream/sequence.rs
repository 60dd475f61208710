//! Keeps calls that share state in the order in which they were made, on whatever streams.
//!
//! Each call ends with an event, for which the next one waits if it is on another stream. The caller
//! replays its own CUDA graphs unseen, so those carry the wait and the event as nodes. CUDA binds a wait
//! node to the event's latest record when the graph is launched, which is the order of the host's calls.

use std::ops::DerefMut;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};

use parking_lot::Mutex;
use warpwire_bootstrap::{Result, ensure};
use warpwire_task::fork::Process;

use super::Stream;
use crate::communicator::Communicator;
use crate::control::parting::Pending;
use crate::cuda::{Capture, Event, Node, retire};
use crate::devcomm::DevComm;
use crate::device::Device;
use crate::queue::{Queue, cpu, cuda};

/// How many of the caller's captures can take calls of one sequence at the same time.
const CAPTURES: usize = 16;

/// Calls that must not overlap. Clones are the same sequence.
#[derive(Clone)]
pub struct Sequence {
    device: Device,
    process: Process,
    last: Arc<Mutex<Last>>,
}

/// The last call.
#[derive(Default)]
struct Last {
    /// The id of its stream.
    stream: Option<u64>,
    /// On the emulator: a channel that is disconnected when the call ends.
    end: Option<Receiver<()>>,
    /// With the race checker: the point at which it ends.
    point: Option<warpwire_check::Event>,
    /// On a GPU: an event that is recorded when the call ends.
    event: Option<Event>,
    /// The caller's latest captures. If there are any, the last call may have been in a replay.
    captures: Vec<Captured>,
    /// Whether the event stands in for streams that were only lent.
    watched: bool,
}

/// The last call in one of the caller's captures.
struct Captured {
    id: u64,
    stream: u64,
    ends: Vec<Node>,
    /// Records the event after `ends`. One such node for a whole graph keeps its kernels back to back.
    record: Node,
}

impl Sequence {
    /// Returns an empty sequence, for calls on `comm`.
    pub fn new(comm: &Communicator) -> Self {
        Self { device: comm.0.device, process: Process::current(), last: Arc::default() }
    }

    /// Runs `enqueue`, whose work on `stream` starts when the last call is over.
    pub fn run(&self, stream: &Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        Self::run_in_all(&mut [self], stream, enqueue)
    }

    /// Makes `stream` wait for the last call, and report the faults of `devcomm`, which the calls have run on.
    pub fn follow(&self, stream: &Stream, devcomm: &DevComm) -> Result<()> {
        stream.note(devcomm);
        self.run(stream, || Ok(()))
    }

    /// Runs `enqueue` as [`run`](Self::run) does, after the last call of each of `sequences`. None may be listed
    /// twice.
    pub fn run_in_all(
        sequences: &mut [&Self],
        stream: &Stream,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let theirs = stream.device();
        for &Self { device: ours, process, .. } in sequences.iter().copied() {
            // A forked child could find the lock held for ever.
            warpwire_bootstrap::refuse_child(process)?;
            ensure!(ours == theirs, "the call runs on {ours}, but its stream is on {theirs}");
        }
        if stream.note_sequences(sequences) {
            return enqueue();
        }
        // All threads lock in one order.
        sequences.sort_unstable_by_key(|sequence| Arc::as_ptr(&sequence.last));
        let mut lasts: Vec<_> = sequences.iter().map(|sequence| sequence.last.lock()).collect();
        match &stream.queue {
            Queue::Cpu(queue) => emulate(&mut lasts, (stream.id, queue), enqueue),
            Queue::Cuda(queue) => {
                if stream.is_lent() {
                    sequences
                        .iter()
                        .zip(&mut lasts)
                        .for_each(|(one, last)| one.lend(last, stream, queue));
                }
                let holds = || Vec::from_iter(sequences.iter().copied().cloned());
                queue.enqueue(holds, |capture| match capture {
                    None => launch(&mut lasts, (stream.lasting_id(queue)?, queue), enqueue),
                    Some(capture) => stream.in_callers_graph(sequences, || {
                        add_nodes(&mut lasts, (stream.id, queue), capture, enqueue)
                    }),
                })
            }
        }
    }

    /// Prepares a call on a lent stream. Until it is over, no memory is freed and the rank does not leave.
    fn lend(&self, last: &mut Last, stream: &Stream, queue: &cuda::CudaQueue) {
        if !std::mem::replace(&mut last.watched, true) {
            retire::watch(queue.gpu, self.last.clone());
            stream.outlast(self);
        }
    }

    /// Returns whether a call has been enqueued or replayed, and is not over.
    pub fn is_busy(&self) -> bool {
        let last = self.last.lock();
        let emulated =
            last.end.as_ref().is_some_and(|end| end.try_recv() == Err(TryRecvError::Empty));
        emulated || last.event.as_ref().is_some_and(Event::is_ahead)
    }
}

impl retire::Watched for Mutex<Last> {
    fn may_be_busy(&self) -> bool {
        self.try_lock().is_none_or(|last| last.event.as_ref().is_some_and(Event::is_ahead))
    }
}

impl Pending for Mutex<Last> {
    fn is_ahead(&self) -> bool {
        self.lock().event.as_ref().is_some_and(Event::is_ahead)
    }
}

impl PartialEq for Sequence {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.last, &other.last)
    }
}

impl Stream {
    /// Returns whether [`Stream::capture`] is under way. If so, it notes `sequences`, so that each replay of the
    /// graph runs as one call in them.
    fn note_sequences(&self, sequences: &[&Sequence]) -> bool {
        let Some(captured) = &mut *self.captured.borrow_mut() else { return false };
        for &sequence in sequences {
            if !captured.sequences.contains(sequence) {
                captured.sequences.push(sequence.clone());
            }
        }
        true
    }

    /// Keeps the rank from leaving while the event of `sequence` shows a call in flight.
    fn outlast(&self, sequence: &Sequence) {
        if let Some(control) = self.owner.upgrade() {
            control.unattended.add_replays(Arc::<Mutex<Last>>::downgrade(&sequence.last));
        }
    }

    /// Runs `capture`, whose replays the rank must outlast.
    fn in_callers_graph(
        &self,
        sequences: &[&Sequence],
        capture: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        sequences.iter().for_each(|sequence| self.outlast(sequence));
        self.sequenced.set(true);
        let outcome = capture();
        self.sequenced.set(false);
        outcome
    }
}

// In these three functions, if `enqueue` fails half way, the next call still waits for what it has enqueued.

fn emulate(
    lasts: &mut [impl DerefMut<Target = Last>],
    (id, queue): (u64, &cpu::CpuQueue),
    enqueue: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut ends = Vec::new();
    for last in lasts.iter_mut() {
        let (end, ended) = mpsc::channel();
        ends.push(end);
        if let (Some(before), true) = (last.end.replace(ended), last.stream.replace(id) != Some(id))
        {
            queue.wait_for(before, last.point.take())?;
        }
    }
    let outcome = enqueue();
    let point = queue.record()?;
    lasts.iter_mut().for_each(|last| last.point.clone_from(&point));
    outcome.and(queue.keep(ends))
}

fn launch(
    lasts: &mut [impl DerefMut<Target = Last>],
    (id, queue): (u64, &cuda::CudaQueue),
    enqueue: impl FnOnce() -> Result<()>,
) -> Result<()> {
    for last in lasts.iter_mut() {
        if last.stream != Some(id) || !last.captures.is_empty() {
            last.event(queue)?.hold_up(queue.handle)?;
        }
    }
    let outcome = enqueue();
    for last in lasts {
        last.event(queue)?.record(queue.handle)?;
        last.stream = Some(id);
    }
    outcome
}

fn add_nodes(
    lasts: &mut [impl DerefMut<Target = Last>],
    (stream, queue): (u64, &cuda::CudaQueue),
    capture: Capture,
    enqueue: impl FnOnce() -> Result<()>,
) -> Result<()> {
    for last in lasts.iter_mut() {
        match last.captures.iter().find(|before| before.id == capture.id) {
            None => capture.wait_for_event(last.event(queue)?)?,
            Some(before) if before.stream != stream => capture.wait_for_nodes(&before.ends)?,
            Some(_) => {}
        }
    }
    let outcome = enqueue();
    let ends = capture.ends()?;
    for last in lasts {
        let record = match last.captures.iter().position(|before| before.id == capture.id) {
            Some(index) => {
                let before = last.captures.remove(index);
                capture.move_node(before.record, &before.ends, &ends)?;
                before.record
            }
            None => capture.add_record(last.event(queue)?, &ends)?,
        };
        last.captures.insert(0, Captured { id: capture.id, stream, ends: ends.clone(), record });
        last.captures.truncate(CAPTURES);
    }
    outcome
}

impl Last {
    fn event(&mut self, queue: &cuda::CudaQueue) -> Result<&Event> {
        match &mut self.event {
            Some(event) => Ok(event),
            none => Ok(none.insert(Event::new(queue.gpu)?)),
        }
    }
}
