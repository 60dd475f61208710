//! One-sided calls in stream order, for programs that write no kernel.

mod builder;
mod lists;
mod local;
mod pages;
mod polling;

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use builder::RmaBuilder;
use bytemuck::Pod;
pub use local::LocalMemory;
pub use pages::Pages;
use parking_lot::Mutex;
pub use polling::WaitOutcome;
use warpwire_bootstrap::{Result, ensure};
use warpwire_kernels::rma::{self as kernels, how, op};

use self::lists::Lists;
use self::polling::Polling;
use crate::caller::Caller;
use crate::communicator::Communicator;
use crate::devcomm::DevComm;
use crate::memory::Buffer;
use crate::queue::Grid;
use crate::route::Route;
use crate::settings::DeviceKind;
use crate::stream::{Sequence, Stream};
use crate::window::Window;

/// A block moves this much in about the time that a second launch takes.
const BYTES_PER_BLOCK: usize = 64 << 10;
/// More blocks than this would only queue for the network.
const NETWORK_BLOCKS: usize = 4;
/// More threads than this would only cost the emulator time.
const EMULATED_THREADS: usize = 32;

/// One-sided puts, gets, signals and barriers that the host enqueues on a [`Stream`], like NCCL's `ncclPutSignal` and
/// NVSHMEM's `_on_stream` calls.
///
/// Each call that takes a stream enqueues and returns, and can be captured in a graph that is replayed any number of
/// times. [`poll_signal`](Self::poll_signal) and [`wait_any`](Self::wait_any) serve the host instead. Clones are the
/// same `Rma`.
///
/// Puts, gets, signals and barriers run in the order of their calls, on whatever streams and in whatever graphs. So
/// do the waits for one signal of one sender, which block no other stream.
///
/// # Errors
/// Every call that enqueues returns `Invalid` if the stream is on another device or in a forked child, `System` if
/// the CUDA driver refuses, and the error of [`check`](Self::check) if the `Rma` is poisoned. A call that is refused
/// poisons nothing.
///
/// A failure on the stream, such as a wait's `Timeout`, comes later, from [`Stream::synchronize`] or `check`. It
/// poisons the `Rma`.
#[derive(Clone)]
pub struct Rma {
    devcomm: DevComm,
    signals: usize,
    sms: usize,
    /// Stands in for the arguments that a call does not use.
    nothing: Buffer<u32>,
    /// Orders all calls but the waits, since a wait may depend on calls that are made after it.
    sequence: Sequence,
    /// Orders the waits, separately for each signal and sender.
    waits: Arc<Mutex<HashMap<(usize, usize), Sequence>>>,
    lists: Arc<Lists>,
    polling: Arc<Polling>,
}

impl Rma {
    /// Collective: creates an `Rma` on `comm` with the default options.
    ///
    /// # Errors
    /// Fails as [`RmaBuilder::build`] does.
    pub fn new(comm: &Communicator) -> Result<Self> {
        Self::builder().build(comm)
    }

    /// Returns an [`RmaBuilder`] with the default options.
    pub fn builder() -> RmaBuilder {
        RmaBuilder::default()
    }

    /// Enqueues a copy of `from`, on this rank, into `to` on `peer`, like `nvshmemx_putmem_on_stream`. Later work on
    /// the stream can reuse `from`; the peer sees the data after a later signal or barrier.
    ///
    /// # Errors
    /// `Invalid` if `peer` is out of range, if the lengths differ, if a buffer is on another device, or if a window
    /// is suspended, belongs to another communicator or is too short on its rank. See also the
    /// [common errors](Rma#errors).
    #[track_caller]
    pub fn put<T: Pod>(
        &self,
        stream: &Stream,
        peer: usize,
        to: &Window<T>,
        from: &impl LocalMemory<T>,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.transfer(stream, peer, to, from, 0, None)
    }

