//! Collectives, and sends and receives.

use std::time::Duration;

use pyo3::prelude::*;
use warpwire::__private::{any_tag, standing_for};
use warpwire::{Algorithm, Communicator, DType, Operand, ReduceOp, Transfer};

use crate::comm::Comm;
use crate::error::{InvalidError, OrRaise, unsigned};
use crate::factor::Given;
use crate::memory::Place;
use crate::stream::Stream;
use crate::waiting::{Owned, collective};

#[pyclass(frozen)]
pub(crate) struct Collectives(Owned<(Communicator, warpwire::Collectives)>);

fn number(name: &str) -> Option<DType> {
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

/// The number that the kernels take an array's elements for, and the name of their own type.
#[derive(FromPyObject)]
struct Elements(String, String);

impl Elements {
    fn number(&self) -> PyResult<DType> {
        let refuse =
            || InvalidError::new_err(format!("input is {}, which cannot be reduced", self.1));
        number(&self.0).ok_or_else(refuse)
    }
}

fn reduction(name: &str) -> PyResult<ReduceOp> {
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

fn algorithm_called(name: &str) -> PyResult<Algorithm> {
    Ok(match name {
        "low_latency" => Algorithm::LowLatency,
        "one_hop" => Algorithm::OneHop,
        "two_hops" => Algorithm::TwoHops,
        _ => {
            let known = "it can be low_latency, one_hop or two_hops";
            return Err(InvalidError::new_err(format!("algorithm is {name:?}; {known}")));
        }
    })
}

impl Collectives {
    fn operand(
        &self,
        place: &Place,
        dtype: DType,
        elements: &Elements,
    ) -> warpwire::Result<Operand> {
        let operand = match place.window() {
            Some(window) => Operand::from(window),
            None => Operand::from(&place.local(&self.0.0)?),
        };
        let (operand, Elements(taken_for, name)) = (operand.with_dtype(dtype), elements);
        Ok(if name == taken_for { operand } else { standing_for(operand, name) })
    }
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
    ) -> PyResult<Self> {
        let algorithm = algorithm.map(algorithm_called).transpose()?;
        let builder = sms.into_iter().fold(warpwire::Collectives::builder(), |one, n| one.sms(n));
        let builder = staging_bytes.into_iter().fold(builder, |one, n| one.staging_bytes(n));
        let builder = algorithm.into_iter().fold(builder, |one, it| one.algorithm(it));
        let built = collective(py, &comm.0, || builder.build(&comm.0))?;
        Ok(Self((comm.0.clone(), built).into()))
    }

    /// Enqueues the collective called `name`, which ignores the options that it does not have.
    #[pyo3(signature = (stream, name, places, options, factor = None))]
    fn run(
        &self,
        py: Python<'_>,
        stream: &Stream,
        name: &str,
        places: (Place, Place),
        #[pyo3(from_py_with = unsigned)] options: (Elements, String, usize),
        factor: Option<Given>,
    ) -> PyResult<()> {
        let (dtype, op, root) = (options.0.number()?, reduction(&options.1)?, options.2);
        stream.enqueue(py, |stream| {
            let (output, input) = (
                self.operand(&places.0, dtype, &options.0)?,
                self.operand(&places.1, dtype, &options.0)?,
            );
            let input = match factor {
                Some(factor) => input.times(factor.as_factor(&self.0.0, dtype)?),
                None => input,
            };
            let all = &self.0.1;
            match name {
                "all_reduce" => all.all_reduce(stream, output, input, op),
                "reduce" => all.reduce(stream, output, input, op, root),
                "reduce_scatter" => all.reduce_scatter(stream, output, input, op),
                "all_gather" => all.all_gather(stream, output, input),
                "gather" => all.gather(stream, output, input, root),
                "scatter" => all.scatter(stream, output, input, root),
                "broadcast" => all.broadcast(stream, output, root),
                "all_to_all" => all.all_to_all(stream, output, input),
                "barrier" => all.barrier(stream),
                _ => unreachable!("there is no collective {name}"),
            }
        })
    }

    fn all_to_all_uneven(
        &self,
        py: Python<'_>,
        stream: &Stream,
        places: (Place, Place),
        elements: Elements,
        #[pyo3(from_py_with = unsigned)] splits: [Vec<usize>; 2],
    ) -> PyResult<()> {
        let dtype = elements.number()?;
        stream.enqueue(py, |stream| {
            let (output, input) = (
                self.operand(&places.0, dtype, &elements)?,
                self.operand(&places.1, dtype, &elements)?,
            );
            self.0.1.all_to_all_uneven(stream, output, input, &splits[0], &splits[1])
        })
    }

    /// Each transfer is whether it sends, its memory, type, peer, and tag in decimal.
    fn batch(
        &self,
        py: Python<'_>,
        stream: &Stream,
        #[pyo3(from_py_with = unsigned)] transfers: Vec<(bool, Place, Elements, usize, String)>,
    ) -> PyResult<()> {
        let dtypes: Vec<_> = transfers.iter().map(|one| one.2.number()).collect::<PyResult<_>>()?;
        stream.enqueue(py, |stream| {
            let all =
                transfers.iter().zip(dtypes).map(|((sends, place, elements, peer, tag), dtype)| {
                    let make = if *sends { Transfer::send } else { Transfer::recv };
                    Ok(any_tag(make(self.operand(place, dtype, elements)?, *peer), tag))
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
