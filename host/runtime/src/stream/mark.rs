//! Points in a stream, like CUDA events, which can be waited for in short steps and without borrowing the stream.

use std::ffi::c_void;
use std::sync::mpsc::{RecvTimeoutError, TryRecvError};
use std::time::{Duration, Instant};

use warpwire_bootstrap::{Result, error};

use super::Stream;
use crate::cuda::{Event, Handle, retire};
use crate::devcomm::DevComm;
use crate::queue::cpu::CpuMark;
use crate::queue::{Awaited, Queue, Waiter};

/// The point after the work that a stream held at some moment.
pub struct Mark {
    point: Point,
    used: Vec<DevComm>,
    awaited: Awaited,
    /// Created by the first wait.
    waiter: Option<Waiter>,
}

enum Point {
    Cpu(CpuMark),
    Cuda(Event),
}

/// Marks the end of `stream`. The mark reports the faults that [`Stream::synchronize`] would have.
pub fn mark(stream: &Stream) -> Result<Mark> {
    let mark = point(stream)?.ok_or_else(|| {
        error!(Invalid, "a stream cannot be waited for while it is being captured")
    })?;
    Ok(Mark { used: stream.used.take(), ..mark })
}

/// Marks the end of `stream` as [`mark`] does, but leaves the stream to report its faults. During a CUDA capture it
/// returns `None`.
pub fn point(stream: &Stream) -> Result<Option<Mark>> {
    let point = match &stream.queue {
        Queue::Cpu(queue) => Some(Point::Cpu(queue.mark()?)),
        Queue::Cuda(queue) => queue.end()?.map(Point::Cuda),
    };
    Ok(point.map(|point| Mark { point, used: Vec::new(), waiter: None, awaited: stream.awaited() }))
}

/// Returns the first fault so far among the launches on `stream` since it was last synchronised.
pub fn check(stream: &Stream) -> Result<()> {
    stream.used.borrow().iter().try_for_each(DevComm::check)
}

/// Keeps `held` alive until the work now in `stream` is over. On a GPU, a later call of this or of [`release`] drops
/// it. During a CUDA capture it is dropped at once, since the caller must keep a graph's memory alive.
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

/// Drops what [`keep`] has kept for work that is over.
pub fn release(stream: &Stream) -> Result<()> {
    let Queue::Cuda(queue) = &stream.queue else { return Ok(()) };
    let mut kept = queue.kept.borrow_mut();
    while kept.front().map_or(Ok(false), |(end, _)| end.has_happened())? {
        kept.pop_front();
    }
    Ok(())
}

impl Mark {
    /// Returns whether the stream has reached the mark, like `cudaEventQuery`.
    pub fn is_reached(&self) -> Result<bool> {
        match &self.point {
            Point::Cpu(mark) if mark.passed.try_recv() == Err(TryRecvError::Empty) => Ok(false),
            Point::Cpu(mark) => {
                mark.note_reached();
                Ok(true)
            }
            Point::Cuda(end) => end.has_happened(),
        }
    }

    /// Waits for at most `patience`, and returns whether the stream has reached the mark. If so, it reports the
    /// faults.
    pub fn wait(&mut self, patience: Duration) -> Result<bool> {
        let waiter = self.waiter.get_or_insert_with(|| Waiter::new(self.awaited.clone()));
        match &self.point {
            Point::Cpu(mark) => {
                if mark.passed.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
                    return Ok(false);
                }
                mark.finish()?;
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

    /// Makes later work on the CUDA stream `stream` wait for the mark, like `cudaStreamWaitEvent`. It returns
    /// `false`, and does nothing, on the emulator or while that stream is being captured.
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
