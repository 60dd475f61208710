//! The factors of a premultiplied sum. Ranks exchange them first, so that the reducing rank can multiply.

use warpwire_bootstrap::ensure;

use super::call::Operation;
use super::request::Request;
use super::{Collectives, DType, Element, Operand, ReduceOp};
use crate::{Buffer, Result, Stream};

/// The number that [`Operand::times`] multiplies by. It is made from a value, like NCCL's
/// `ncclScalarHostImmediate`, or from a `&Buffer` of one element, like `ncclScalarDevice`. A buffer is read when the
/// call runs, and so again at each replay of a graph.
#[derive(Clone, Debug)]
pub struct Factor {
    dtype: DType,
    source: Source,
}

#[derive(Clone, Debug)]
enum Source {
    /// The element is in the lowest bits.
    Value(u64),
    Memory(Buffer<u8>),
}

impl<T: Element> From<T> for Factor {
    fn from(value: T) -> Self {
        let mut bytes = [0; 8];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Self { dtype: T::DTYPE, source: Source::Value(u64::from_le_bytes(bytes)) }
    }
}

impl<T: Element> From<&Buffer<T>> for Factor {
    fn from(buffer: &Buffer<T>) -> Self {
        Self { dtype: T::DTYPE, source: Source::Memory(Operand::from(buffer).bytes) }
    }
}

impl Factor {
    /// Reinterprets the factor's bytes as an element of `dtype`, for a type that is known only at run time. Of a
    /// value that is longer than that, the lowest bits count.
    #[must_use]
    pub fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }
}

impl Request {
    /// Refuses a factor that the call would not use, or that is not one element of the input's type.
    pub(super) fn check_factor(&self, reduces: bool) -> Result<()> {
        let Some(Factor { dtype, source }) = &self.input.factor else {
            ensure!(
                self.output.factor.is_none(),
                "the output has a factor, and the input has none"
            );
            return Ok(());
        };
        ensure!(reduces && self.op == ReduceOp::Sum, "only the input of a sum can have a factor");
        let wanted = self.input.dtype;
        ensure!(*dtype == wanted, "the factor is {dtype:?}, and should be {wanted:?}");
        if let Source::Memory(bytes) = source {
            let (found, size) = (bytes.len(), dtype.size());
            ensure!(found == size, "the factor has {found} bytes, and should have {size}");
        }
        Ok(())
    }
}

impl Collectives {
    /// If the input has a factor, gathers every rank's into a word of the workspace.
    pub(super) fn exchange_factors(&self, stream: &Stream, request: &Request) -> Result<()> {
        let Some(Factor { dtype, source }) = &request.input.factor else { return Ok(()) };
        let (me, ranks, words) =
            (self.devcomm.comm().rank(), self.geometry().ranks, &self.workspace.splits);
        let own = words.slice(me..=me)?;
        match source {
            Source::Value(bits) => self.store_words(stream, request.operation, &own, &[*bits])?,
            Source::Memory(bytes) => stream.copy(&own.cast()?.slice(..dtype.size())?, bytes)?,
        }
        let mut gather = Request::new(Operation::AllGather, &words.slice(..ranks)?, &own);
        let mut plan = gather.outline(me, self.geometry())?;
        gather.operation = Operation::Factors;
        plan.label.call = Operation::Factors.code(request.input.elements, ReduceOp::Sum, 0);
        self.launch(stream, plan, &gather)
    }
}
