//! MoE prefill.

use pyo3::prelude::*;
use warpwire::{Communicator, Pod, TopK};

use crate::comm::Comm;
use crate::error::{OrRaise, unsigned};
use crate::memory::foreign;
use crate::moe::shape_of;
use crate::stream::Stream;
use crate::waiting::{Owned, collective};

#[pyclass(frozen)]
pub(crate) struct Prefill(Owned<(Communicator, warpwire::Prefill)>);

#[pyclass(frozen)]
pub(crate) struct Routing(warpwire::Routing);

/// An address, and how many elements are there.
type Array = (usize, usize);

#[pyfunction]
pub(crate) fn prefill_bytes(
    #[pyo3(from_py_with = unsigned)] shape: [usize; 4],
    #[pyo3(from_py_with = unsigned)] sms: usize,
    #[pyo3(from_py_with = unsigned)] hosts: Vec<usize>,
) -> PyResult<usize> {
    warpwire::Prefill::builder(shape_of(shape)).sms(sms).window_bytes(&hosts).or_raise()
}

impl Prefill {
    fn wrap<T: Pod>(&self, (address, len): Array) -> warpwire::Result<warpwire::Buffer<T>> {
        foreign(&self.0.0, address, len)
    }
}

#[pymethods]
impl Prefill {
    #[new]
    fn new(
        py: Python<'_>,
        comm: &Comm,
        #[pyo3(from_py_with = unsigned)] shape: [usize; 4],
        #[pyo3(from_py_with = unsigned)] sms: usize,
    ) -> PyResult<Self> {
        let builder = warpwire::Prefill::builder(shape_of(shape)).sms(sms);
        let prefill = collective(py, &comm.0, || builder.build(&comm.0))?;
        Ok(Self((comm.0.clone(), prefill).into()))
    }

    fn routing_bytes(&self) -> usize {
        self.0.1.routing_bytes()
    }

    /// A routing in `memory`, and the address of its counts: all rows, and then each expert's.
    fn route(
        &self,
        py: Python<'_>,
        stream: &Stream,
        memory: usize,
        sent: [Array; 2],
        received: [Array; 2],
        #[pyo3(from_py_with = unsigned)] alignment: usize,
    ) -> PyResult<(Routing, usize)> {
        let prefill = &self.0.1;
        stream.enqueue(py, |stream| {
            let mut routing = prefill.routing_in(&self.wrap((memory, prefill.routing_bytes()))?)?;
            let sent = TopK { ids: &self.wrap(sent[0])?, weights: &self.wrap(sent[1])? };
            let received =
                TopK { ids: &self.wrap(received[0])?, weights: &self.wrap(received[1])? };
            prefill.route(stream, sent, received, alignment, &mut routing)?;
            let counts = routing.rows().as_ptr() as usize;
            Ok((Routing(routing), counts))
        })
    }

    /// `row` is the name of the elements' type, and the width. That and the lengths count bytes.
    fn dispatch(
        &self,
        py: Python<'_>,
        stream: &Stream,
        routing: &Routing,
        row: (String, usize),
        x: Array,
        rows: Array,
    ) -> PyResult<()> {
        stream.enqueue(py, |stream| {
            warpwire::__private::dispatch_as::<u8>(
                &self.0.1,
                stream,
                &routing.0,
                (&row.0, row.1),
                &self.wrap(x)?,
                &self.wrap(rows)?,
            )
        })
    }

    /// Of BF16 rows of `width`, or else of weights.
    fn combine(
        &self,
        py: Python<'_>,
        stream: &Stream,
        routing: &Routing,
        width: Option<usize>,
        rows: Array,
        y: Array,
    ) -> PyResult<()> {
        let (prefill, routing) = (&self.0.1, &routing.0);
        stream.enqueue(py, |stream| match width {
            Some(width) => {
                prefill.combine(stream, routing, width, &self.wrap(rows)?, &self.wrap(y)?)
            }
            None => prefill.combine_weights(stream, routing, &self.wrap(rows)?, &self.wrap(y)?),
        })
    }
}
