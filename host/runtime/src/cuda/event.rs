//! CUDA's events. Except to drop one, the GPU's context must be current.

use warpwire_bootstrap::Result;

use crate::cuda::{self, Gpu, Handle, cu, cu_get, retire, sys};

/// A point in a stream.
pub(crate) struct Event {
    pub(crate) gpu: &'static Gpu,
    pub(crate) handle: Handle<sys::CUevent_st>,
}

impl Event {
    pub(crate) fn new(gpu: &'static Gpu) -> Result<Self> {
        Self::with(gpu, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// Creates an event with timing enabled.
    pub(crate) fn timed(gpu: &'static Gpu) -> Result<Self> {
        Self::with(gpu, sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with(gpu: &'static Gpu, flags: sys::CUevent_flags) -> Result<Self> {
        // SAFETY: the driver checks the context.
        Ok(Self { gpu, handle: Handle(unsafe { cu_get!(cuEventCreate(flags as u32)) }?) })
    }

    /// Records the event after the work now in `stream`.
    pub(crate) fn record(&self, stream: Handle<sys::CUstream_st>) -> Result<()> {
        // SAFETY: the event is ours, and the stream is valid.
        unsafe { cu!(cuEventRecord(self.handle.0, stream.0)) }
    }

    /// Makes later work on `stream` wait for it, if it has been recorded.
    pub(crate) fn hold_up(&self, stream: Handle<sys::CUstream_st>) -> Result<()> {
        // SAFETY: the event is ours, and the stream is valid.
        unsafe { cu!(cuStreamWaitEvent(stream.0, self.handle.0, 0)) }
    }

    /// Returns whether the event is still pending. A failed query counts as not pending.
    pub(crate) fn is_ahead(&self) -> bool {
        self.has_happened().is_ok_and(|happened| !happened)
    }

    /// Queries the event. Unlike the other methods, it makes the context current itself.
    pub(crate) fn has_happened(&self) -> Result<bool> {
        let _current = self.gpu.enter()?;
        // SAFETY: the event is ours.
        cuda::is_done("cuEventQuery", unsafe { sys::cuEventQuery(self.handle.0) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let handle = self.handle;
        // SAFETY: the event is ours, and may be destroyed before it has happened.
        let destroy = move || unsafe { cu!(cuEventDestroy_v2({ handle }.0)) };
        if retire::is_quiet() { retire::later(self.gpu, destroy) } else { _ = destroy() }
    }
}
