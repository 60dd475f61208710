//! Collectives, and sends and receives.

use pyo3::prelude::*;
use warpwire::{Communicator, DType, Operand, ReduceOp, Transfer};

use crate::comm::Comm;
use crate::error::{InvalidError, OrRaise};
use crate::memory::Place;
use crate::stream::Stream;
use crate::waiting::{Owned, collective};

#[pyclass(frozen)]
pub(crate) struct Collectives(Owned<(Communicator, warpwire::Collectives)>);

fn dtype(name: &str) -> PyResult<DType> {
    Ok(match name {
        "float64" => DType::F64,
        "float32" => DType::F32,
        "float16" => DType::F16,
        "bfloat16" => DType::Bf16,
        "int64" => DType::I64,
        "int32" => DType::I32,
        "int16" => DType::I16,
        "int8" => DType::I8,
        "uint64" => DType::U64,
        "uint32" => DType::U32,
        "uint16" => DType::U16,
        "uint8" => DType::U8,
        _ => {
            return Err(InvalidError::new_err(format!("input is {name}, which cannot be reduced")));
        }
    })
}

fn reduction(name: &str) -> PyResult<ReduceOp> {
    Ok(match name {
        "sum" => ReduceOp::Sum,
        "avg" => ReduceOp::Avg,
        "min" => ReduceOp::Min,
        "max" => ReduceOp::Max,
        "product" => ReduceOp::Product,
        _ => {
            let known = "it can be sum, avg, min, max or product";
            return Err(InvalidError::new_err(format!("op is {name:?}; {known}")));
        }
    })
}

impl Collectives {
    fn operand(&self, place: &Place, dtype: DType) -> warpwire::Result<Operand> {
        let operand = match place.window() {
            Some(window) => Operand::from(window),
            None => Operand::from(&place.local(&self.0.0)?),
        };
        Ok(operand.with_dtype(dtype))
    }
}

#[pymethods]
impl Collectives {
    #[new]
    fn new(
        py: Python<'_>,
        comm: &Comm,
        sms: Option<usize>,
        staging_bytes: Option<usize>,
    ) -> PyResult<Self> {
        let builder = sms.into_iter().fold(warpwire::Collectives::builder(), |one, n| one.sms(n));
        let builder = staging_bytes.into_iter().fold(builder, |one, n| one.staging_bytes(n));
        let built = collective(py, &comm.0, || builder.build(&comm.0))?;
        Ok(Self((comm.0.clone(), built).into()))
    }

    /// Enqueues the collective called `name`, which ignores the options that it does not have.
    fn run(
        &self,
        py: Python<'_>,
        stream: &Stream,
        name: &str,
        places: (Place, Place),
        options: (String, String, usize),
    ) -> PyResult<()> {
        let (dtype, op, root) = (dtype(&options.0)?, reduction(&options.1)?, options.2);
        stream.enqueue(py, |stream| {
            let (output, input) =
                (self.operand(&places.0, dtype)?, self.operand(&places.1, dtype)?);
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
        dtype: &str,
        splits: [Vec<usize>; 2],
    ) -> PyResult<()> {
        let dtype = self::dtype(dtype)?;
        stream.enqueue(py, |stream| {
            let (output, input) =
                (self.operand(&places.0, dtype)?, self.operand(&places.1, dtype)?);
            self.0.1.all_to_all_uneven(stream, output, input, &splits[0], &splits[1])
        })
    }

    /// Each transfer is whether it sends, its memory, type, peer and tag.
    fn batch(
        &self,
        py: Python<'_>,
        stream: &Stream,
        transfers: Vec<(bool, Place, String, usize, usize)>,
    ) -> PyResult<()> {
        let dtypes: Vec<_> = transfers.iter().map(|one| dtype(&one.2)).collect::<PyResult<_>>()?;
        stream.enqueue(py, |stream| {
            let all = transfers.iter().zip(dtypes).map(|((sends, place, _, peer, tag), dtype)| {
                let make = if *sends { Transfer::send } else { Transfer::recv };
                Ok(make(self.operand(place, dtype)?, *peer).tag(*tag))
            });
            self.0.1.batch(stream, &all.collect::<warpwire::Result<Vec<_>>>()?)
        })
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.1.check()).or_raise()
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.0.1.abort(reason));
    }
}
