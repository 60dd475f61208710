//! Stream-ordered puts, gets and signals.

use std::borrow::Cow;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use warpwire::{Communicator, LocalMemory, Pages, WaitOutcome};
use warpwire_task::clock::Instant;

use crate::comm::Comm;
use crate::error::{OrRaise, unsigned};
use crate::memory::{Place, Window};
use crate::stream::Stream;
use crate::waiting::{Owned, POLL, check_signals, collective};

/// How often `wait_any` looks for Ctrl-C. Each step starts by polling eagerly.
const WAIT_STEP: Duration = POLL.saturating_mul(4);

/// The pages of a target and of a source, as 64-bit numbers.
#[derive(FromPyObject)]
enum PageLists {
    Host(PyBackedBytes, PyBackedBytes),
    Device(Place, Place),
}

fn numbers(list: &[u8]) -> Cow<'_, [u64]> {
    // SAFETY: any bytes are a number.
    match unsafe { list.align_to() } {
        ([], numbers, []) => numbers.into(),
        _ => list.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect(),
    }
}

impl PageLists {
    fn with(
        &self,
        comm: &Communicator,
        page_bytes: usize,
        call: impl FnOnce(Pages<'_>) -> warpwire::Result<()>,
    ) -> warpwire::Result<()> {
        match self {
            Self::Host(to, from) => call(Pages::new(page_bytes, &numbers(to), &numbers(from))),
            Self::Device(to, from) => {
                let (to, from) = (to.local(comm)?.cast()?, from.local(comm)?.cast()?);
                call(Pages::on_device(page_bytes, &to, &from))
            }
        }
    }
}

#[pyclass(frozen)]
pub(crate) struct Rma(Owned<(Communicator, warpwire::Rma)>);

#[pymethods]
impl Rma {
    #[new]
    fn new(
        py: Python<'_>,
        comm: &Comm,
        #[pyo3(from_py_with = unsigned)] signals: usize,
        #[pyo3(from_py_with = unsigned)] sms: Option<usize>,
        timeout: Option<Duration>,
    ) -> PyResult<Self> {
        let builder = sms.into_iter().fold(warpwire::Rma::builder(), |one, sms| one.sms(sms));
        let builder = timeout.into_iter().fold(builder, |one, timeout| one.timeout(timeout));
        let rma = collective(py, &comm.0, || builder.signals(signals).build(&comm.0))?;
        Ok(Self((comm.0.clone(), rma).into()))
    }

    fn put(
        &self,
        py: Python<'_>,
        stream: &Stream,
        #[pyo3(from_py_with = unsigned)] peer: usize,
        to: &Window,
        source: Place,
        #[pyo3(from_py_with = unsigned)] signal: Option<usize>,
    ) -> PyResult<()> {
        stream.enqueue(py, |stream| match source.window() {
            Some(window) => self.send(stream, (peer, to), window, signal),
            None => self.send(stream, (peer, to), &source.local(&self.0.0)?, signal),
        })
    }

    fn get(
        &self,
        py: Python<'_>,
        stream: &Stream,
        #[pyo3(from_py_with = unsigned)] peer: usize,
        to: Place,
        source: &Window,
    ) -> PyResult<()> {
        let (comm, rma) = &*self.0;
        stream.enqueue(py, |stream| match to.window() {
            Some(window) => rma.get(stream, peer, window, &source.bytes),
            None => rma.get(stream, peer, &to.local(comm)?, &source.bytes),
        })
    }

    fn put_pages(
        &self,
        py: Python<'_>,
        stream: &Stream,
        #[pyo3(from_py_with = unsigned)] peer: usize,
        sides: (Py<Window>, Place),
        pages: (usize, PageLists),
        #[pyo3(from_py_with = unsigned)] signal: Option<usize>,
    ) -> PyResult<()> {
        let ((comm, rma), (page_bytes, lists)) = (&*self.0, pages);
        let (to, source) = (&*sides.0.get().bytes, &sides.1);
        stream.enqueue(py, |stream| {
            lists.with(comm, page_bytes, |pages| match source.window() {
                Some(window) => rma.put_pages(stream, peer, to, window, pages, signal),
                None => rma.put_pages(stream, peer, to, &source.local(comm)?, pages, signal),
            })
        })
    }

    fn get_pages(
        &self,
        py: Python<'_>,
        stream: &Stream,
        #[pyo3(from_py_with = unsigned)] peer: usize,
        sides: (Place, Py<Window>),
        pages: (usize, PageLists),
    ) -> PyResult<()> {
        let ((comm, rma), (page_bytes, lists)) = (&*self.0, pages);
        let (to, source) = (&sides.0, &*sides.1.get().bytes);
        stream.enqueue(py, |stream| {
            lists.with(comm, page_bytes, |pages| match to.window() {
                Some(window) => rma.get_pages(stream, peer, window, source, pages),
                None => rma.get_pages(stream, peer, &to.local(comm)?, source, pages),
            })
        })
    }

    fn poll_signal(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = unsigned)] peer: usize,
        #[pyo3(from_py_with = unsigned)] signal: usize,
    ) -> PyResult<u64> {
        py.detach(|| self.0.1.poll_signal(peer, signal)).or_raise()
    }

    /// The position that ended the wait, and whether its signal came. If not, its sender is gone.
    fn wait_any(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = unsigned)] signals: Vec<(usize, usize)>,
        #[pyo3(from_py_with = unsigned)] count: u64,
        timeout: Duration,
    ) -> PyResult<Option<(usize, bool)>> {
        let began = Instant::now();
        py.detach(|| {
            loop {
                let left = timeout.saturating_sub(began.elapsed());
                match self.0.1.wait_any(&signals, count, left.min(WAIT_STEP)).or_raise()? {
                    WaitOutcome::Signal(index) => return Ok(Some((index, true))),
                    WaitOutcome::PeerGone(index) => return Ok(Some((index, false))),
                    _ if left <= WAIT_STEP => return Ok(None),
                    _ => check_signals()?,
                }
            }
        })
    }

    fn signal(
        &self,
        py: Python<'_>,
        stream: &Stream,
        #[pyo3(from_py_with = unsigned)] peer: usize,
        #[pyo3(from_py_with = unsigned)] signal: usize,
    ) -> PyResult<()> {
        stream.enqueue(py, |stream| self.0.1.signal(stream, peer, signal))
    }

    fn wait_signal(
        &self,
        py: Python<'_>,
        stream: &Stream,
        #[pyo3(from_py_with = unsigned)] peers: Vec<usize>,
        #[pyo3(from_py_with = unsigned)] signal: usize,
        #[pyo3(from_py_with = unsigned)] count: u64,
    ) -> PyResult<()> {
        stream.enqueue(py, |stream| self.0.1.wait_signal(stream, peers, signal, count))
    }

    fn barrier(&self, py: Python<'_>, stream: &Stream) -> PyResult<()> {
        stream.enqueue(py, |stream| self.0.1.barrier(stream))
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.1.check()).or_raise()
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.0.1.abort(reason));
    }
}

impl Rma {
    fn send(
        &self,
        stream: &warpwire::Stream,
        (peer, to): (usize, &Window),
        source: &impl LocalMemory<u8>,
        signal: Option<usize>,
    ) -> warpwire::Result<()> {
        match signal {
            Some(signal) => self.0.1.put_signal(stream, peer, &to.bytes, source, signal),
            None => self.0.1.put(stream, peer, &to.bytes, source),
        }
    }
}