    /// Enqueues a [`put`](Self::put) and then a [`signal`](Self::signal), like `ncclPutSignal` and
    /// `nvshmemx_putmem_signal_on_stream`.
    ///
    /// # Errors
    /// Fails as `put` does, and with `Invalid` if `signal` is out of range.
    #[track_caller]
    pub fn put_signal<T: Pod>(
        &self,
        stream: &Stream,
        peer: usize,
        to: &Window<T>,
        from: &impl LocalMemory<T>,
        signal: usize,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.check_signal(signal)?;
        self.transfer(stream, peer, to, from, 0, Some(signal))
    }

    /// Enqueues a copy of `from`, on `peer`, into `to` on this rank, like `nvshmemx_getmem_on_stream`. Later work on
    /// the stream can read `to`.
    ///
    /// # Errors
    /// Fails as [`put`](Self::put) does.
    #[track_caller]
    pub fn get<T: Pod>(
        &self,
        stream: &Stream,
        peer: usize,
        to: &impl LocalMemory<T>,
        from: &Window<T>,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.transfer(stream, peer, from, to, how::GET, None)
    }

    /// Enqueues an increment of `signal` on `peer`, like `ncclSignal`. It arrives after this `Rma`'s earlier puts and
    /// signals to that peer.
    ///
    /// # Errors
    /// `Invalid` if `peer` or `signal` is out of range, and the [common errors](Rma#errors).
    #[track_caller]
    pub fn signal(&self, stream: &Stream, peer: usize, signal: usize) -> Result<()> {
        let _caller = Caller::note();
        self.check_peer(peer)?;
        self.check_signal(signal)?;
        self.sequence.run(stream, || self.meet(stream, op::SIGNAL, [peer, 1, signal], 0))
    }

    /// Blocks the stream until each of `peers` has sent `signal` `count` more times than earlier waits have consumed,
    /// and consumes those, like `ncclWaitSignal`. Later work on the stream sees the puts that came before those
    /// signals.
    ///
    /// # Errors
    /// `Invalid` if `signal` or a peer is out of range, if a peer is listed twice, or if `count` is 2^62 or more. See
    /// also the [common errors](Rma#errors).
    #[track_caller]
    pub fn wait_signal(
        &self,
        stream: &Stream,
        peers: impl IntoIterator<Item = usize>,
        signal: usize,
        count: u64,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.check()?;
        self.check_signal(signal)?;
        ensure!(count < 1 << 62, "a wait takes fewer than 2^62 signals, not {count}");
        let mut listed = vec![false; self.devcomm.comm.size()];
        for peer in peers {
            self.check_peer(peer)?;
            ensure!(!std::mem::replace(&mut listed[peer], true), "peer {peer} is listed twice");
        }
        // One launch takes any run of consecutive ranks.
        let mut first = 0;
        for run in listed.chunk_by(PartialEq::eq) {
            if run[0] {
                let sequences = self.waits_for(signal, first..first + run.len());
                let wait = || self.meet(stream, op::WAIT, [first, run.len(), signal], count);
                Sequence::run_in_all(&mut Vec::from_iter(&sequences), stream, wait)?;
            }
            first += run.len();
        }
        Ok(())
    }

