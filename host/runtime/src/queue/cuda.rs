//! A CUDA stream.

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use warpwire_bootstrap::{Result, ensure};
use warpwire_simt::launcher::Call;

use super::waiter::{Awaited, Waiter};
use crate::cuda::{Capture, Event};
use crate::cuda::{Gpu, Handle, cu, cu_get, retire, sys};
use crate::memory::Buffer;
use crate::queue::{Grid, Resources};

pub(crate) struct CudaQueue {
    pub(crate) gpu: &'static Gpu,
    pub(crate) handle: Handle<sys::CUstream_st>,
    tenure: Tenure,
    /// What [`keep`](crate::stream::mark::keep) holds, oldest first.
    pub(crate) kept: RefCell<VecDeque<(Event, Box<dyn Any + Send>)>>,
}

/// Whose the stream is.
enum Tenure {
    Own,
    /// The caller's, which outlives the queue.
    Borrowed,
    /// The caller's, for [one call](crate::stream::lent).
    Lent,
}

/// Unlike the driver's other objects, a graph is for one thread at a time.
pub(crate) struct Executable(&'static Gpu, Mutex<Handle<sys::CUgraphExec_st>>);

impl CudaQueue {
    pub(crate) fn new(gpu: &'static Gpu) -> Result<Self> {
        Ok(Self { gpu, handle: gpu.take_stream()?, tenure: Tenure::Own, kept: RefCell::default() })
    }

    pub(crate) fn borrowed(gpu: &'static Gpu, stream: sys::CUstream) -> Self {
        retire::track(gpu, Handle(stream));
        Self { gpu, handle: Handle(stream), tenure: Tenure::Borrowed, kept: RefCell::default() }
    }

    pub(crate) fn lent(gpu: &'static Gpu, stream: sys::CUstream) -> Self {
        Self { gpu, handle: Handle(stream), tenure: Tenure::Lent, kept: RefCell::default() }
    }

    /// Enqueues work. If that is being captured, by us or by the caller, the graph gets `holds`.
    pub(crate) fn enqueue<H: Send + 'static>(
        &self,
        holds: impl FnOnce() -> H,
        work: impl FnOnce(Option<Capture>) -> Result<()>,
    ) -> Result<()> {
        unsafe extern "C" fn release(holds: *mut c_void) {
            // SAFETY: this is the box made below, and the driver calls this once.
            drop(unsafe { Box::from_raw(holds.cast::<Box<dyn Any + Send>>()) });
        }

        let (_gate, _current) = (retire::enqueueing(), self.gpu.enter_to_enqueue()?);
        let capture = Capture::of(self.handle)?;
        if let Some(Capture { graph, .. }) = capture {
            let holds = Box::into_raw(Box::new(
                Box::new(retire::Quiet::new(holds())) as Box<dyn Any + Send>
            ));
            let no_sync = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
            let moved = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
            // SAFETY: the object's one reference moves to the graph.
            unsafe {
                let object = cu_get!(cuUserObjectCreate(holds.cast(), Some(release), 1, no_sync))?;
                cu!(cuGraphRetainUserObject(graph, object, 1, moved))?;
            }
        }
        work(capture)
    }

    /// Launches `call`. During a capture, it first calls `before` with the capture's id.
    pub(crate) fn launch(
        &self,
        resources: &Arc<Resources>,
        grid: Grid,
        call: &Call,
        before: &dyn Fn(u64) -> Result<()>,
    ) -> Result<()> {
        let function = self.gpu.function(call.kernel(), resources.routes)?.handle.0;
        let mut block = call.params(resources.header_of(grid));
        let mut params = [block.as_mut_ptr().cast::<c_void>()];
        let [blocks, threads, shared] =
            [grid.blocks, grid.threads, grid.shared_bytes].map(|count| count as u32);
        let holds = || (call.holds().clone(), resources.clone());
        // SAFETY: the kernel takes this one parameter block. What that points to is freed only once the stream is
        // idle.
        self.enqueue(holds, |capture| unsafe {
            capture.map_or(Ok(()), |capture| before(capture.id))?;
            cu!(cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared,
                self.handle.0,
                params.as_mut_ptr(),
                null_mut()
            ))
        })
    }

    pub(crate) fn copy(&self, to: Buffer<u8>, from: Buffer<u8>) -> Result<()> {
        if to.is_empty() {
            return Ok(());
        }
        // SAFETY: the buffers have one length, and are freed only once the stream is idle.
        self.enqueue(
            || (to.clone(), from.clone()),
            |_| unsafe {
                cu!(cuMemcpyAsync(
                    to.as_ptr() as u64,
                    from.as_ptr() as u64,
                    to.len(),
                    self.handle.0
                ))
            },
        )
    }

    /// # Safety
    /// Both ranges are valid, each on the host or on this GPU.
    pub(crate) unsafe fn copy_now(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // A copy of pageable memory may itself wait.
        let _current = self.gpu.enter()?;
        // SAFETY: the caller guarantees that both ranges are valid, and we wait for the copy.
        self.enqueue(|| (), |_| unsafe { cu!(cuMemcpyAsync(to, from, bytes, self.handle.0)) })?;
        self.synchronize(&mut Waiter::new(Awaited::default()))
    }

    /// Returns an event recorded after the work now in the stream, or `None` during a capture.
    pub(crate) fn end(&self) -> Result<Option<Event>> {
        let _current = self.gpu.enter()?;
        if retire::is_capturing(self.handle) {
            return Ok(None);
        }
        let event = Event::new(self.gpu)?;
        event.record(self.handle).map(|()| Some(event))
    }

    fn refuse_capture(&self) -> Result<()> {
        ensure!(
            Capture::of(self.handle)?.is_none(),
            "a stream cannot be waited for while it is being captured"
        );
        Ok(())
    }

    pub(crate) fn synchronize(&self, waiter: &mut Waiter) -> Result<()> {
        let _current = self.gpu.enter()?;
        self.refuse_capture()?;
        // SAFETY: the stream is valid.
        while !crate::cuda::is_done("cuStreamQuery", unsafe { sys::cuStreamQuery(self.handle.0) })?
        {
            waiter.rest();
        }
        retire::collect();
        Ok(())
    }

    /// Times what `work` enqueues. `wait` must synchronise the stream.
    pub(crate) fn time(
        &self,
        work: impl FnOnce() -> Result<()>,
        wait: impl FnOnce() -> Result<()>,
    ) -> Result<Duration> {
        let _current = self.gpu.enter()?;
        self.refuse_capture()?;
        let (start, end) = (Event::timed(self.gpu)?, Event::timed(self.gpu)?);
        start.record(self.handle)?;
        work()?;
        end.record(self.handle)?;
        wait()?;
        // SAFETY: the events are ours, and have happened.
        let milliseconds = unsafe { cu_get!(cuEventElapsedTime(start.handle.0, end.handle.0)) }?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }

    /// Captures what `work` enqueues. `work` must not panic, or the capture would never end.
    pub(crate) fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Executable> {
        let (_gate, _current) = (retire::enqueueing(), self.gpu.enter()?);
        ensure!(Capture::of(self.handle)?.is_none(), "the stream is already being captured");
        // SAFETY: the capture is always ended, and the graph destroyed once it is instantiated.
        unsafe {
            cu!(cuStreamBeginCapture_v2(
                self.handle.0,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED
            ))?;
            let outcome = work();
            let mut graph = null_mut();
            let ended = cu!(cuStreamEndCapture(self.handle.0, &raw mut graph));
            let executable = ended.and_then(|()| {
                let executable = cu_get!(cuGraphInstantiateWithFlags(graph, 0));
                cu!(cuGraphDestroy(graph))
                    .and(executable)
                    .map(|handle| Executable(self.gpu, Mutex::new(Handle(handle))))
            });
            outcome?;
            let executable = executable?;
            // A first replay would otherwise upload it, and that can wait behind a peer's kernel.
            cu!(cuGraphUpload(executable.1.lock().0, self.handle.0))?;
            Ok(executable)
        }
    }

    pub(crate) fn replay(&self, executable: &Executable) -> Result<()> {
        let (_gate, _current) = (retire::enqueueing(), self.gpu.enter_to_enqueue()?);
        ensure!(Capture::of(self.handle)?.is_none(), "a graph cannot be replayed into a capture");
        let graph = executable.1.lock();
        // SAFETY: the graph holds its memory.
        unsafe { cu!(cuGraphLaunch(graph.0, self.handle.0)) }
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        match self.tenure {
            Tenure::Own => self.gpu.return_stream(self.handle),
            Tenure::Borrowed => {
                if let Err(cause) = retire::untrack(self.gpu, self.handle) {
                    tracing::warn!(%cause, "cannot follow the work left on a stream");
                }
            }
            Tenure::Lent => return,
        }
        let kept = self.kept.take();
        if !kept.is_empty() {
            retire::later(self.gpu, move || {
                drop(kept);
                Ok(())
            });
        }
        retire::collect();
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        let handle = *self.1.get_mut();
        // SAFETY: the handle is ours, and no replay is in flight by then.
        retire::later(self.0, move || unsafe { cu!(cuGraphExecDestroy({ handle }.0)) });
    }
}
