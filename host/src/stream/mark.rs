//! Waiting for a point in a stream, a little at a time and without holding the stream.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::{Queue, Stream};
use crate::cuda::{self, Gpu, Handle, cu, cu_get, retire, sys};
use crate::error::ensure;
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
    Cuda(&'static Gpu, Handle<sys::CUevent_st>),
}

/// Marks the end of `stream`. The mark reports the faults that [`Stream::synchronize`] would have.
pub fn mark(stream: &Stream) -> Result<Mark> {
    let mark = |point| Mark { point, used: stream.used.take(), made: Instant::now() };
    let queue = match &stream.queue {
        Queue::Cpu(queue) => return Ok(mark(Point::Cpu(queue.mark()?))),
        Queue::Cuda(queue) => queue,
    };
    let _current = queue.gpu.enter()?;
    ensure!(
        !retire::is_capturing(queue.handle),
        "a stream cannot be waited for while it is being captured"
    );
    // SAFETY: the context is current, and the stream is valid.
    unsafe {
        let event = cu_get!(cuEventCreate(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
        let mark = mark(Point::Cuda(queue.gpu, Handle(event)));
        cu!(cuEventRecord(event, queue.handle.0)).map(|()| mark)
    }
}

/// Keeps `held` at least until `stream` has run what it holds now.
pub fn keep(stream: &Stream, held: impl Send + Sync + 'static) -> Result<()> {
    match &stream.queue {
        Queue::Cpu(queue) => queue.keep(held),
        Queue::Cuda(queue) => {
            let release = move || {
                drop(held);
                Ok(())
            };
            retire::later(queue.gpu, release);
            Ok(())
        }
    }
}

impl Mark {
    /// Whether the stream gets this far within `patience`. Once it has, do not ask again.
    pub fn wait(&mut self, patience: Duration) -> Result<bool> {
        let reached = match &self.point {
            Point::Cpu(passed) => {
                passed.recv_timeout(patience) != Err(std::sync::mpsc::RecvTimeoutError::Timeout)
            }
            Point::Cuda(gpu, event) => self.poll(gpu, *event, patience)?,
        };
        if reached {
            self.used.iter().try_for_each(DevComm::check)?;
        }
        Ok(reached)
    }

    fn poll(&self, gpu: &Gpu, event: Handle<sys::CUevent_st>, patience: Duration) -> Result<bool> {
        let (_current, began) = (gpu.enter()?, Instant::now());
        while began.elapsed() < patience {
            // SAFETY: the event is ours.
            let state = unsafe { sys::cuEventQuery(event.0) };
            if state != sys::CUresult::CUDA_ERROR_NOT_READY {
                retire::collect();
                return cuda::check("cuEventQuery", state).map(|()| true);
            }
            if self.made.elapsed() > SPIN {
                std::thread::sleep((self.made.elapsed() / 64).min(SPIN));
            }
        }
        Ok(false)
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        if let Point::Cuda(_, event) = self.point {
            // SAFETY: the event is ours, and may be destroyed before it has happened.
            let _ = unsafe { cu!(cuEventDestroy_v2(event.0)) };
        }
    }
}
