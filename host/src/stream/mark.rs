//! Waiting for a point in a stream, a little at a time and without holding the stream.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::{Queue, Stream};
use crate::cuda::{self, Gpu, Handle, cu, cu_get, retire, sys};
use crate::error::error;
use crate::{DevComm, Result};

/// A wait spins this long, and then naps for a 64th of its length so far, up to the same.
const SPIN: Duration = Duration::from_millis(1);

/// The end of what a stream held at some moment.
pub struct Mark {
    point: Point,
    used: Vec<DevComm>,
    made: Instant,
}

enum Point {
    Cpu(Receiver<Instant>),
    Cuda(End),
}

/// An event at what was once the end of a CUDA stream.
pub(super) struct End(&'static Gpu, Handle<sys::CUevent_st>);

/// Marks the end of `stream`. The mark reports the faults that [`Stream::synchronize`] would have.
pub fn mark(stream: &Stream) -> Result<Mark> {
    let point = match &stream.queue {
        Queue::Cpu(queue) => Point::Cpu(queue.mark()?),
        Queue::Cuda(queue) => Point::Cuda(End::of(queue)?.ok_or_else(|| {
            error!(Invalid, "a stream cannot be waited for while it is being captured")
        })?),
    };
    Ok(Mark { point, used: stream.used.take(), made: Instant::now() })
}

/// Keeps `held` until `stream` has run what it holds now. On a GPU it is let go by a later call of this
/// or of [`release`], and during a capture at once: a graph's memory is the caller's to keep.
pub fn keep(stream: &Stream, held: impl Send + Sync + 'static) -> Result<()> {
    let queue = match &stream.queue {
        Queue::Cpu(queue) => return queue.keep(held),
        Queue::Cuda(queue) => queue,
    };
    release(stream)?;
    if let Some(end) = End::of(queue)? {
        queue.kept.borrow_mut().push_back((end, Box::new(held)));
    }
    Ok(())
}

/// Lets go of what was kept for work that is over.
pub fn release(stream: &Stream) -> Result<()> {
    let Queue::Cuda(queue) = &stream.queue else { return Ok(()) };
    let mut kept = queue.kept.borrow_mut();
    while kept.front().map_or(Ok(false), |(end, _)| end.is_reached())? {
        kept.pop_front();
    }
    Ok(())
}

impl End {
    /// There is none during a capture.
    pub(super) fn of(queue: &super::cuda::Queue) -> Result<Option<Self>> {
        let _current = queue.gpu.enter()?;
        if retire::is_capturing(queue.handle) {
            return Ok(None);
        }
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the context is current, and the stream is valid.
        unsafe {
            let end = Self(queue.gpu, Handle(cu_get!(cuEventCreate(flags))?));
            cu!(cuEventRecord(end.1.0, queue.handle.0)).map(|()| Some(end))
        }
    }

    pub(super) fn is_reached(&self) -> Result<bool> {
        let _current = self.0.enter()?;
        // SAFETY: the event is ours.
        match unsafe { sys::cuEventQuery(self.1.0) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            state => cuda::check("cuEventQuery", state).map(|()| true),
        }
    }
}

impl Drop for End {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and may be destroyed before it has happened.
        let _ = unsafe { cu!(cuEventDestroy_v2(self.1.0)) };
    }
}

impl Mark {
    /// Whether the stream gets this far within `patience`. Once it has, do not ask again.
    pub fn wait(&mut self, patience: Duration) -> Result<bool> {
        let reached = match &self.point {
            Point::Cpu(passed) => {
                passed.recv_timeout(patience) != Err(std::sync::mpsc::RecvTimeoutError::Timeout)
            }
            Point::Cuda(end) => self.poll(end, patience)?,
        };
        if reached {
            self.used.iter().try_for_each(DevComm::check)?;
        }
        Ok(reached)
    }

    fn poll(&self, end: &End, patience: Duration) -> Result<bool> {
        let began = Instant::now();
        while began.elapsed() < patience {
            if end.is_reached()? {
                retire::collect();
                return Ok(true);
            }
            if self.made.elapsed() > SPIN {
                std::thread::sleep((self.made.elapsed() / 64).min(SPIN));
            }
        }
        Ok(false)
    }
}
