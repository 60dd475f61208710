//! Waiting for a point in a stream, a little at a time and without holding the stream.

use std::ffi::c_void;
use std::sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError};
use std::time::{Duration, Instant};

use warpwire_bootstrap::{Result, error};

use super::Stream;
use crate::cuda::{Event, Handle, retire};
use crate::devcomm::DevComm;
use crate::queue::{Awaited, Queue, Waiter};

/// The end of what a stream held at some moment.
pub struct Mark {
    point: Point,
    used: Vec<DevComm>,
    awaited: Awaited,
    /// From the first wait on.
    waiter: Option<Waiter>,
}

enum Point {
    Cpu(Receiver<Instant>),
    Cuda(Event),
}

/// Marks the end of `stream`. The mark reports the faults that [`Stream::synchronize`] would have.
pub fn mark(stream: &Stream) -> Result<Mark> {
    let mark = point(stream)?.ok_or_else(|| {
        error!(Invalid, "a stream cannot be waited for while it is being captured")
    })?;
    Ok(Mark { used: stream.used.take(), ..mark })
}

/// Like [`mark`], but the stream keeps its faults. There is none during a capture.
pub fn point(stream: &Stream) -> Result<Option<Mark>> {
    let point = match &stream.queue {
        Queue::Cpu(queue) => Some(Point::Cpu(queue.mark()?)),
        Queue::Cuda(queue) => queue.end()?.map(Point::Cuda),
    };
    Ok(point.map(|point| Mark { point, used: Vec::new(), waiter: None, awaited: stream.awaited() }))
}

/// The first fault so far among the launches of `stream` since it was last synchronised.
pub fn check(stream: &Stream) -> Result<()> {
    stream.used.borrow().iter().try_for_each(DevComm::check)
}

/// Keeps `held` until `stream` has run what it holds now. On a GPU it is let go by a later call of this
/// or of [`release`], and during a capture at once: a graph's memory is the caller's to keep.
pub fn keep(stream: &Stream, held: impl Send + Sync + 'static) -> Result<()> {
    let queue = match &stream.queue {
        Queue::Cpu(queue) => return queue.keep(held),
        Queue::Cuda(queue) => queue,
    };
    release(stream)?;
    if let Some(end) = queue.end()? {
        queue.kept.borrow_mut().push_back((end, Box::new(held)));
    }
    Ok(())
}

/// Lets go of what was kept for work that is over.
pub fn release(stream: &Stream) -> Result<()> {
    let Queue::Cuda(queue) = &stream.queue else { return Ok(()) };
    let mut kept = queue.kept.borrow_mut();
    while kept.front().map_or(Ok(false), |(end, _)| end.has_happened())? {
        kept.pop_front();
    }
    Ok(())
}

impl Mark {
    /// Whether the stream has got this far.
    pub fn is_reached(&self) -> Result<bool> {
        match &self.point {
            Point::Cpu(passed) => Ok(passed.try_recv() != Err(TryRecvError::Empty)),
            Point::Cuda(end) => end.has_happened(),
        }
    }

    /// Whether the stream gets this far within `patience`.
    pub fn wait(&mut self, patience: Duration) -> Result<bool> {
        let waiter = self.waiter.get_or_insert_with(|| Waiter::new(self.awaited.clone()));
        match &self.point {
            Point::Cpu(passed) => {
                if passed.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
                    return Ok(false);
                }
            }
            Point::Cuda(end) => {
                let began = Instant::now();
                while !end.has_happened()? {
                    if began.elapsed() >= patience {
                        return Ok(false);
                    }
                    waiter.rest();
                }
                retire::collect();
            }
        }
        let released = waiter.finish();
        self.used.iter().try_for_each(DevComm::check).and(released).map(|()| true)
    }

    /// Makes later work on a CUDA stream wait for it, and says so. It cannot on the emulator, nor while
    /// that stream is being captured.
    ///
    /// # Safety
    /// `stream` is a stream of the same GPU's primary context.
    pub unsafe fn hold_up(&self, stream: *mut c_void) -> Result<bool> {
        let (Point::Cuda(event), stream) = (&self.point, Handle(stream.cast())) else {
            return Ok(false);
        };
        let _current = event.gpu.enter()?;
        (!retire::is_capturing(stream))
            .then(|| event.hold_up(stream))
            .transpose()
            .map(|held| held.is_some())
    }
}
