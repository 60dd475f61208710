//! Streams.

use parking_lot::Mutex;
use pyo3::prelude::*;
use warpwire_runtime::stream::mark::{Mark, check, keep, mark, point, release};

use crate::comm::Comm;
use crate::error::OrRaise;
use crate::memory::Place;
use crate::waiting::{Owned, POLL, check_signals};

#[pyclass(frozen, weakref)]
pub(crate) struct Stream(Owned<Mutex<warpwire::Stream>>);

/// The end of what a stream held at some moment.
#[pyclass(frozen)]
pub(crate) struct Point(Owned<Mutex<Mark>>);

/// Ctrl-C ends the wait, and leaves the work to go on. The thread is detached.
fn wait(mark: &mut Mark) -> PyResult<()> {
    while !mark.wait(POLL).or_raise()? {
        check_signals()?;
    }
    Ok(())
}

impl Stream {
    /// Enqueues without the GIL: a full launch queue blocks, and a peer may be a thread that needs it.
    pub(crate) fn enqueue<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&warpwire::Stream) -> warpwire::Result<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| work(&self.0.lock())).or_raise()
    }
}

#[pymethods]
impl Stream {
    /// A new stream, or the CUDA stream with `handle`.
    #[new]
    fn new(py: Python<'_>, comm: &Comm, handle: Option<usize>) -> PyResult<Self> {
        let stream = py.detach(|| match handle {
            // SAFETY: the package passes a stream of this GPU, and keeps its owner.
            Some(handle) => unsafe { warpwire::Stream::from_raw(&comm.0, handle as *mut _) },
            None => comm.0.stream(),
        });
        let stream = stream.or_raise()?;
        // Its results are other libraries' arrays, which they can read after waiting for the whole GPU.
        stream.as_raw();
        Ok(Self(Mutex::new(stream).into()))
    }

    fn handle(&self) -> Option<usize> {
        self.0.lock().as_raw().map(|handle| handle as usize)
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| {
            let mut end = mark(&self.0.lock()).or_raise()?;
            wait(&mut end)?;
            release(&self.0.lock()).or_raise()
        })
    }

    /// There is none during a capture.
    fn point(&self, py: Python<'_>) -> PyResult<Option<Point>> {
        Ok(self.enqueue(py, point)?.map(|mark| Point(Mutex::new(mark).into())))
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.enqueue(py, check)
    }

    /// Keeps `objects` until the stream has run what it holds now.
    fn keep(&self, py: Python<'_>, objects: Py<PyAny>) -> PyResult<()> {
        self.enqueue(py, |stream| keep(stream, objects))
    }

    fn copy(&self, py: Python<'_>, comm: &Comm, to: Place, source: Place) -> PyResult<()> {
        self.enqueue(py, |stream| stream.copy(&to.local(&comm.0)?, &source.local(&comm.0)?))
    }
}

#[pymethods]
impl Point {
    /// A point that another thread is waiting for counts as ahead.
    fn is_reached(&self) -> PyResult<bool> {
        self.0.try_lock().map_or(Ok(false), |mark| mark.is_reached()).or_raise()
    }

    /// Holds up the CUDA stream with `handle` until then, or else this thread.
    fn wait(&self, py: Python<'_>, handle: Option<usize>) -> PyResult<()> {
        py.detach(|| {
            let mut mark = self.0.lock();
            // SAFETY: the package passes a stream of this GPU.
            let held = handle.map(|handle| unsafe { mark.hold_up(handle as *mut _) });
            if held.transpose().or_raise()? == Some(true) { Ok(()) } else { wait(&mut mark) }
        })
    }
}

/// Keeps calls that share state in the order in which they were made, on whatever streams.
#[pyclass(frozen, name = "Order")]
pub(crate) struct Sequence(Owned<warpwire_runtime::stream::Sequence>);

#[pymethods]
impl Sequence {
    #[new]
    fn new(comm: &Comm) -> Self {
        Self(warpwire_runtime::stream::Sequence::new(&comm.0).into())
    }

    /// Makes `stream` wait for the last step, and all that it holds the last step. A call takes one before its
    /// launches, and one after.
    fn step(&self, py: Python<'_>, stream: &Stream) -> PyResult<()> {
        stream.enqueue(py, |stream| self.0.run(stream, || Ok(())))
    }
}
