//! The list of each rank's CUDA streams. It serves to refuse set-up during a graph capture, and to diagnose stalls.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use parking_lot::Mutex;
use warpwire_bootstrap::{Result, Token, ensure};

use super::{Event, Gpu, Handle, retire, sys};

thread_local! {
    /// How many calls of `Stream::capture` this thread is in.
    pub(crate) static CAPTURES: Cell<usize> = const { Cell::new(0) };
    /// Whether this thread's set-up is meant to run at once, even during a capture.
    pub(crate) static BESIDE_CAPTURES: Cell<bool> = const { Cell::new(false) };
}

/// Each rank's CUDA streams. Its caller can capture them without telling us.
static STREAMS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

struct Entry {
    id: u64,
    /// The name of its rank's mailbox, which identifies the rank.
    mailbox: Token,
    handle: Handle<sys::CUstream_st>,
    /// Recorded while the stream was idle, so only a blocked hardware queue can keep it from happening.
    probe: Option<Event>,
    graph_call: Arc<AtomicU8>,
}

/// What a stream's thread is doing with a graph.
#[derive(Clone, Copy)]
pub(crate) enum GraphCall {
    /// A capture or a first replay, which the driver delays until all other threads' replays have returned.
    Preparing = 1,
    /// Any other replay, which does not return while the stream's queue is full.
    Replaying,
}

/// An entry in [`STREAMS`].
pub(crate) struct Listing {
    id: u64,
    /// The GPU's hardware queues, if its rank shares them with other threads.
    queues: Option<usize>,
    /// A [`GraphCall`], or zero. It orders no other memory, so accesses are relaxed.
    graph_call: Arc<AtomicU8>,
}

impl Drop for Listing {
    fn drop(&mut self) {
        STREAMS.lock().retain(|entry| entry.id != self.id);
    }
}

/// Fails if this thread, or any stream of the rank with this `mailbox`, is in a capture. Set-up would run at once,
/// although it seemed to be part of the graph.
pub(crate) fn refuse_capture(gpu: Option<&Gpu>, mailbox: Token) -> Result<()> {
    let _current = gpu.map(|gpu| gpu.enter()).transpose()?;
    let captured = |one: &Entry| one.mailbox == mailbox && retire::is_capturing(one.handle);
    ensure!(
        BESIDE_CAPTURES.get() || (CAPTURES.get() == 0 && !STREAMS.lock().iter().any(captured)),
        "windows and devcomms cannot be made, suspended or resumed during a graph capture; \
         do that before the capture begins"
    );
    Ok(())
}

/// Whether a launch of the rank with this `mailbox` is stuck behind another stream's work.
pub(crate) fn is_blocked(mailbox: Token) -> bool {
    let streams = STREAMS.lock();
    let mut probes = streams.iter().filter(|one| one.mailbox == mailbox).flat_map(|one| &one.probe);
    probes.any(Event::is_ahead)
}

/// Whether a thread of the rank with this `mailbox` is in such a `call`.
pub(crate) fn is_in(mailbox: Token, call: GraphCall) -> bool {
    let is_in = |one: &Entry| one.graph_call.load(Ordering::Relaxed) == call as u8;
    STREAMS.lock().iter().any(|one| one.mailbox == mailbox && is_in(one))
}

impl Listing {
    /// Lists the stream `id` under a rank's `mailbox`. It is `shared` if other ranks of this process use its GPU.
    pub(crate) fn new(
        gpu: &Gpu,
        (id, handle): (u64, Handle<sys::CUstream_st>),
        mailbox: Token,
        shared: bool,
    ) -> Self {
        let graph_call = Arc::<AtomicU8>::default();
        STREAMS.lock().push(Entry {
            id,
            mailbox,
            handle,
            probe: None,
            graph_call: graph_call.clone(),
        });
        Self { id, queues: gpu.hardware_queues().ok().filter(|_| shared), graph_call }
    }

    /// Runs `work`, during which [`is_in`] reports `call`.
    pub(crate) fn shown_as<T>(
        listing: Option<&Self>,
        call: GraphCall,
        work: impl FnOnce() -> T,
    ) -> T {
        let Some(Self { graph_call, .. }) = listing else { return work() };
        graph_call.store(call as u8, Ordering::Relaxed);
        let outcome = work();
        graph_call.store(0, Ordering::Relaxed);
        outcome
    }

    /// Records the event that [`is_blocked`] queries, if streams outnumber hardware queues. Call it before a launch
    /// or a replay.
    pub(crate) fn probe(&self, gpu: &'static Gpu, stream: Handle<sys::CUstream_st>) -> Result<()> {
        if self.queues.is_some_and(|queues| retire::streams_on(gpu) > queues) {
            let _current = gpu.enter()?;
            if retire::is_idle(stream) {
                // An event without timing would complete at once, and never pass through the hardware queue.
                let probe = Event::timed(gpu)?;
                probe.record(stream)?;
                let mut streams = STREAMS.lock();
                streams
                    .iter_mut()
                    .find(|one| one.id == self.id)
                    .map(|one| one.probe.replace(probe));
            }
        }
        Ok(())
    }
}
