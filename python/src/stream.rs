//! Streams.

use parking_lot::Mutex;
use pyo3::prelude::*;
use warpwire::__private::{keep, mark, release};

use crate::comm::Comm;
use crate::error::OrRaise;
use crate::memory::Place;
use crate::waiting::{Owned, POLL, check_signals};

#[pyclass(frozen)]
pub(crate) struct Stream(Owned<Mutex<warpwire::Stream>>);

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
        Ok(Self(Mutex::new(stream.or_raise()?).into()))
    }

    fn handle(&self) -> Option<usize> {
        self.0.lock().as_raw().map(|handle| handle as usize)
    }

    /// Ctrl-C ends the wait, and leaves the work to go on.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| {
            let mut end = mark(&self.0.lock()).or_raise()?;
            while !end.wait(POLL).or_raise()? {
                check_signals()?;
            }
            release(&self.0.lock()).or_raise()
        })
    }

    /// Keeps `objects` until the stream has run what it holds now.
    fn keep(&self, py: Python<'_>, objects: Py<PyAny>) -> PyResult<()> {
        self.enqueue(py, |stream| keep(stream, objects))
    }

    fn copy(&self, py: Python<'_>, comm: &Comm, to: Place, source: Place) -> PyResult<()> {
        self.enqueue(py, |stream| stream.copy(&to.local(&comm.0)?, &source.local(&comm.0)?))
    }
}
