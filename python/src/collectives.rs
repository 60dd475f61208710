//! Collectives, and sends and receives.

use std::time::Duration;

use pyo3::prelude::*;
use warpwire::__private::{any_tag, follow, growing};
use warpwire::{Algorithm, Communicator, Transfer};
use warpwire_runtime::stream::lent::lend;

use crate::comm::Comm;
use crate::error::{InvalidError, OrRaise, unsigned};
use crate::memory::Place;
use crate::request::{Elements, Request};
use crate::stream::Stream;
use crate::waiting::{OrSignal, Owned, collective, is_interrupted};

#[pyclass(frozen)]
pub(crate) struct Collectives(pub(crate) Owned<(Communicator, warpwire::Collectives)>);

fn algorithm_called(name: &str) -> PyResult<Algorithm> {
    name.parse().map_err(|known| InvalidError::new_err(format!("algorithm is {name:?}; {known}")))
}

#[pymethods]
impl Collectives {
    #[new]
    fn new(
        py: Python<'_>,
        comm: &Comm,
        #[pyo3(from_py_with = unsigned)] sms: Option<usize>,
        #[pyo3(from_py_with = unsigned)] staging_bytes: Option<usize>,
        algorithm: Option<&str>,
        grows: bool,
    ) -> PyResult<Self> {
        let algorithm = algorithm.map(algorithm_called).transpose()?;
        let builder = sms.into_iter().fold(warpwire::Collectives::builder(), |one, n| one.sms(n));
        let builder = staging_bytes.into_iter().fold(builder, |one, n| one.staging_bytes(n));
        let builder = algorithm.into_iter().fold(builder, |one, it| one.algorithm(it));
        let builder = if grows { growing(builder, is_interrupted) } else { builder };
        let built = collective(py, &comm.0, || builder.build(&comm.0))?;
        Ok(Self((comm.0.clone(), built).into()))
    }

    fn run(&self, py: Python<'_>, stream: &Stream, request: &Request) -> PyResult<()> {
        stream.enqueue(py, |stream| request.enqueue(&self.0.0, &self.0.1, stream)).or_signal(py)
    }

    /// Enqueues `request` on the CUDA stream with `handle`, of which nothing is kept.
    fn run_on(&self, py: Python<'_>, handle: usize, request: &Request) -> PyResult<()> {
        let (comm, all) = &*self.0;
        let enqueue = |stream: &_| request.enqueue(comm, all, stream);
        // SAFETY: the package passes a stream of this GPU, and every request is a call in a sequence.
        py.detach(|| unsafe { lend(comm, handle as *mut _, enqueue) }).or_raise().or_signal(py)
    }

    /// Makes `stream` wait for the collectives so far.
    fn follow(&self, py: Python<'_>, stream: &Stream) -> PyResult<()> {
        stream.enqueue(py, |stream| follow(&self.0.1, stream))
    }

    fn all_to_all_uneven(
        &self,
        py: Python<'_>,
        stream: &Stream,
        places: (Place, Place),
        elements: Elements,
        #[pyo3(from_py_with = unsigned)] splits: [Vec<usize>; 2],
    ) -> PyResult<()> {
        let (comm, all) = &*self.0;
        let enqueued = stream.enqueue(py, |stream| {
            let (output, input) = (elements.at(comm, &places.0)?, elements.at(comm, &places.1)?);
            all.all_to_all_uneven(stream, output, input, &splits[0], &splits[1])
        });
        enqueued.or_signal(py)
    }

    /// Each transfer is whether it sends, its memory, type, peer, and tag in decimal.
    fn batch(
        &self,
        py: Python<'_>,
        stream: &Stream,
        #[pyo3(from_py_with = unsigned)] transfers: Vec<(bool, Place, Elements, usize, String)>,
    ) -> PyResult<()> {
        stream.enqueue(py, |stream| {
            let all = transfers.iter().map(|(sends, place, elements, peer, tag)| {
                let make = if *sends { Transfer::send } else { Transfer::recv };
                Ok(any_tag(make(elements.at(&self.0.0, place)?, *peer), tag))
            });
            self.0.1.batch(stream, &all.collect::<warpwire::Result<Vec<_>>>()?)
        })
    }

    fn set_timeout(&self, milliseconds: u64) -> PyResult<()> {
        self.0.1.set_timeout(Duration::from_millis(milliseconds)).or_raise()
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.1.check()).or_raise()
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.0.1.abort(reason));
    }
}
