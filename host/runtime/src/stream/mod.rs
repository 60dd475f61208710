//! Streams and graphs, on a GPU or on the emulator.

mod checked;
pub mod lent;
pub mod mark;
mod sequence;
mod windows;

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytemuck::Pod;
pub use sequence::Sequence;
use warpwire_bootstrap::{Result, ensure, error};
use warpwire_simt::launcher::Call;

use crate::caller::Caller;
use crate::communicator::Communicator;
use crate::control::Control;
use crate::control::parting::Pending;
use crate::cuda::Event;
use crate::cuda::retire;
use crate::cuda::streams::{self, GraphCall, Listing};
use crate::devcomm::DevComm;
use crate::device::Device;
use crate::memory::{Buffer, Residency};
use crate::queue::cpu::Backlog;
use crate::queue::{Awaited, Grid, Queue, Waiter, cpu, cuda};
use crate::rank::Rank;
use crate::window::Window;

/// A queue of launches and copies that run in order, on a GPU or on the emulator, like `cudaStream_t`.
///
/// Dropping it does not wait: the work goes on, and keeps its memory alive.
pub struct Stream {
    /// Dropped before the queue, which returns its CUDA stream to the pool.
    listing: Option<Listing>,
    queue: Queue,
    /// The devcomms used since the last synchronisation, or in the capture under way.
    used: RefCell<Vec<DevComm>>,
    /// Set while a capture that [`Self::capture`] began is under way.
    captured: RefCell<Option<Needs>>,
    /// Unique in the process, unlike CUDA's handles, which are reused.
    id: u64,
    /// The control link of the rank that made it.
    owner: Weak<Control>,
    /// Whether other libraries can enqueue on it. They know nothing of our faults.
    shared: Cell<bool>,
    /// Whether the launches that the caller is capturing just now belong to a [`Sequence`].
    sequenced: Cell<bool>,
}

/// What each replay of a graph needs.
#[derive(Default)]
struct Needs {
    windows: Vec<Arc<Residency>>,
    sequences: Vec<Sequence>,
}

/// Launches and copies that were captured once and can be replayed, like `cudaGraphExec_t`, which it is on a GPU. It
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

impl Communicator {
    /// Creates a stream on this rank's device, like `cudaStreamCreateWithFlags` with `cudaStreamNonBlocking`.
    ///
    /// # Errors
    /// Returns the [common errors](Communicator#errors).
    pub fn stream(&self) -> Result<Stream> {
        self.0.control.link.refuse_child()?;
        let checked = self.0.control.checked.get().map(warpwire_check::Rank::stream);
        Ok(Stream::new(&self.0, Queue::new(self.0.device, checked)?))
    }
}

