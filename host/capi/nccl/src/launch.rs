//! Puts a group's operations on their streams.
//!
//! Each communicator's operations run on the first of their streams, in the order of their [`Stage`]s, so that
//! ranks may list them in different orders. The emulator has no streams that the caller could wait for, so there
//! the group ends when its operations are over.

use std::ffi::c_void;
use std::sync::Arc;

use warpwire::{Buffer, Result, Stream, Transfer};
use warpwire_capi_common::windows::addresses;
use warpwire_runtime::stream::lent;

use crate::comm::Comm;
use crate::rank::Rank;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Collectives,
    Messages,
    Puts,
    /// A wait may be for an answer to the same group's puts.
    Waits,
}

type Step = Box<dyn FnOnce(&Rank, &Stream) -> Result<()> + Send>;

pub(crate) enum Work {
    Step(Stage, Step),
    Message(Message),
}

impl Work {
    pub(crate) fn step(
        stage: Stage,
        step: impl FnOnce(&Rank, &Stream) -> Result<()> + Send + 'static,
    ) -> Self {
        Self::Step(stage, Box::new(step))
    }
}

pub(crate) struct Message {
    pub(crate) data: Buffer<u8>,
    pub(crate) peer: usize,
    pub(crate) sends: bool,
}

/// A group's operations on one communicator.
pub(crate) struct Lane {
    pub(crate) comm: Arc<Comm>,
    pub(crate) rank: Arc<Rank>,
    /// The addresses of the caller's streams.
    streams: Vec<usize>,
    steps: Vec<(Stage, Step)>,
    messages: Vec<Message>,
    emulated: Option<Stream>,
}

impl Lane {
    pub(crate) fn new(comm: Arc<Comm>, rank: Arc<Rank>) -> Self {
        Self {
            comm,
            rank,
            streams: Vec::new(),
            steps: Vec::new(),
            messages: Vec::new(),
            emulated: None,
        }
    }

    /// # Safety
    /// On a GPU, `stream` is one of the rank's, and lives until the lane has been launched.
    pub(crate) unsafe fn add(&mut self, stream: *mut c_void, work: Work) {
        if !self.streams.contains(&stream.addr()) {
            self.streams.push(stream.addr());
        }
        match work {
            Work::Step(stage, step) => self.steps.push((stage, step)),
            Work::Message(message) => self.messages.push(message),
        }
    }

    pub(crate) fn is_emulated(&self) -> bool {
        self.rank.comm.gpu().is_none()
    }

    /// Puts the steps in reverse order, and makes the first stream wait for the others.
    fn begin(&mut self) -> Result<()> {
        let messages = std::mem::take(&mut self.messages);
        if !messages.is_empty() {
            self.steps
                .push((Stage::Messages, Box::new(|rank, stream| exchange(rank, stream, messages))));
        }
        self.steps.sort_by_key(|(stage, _)| *stage);
        self.steps.reverse();
        if self.is_emulated() {
            return self.rank.comm.stream().map(|stream| self.emulated = Some(stream));
        }
        self.streams[1..].iter().try_for_each(|&other| self.follow(self.streams[0], other))
    }

    fn launch_next(&mut self) -> Result<()> {
        let Some((_, step)) = self.steps.pop() else { return Ok(()) };
        let (rank, first) = (&*self.rank, self.streams[0] as *mut c_void);
        match &self.emulated {
            Some(stream) => step(rank, stream),
            // SAFETY: `add`'s caller guaranteed that the stream is valid, and every step ends with a call of the
            // collectives or of the `Rma`.
            None => unsafe { lent::lend(&rank.comm, first, |stream| step(rank, stream)) },
        }
    }

    fn end(&self) -> Result<()> {
        let others = self.streams[1..].iter().filter(|_| !self.is_emulated());
        others.into_iter().try_for_each(|&other| self.follow(other, self.streams[0]))
    }

    fn follow(&self, stream: usize, other: usize) -> Result<()> {
        // SAFETY: `add`'s caller guaranteed that both are valid.
        unsafe { lent::follow(&self.rank.comm, stream as *mut _, other as *mut _) }
    }

    fn await_emulator(&self) -> Result<()> {
        self.emulated.as_ref().map_or(Ok(()), Stream::synchronize)
    }
}

/// Launches the lanes one after another. Those that are ranks of one communicator take turns instead: a launch
/// blocks when its queue is full, and that empties only once the other ranks have launched.
pub(crate) fn launch(mut lanes: Vec<Lane>) -> Result<()> {
    let (mut outcome, mut launched) = (Ok(()), Vec::<Lane>::new());
    while let Some(hash) = lanes.first().map(|lane| lane.rank.hash) {
        let mut peers = Vec::from_iter(lanes.extract_if(.., |lane| lane.rank.hash == hash));
        let comes_before = |lane: &&Lane| {
            peers.iter().any(|peer| peer.streams.iter().any(|one| lane.streams.contains(one)))
        };
        outcome = launched
            .iter()
            .filter(comes_before)
            .map(Lane::await_emulator)
            .fold(outcome, Result::and);
        outcome = outcome.and_then(|()| {
            peers.iter_mut().try_for_each(Lane::begin)?;
            while peers.iter().any(|lane| !lane.steps.is_empty()) {
                peers.iter_mut().try_for_each(Lane::launch_next)?;
            }
            peers.iter().try_for_each(Lane::end)
        });
        if let Err(cause) = &outcome {
            // Their peers would wait for what is not launched.
            let reason = format!("its group of calls failed: {cause}");
            peers
                .iter()
                .filter(|lane| !lane.steps.is_empty() || !lane.messages.is_empty())
                .for_each(|lane| {
                    lane.rank.collectives.abort(&reason);
                    lane.rank.rma.abort(&reason);
                });
        }
        launched.append(&mut peers);
    }
    launched.iter().map(Lane::await_emulator).fold(outcome, Result::and)
}

/// Runs sends and receives together. Where a receive would overwrite what is being sent, a copy is sent.
fn exchange(rank: &Rank, stream: &Stream, mut messages: Vec<Message>) -> Result<()> {
    let batch = |messages: &[Message]| {
        let transfers = messages.iter().map(|Message { data, peer, sends }| match sends {
            true => Transfer::send(data, *peer),
            false => Transfer::recv(data, *peer),
        });
        rank.collectives.batch(stream, &Vec::from_iter(transfers))
    };
    let mut received =
        Vec::from_iter(messages.iter().filter(|one| !one.sends).map(|one| addresses(&one.data)));
    received.sort_by_key(|range| range.start);
    let is_overwritten = |message: &Message| {
        let sent = addresses(&message.data);
        let next = received.partition_point(|range| range.end <= sent.start);
        message.sends && received.get(next).is_some_and(|range| range.start < sent.end)
    };
    let room = |message: &Message| message.data.len().next_multiple_of(16);
    let bytes: usize = messages.iter().filter(|one| is_overwritten(one)).map(room).sum();
    if bytes == 0 {
        return batch(&messages);
    }

    let (sequence, kept) = &rank.scratch;
    let mut kept = kept.lock();
    let scratch = match kept.as_ref().filter(|scratch| scratch.len() >= bytes) {
        Some(scratch) => scratch.clone(),
        None => kept.insert(rank.comm.buffer(bytes.next_power_of_two())?).clone(),
    };
    sequence.run(stream, || {
        let mut at = 0;
        for message in messages.iter_mut().filter(|one| is_overwritten(one)) {
            let copy = scratch.slice(at..at + message.data.len())?;
            stream.copy(&copy, &message.data)?;
            at += room(message);
            message.data = copy;
        }
        batch(&messages)
    })
}
