//! Streams and graphs, on either machine.

mod cpu;
mod cuda;
mod event;
mod listing;
pub(crate) mod mark;
mod nodes;
mod parting;
mod sequence;
mod waiter;
mod windows;

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytemuck::Pod;
pub(crate) use listing::{GraphCall, is_blocked, is_in, refuse_capture};
pub(crate) use parting::CallersGraphs;
pub(crate) use sequence::Sequence;

use self::waiter::{Awaited, Waiter};
use crate::communicator::Control;
use crate::devcomm::Resources;
use crate::device::Device;
use crate::error::{ensure, error};
use crate::memory::Presence;
use crate::{Buffer, Call, Communicator, DevComm, Grid, Result};

/// A queue of launches and copies that run in order, on a GPU or on the emulator.
///
/// Dropping it does not wait: the work goes on, and keeps its memory alive.
pub struct Stream {
    /// Dropped before the queue, which gives its stream away.
    listing: Option<listing::Listing>,
    queue: Queue,
    /// The devcomms used since the last synchronisation, or in the capture under way.
    used: RefCell<Vec<DevComm>>,
    /// There is one while a capture that [`Self::capture`] began is under way.
    captured: RefCell<Option<Needs>>,
    /// Tells it from any other. CUDA reuses its handles.
    id: u64,
    /// Its rank's.
    owner: Weak<Control>,
    /// Other libraries can reach it, and know nothing of our faults.
    shared: Cell<bool>,
    /// The launches that the caller is capturing just now belong to a [`Sequence`].
    sequenced: Cell<bool>,
}

/// What each replay of a graph needs.
#[derive(Default)]
struct Needs {
    windows: Vec<Arc<Presence>>,
    sequences: Vec<Sequence>,
}

enum Queue {
    Cpu(cpu::Queue),
    Cuda(cuda::Queue),
}

/// Launches and copies that were captured once and can be replayed: a CUDA graph, on a GPU. It
/// keeps their memory alive.
pub struct Graph {
    recording: Recording,
    device: Device,
    used: Vec<DevComm>,
    needs: Needs,
    replayed: AtomicBool,
}

enum Recording {
    Cpu(Vec<cpu::Task>),
    Cuda(cuda::Executable),
}

/// Runs the same expression on whichever queue this is.
macro_rules! either {
    ($stream:expr, |$queue:ident| $action:expr) => {
        match &$stream.queue {
            Queue::Cpu($queue) => $action,
            Queue::Cuda($queue) => $action,
        }
    };
}

impl Stream {
    pub(crate) fn on(device: Device) -> Result<Self> {
        let queue = match device {
            Device::Cpu => Queue::Cpu(cpu::Queue::new()?),
            Device::Cuda(gpu) => Queue::Cuda(cuda::Queue::new(gpu)?),
        };
        Ok(Self::of(queue))
    }