    /// Collective: blocks the stream until every rank's stream has reached this call, like
    /// `nvshmemx_barrier_all_on_stream`. Later work on it sees this `Rma`'s earlier puts to this rank.
    ///
    /// # Errors
    /// Returns the [common errors](Rma#errors).
    #[track_caller]
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        let _caller = Caller::note();
        self.sequence.run(stream, || self.meet(stream, op::BARRIER, [0; 3], 0))
    }

    /// Returns the fault or abort that has poisoned the `Rma`, if any, like `ncclCommGetAsyncError`. It waits for no
    /// stream.
    ///
    /// # Errors
    /// Fails as [`DevComm::check`] does.
    pub fn check(&self) -> Result<()> {
        self.devcomm.check()
    }

    /// Poisons the `Rma`, like `ncclCommAbort` for it alone. Its waits, here and on the peers, end with an error that
    /// gives `reason`. Any thread can call this.
    pub fn abort(&self, reason: &str) {
        self.devcomm.abort(reason);
    }

    fn transfer<T: Pod>(
        &self,
        stream: &Stream,
        peer: usize,
        remote: &Window<T>,
        local: &impl LocalMemory<T>,
        mut how: u32,
        signal: Option<usize>,
    ) -> Result<()> {
        self.check_peer(peer)?;
        let (buffer, window) = local.parts();
        let len = window.map_or(buffer.len(), Window::len);
        let (what, source, target) = match how {
            how::GET => ("get", remote.len(), len),
            _ => ("put", len, remote.len()),
        };
        ensure!(
            source == target,
            "a {what}'s source has {source} elements and its target {target}"
        );
        remote.check_on(peer)?;
        if let Some(window) = window {
            window.check_on(self.devcomm.comm.rank())?;
            how |= how::IN_WINDOW;
        }

        let (remote, buffer) = (remote.cast::<u8>()?, buffer.cast::<u8>()?);
        let window = window.map(Window::cast::<u8>).transpose()?;
        let grid = self.grid(peer, buffer.len()).for_call(what);
        // Blocks cannot know which of them is last, so where there are several, the signal is a
        // launch of its own.
        let (fused, apart) = if grid.blocks == 1 { (signal, None) } else { (None, signal) };
        how |= fused.map_or(0, |_| how::SIGNAL);
        let window = window.as_ref().unwrap_or(&remote);
        let call = kernels::transfer(how, peer, fused.unwrap_or(0), &remote, window, &buffer);
        self.sequence.run(stream, || {
            self.devcomm.launch(stream, grid, call)?;
            apart.map_or(Ok(()), |signal| self.meet(stream, op::SIGNAL, [peer, 1, signal], 0))
        })
    }

    fn waits_for(&self, signal: usize, senders: Range<usize>) -> Vec<Sequence> {
        let (mut waits, new) = (self.waits.lock(), || Sequence::new(&self.devcomm.comm));
        senders.map(|sender| waits.entry((signal, sender)).or_insert_with(new).clone()).collect()
    }

    fn grid(&self, peer: usize, bytes: usize) -> Grid {
        let comm = &self.devcomm.comm;
        let direct = comm.route(peer) == Some(Route::Direct);
        let most = if direct { self.sms } else { self.sms.min(NETWORK_BLOCKS) };
        // Several blocks need a second launch for the signal, which only a large transfer repays.
        let blocks = match bytes {
            ..=BYTES_PER_BLOCK => 1,
            _ => bytes.div_ceil(BYTES_PER_BLOCK / 2).min(most),
        };
        let threads = match comm.device() {
            DeviceKind::Cpu => EMULATED_THREADS,
            _ => bytes.div_ceil(16).next_multiple_of(32).clamp(32, 1024),
        };
        Grid::new(blocks, threads)
    }

    fn meet(&self, stream: &Stream, op: u32, who: [usize; 3], count: u64) -> Result<()> {
        let [peer, peers, signal] = who;
        // A waiting block copies what arrives from the network.
        let copies = op != op::SIGNAL && self.devcomm.resources.header.proxy.receive_ring != 0;
        let grid = Grid::new(1, if copies { warpwire_kernels::progress::THREADS } else { 32 });
        let call = kernels::meet(op, peer, peers, signal, count, &self.nothing);
        let name = match op {
            op::SIGNAL => "signal",
            op::WAIT => "wait_signal",
            _ => "barrier",
        };
        self.devcomm.launch(stream, grid.for_call(name), call)
    }

    fn check_peer(&self, peer: usize) -> Result<()> {
        let size = self.devcomm.comm.size();
        ensure!(peer < size, "peer {peer} is out of range: the job has {size} ranks");
        Ok(())
    }

    fn check_signal(&self, signal: usize) -> Result<()> {
        let signals = self.signals;
        ensure!(signal < signals, "signal {signal} is out of range: the Rma has {signals}");
        Ok(())
    }
}

impl fmt::Debug for Rma {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rma on {:?}", self.devcomm)
    }
}

/// Returns whether a call of `rma` is in flight, on any stream.
pub fn is_busy(rma: &Rma) -> bool {
    let waits = Vec::from_iter(rma.waits.lock().values().cloned());
    waits.iter().chain([&rma.sequence]).any(Sequence::is_busy)
}
