//! MoE decode. A call passes only addresses, since its plan has the sizes.

use parking_lot::Mutex;
use pyo3::prelude::*;
use warpwire::__private::RawPlan;
use warpwire::{Communicator, MoeFormat, MoeShape, SentCall};

use crate::comm::Comm;
use crate::error::{InvalidError, OrRaise, unsigned};
use crate::memory::foreign;
use crate::stream::Stream;
use crate::waiting::{Owned, collective};

#[pyclass(frozen)]
pub(crate) struct Moe(Owned<(Communicator, warpwire::Moe)>);

/// A shape and a format that fit a [`Moe`].
#[pyclass(frozen)]
pub(crate) struct Plan(RawPlan);

#[pyclass(frozen)]
pub(crate) struct Sent(Mutex<Option<SentCall>>);

pub(crate) fn shape_of([experts, hidden, topk, max_tokens]: [usize; 4]) -> MoeShape {
    MoeShape { experts, hidden, topk, max_tokens }
}

#[pyfunction]
pub(crate) fn moe_bytes(
    #[pyo3(from_py_with = unsigned)] shape: [usize; 4],
    #[pyo3(from_py_with = unsigned)] ranks: usize,
    masking: bool,
) -> PyResult<usize> {
    warpwire::Moe::builder().masking(masking).window_bytes(shape_of(shape), ranks).or_raise()
}

#[pymethods]
impl Moe {
    #[new]
    fn new(
        py: Python<'_>,
        comm: &Comm,
        #[pyo3(from_py_with = unsigned)] bytes: usize,
        masking: bool,
    ) -> PyResult<Self> {
        let builder = warpwire::Moe::builder().masking(masking);
        let moe = collective(py, &comm.0, || builder.build(&comm.0, bytes))?;
        Ok(Self((comm.0.clone(), moe).into()))
    }

    fn plan(
        &self,
        #[pyo3(from_py_with = unsigned)] shape: [usize; 4],
        format: &str,
    ) -> PyResult<Plan> {
        let format = match format {
            "bf16" => MoeFormat::Bf16,
            "fp8" => MoeFormat::Fp8,
            "fp8-power-of-two" => MoeFormat::Fp8PowerOfTwo,
            "fp8-ue8m0" => MoeFormat::Fp8Ue8m0,
            _ => {
                let known = "it can be bf16, fp8, fp8-power-of-two or fp8-ue8m0";
                return Err(InvalidError::new_err(format!("format is {format:?}; {known}")));
            }
        };
        RawPlan::new(&self.0.1, shape_of(shape), format).map(Plan).or_raise()
    }

    #[allow(clippy::too_many_arguments, reason = "a tuple would cost time")]
    fn dispatch(
        &self,
        py: Python<'_>,
        stream: &Stream,
        plan: &Plan,
        split: bool,
        tokens: usize,
        x: usize,
        ids: usize,
        rows: usize,
        scales: usize,
        rest: usize,
        totals: usize,
    ) -> PyResult<Option<Sent>> {
        let addresses = [x, ids, rows, scales, rest, totals];
        // SAFETY: the package has checked each array against the plan, and keeps it.
        let sent = stream.enqueue(py, |stream| unsafe {
            plan.0.dispatch((&self.0.1, stream), tokens, addresses, split)
        });
        Ok(sent?.map(Sent::from))
    }

    #[allow(clippy::too_many_arguments, reason = "as above")]
    fn combine(
        &self,
        py: Python<'_>,
        stream: &Stream,
        plan: &Plan,
        split: bool,
        tokens: usize,
        rest: usize,
        outputs: usize,
        weights: usize,
        y: usize,
    ) -> PyResult<Option<Sent>> {
        // SAFETY: as above.
        let sent = stream.enqueue(py, |stream| unsafe {
            plan.0.combine((&self.0.1, stream), tokens, [rest, outputs, weights, y], split)
        });
        Ok(sent?.map(Sent::from))
    }

    fn receive(&self, py: Python<'_>, stream: &Stream, sent: &Sent) -> PyResult<()> {
        let call = sent.0.lock().take();
        let call = call.ok_or_else(|| InvalidError::new_err("the hook has already been called"))?;
        stream.enqueue(py, |stream| self.0.1.receive(stream, call))
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.1.check()).or_raise()
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.0.1.abort(reason));
    }

    fn mask(
        &self,
        py: Python<'_>,
        stream: &Stream,
        #[pyo3(from_py_with = unsigned)] rank: usize,
    ) -> PyResult<()> {
        stream.enqueue(py, |stream| self.0.1.mask(stream, rank))
    }

    /// Copies a word for each rank to `address`.
    fn copy_mask(&self, py: Python<'_>, stream: &Stream, address: usize) -> PyResult<()> {
        let (comm, moe) = &*self.0;
        stream.enqueue(py, |stream| moe.copy_masked(stream, &foreign(comm, address, comm.size())?))
    }
}

#[pymethods]
impl Plan {
    /// The bytes of a batch but for its rows and scales. They start with its counts.
    fn rest_bytes(&self) -> usize {
        self.0.rest_bytes()
    }

    fn routing_parts(&self) -> ([usize; 4], usize) {
        self.0.routing_parts()
    }
}

impl From<SentCall> for Sent {
    fn from(call: SentCall) -> Self {
        Self(Mutex::new(Some(call)))
    }
}
