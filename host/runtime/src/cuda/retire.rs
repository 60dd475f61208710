//! Frees GPU memory once no kernel can be using it.
//!
//! Freeing waits for the whole GPU, and meanwhile holds up other threads' launches. If a kernel were
//! waiting for one of those launches, both would hang. So dropped memory is put aside, and freed at
//! the next moment when every stream that we have used is idle. That also keeps it alive for the
//! launches in flight, at no cost to each launch.

use std::cell::Cell;
use std::collections::HashSet;
use std::mem::ManuallyDrop;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use warpwire_bootstrap::{Result, error};
use warpwire_task::clock::Instant;

use super::{Gpu, Handle, cu, cu_get, sys};

type Release = Box<dyn FnOnce() -> Result<()> + Send>;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Stream(Handle<sys::CUstream_st>),
    /// The end of our work on a caller's stream that may have been destroyed since.
    Event(Handle<sys::CUevent_st>),
}

/// Work on streams that cannot be tracked.
pub(crate) trait Watched: Send + Sync {
    /// Returns whether some may be in flight. It must wait for no lock.
    fn may_be_busy(&self) -> bool;
}

static RETIRED: Mutex<Vec<(&'static Gpu, Release)>> = Mutex::new(Vec::new());
static WORK: Mutex<Vec<(&'static Gpu, Work)>> = Mutex::new(Vec::new());
static WATCHED: Mutex<Vec<(&'static Gpu, Arc<dyn Watched>)>> = Mutex::new(Vec::new());
/// Shared while work is being enqueued or captured; exclusive while memory is being freed.
static GATE: RwLock<()> = RwLock::new(());

thread_local! {
    static QUIET: Cell<bool> = const { Cell::new(false) };
}

/// Returns a guard that keeps memory from being freed. Guards can be nested, since `collect` never queues for the
/// lock.
pub(crate) fn enqueueing() -> RwLockReadGuard<'static, ()> {
    GATE.read()
}

pub(crate) fn track(gpu: &'static Gpu, stream: Handle<sys::CUstream_st>) {
    WORK.lock().push((gpu, Work::Stream(stream)));
}

/// Counts `work` among the GPU's, until it is idle and nothing else holds it.
pub(crate) fn watch(gpu: &'static Gpu, work: Arc<dyn Watched>) {
    let mut watched = WATCHED.lock();
    watched.retain(|(_, work)| Arc::strong_count(work) > 1 || work.may_be_busy());
    watched.push((gpu, work));
}

/// Returns how many distinct streams are tracked on `gpu`.
pub(crate) fn streams_on(gpu: &Gpu) -> usize {
    let stream = |(on, work): &(&Gpu, Work)| match work {
        Work::Stream(stream) if *on == gpu => Some(stream.0),
        _ => None,
    };
    WORK.lock().iter().filter_map(stream).collect::<HashSet<_>>().len()
}

/// Stops tracking a caller's stream. An event stands in for the work that is in it now.
pub(crate) fn untrack(gpu: &'static Gpu, stream: Handle<sys::CUstream_st>) -> Result<()> {
    let mut work = WORK.lock();
    if let Some(index) = work.iter().position(|entry| *entry == (gpu, Work::Stream(stream))) {
        work.swap_remove(index);
    }
    let _current = gpu.enter()?;
    work.retain(|(_, work)| !matches!(work, Work::Event(event) if finish(*event)));
    // What is being captured is kept alive by its graph.
    if !is_capturing(stream) {
        // SAFETY: the context is current, and the stream is valid until its wrapper is gone.
        unsafe {
            let event = cu_get!(cuEventCreate(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            work.push((gpu, Work::Event(Handle(event))));
            cu!(cuEventRecord(event, stream.0))?;
        }
    }
    Ok(())
}

/// Calls `release`, with the GPU's context current, as soon as that is safe.
pub(crate) fn later(gpu: &'static Gpu, release: impl FnOnce() -> Result<()> + Send + 'static) {
    RETIRED.lock().push((gpu, Box::new(release)));
    if !QUIET.get() {
        collect();
    }
}

/// Runs `work` as [`later`] does, and returns its result. If the GPU stays busy for `patience`, `work` never runs.
pub(crate) fn when_idle(
    gpu: &'static Gpu,
    patience: Duration,
    work: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<()> {
    let (began, (sender, done)) = (Instant::now(), mpsc::channel());
    let work = Arc::new(Mutex::new(Some(work)));
    let queued = work.clone();
    later(gpu, move || {
        let work = queued.lock().take();
        work.into_iter().for_each(|work| drop(sender.send(work())));
        Ok(())
    });
    loop {
        match done.recv_timeout(Duration::from_micros(100)) {
            Ok(outcome) => return outcome,
            Err(_) if began.elapsed() > patience && work.lock().take().is_some() => {
                let seconds = patience.as_secs_f64();
                return Err(error!(
                    Timeout,
                    "a stream is still using the GPU after {seconds:.1} s"
                ));
            }
            Err(_) => collect(),
        }
    }
}

/// Whether this thread is dropping a [`Quiet`], and so must not call CUDA.
pub(crate) fn is_quiet() -> bool {
    QUIET.get()
}

/// A value that can be dropped where CUDA must not be called: on the driver's own threads, and on
/// the proxy's, which no CUDA call may ever hold up.
pub(crate) struct Quiet<T>(ManuallyDrop<T>);

impl<T> Quiet<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T> std::ops::Deref for Quiet<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Drop for Quiet<T> {
    fn drop(&mut self) {
        let before = QUIET.replace(true);
        // SAFETY: the value is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
        QUIET.set(before);
    }
}

/// Frees what has been retired, if all streams are idle.
pub(crate) fn collect() {
    if RETIRED.lock().is_empty() {
        return;
    }
    let Some(_exclusive) = GATE.try_write() else { return };
    let mut busy = WATCHED.lock().iter().any(|(_, work)| work.may_be_busy());
    WORK.lock().retain(|(gpu, work)| {
        let done = !busy
            && gpu.enter().is_ok_and(|_current| match *work {
                Work::Stream(stream) => is_idle(stream),
                Work::Event(event) => finish(event),
            });
        busy |= !done;
        !done || matches!(work, Work::Stream(_))
    });
    if !busy {
        let retired = std::mem::take(&mut *RETIRED.lock());
        for (gpu, release) in retired {
            if let Err(cause) = gpu.enter().and_then(|_current| release()) {
                tracing::warn!(%cause, "cannot free GPU memory");
            }
        }
    }
}

/// Destroys the event if it has happened.
fn finish(event: Handle<sys::CUevent_st>) -> bool {
    // SAFETY: the event is ours, and its entry goes when this returns true.
    unsafe { cu!(cuEventQuery(event.0)).is_ok() && cu!(cuEventDestroy_v2(event.0)).is_ok() }
}

pub(crate) fn is_capturing(stream: Handle<sys::CUstream_st>) -> bool {
    let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut status = none;
    // SAFETY: tracked streams are valid.
    unsafe { cu!(cuStreamIsCapturing(stream.0, &raw mut status)) }.is_err() || status != none
}

pub(crate) fn is_idle(stream: Handle<sys::CUstream_st>) -> bool {
    // SAFETY: tracked streams are valid. Querying one that is being captured would spoil its graph.
    !is_capturing(stream) && unsafe { sys::cuStreamQuery(stream.0) } == sys::CUresult::CUDA_SUCCESS
}

/// Whether any stream that we know of has work on `gpu`. One that is being captured has none.
pub(crate) fn is_busy(gpu: &Gpu) -> bool {
    let _current = gpu.enter();
    let is_busy = |(on, work): &(&Gpu, Work)| match *work {
        _ if *on != gpu => false,
        Work::Stream(stream) => !is_capturing(stream) && !is_idle(stream),
        // SAFETY: the event lives as long as its entry.
        Work::Event(event) => unsafe { cu!(cuEventQuery(event.0)) }.is_err(),
    };
    let tracked = WORK.lock().iter().any(is_busy);
    tracked || WATCHED.lock().iter().any(|(on, work)| *on == gpu && work.may_be_busy())
}
