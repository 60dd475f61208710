//! Stream-ordered puts, gets and signals.

use pyo3::prelude::*;
use warpwire::{Communicator, LocalMemory};

use crate::comm::Comm;
use crate::error::{OrRaise, unsigned};
use crate::memory::{Place, Window};
use crate::stream::Stream;
use crate::waiting::{Owned, collective};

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
        timeout: Option<std::time::Duration>,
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
