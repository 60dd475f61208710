//! A collective whose arguments have been read.

use pyo3::prelude::*;
use warpwire::__private::standing_for;
use warpwire::{Collectives, Communicator, DType, Operand, ReduceOp, Stream};

use crate::error::{InvalidError, unsigned};
use crate::factor::Given;
use crate::memory::Place;

#[pyclass(frozen)]
pub(crate) struct Request {
    pub(crate) kind: Kind,
    pub(crate) output: Place,
    pub(crate) input: Place,
    pub(crate) elements: Elements,
    pub(crate) op: ReduceOp,
    pub(crate) root: usize,
    pub(crate) factor: Option<Given>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Gather,
    Scatter,
    Broadcast,
    AllToAll,
    Barrier,
}

/// The number that the kernels take an array's elements for.
pub(crate) struct Elements {
    pub(crate) number: DType,
    /// The name of their own type, if that is another.
    pub(crate) name: Option<String>,
}

impl Kind {
    pub(crate) fn called(name: &str) -> Self {
        match name {
            "all_reduce" => Self::AllReduce,
            "reduce" => Self::Reduce,
            "reduce_scatter" => Self::ReduceScatter,
            "all_gather" => Self::AllGather,
            "gather" => Self::Gather,
            "scatter" => Self::Scatter,
            "broadcast" => Self::Broadcast,
            "all_to_all" => Self::AllToAll,
            "barrier" => Self::Barrier,
            _ => unreachable!("there is no collective {name}"),
        }
    }
}

pub(crate) fn number(name: &str) -> Option<DType> {
    Some(match name {
        "float64" => DType::F64,
        "float32" => DType::F32,
        "float16" => DType::F16,
        "bfloat16" => DType::Bf16,
        "float8_e4m3fn" => DType::E4m3,
        "float8_e5m2" => DType::E5m2,
        "int64" => DType::I64,
        "int32" => DType::I32,
        "int16" => DType::I16,
        "int8" => DType::I8,
        "uint64" => DType::U64,
        "uint32" => DType::U32,
        "uint16" => DType::U16,
        "uint8" => DType::U8,
        _ => return None,
    })
}

pub(crate) fn reduction(name: &str) -> PyResult<ReduceOp> {
    Ok(match name {
        "sum" => ReduceOp::Sum,
        "avg" => ReduceOp::Avg,
        "min" => ReduceOp::Min,
        "max" => ReduceOp::Max,
        "product" => ReduceOp::Product,
        "and" => ReduceOp::BitAnd,
        "or" => ReduceOp::BitOr,
        "xor" => ReduceOp::BitXor,
        _ => {
            let known = "it can be sum, avg, min, max, product, and, or, or xor";
            return Err(InvalidError::new_err(format!("op is {name:?}; {known}")));
        }
    })
}

/// From the names of the number and of the elements' own type.
impl FromPyObject<'_, '_> for Elements {
    type Error = PyErr;

    fn extract(names: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (taken_for, name): (String, String) = names.extract()?;
        let refuse = || InvalidError::new_err(format!("input is {name}, which cannot be reduced"));
        let number = number(&taken_for).ok_or_else(refuse)?;
        Ok(Self { number, name: (name != taken_for).then_some(name) })
    }
}

impl Elements {
    /// Returns the operand of such elements at `place`.
    pub(crate) fn at(&self, comm: &Communicator, place: &Place) -> warpwire::Result<Operand> {
        let operand = match place.window() {
            Some(window) => Operand::from(window),
            None => Operand::from(&place.local(comm)?),
        };
        Ok(self.name.as_deref().into_iter().fold(operand.with_dtype(self.number), standing_for))
    }
}

#[pymethods]
impl Request {
    /// Describes the collective called `name`, which ignores the options that it does not have.
    #[new]
    #[pyo3(signature = (name, places, options, factor = None))]
    fn new(
        name: &str,
        places: (Place, Place),
        #[pyo3(from_py_with = unsigned)] options: (Elements, String, usize),
        factor: Option<Given>,
    ) -> PyResult<Self> {
        let ((output, input), (elements, op, root)) = (places, options);
        let (kind, op) = (Kind::called(name), reduction(&op)?);
        Ok(Self { kind, output, input, elements, op, root, factor })
    }
}

impl Request {
    pub(crate) fn enqueue(
        &self,
        comm: &Communicator,
        all: &Collectives,
        stream: &Stream,
    ) -> warpwire::Result<()> {
        let Self { ref elements, op, root, .. } = *self;
        let (output, input) = (elements.at(comm, &self.output)?, elements.at(comm, &self.input)?);
        let input = match &self.factor {
            Some(factor) => input.times(factor.as_factor(comm, elements.number)?),
            None => input,
        };
        match self.kind {
            Kind::AllReduce => all.all_reduce(stream, output, input, op),
            Kind::Reduce => all.reduce(stream, output, input, op, root),
            Kind::ReduceScatter => all.reduce_scatter(stream, output, input, op),
            Kind::AllGather => all.all_gather(stream, output, input),
            Kind::Gather => all.gather(stream, output, input, root),
            Kind::Scatter => all.scatter(stream, output, input, root),
            Kind::Broadcast => all.broadcast(stream, output, root),
            Kind::AllToAll => all.all_to_all(stream, output, input),
            Kind::Barrier => all.barrier(stream),
        }
    }
}
