//! The fused norm.

use pyo3::prelude::*;
use warpwire::{Bf16, Communicator, Element, F16, NormArrays, NormOutput};

use crate::collectives::Collectives;
use crate::comm::Comm;
use crate::error::{OrRaise, unsigned};
use crate::memory::Place;
use crate::stream::Stream;
use crate::waiting::{OrSignal, Owned, collective};

#[pyclass(frozen)]
pub(crate) struct FusedNorm(Owned<(Communicator, warpwire::FusedNorm)>);

impl FusedNorm {
    fn enqueue<T: Element>(
        &self,
        (stream, collectives): (&warpwire::Stream, &Collectives),
        places: &[Place; 5],
        scale: Option<&Place>,
        epsilon: f32,
    ) -> warpwire::Result<()> {
        let (comm, norm) = &*self.0;
        let typed = |index: usize| places[index].local(comm)?.cast::<T>();
        let (new_residual, input, residual, weight) =
            (&typed(1)?, &typed(2)?, &typed(3)?, &typed(4)?);
        let run = |output| {
            let arrays = NormArrays { output, new_residual, input, residual, weight };
            norm.run(stream, &collectives.0.1, arrays, epsilon)
        };
        let (plain, rows, factor);
        match scale {
            None => {
                plain = typed(0)?;
                run(NormOutput::Plain(&plain))
            }
            Some(scale) => {
                (rows, factor) = (places[0].local(comm)?.cast()?, scale.local(comm)?.cast()?);
                run(NormOutput::Fp8 { rows: &rows, scale: &factor })
            }
        }
    }
}

#[pymethods]
impl FusedNorm {
    #[new]
    fn new(
        py: Python<'_>,
        comm: &Comm,
        #[pyo3(from_py_with = unsigned)] hidden: usize,
    ) -> PyResult<Self> {
        let norm = collective(py, &comm.0, || warpwire::FusedNorm::new(&comm.0, hidden))?;
        Ok(Self((comm.0.clone(), norm).into()))
    }

    /// The places are the output, the new residual, the input, the residual and the weight. `form` is whether they
    /// are F16, and epsilon.
    fn run(
        &self,
        py: Python<'_>,
        stream: &Stream,
        collectives: &Collectives,
        places: [Place; 5],
        scale: Option<Place>,
        form: (bool, f32),
    ) -> PyResult<()> {
        let enqueue = if form.0 { Self::enqueue::<F16> } else { Self::enqueue::<Bf16> };
        stream
            .enqueue(py, |stream| {
                enqueue(self, (stream, collectives), &places, scale.as_ref(), form.1)
            })
            .or_signal(py)
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.1.check()).or_raise()
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.0.1.abort(reason));
    }
}
