//! Reads the arguments of the torch backend's most frequent calls.
//!
//! It accepts only calls on ordinary tensors that nothing is wrong with. The package handles all others, and words
//! their errors.

use std::collections::HashMap;
use std::ops::Range;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;
use warpwire::{DType, ReduceOp};

use crate::memory::Place;
use crate::request::{Elements, Kind, Request, number, reduction};

#[pyclass(frozen)]
pub(crate) struct TensorReader {
    rank: usize,
    size: usize,
    /// `Tensor` and `Parameter`. A subclass may have no memory of its own.
    types: Vec<Py<PyType>>,
    strided: Py<PyAny>,
    dtypes: Vec<(Py<PyAny>, DType)>,
    /// By the number of torch's `ReduceOp`.
    ops: HashMap<u8, ReduceOp>,
}

/// A tensor whose values lie one after another in its memory.
#[derive(Clone)]
struct Flat {
    bytes: Range<usize>,
    dtype: DType,
    /// Its GPU, or -1 for the CPU.
    gpu: isize,
}

#[pymethods]
impl TensorReader {
    #[new]
    fn new(
        place: (usize, usize),
        types: Vec<Py<PyType>>,
        strided: Py<PyAny>,
        dtypes: Vec<(Py<PyAny>, String)>,
        ops: HashMap<u8, String>,
    ) -> PyResult<Self> {
        let dtypes = dtypes.into_iter().filter_map(|(dtype, name)| Some((dtype, number(&name)?)));
        let ops = ops.into_iter().map(|(code, name)| Ok((code, reduction(&name)?)));
        let ((rank, size), ops) = (place, ops.collect::<PyResult<_>>()?);
        Ok(Self { rank, size, types, strided, dtypes: dtypes.collect(), ops })
    }

    /// Returns the request for an `all_reduce`, an `all_gather` or a `reduce_scatter` with torch's `options`, and
    /// the GPU of its tensors.
    fn read(
        &self,
        name: &str,
        output: &Bound<'_, PyAny>,
        input: &Bound<'_, PyAny>,
        options: &Bound<'_, PyAny>,
    ) -> Option<(Request, isize)> {
        self.request(Kind::called(name), [output, input], options).ok().flatten()
    }
}

impl TensorReader {
    fn request(
        &self,
        kind: Kind,
        [output, input]: [&Bound<'_, PyAny>; 2],
        options: &Bound<'_, PyAny>,
    ) -> PyResult<Option<(Request, isize)>> {
        let to = self.flat(output)?;
        let from = if input.is(output) { to.clone() } else { self.flat(input)? };
        let op = match kind == Kind::AllGather || options.is_none() {
            true => Some(ReduceOp::Sum),
            false => self.reduction(options)?,
        };
        let (Some(to), Some(from), Some(op)) = (to, from, op) else { return Ok(None) };
        let fits = match kind {
            Kind::AllGather => self.is_whole(&to.bytes, &from.bytes),
            Kind::ReduceScatter => self.is_whole(&from.bytes, &to.bytes),
            _ => to.bytes == from.bytes,
        };
        let place = |flat: &Flat| Place::Foreign(flat.bytes.start, flat.bytes.len());
        let (output, input) = (place(&to), place(&from));
        let elements = Elements { number: to.dtype, name: None };
        let request = Request { kind, output, input, elements, op, root: 0, factor: None };
        Ok((fits && to.dtype == from.dtype && to.gpu == from.gpu).then_some((request, to.gpu)))
    }

    fn flat(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<Flat>> {
        let py = tensor.py();
        let is_flat = self.types.iter().any(|one| tensor.get_type().is(one))
            && tensor.getattr(intern!(py, "layout"))?.is(&self.strided)
            && !tensor.getattr(intern!(py, "is_nested"))?.is_truthy()?
            && tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?
            && !tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
        let dtype = if is_flat { tensor.getattr(intern!(py, "dtype"))? } else { return Ok(None) };
        let Some(&(_, dtype)) = self.dtypes.iter().find(|(one, _)| dtype.is(one)) else {
            return Ok(None);
        };
        let gpu = match tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            true => tensor.call_method0(intern!(py, "get_device"))?.extract()?,
            false if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? => -1,
            false => return Ok(None),
        };
        let start: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let len: usize = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
        Ok((start != 0).then_some(Flat { bytes: start..start + len, dtype, gpu }))
    }

    fn reduction(&self, options: &Bound<'_, PyAny>) -> PyResult<Option<ReduceOp>> {
        let py = options.py();
        let code = options.getattr(intern!(py, "reduceOp"))?.getattr(intern!(py, "op"))?;
        Ok(self.ops.get(&code.extract()?).copied())
    }

    /// Returns whether `whole` has a `part` for each rank, and overlaps this rank's only by holding it.
    fn is_whole(&self, whole: &Range<usize>, part: &Range<usize>) -> bool {
        let apart = whole.end <= part.start || part.end <= whole.start;
        whole.len() == self.size * part.len()
            && (apart || part.start == whole.start + self.rank * part.len())
    }
}
