//! MoE prefill.

use pyo3::prelude::*;
use warpwire::__private::dispatch_as;
use warpwire::{Communicator, DispatchOptions, Pod, RowIndex, TopK};

use crate::comm::Comm;
use crate::error::unsigned;
use crate::memory::{Window, foreign};
use crate::moe::shape_of;
use crate::stream::Stream;
use crate::waiting::{Owned, collective};

#[pyclass(frozen)]
pub(crate) struct Prefill(Owned<(Communicator, warpwire::Prefill)>);

#[pyclass(frozen)]
pub(crate) struct Routing(warpwire::Routing);

/// An address, and how many elements are there.
type Array = (usize, usize);

/// The fields of a [`RowIndex`], in order.
type Index = (bool, usize, [Array; 4], Option<Array>);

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

    /// A routing in `memory`, which starts with its counts: all rows, and then each expert's. `choices` has the sent
    /// ids and weights, and then the received ones.
    fn route(
        &self,
        py: Python<'_>,
        stream: &Stream,
        memory: usize,
        choices: [Array; 4],
        #[pyo3(from_py_with = unsigned)] alignment: usize,
        index: Option<Index>,
    ) -> PyResult<Routing> {
        let prefill = &self.0.1;
        stream.enqueue(py, |stream| {
            let mut routing = prefill.routing_in(&self.wrap((memory, prefill.routing_bytes()))?)?;
            let sent = TopK { ids: &self.wrap(choices[0])?, weights: &self.wrap(choices[1])? };
            let received = TopK { ids: &self.wrap(choices[2])?, weights: &self.wrap(choices[3])? };
            let Some((expanded, token_stride, tables, statistics)) = index else {
                prefill.route(stream, sent, received, alignment, &mut routing)?;
                return Ok(Routing(routing));
            };
            let statistics = statistics.map(|totals| self.wrap(totals)).transpose()?;
            let index = RowIndex {
                expanded,
                token_stride,
                origins: &self.wrap(tables[0])?,
                source_ends: &self.wrap(tables[1])?,
                expert_ends: &self.wrap(tables[2])?,
                expert_rows: &self.wrap(tables[3])?,
                statistics: statistics.as_ref(),
            };
            prefill.route_indexed(stream, sent, received, alignment, index, &mut routing)?;
            Ok(Routing(routing))
        })
    }

    /// `row` is the name of the elements' type, and the width. That and the lengths count bytes. `options` are the
    /// pool, and whether to zero the padding.
    fn dispatch(
        &self,
        py: Python<'_>,
        stream: &Stream,
        routing: &Routing,
        row: (String, usize),
        ends: [Array; 2],
        options: (Option<Py<Window>>, bool),
    ) -> PyResult<()> {
        let pool = options.0.as_ref().map(|window| &*window.get().bytes);
        let options = DispatchOptions { pool, zero_padding: options.1 };
        stream.enqueue(py, |stream| {
            let (x, rows) = (self.wrap::<u8>(ends[0])?, self.wrap(ends[1])?);
            dispatch_as(&self.0.1, stream, &routing.0, (&row.0, row.1), [&x, &rows], options)
        })
    }

    /// Returns the weights to their tokens if `back`, and otherwise sends them to the experts.
    fn move_weights(
        &self,
        py: Python<'_>,
        stream: &Stream,
        routing: &Routing,
        back: bool,
        ends: [Array; 2],
    ) -> PyResult<()> {
        stream.enqueue(py, |stream| {
            let (from, to) = (self.wrap(ends[0])?, self.wrap(ends[1])?);
            match back {
                true => self.0.1.combine_weights(stream, &routing.0, &from, &to),
                false => self.0.1.dispatch_weights(stream, &routing.0, &from, &to),
            }
        })
    }

    fn combine(
        &self,
        py: Python<'_>,
        stream: &Stream,
        routing: &Routing,
        width: usize,
        ends: [Array; 2],
        biases: Vec<Array>,
    ) -> PyResult<()> {
        stream.enqueue(py, |stream| {
            let biases = biases.into_iter().map(|bias| self.wrap(bias));
            let biases = biases.collect::<warpwire::Result<Vec<_>>>()?;
            let (rows, y, biases) =
                (self.wrap(ends[0])?, self.wrap(ends[1])?, Vec::from_iter(&biases));
            self.0.1.combine_with_bias(stream, &routing.0, width, &rows, &biases, &y)
        })
    }
}
