//! MoE decode. A call passes only addresses, since its plan has the sizes.

use parking_lot::Mutex;
use pyo3::prelude::*;
use warpwire::{Communicator, MoeFormat, MoeShape, SentCall};

use crate::comm::Comm;
use crate::error::{InvalidError, OrRaise};
use crate::memory::foreign;
use crate::stream::Stream;
use crate::waiting::{Owned, collective};

#[pyclass(frozen)]
pub(crate) struct Moe(Owned<(Communicator, warpwire::Moe)>);

/// A shape and a format that fit a [`Moe`].
#[pyclass(frozen)]
pub(crate) struct Plan {
    shape: MoeShape,
    format: MoeFormat,
    /// The bytes of a batch's rows, of its scales, and of the rest, which starts with its counts.
    #[pyo3(get)]
    parts: [usize; 3],
}

#[pyclass(frozen)]
pub(crate) struct Batch {
    batch: warpwire::Batch,
    shape: MoeShape,
    tokens: usize,
}

#[pyclass(frozen)]
pub(crate) struct Sent(Mutex<Option<SentCall>>);

pub(crate) fn shape_of([experts, hidden, topk, max_tokens]: [usize; 4]) -> MoeShape {
    MoeShape { experts, hidden, topk, max_tokens }
}

#[pyfunction]
pub(crate) fn moe_bytes(shape: [usize; 4], ranks: usize, masking: bool) -> PyResult<usize> {
    warpwire::Moe::builder().masking(masking).window_bytes(shape_of(shape), ranks).or_raise()
}

#[pymethods]
impl Moe {
    #[new]
    fn new(py: Python<'_>, comm: &Comm, bytes: usize, masking: bool) -> PyResult<Self> {
        let builder = warpwire::Moe::builder().masking(masking);
        let moe = collective(py, &comm.0, || builder.build(&comm.0, bytes))?;
        Ok(Self((comm.0.clone(), moe).into()))
    }

    fn plan(&self, shape: [usize; 4], format: &str) -> PyResult<Plan> {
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
        let shape = shape_of(shape);
        Ok(Plan { shape, format, parts: self.0.1.__batch_parts(shape, format).or_raise()? })
    }

    /// The addresses are those of `x`, `topk_idx`, the plan's three parts, and the statistics or 0.
    fn dispatch(
        &self,
        py: Python<'_>,
        stream: &Stream,
        plan: &Plan,
        tokens: usize,
        addresses: (usize, usize, usize, usize, usize, usize),
        split: bool,
    ) -> PyResult<(Batch, Option<Sent>)> {
        let ((comm, moe), &Plan { shape, format, parts }) = (&*self.0, plan);
        let (x, ids, rows, scales, rest, totals) = addresses;
        stream.enqueue(py, |stream| {
            let part = |address, index: usize| foreign(comm, address, parts[index]);
            let memory = [part(rows, 0)?, part(scales, 1)?, part(rest, 2)?];
            let mut batch = moe.__batch_of(shape, format, memory)?;
            if totals != 0 {
                batch.set_statistics(Some(&foreign(comm, totals, batch.counts().len())?))?;
            }
            let x = foreign(comm, x, tokens * shape.hidden)?;
            let ids = foreign(comm, ids, tokens * shape.topk)?;
            let sent = match split {
                true => Some(moe.send_dispatch(stream, &x, &ids, &mut batch)?),
                false => moe.dispatch(stream, &x, &ids, &mut batch).map(|()| None)?,
            };
            Ok((Batch { batch, shape, tokens }, sent.map(Sent::from)))
        })
    }

    /// The addresses are those of the experts' outputs, the weights and the result.
    fn combine(
        &self,
        py: Python<'_>,
        stream: &Stream,
        batch: &Batch,
        addresses: (usize, usize, usize),
        split: bool,
    ) -> PyResult<Option<Sent>> {
        let ((comm, moe), Batch { batch, shape, tokens }) = (&*self.0, batch);
        stream.enqueue(py, |stream| {
            let rows = batch.counts().len() * comm.size() * shape.max_tokens;
            let outputs = foreign(comm, addresses.0, rows * shape.hidden)?;
            let weights = foreign(comm, addresses.1, tokens * shape.topk)?;
            let y = foreign(comm, addresses.2, tokens * shape.hidden)?;
            match split {
                true => Ok(Some(moe.send_combine(stream, batch, &outputs, &weights, &y)?.into())),
                false => moe.combine(stream, batch, &outputs, &weights, &y).map(|()| None),
            }
        })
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

    fn mask(&self, py: Python<'_>, stream: &Stream, rank: usize) -> PyResult<()> {
        stream.enqueue(py, |stream| self.0.1.mask(stream, rank))
    }

    /// Copies a word for each rank to `address`.
    fn copy_mask(&self, py: Python<'_>, stream: &Stream, address: usize) -> PyResult<()> {
        let (comm, moe) = &*self.0;
        stream
            .enqueue(py, |stream| stream.copy(&foreign(comm, address, comm.size())?, moe.masked()))
    }
}

impl From<SentCall> for Sent {
    fn from(call: SentCall) -> Self {
        Self(Mutex::new(Some(call)))
    }
}
