//! Streams and graphs, on either machine.

mod cpu;
mod cuda;

use std::cell::RefCell;
use std::ffi::c_void;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use crate::devcomm::Resources;
use crate::device::Device;
use crate::error::{ensure, error};
use crate::{Buffer, Call, Communicator, DevComm, Grid, Result};

/// A queue of launches and copies that run in order, on a GPU or on the emulator.
///
/// Dropping it does not wait: the work goes on, and keeps its memory alive.
pub struct Stream {
    queue: Queue,
    /// The devcomms used since the last synchronisation, or in the capture under way.
    used: RefCell<Vec<DevComm>>,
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
        Ok(Self { queue, used: RefCell::default() })
    }

    /// Wraps the caller's `CUstream` or `cudaStream_t`, such as PyTorch's current stream. Launches on
    /// it can be captured in the caller's own CUDA graphs.
    ///
    /// # Safety
    /// `stream` is null or a stream of the primary context of `comm`'s GPU, and outlives the result.
    /// It is not the per-thread default stream.
    pub unsafe fn from_raw(comm: &Communicator, stream: *mut c_void) -> Result<Self> {
        let Device::Cuda(gpu) = comm.0.device else {
            return Err(error!(Invalid, "a CUDA stream cannot be used on the emulator"));
        };
        Ok(Self {
            queue: Queue::Cuda(cuda::Queue::borrowed(gpu, stream.cast())),
            used: RefCell::default(),
        })
    }

    /// Its `CUstream`, or `None` on the emulator.
    pub fn as_raw(&self) -> Option<*mut c_void> {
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
        self.note(devcomm);
        self.enqueue(&devcomm.resources, grid, call)
    }

    pub(crate) fn enqueue(
        &self,
        resources: &Arc<Resources>,
        grid: Grid,
        call: &Call,
    ) -> Result<()> {
        either!(self, |queue| queue.launch(resources, grid, call))
    }

    fn note(&self, devcomm: &DevComm) {
        if let Some(network) = &devcomm.comm.0.network {
            network.wake();
        }
        let mut used = self.used.borrow_mut();
        if !used.iter().any(|other| Arc::ptr_eq(&other.resources, &devcomm.resources)) {
            used.push(devcomm.clone());
        }
    }

    /// Waits for all that was enqueued, and reports the first fault among its launches.
    pub fn synchronize(&self) -> Result<()> {
        either!(self, |queue| queue.synchronize())?;
        self.used.take().iter().try_for_each(DevComm::check)
    }

    /// Synchronises, and returns the contents of `buffer`.
    pub fn read<T: Pod>(&self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        self.check_operand(buffer, buffer.len())?;
        self.synchronize()?;
        let mut data = bytemuck::zeroed_vec::<T>(buffer.len());
        // SAFETY: both sides have `len` elements.
        unsafe { self.copy_now(data.as_mut_ptr(), buffer.as_ptr(), data.len()) }?;
        Ok(data)
    }

    /// Synchronises, and fills `buffer` with `data`, which has the same length.
    pub fn write<T: Pod>(&self, buffer: &Buffer<T>, data: &[T]) -> Result<()> {
        self.check_operand(buffer, data.len())?;
        self.synchronize()?;
        // SAFETY: both sides have `len` elements.
        unsafe { self.copy_now(buffer.as_ptr(), data.as_ptr(), data.len()) }
    }

    /// Copies between the host and the device, on a stream that is idle.
    unsafe fn copy_now<T>(&self, to: *mut T, from: *const T, len: usize) -> Result<()> {
        match &self.queue {
            _ if len == 0 => {}
            // SAFETY: the caller vouches for both ranges.
            Queue::Cpu(_) => unsafe { to.copy_from(from, len) },
            Queue::Cuda(queue) => {
                // SAFETY: as above.
                unsafe { queue.copy_now(to as u64, from as u64, len * size_of::<T>()) }?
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
        either!(self, |queue| queue.copy(to, from))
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
        let elapsed = either!(self, |queue| queue.time(work))?;
        self.synchronize().map(|()| elapsed)
    }

    /// Records what `work` enqueues on this stream, without running it.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let before = self.used.take();
        // A panic waits until the capture has ended, so that the stream stays usable.
        let mut outcome = Ok(());
        let work = || {
            catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
                outcome = Err(panic);
                Ok(())
            })
        };
        let recording = match &self.queue {
            Queue::Cpu(queue) => queue.capture(work).map(Recording::Cpu),
            Queue::Cuda(queue) => queue.capture(work).map(Recording::Cuda),
        };
        let used = self.used.replace(before);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        Ok(Graph { recording: recording?, device: self.device(), used })
    }

    /// Enqueues all that `graph` recorded.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        graph.used.iter().try_for_each(DevComm::check)?;
        graph.used.iter().for_each(|devcomm| self.note(devcomm));
        match (&self.queue, &graph.recording) {
            (Queue::Cpu(queue), Recording::Cpu(tasks)) => queue.replay(tasks),
            (Queue::Cuda(queue), Recording::Cuda(executable)) if graph.device == self.device() => {
                queue.replay(executable)
            }
            _ => Err(error!(
                Invalid,
                "the stream is on {}, but the graph is on {}",
                self.device(),
                graph.device
            )),
        }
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
