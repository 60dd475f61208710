//! A caller's CUDA stream that is ours for one call only, as in NCCL's API. The caller may destroy it at any time
//! after that, so nothing refers to it. The events of the calls' [`Sequence`](super::Sequence)s stand in for it.

use std::ffi::c_void;
use std::sync::Arc;

use warpwire_bootstrap::{Result, error};

use super::Stream;
use crate::communicator::Communicator;
use crate::cuda::{Event, Gpu, Handle, cu};
use crate::queue::{Queue, cuda};

/// Set in the id of a lent stream, which is otherwise its handle.
const LENT: u64 = 1 << 63;

fn gpu_of(comm: &Communicator) -> Result<&'static Gpu> {
    comm.0
        .device
        .gpu()
        .ok_or_else(|| error!(Invalid, "a CUDA stream cannot be used on the emulator"))
}

impl Stream {
    pub(super) fn is_lent(&self) -> bool {
        self.id & LENT != 0
    }

    /// Returns an id that no later stream has, although it may have a lent stream's handle. `queue` is this
    /// stream's; its context is current, and it is not being captured.
    pub(super) fn lasting_id(&self, queue: &cuda::CudaQueue) -> Result<u64> {
        let mut id = self.id;
        if self.is_lent() {
            // SAFETY: the stream is valid while it is lent.
            unsafe { cu!(cuStreamGetId(queue.handle.0, &raw mut id)) }?;
            id |= LENT;
        }
        Ok(id)
    }
}

/// Runs `enqueue` on `stream`. Its failed kernels block that, as with [`Stream::from_raw`].
///
/// # Safety
/// `stream` is a stream of the primary context of `comm`'s GPU, or one of the default streams. The last thing that
/// `enqueue` puts on it is a call in a `Sequence`.
pub unsafe fn lend(
    comm: &Communicator,
    stream: *mut c_void,
    enqueue: impl FnOnce(&Stream) -> Result<()>,
) -> Result<()> {
    let (used, captured, sequenced) = Default::default();
    enqueue(&Stream {
        listing: None,
        queue: Queue::Cuda(cuda::CudaQueue::lent(gpu_of(comm)?, stream.cast())),
        used,
        captured,
        id: LENT | stream.addr() as u64,
        owner: Arc::downgrade(&comm.0.control),
        shared: true.into(),
        sequenced,
    })
}

/// Makes later work on `stream` wait for the work that is in `other` now. It can be captured.
///
/// # Safety
/// Both are streams of the primary context of `comm`'s GPU.
pub unsafe fn follow(comm: &Communicator, stream: *mut c_void, other: *mut c_void) -> Result<()> {
    let gpu = gpu_of(comm)?;
    let (_current, event) = (gpu.enter()?, Event::new(gpu)?);
    event.record(Handle(other.cast()))?;
    event.hold_up(Handle(stream.cast()))
}

/// Records the caller's `event` on `stream`. On the emulator it does nothing.
///
/// # Safety
/// `event` belongs to the primary context of the stream's GPU.
pub unsafe fn record(stream: &Stream, event: *mut c_void) -> Result<()> {
    let Some(queue) = stream.queue.cuda() else { return Ok(()) };
    let _current = queue.gpu.enter_to_enqueue()?;
    // SAFETY: the caller guarantees that the event is valid in the context, which is current.
    unsafe { cu!(cuEventRecord(event.cast(), queue.handle.0)) }
}
