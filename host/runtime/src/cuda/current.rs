//! What a thread needs in place while it calls the driver.

use std::marker::PhantomData;

use warpwire_bootstrap::Result;

use super::{Handle, cu, cu_get, sys};

/// Keeps a GPU's context current, and then restores the caller's.
pub(crate) struct Current {
    /// The thread's earlier capture mode, to restore if it was changed.
    mode: Option<sys::CUstreamCaptureMode>,
    /// Whether the thread had another context, or none.
    pushed: bool,
    _here: PhantomData<*const ()>,
}

impl Current {
    /// # Safety
    /// The context outlives the result.
    pub(super) unsafe fn new(context: Handle<sys::CUctx_st>) -> Result<Self> {
        // SAFETY: the caller guarantees that the context outlives the result, whose drop pops it.
        let pushed = unsafe {
            let another = cu_get!(cuCtxGetCurrent())? != context.0;
            another.then(|| cu!(cuCtxPushCurrent_v2(context.0))).transpose()?.is_some()
        };
        Ok(Self { mode: None, pushed, _here: PhantomData })
    }

    /// Puts the thread in the relaxed capture mode. By default, a graph capture on any stream of the process forbids
    /// all threads to allocate, synchronise or query, and an attempt invalidates the capture.
    pub(super) fn despite_captures(mut self) -> Result<Self> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the mode is valid.
        unsafe { cu!(cuThreadExchangeStreamCaptureMode(&raw mut mode)) }?;
        self.mode = Some(mode);
        Ok(self)
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: these undo the exchange and the push.
        unsafe {
            if let Some(mode) = &mut self.mode {
                let _ = cu!(cuThreadExchangeStreamCaptureMode(mode));
            }
            if self.pushed {
                let _ = cu_get!(cuCtxPopCurrent_v2());
            }
        }
    }
}