    fn of(queue: Queue) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let (id, (listing, used, captured, owner, shared, sequenced)) =
            (MADE.fetch_add(1, Ordering::Relaxed), Default::default());
        Self { listing, queue, used, captured, id, owner, shared, sequenced }
    }

    /// Wraps the caller's `CUstream` or `cudaStream_t`, such as PyTorch's current stream. Launches on
    /// it can be captured in the caller's own CUDA graphs.
    ///
    /// A kernel that fails on it holds it up, so that no other library reads the result. Unless this rank
    /// then waits for one of its streams within a second, and so gets the error, the process prints the
    /// report and ends. `WARPWIRE_ON_FAULT=continue` turns that off.
    ///
    /// # Safety
    /// `stream` is null or a stream of the primary context of `comm`'s GPU, and outlives the result.
    /// It is not the per-thread default stream. A graph of the caller's that holds a
    /// [`copy`](Self::copy) to or from a window is not replayed while that is suspended.
    pub unsafe fn from_raw(comm: &Communicator, stream: *mut c_void) -> Result<Self> {
        let Device::Cuda(gpu) = comm.0.device else {
            return Err(error!(Invalid, "a CUDA stream cannot be used on the emulator"));
        };
        let stream = Self::of(Queue::Cuda(cuda::Queue::borrowed(gpu, stream.cast())));
        stream.shared.set(true);
        Ok(stream.listed(&comm.0))
    }

    /// Its `CUstream`, or `None` on the emulator. From then on, a kernel that fails holds it up, as with
    /// [`from_raw`](Self::from_raw).
    pub fn as_raw(&self) -> Option<*mut c_void> {
        self.shared.set(true);
        self.used.borrow().iter().for_each(|devcomm| self.arm(devcomm));
        match &self.queue {
            Queue::Cpu(_) => None,
            Queue::Cuda(queue) => Some(queue.handle.0.cast()),
        }
    }

    pub(crate) fn device(&self) -> Device {
        match &self.queue {
            Queue::Cpu(_) => Device::Cpu,
            Queue::Cuda(queue) => Device::Cuda(queue.gpu),
        }
    }

    pub(crate) fn launch(&self, devcomm: &DevComm, grid: Grid, call: &Call) -> Result<()> {
        let windows = windows::of(call);
        self.probe()?;
        self.using(&windows, || {
            self.note(devcomm);
            match &self.queue {
                Queue::Cpu(queue) => queue.launch(&devcomm.resources, grid, call),
                Queue::Cuda(queue) => {
                    let guard = |id| self.guard(devcomm, &windows, [id, queue.handle.0 as u64]);
                    queue.launch(&devcomm.resources, grid, call, &guard)
                }
            }
        })
    }

    pub(crate) fn enqueue(
        &self,
        resources: &Arc<Resources>,
        grid: Grid,
        call: &Call,
    ) -> Result<()> {
        match &self.queue {
            Queue::Cpu(queue) => queue.launch(resources, grid, call),
            Queue::Cuda(queue) => queue.launch(resources, grid, call, &|_| Ok(())),
        }
    }

    fn note(&self, devcomm: &DevComm) {
        if let Some(network) = &devcomm.comm.0.network {
            network.wake();
        }
        self.arm(devcomm);
        let mut used = self.used.borrow_mut();
        if !used.iter().any(|other| Arc::ptr_eq(&other.resources, &devcomm.resources)) {
            used.push(devcomm.clone());
        }
    }

    fn arm(&self, devcomm: &DevComm) {
        if self.shared.get() && devcomm.resources.holds && self.device() != Device::Cpu {
            devcomm.resources.status.arm_hold();
        }
    }

    fn awaited(&self) -> Awaited {
        let devcomms = self.used.borrow().iter().map(|one| one.resources.status.devcomm).collect();
        Awaited { owner: self.owner.clone(), devcomms }
    }

    /// Waits for all that was enqueued, and reports the first fault among its launches.
    pub fn synchronize(&self) -> Result<()> {
        let mut waiter = Waiter::new(self.awaited());
        match &self.queue {
            Queue::Cpu(queue) => queue.synchronize(),
            Queue::Cuda(queue) => queue.synchronize(&mut waiter),
        }?;
        let released = waiter.finish();
        self.used.take().iter().try_for_each(DevComm::check).and(released)
    }

    /// Synchronises, and returns the contents of `buffer`.
    pub fn read<T: Pod>(&self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        self.check_operand(buffer, buffer.len())?;
        self.synchronize()?;
        let mut data = bytemuck::zeroed_vec::<T>(buffer.len());
        // SAFETY: both sides have `len` elements.
        unsafe { self.copy_now(buffer, data.as_mut_ptr(), buffer.as_ptr()) }?;
        Ok(data)
    }

    /// Synchronises, and fills `buffer` with `data`, which has the same length.
    pub fn write<T: Pod>(&self, buffer: &Buffer<T>, data: &[T]) -> Result<()> {
        self.check_operand(buffer, data.len())?;
        self.synchronize()?;
        // SAFETY: both sides have `len` elements.
        unsafe { self.copy_now(buffer, buffer.as_ptr(), data.as_ptr()) }
    }

    /// Copies between the host and `buffer`, which is one of the sides, on a stream that is idle.
    unsafe fn copy_now<T: Pod>(
        &self,
        buffer: &Buffer<T>,
        to: *mut T,
        from: *const T,
    ) -> Result<()> {
        let _pin = buffer.memory.presence().as_ref().map(Presence::pin).transpose()?;
        for (bytes, _) in buffer.stretches() {
            let (to, from) = (to as u64 + bytes.start as u64, from as u64 + bytes.start as u64);
            match &self.queue {
                _ if bytes.is_empty() => {}
                // SAFETY: the caller vouches for both ranges.
                Queue::Cpu(_) => unsafe {
                    warpwire_simt::racy::copy(to as *mut u8, from as *const u8, bytes.len())
                },
                // SAFETY: as above.
                Queue::Cuda(queue) => unsafe { queue.copy_now(to, from, bytes.len()) }?,
            }
        }
        Ok(())
    }

    /// Enqueues a copy between two buffers of one length, which do not overlap.
    pub fn copy<T: Pod>(&self, to: &Buffer<T>, from: &Buffer<T>) -> Result<()> {
        self.check_operand(to, from.len())?;
        self.check_operand(from, to.len())?;
        let (to, from) = (to.cast::<u8>()?, from.cast::<u8>()?);
        ensure!(
            to.as_ptr().addr().abs_diff(from.as_ptr().addr()) >= to.len(),
            "a copy's source and target overlap"
        );
        let windows: Vec<_> = [&to, &from].iter().filter_map(|one| one.memory.presence()).collect();
        // The driver decides by each side's first byte what kind of copy it is.
        let stretches = to.stretches().into_iter().chain(from.stretches());
        let mut cuts: Vec<_> = stretches.map(|(bytes, _)| bytes.end).chain([0]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        self.using(&windows, || {
            cuts.windows(2).try_for_each(|cut| {
                let (to, from) = (to.slice(cut[0]..cut[1])?, from.slice(cut[0]..cut[1])?);
                either!(self, |queue| queue.copy(to, from))
            })
        })
    }

    fn check_operand<T: Pod>(&self, buffer: &Buffer<T>, len: usize) -> Result<()> {
        let (ours, theirs) = (self.device(), buffer.memory.device);
        ensure!(ours == theirs, "the stream is on {ours}, but the buffer is on {theirs}");
        ensure!(
            buffer.len() == len,
            "a copy has {} elements on one side and {len} on the other",
            buffer.len()
        );
        Ok(())
    }

    /// Synchronises, and returns how long the device took over what `work` enqueued.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        match &self.queue {
            Queue::Cpu(queue) => {
                queue.time(work).and_then(|time| self.synchronize().map(|()| time))
            }
            Queue::Cuda(queue) => queue.time(work, || self.synchronize()),
        }
    }

    /// Records what `work` enqueues on this stream, without running it.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let before = self.used.take();
        // A panic waits until the capture has ended, so that the stream stays usable.
        let mut outcome = Ok(());
        let mut needs = Needs::default();
        let work = || {
            self.captured.replace(Some(Needs::default()));
            listing::CAPTURES.set(listing::CAPTURES.get() + 1);
            let ended = catch_unwind(AssertUnwindSafe(work));
            listing::CAPTURES.set(listing::CAPTURES.get() - 1);
            needs = self.captured.take().unwrap_or_default();
            ended.unwrap_or_else(|panic| {
                outcome = Err(panic);
                Ok(())
            })
        };
        let recording = match &self.queue {
            Queue::Cpu(queue) => queue.capture(work).map(Recording::Cpu),
            Queue::Cuda(queue) => {
                self.shown_as(GraphCall::Preparing, || queue.capture(work)).map(Recording::Cuda)
            }
        };
        let used = self.used.replace(before);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        Ok(Graph {
            recording: recording?,
            device: self.device(),
            used,
            needs,
            replayed: false.into(),
        })
    }

    /// Enqueues all that `graph` recorded.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        let (ours, theirs) = (self.device(), graph.device);
        ensure!(ours == theirs, "the stream is on {ours}, but the graph is on {theirs}");
        graph.used.iter().try_for_each(DevComm::check)?;
        graph.used.iter().for_each(|devcomm| self.note(devcomm));
        self.probe()?;
        let replay = || match (&self.queue, &graph.recording) {
            (Queue::Cpu(queue), Recording::Cpu(tasks)) => queue.replay(tasks),
            (Queue::Cuda(queue), Recording::Cuda(executable)) => {
                let again = graph.replayed.swap(true, Ordering::Relaxed);
                let call = if again { GraphCall::Replaying } else { GraphCall::Preparing };
                self.shown_as(call, || queue.replay(executable))
            }
            _ => unreachable!("both are on one device"),
        };
        let Needs { windows, sequences } = &graph.needs;
        Sequence::run_in_all(&mut Vec::from_iter(sequences), self, || self.using(windows, replay))
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream on {}", self.device())
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "graph on {}", self.device)
    }
}
