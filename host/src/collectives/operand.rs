//! The inputs and outputs of collectives, with their type known at run time.

use warpwire_bootstrap::ensure;
use warpwire_runtime::layer;

use super::call::Elements;
use super::{DType, Factor};
use crate::{Bf16, Buffer, E4m3, F16, Pod, Result, Window};

/// Marks the Rust types that collectives take as elements: those with a [`DType`], which is NCCL's
/// `ncclDataType_t`.
pub trait Element: Pod + sealed::Sealed {
    /// The [`DType`] that stands for this type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($element:ty: $dtype:ident),*) => {$(
        impl sealed::Sealed for $element {}

        impl Element for $element {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f64: F64, f32: F32, F16: F16, Bf16: Bf16, i64: I64, i32: I32, i16: I16, i8: I8);
elements!(u64: U64, u32: U32, u16: U16, u8: U8, E4m3: E4m3);

/// An input or output of a collective. It is made from a `&Buffer<T>` or a `&Window<T>`, with any alignment, and
/// stands for NCCL's pointer, count and `ncclDataType_t`.
#[derive(Clone, Debug)]
pub struct Operand {
    pub(super) bytes: Buffer<u8>,
    pub(super) window: Option<Window<u8>>,
    /// What the kernels move and reduce.
    pub(super) dtype: DType,
    pub(super) elements: Elements,
    pub(super) factor: Option<Factor>,
}

impl<T: Element> From<&Buffer<T>> for Operand {
    fn from(buffer: &Buffer<T>) -> Self {
        let bytes = buffer.cast().expect("any memory is bytes");
        Self {
            bytes,
            window: None,
            dtype: T::DTYPE,
            elements: Elements::of(T::DTYPE),
            factor: None,
        }
    }
}

impl<T: Element> From<&Window<T>> for Operand {
    fn from(window: &Window<T>) -> Self {
        // If some rank's window is too short to have this slice, it counts as an ordinary buffer.
        Self {
            window: layer::common_place(window).and(window.cast().ok()),
            ..Self::from(&window.local())
        }
    }
}

impl From<&Self> for Operand {
    fn from(operand: &Self) -> Self {
        operand.clone()
    }
}

impl Operand {
    /// Reinterprets the operand's bytes as elements of `dtype`, for a type that is known only at run time.
    #[must_use]
    pub fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype, elements: Elements::of(dtype), ..self }
    }

    /// Has a sum multiply this input by `factor` first, like an operation from `ncclRedOpCreatePreMulSum`. The
    /// input's memory is not changed. All ranks must give a factor, and each can give a different one.
    ///
    /// The call is refused unless this is the input of a [`ReduceOp::Sum`](super::ReduceOp::Sum), and the factor
    /// has the input's type. The products of 8-bit and 16-bit floats are summed in `f32`, without being rounded to
    /// that type first.
    #[must_use]
    pub fn times(self, factor: impl Into<Factor>) -> Self {
        Self { factor: Some(factor.into()), ..self }
    }

    /// How many elements the operand called `name` has.
    pub(super) fn count(&self, name: &str) -> Result<usize> {
        let (bytes, dtype) = (self.bytes.len(), self.dtype);
        ensure!(
            bytes.is_multiple_of(dtype.size()),
            "the {name} has {bytes} bytes, which are not whole elements of {dtype:?}"
        );
        Ok(bytes / dtype.size())
    }

    /// Checks that the operand called `name` has `count` elements of `dtype`.
    pub(super) fn expect(&self, name: &str, dtype: DType, count: usize) -> Result<()> {
        ensure!(self.dtype == dtype, "the {name} is {:?}, and should be {dtype:?}", self.dtype);
        let found = self.count(name)?;
        ensure!(found == count, "the {name} has {found} elements, and should have {count}");
        Ok(())
    }

    pub(super) fn address(&self) -> usize {
        self.bytes.as_ptr().addr()
    }
}

/// Marks `operand` as holding the type called `name`, which has no [`DType`]. The kernels move it as the operand's
/// own `DType`, and the ranks compare `name`.
#[must_use]
pub fn standing_for(operand: Operand, name: &str) -> Operand {
    Operand { elements: Elements::named(name), ..operand }
}