impl Stream {
    fn new(rank: &Rank, queue: Queue) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let (id, owner) = (MADE.fetch_add(1, Ordering::Relaxed), Arc::downgrade(&rank.control));
        let threads = rank.topology.threads_on_device(rank.control.link.rank);
        let list = |queue: &cuda::CudaQueue| {
            Listing::new(queue.gpu, (id, queue.handle), rank.mailbox.name, threads > 1)
        };
        let listing = queue.cuda().map(list);
        let (used, captured, shared, sequenced) = Default::default();
        Self { listing, queue, used, captured, id, owner, shared, sequenced }
    }

    /// Wraps the caller's `CUstream` or `cudaStream_t`, such as PyTorch's current stream. Launches on
    /// it can be captured in the caller's own CUDA graphs.
    ///
    /// A kernel that fails on the stream blocks it, so that no other library reads the result. Unless this rank then
    /// waits for one of its streams within a second, and so gets the error, the process prints the report and exits.
    /// `WARPWIRE_ON_FAULT=continue` turns that off.
    ///
    /// # Errors
    /// `Invalid` if `comm` runs on the emulator.
    ///
    /// # Safety
    /// `stream` is null or a stream of the primary context of `comm`'s GPU, and outlives the result.
    /// It is not the per-thread default stream. A graph of the caller's that holds a
    /// [`copy`](Self::copy) to or from a window is not replayed while that is suspended.
    pub unsafe fn from_raw(comm: &Communicator, stream: *mut c_void) -> Result<Self> {
        let Device::Cuda(gpu) = comm.0.device else {
            return Err(error!(Invalid, "a CUDA stream cannot be used on the emulator"));
        };
        let stream = Self::new(&comm.0, Queue::Cuda(cuda::CudaQueue::borrowed(gpu, stream.cast())));
        stream.shared.set(true);
        Ok(stream)
    }

    /// Returns the `CUstream`, or `None` on the emulator. From then on, a kernel that fails blocks the stream, as
    /// with [`from_raw`](Self::from_raw).
    pub fn as_raw(&self) -> Option<*mut c_void> {
        self.shared.set(true);
        self.used.borrow().iter().for_each(|devcomm| self.arm(devcomm));
        self.queue.cuda().map(|queue| queue.handle.0.cast())
    }

    pub(crate) fn device(&self) -> Device {
        self.queue.cuda().map_or(Device::Cpu, |queue| Device::Cuda(queue.gpu))
    }

    pub(crate) fn is_captured(&self) -> Result<bool> {
        let Some(queue) = self.queue.cuda() else { return Ok(self.captured.borrow().is_some()) };
        queue.gpu.enter_to_enqueue().map(|_current| retire::is_capturing(queue.handle))
    }

    pub(crate) fn launch(&self, devcomm: &DevComm, grid: Grid, call: &Call) -> Result<()> {
        let windows = windows::of(devcomm, call);
        self.probe()?;
        self.using(&windows, || {
            self.note(devcomm);
            match &self.queue {
                Queue::Cpu(queue) => queue.launch(
                    &devcomm.resources,
                    grid,
                    call,
                    checked::kernel(&devcomm.resources, grid, call),
                ),
                Queue::Cuda(queue) => {
                    let guard = |id| self.guard(devcomm, &windows, [id, queue.handle.0 as u64]);
                    queue.launch(&devcomm.resources, grid, call, &guard)
                }
            }
        })
    }

    /// Does what [`launch`](Self::launch) does around a kernel, for one that the caller launches next.
    pub(crate) fn admit(&self, devcomm: &DevComm, windows: &[Window<u8>]) -> Result<()> {
        let held = || Vec::from_iter(windows.iter().map(|window| window.registration.clone()));
        let windows = windows.iter().map(|one| &one.registration.residency);
        let windows = Vec::from_iter(windows.chain([&devcomm.residency]).cloned());
        self.probe()?;
        self.using(&windows, || {
            self.note(devcomm);
            self.queue.cuda().map_or(Ok(()), |queue| {
                let guard = |id| self.guard(devcomm, &windows, [id, queue.handle.0 as u64]);
                let holds = || (held(), devcomm.resources.clone());
                queue.enqueue(holds, |capture| capture.map_or(Ok(()), |one| guard(one.id)))
            })
        })
    }

    fn probe(&self) -> Result<()> {
        let listed = self.listing.as_ref().zip(self.queue.cuda());
        listed.map_or(Ok(()), |(listing, queue)| listing.probe(queue.gpu, queue.handle))
    }

    /// The race checker would miss the signals of a launch that it does not see.
    pub(crate) fn check_checker(&self, devcomm: &DevComm) -> Result<()> {
        ensure!(
            self.queue.checked().is_some() == devcomm.resources.checked.is_some(),
            "the stream and the devcomm are of communicators of which only one has WARPWIRE_CHECK"
        );
        Ok(())
    }

    /// Has the race checker look at a copy that the host is about to make.
    #[track_caller]
    fn check_copy<T: Pod>(&self, to: Option<&Buffer<T>>, from: Option<&Buffer<T>>) -> Result<()> {
        let Some(checked) = self.queue.checked() else { return Ok(()) };
        let [to, from] = [to, from].map(|side| side.and_then(Buffer::shadow));
        checked
            .copy_on_host(Caller::site(), to, from)
            .map_err(|finding| error!(Kernel, "{finding}"))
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

    /// Waits for all work that was enqueued, like `cudaStreamSynchronize`, and reports the first fault among its
    /// launches.
    ///
    /// # Errors
    /// - The error of [`DevComm::check`], for a devcomm that was launched on since the last synchronisation.
    /// - `Invalid` while the stream is being captured.
    /// - The [common errors](Communicator#errors).
    pub fn synchronize(&self) -> Result<()> {
        let mut waiter = Waiter::new(self.awaited());
        self.queue.synchronize(&mut waiter)?;
        let released = waiter.finish();
        self.used.take().iter().try_for_each(DevComm::check).and(released)
    }

    /// Synchronises, and returns the contents of `buffer`, like a `cudaMemcpy` to the host.
    ///
    /// # Errors
    /// `Invalid` if `buffer` is on another device or in a suspended window, and the errors of
    /// [`synchronize`](Self::synchronize).
    #[track_caller]
    pub fn read<T: Pod>(&self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        self.check_operand(buffer, buffer.len())?;
        self.synchronize()?;
        self.check_copy(None, Some(buffer))?;
        let mut data = bytemuck::zeroed_vec::<T>(buffer.len());
        // SAFETY: both sides have `len` elements.
        unsafe { self.copy_now(buffer, data.as_mut_ptr(), buffer.as_ptr()) }?;
        Ok(data)
    }

    /// Synchronises, and copies `data` into `buffer`, like a `cudaMemcpy` to the device.
    ///
    /// # Errors
    /// `Invalid` if the lengths differ, and the errors of [`read`](Self::read).
    #[track_caller]
    pub fn write<T: Pod>(&self, buffer: &Buffer<T>, data: &[T]) -> Result<()> {
        self.check_operand(buffer, data.len())?;
        self.synchronize()?;
        self.check_copy(Some(buffer), None)?;
        // SAFETY: both sides have `len` elements.
        unsafe { self.copy_now(buffer, buffer.as_ptr(), data.as_ptr()) }
    }

    /// Copies between the host and `buffer`, which is one of the sides, on a stream that is idle.
    ///
    /// # Safety
    /// `to` and `from` are each valid for `buffer.len()` elements.
    unsafe fn copy_now<T: Pod>(
        &self,
        buffer: &Buffer<T>,
        to: *mut T,
        from: *const T,
    ) -> Result<()> {
        let _pin = buffer.memory.residency().as_ref().map(Residency::pin).transpose()?;
        for (bytes, _) in buffer.stretches() {
            let (to, from) = (to as u64 + bytes.start as u64, from as u64 + bytes.start as u64);
            match &self.queue {
                _ if bytes.is_empty() => {}
                // SAFETY: the caller guarantees that both sides are as long as `buffer`, within which `bytes` lies.
                Queue::Cpu(_) => unsafe {
                    warpwire_simt::racy::copy(to as *mut u8, from as *const u8, bytes.len())
                },
                // SAFETY: as above.
                Queue::Cuda(queue) => unsafe { queue.copy_now(to, from, bytes.len()) }?,
            }
        }
        Ok(())
    }

    /// Enqueues a copy of `from` into `to`, like `cudaMemcpyAsync`.
    ///
    /// # Errors
    /// `Invalid` if the buffers differ in length or overlap, or if one is on another device or in a suspended window.
    /// See also the [common errors](Communicator#errors).
    #[track_caller]
    pub fn copy<T: Pod>(&self, to: &Buffer<T>, from: &Buffer<T>) -> Result<()> {
        let _caller = Caller::note();
        self.check_operand(to, from.len())?;
        self.check_operand(from, to.len())?;
        let from = from.cast()?;
        self.copy_between(&to.cast()?, &from, &from)
    }

    /// Enqueues a copy from any memory that this device maps. It is refused if the window of `own` is suspended, which
    /// stands for `from` on this rank.
    pub(crate) fn copy_between(
        &self,
        to: &Buffer<u8>,
        from: &Buffer<u8>,
        own: &Buffer<u8>,
    ) -> Result<()> {
        self.check_operand(to, from.len())?;
        ensure!(
            to.as_ptr().addr().abs_diff(from.as_ptr().addr()) >= to.len(),
            "a copy's source and target overlap"
        );
        let windows: Vec<_> = [to, own].iter().filter_map(|one| one.memory.residency()).collect();
        // The driver decides by each side's first byte what kind of copy it is.
        let stretches = to.stretches().into_iter().chain(from.stretches());
        let mut cuts: Vec<_> = stretches.map(|(bytes, _)| bytes.end).chain([0]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        self.using(&windows, || {
            cuts.windows(2).try_for_each(|cut| {
                let (to, from) = (to.slice(cut[0]..cut[1])?, from.slice(cut[0]..cut[1])?);
                self.queue.copy(to, from)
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

    /// Calls `work`, synchronises, and returns how long the device took over what `work` enqueued, like
    /// `cudaEventElapsedTime` between two events around it.
    ///
    /// # Errors
    /// Returns the error of `work`, or those of [`synchronize`](Self::synchronize).
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        match &self.queue {
            Queue::Cpu(queue) => {
                queue.time(work).and_then(|time| self.synchronize().map(|()| time))
            }
            Queue::Cuda(queue) => queue.time(work, || self.synchronize()),
        }
    }

    /// Records what `work` enqueues on this stream into a graph, without running it, like `cudaStreamBeginCapture`,
    /// `cudaStreamEndCapture` and `cudaGraphInstantiate`.
    ///
    /// # Errors
    /// `Invalid` if the stream is already being captured, the error of `work`, and the
    /// [common errors](Communicator#errors).
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let before = self.used.take();
        // A panic waits until the capture has ended, so that the stream stays usable.
        let mut outcome = Ok(());
        let mut needs = Needs::default();
        let work = || {
            self.captured.replace(Some(Needs::default()));
            streams::CAPTURES.set(streams::CAPTURES.get() + 1);
            let ended = catch_unwind(AssertUnwindSafe(work));
            streams::CAPTURES.set(streams::CAPTURES.get() - 1);
            needs = self.captured.take().unwrap_or_default();
            ended.unwrap_or_else(|panic| {
                outcome = Err(panic);
                Ok(())
            })
        };
        let recording = match &self.queue {
            Queue::Cpu(queue) => queue.capture(work).map(Recording::Cpu),
            Queue::Cuda(queue) => {
                Listing::shown_as(self.listing.as_ref(), GraphCall::Preparing, || {
                    queue.capture(work)
                })
                .map(Recording::Cuda)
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

    /// Enqueues all that `graph` recorded, like `cudaGraphLaunch`.
    ///
    /// # Errors
    /// - `Invalid` if the graph is on another device or uses a suspended window, or while the stream is being
    ///   captured.
    /// - The error of [`DevComm::check`], if a devcomm of the graph is poisoned.
    /// - The [common errors](Communicator#errors).
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        let (ours, theirs) = (self.device(), graph.device);
        ensure!(ours == theirs, "the stream is on {ours}, but the graph is on {theirs}");
        graph.used.iter().try_for_each(DevComm::check)?;
        graph.used.iter().try_for_each(|devcomm| self.check_checker(devcomm))?;
        graph.used.iter().for_each(|devcomm| self.note(devcomm));
        self.probe()?;
        let replay = || match (&self.queue, &graph.recording) {
            (Queue::Cpu(queue), Recording::Cpu(tasks)) => queue.replay(tasks),
            (Queue::Cuda(queue), Recording::Cuda(executable)) => {
                let again = graph.replayed.swap(true, Ordering::Relaxed);
                let call = if again { GraphCall::Replaying } else { GraphCall::Preparing };
                Listing::shown_as(self.listing.as_ref(), call, || queue.replay(executable))
            }
            _ => unreachable!("both are on one device"),
        };
        let Needs { windows, sequences } = &graph.needs;
        Sequence::run_in_all(&mut Vec::from_iter(sequences), self, || self.using(windows, replay))
    }
}

/// The rank may drop its communicator while the stream's work goes on. Peers must not see it leave until that is
/// over.
impl Drop for Stream {
    fn drop(&mut self) {
        let inherited = |devcomm: &DevComm| devcomm.comm.0.control.link.is_inherited();
        if self.is_lent() || self.used.get_mut().iter().all(inherited) {
            return;
        }
        let work: Arc<dyn Pending> = match &self.queue {
            Queue::Cpu(queue) => queue.backlog(),
            Queue::Cuda(queue) => match queue.end() {
                Ok(Some(end)) => Arc::new(end),
                _ => return,
            },
        };
        for devcomm in self.used.get_mut() {
            devcomm.comm.0.control.unattended.add_abandoned(work.clone());
        }
    }
}

impl Pending for Event {
    fn is_ahead(&self) -> bool {
        Event::is_ahead(self)
    }
}

impl Pending for Backlog {
    fn is_ahead(&self) -> bool {
        !self.is_empty()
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
