//! Reductions whose type and operation are chosen at run time.
//!
//! A job may have to compile its kernels from PTX, so this is written to be small: the narrow floats
//! share the code of `f32`, and all integers share one loop.
#![allow(clippy::needless_range_loop, reason = "iterators would put the arrays in local memory")]

use warpwire_device::{Bf16, E4m3, F16, Vec16};

use super::e5m2;

/// The type of a collective's elements, like NCCL's `ncclDataType_t`. Move other types, such as `bool`, as
/// [`U8`](Self::U8).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "they are named after their types")]
pub enum DType {
    F64,
    F32,
    F16,
    Bf16,
    I64,
    I32,
    I16,
    I8,
    U64,
    U32,
    U16,
    U8,
    E4m3,
    E5m2,
}

impl DType {
    /// Returns the size of an element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 | Self::U64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::I8 | Self::U8 | Self::E4m3 | Self::E5m2 => 1,
        }
    }

    /// Returns whether it is one of the integer types.
    pub const fn is_integer(self) -> bool {
        is_integer(self as u32)
    }
}

#[inline(always)]
const fn is_integer(dtype: u32) -> bool {
    dtype >= DType::I64 as u32 && dtype <= DType::U8 as u32
}

/// The operation with which a collective combines the ranks' elements, like NCCL's `ncclRedOp_t`. Each
/// host's are combined in rank order, and then the hosts' results in the order of their lowest ranks, whatever the
/// algorithm, the size and the route.
///
/// Integers wrap around. The 8-bit and 16-bit floats accumulate in `f32` and are rounded once, and a finite
/// result that is too large for an 8-bit float becomes its largest value. A NaN makes the result a NaN, for the
/// minimum and maximum too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum, like `ncclSum`.
    Sum,
    /// The sum divided by the number of ranks, like `ncclAvg`. For integers, the wrapped sum is divided, and
    /// rounded towards zero.
    Avg,
    /// The minimum, like `ncclMin`.
    Min,
    /// The maximum, like `ncclMax`.
    Max,
    /// The product, like `ncclProd`.
    Product,
    /// The bitwise and of integers. NCCL has no bitwise reductions; this is NVSHMEM's `and_reduce`.
    BitAnd,
    /// The bitwise or of integers, like NVSHMEM's `or_reduce`.
    BitOr,
    /// The bitwise exclusive or of integers, like NVSHMEM's `xor_reduce`.
    BitXor,
}

/// A [`DType`] and a [`ReduceOp`], in the form that a kernel wants.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    /// The top bit of each integer in a word.
    tops: u64,
    bits: u32,
    dtype: u32,
    /// A [`ReduceOp`], or [`PREMULTIPLIED_SUM`].
    op: i32,
    /// Padding would be copied through local memory.
    spare: u32,
}

/// Each rank's elements are first multiplied by that rank's factor. It lies beside the other sums.
const PREMULTIPLIED_SUM: i32 = -1;

/// The running results of a vector: eight `f32`s for the narrow floats, and else the vector itself. So a vector of
/// 8-bit floats is reduced in two halves.
pub(super) type Totals = [u32; 8];

macro_rules! floats {
    ($op:expr, $each:ident, $float:ty, $total:expr, $next:expr) => {{
        // `min` would drop NaNs, and leave the choice between the zeros to the machine.
        let pick = |a: $float, b: $float, better: bool| if better | b.is_nan() { b } else { a };
        match $op {
            op if op <= ReduceOp::Avg as i32 => $each($total, $next, |a, b| a + b),
            op if op == ReduceOp::Min as i32 => $each($total, $next, |a, b| pick(a, b, b < a)),
            op if op == ReduceOp::Max as i32 => $each($total, $next, |a, b| pick(a, b, b > a)),
            _ => $each($total, $next, |a, b| a * b),
        }
    }};
}

impl Arithmetic {
    /// Prepares `op` on elements of `dtype`. Only a sum `premultiplies`. The host calls it.
    pub const fn new(dtype: DType, op: ReduceOp, premultiplies: bool) -> Self {
        let bits = 8 * dtype.size() as u32;
        Self {
            tops: (u64::MAX / (u64::MAX >> (64 - bits))) << (bits - 1),
            bits,
            dtype: dtype as u32,
            op: if premultiplies { PREMULTIPLIED_SUM } else { op as i32 },
            spare: 0,
        }
    }

    /// Returns the plain sum of `dtype`.
    pub const fn sum(dtype: DType) -> Self {
        Self::new(dtype, ReduceOp::Sum, false)
    }

    /// Returns the type, if this is a plain sum or an average of `f32`s or 16-bit floats.
    #[inline(always)]
    pub(super) fn summed(self) -> Option<DType> {
        match self.op == ReduceOp::Sum as i32 || self.averages() {
            true if self.is(DType::F32) => Some(DType::F32),
            true if self.is(DType::Bf16) => Some(DType::Bf16),
            true if self.is(DType::F16) => Some(DType::F16),
            _ => None,
        }
    }

    #[inline(always)]
    pub(super) fn averages(self) -> bool {
        self.op == ReduceOp::Avg as i32
    }

    #[inline(always)]
    pub(super) fn averaging(self) -> Self {
        Self { op: ReduceOp::Avg as i32, ..self }
    }

    /// Returns whether a running result has more precision than an element, so that narrowing it would round.
    #[inline(always)]
    pub fn widens(self) -> bool {
        let picks = self.op == ReduceOp::Min as i32 || self.op == ReduceOp::Max as i32;
        (self.is(DType::Bf16) | self.is(DType::F16) | self.is_fp8()) & !picks
    }

    /// Returns whether each rank's elements are first multiplied by its factor.
    #[inline(always)]
    pub fn premultiplies(self) -> bool {
        self.op == PREMULTIPLIED_SUM
    }

    #[inline(always)]
    pub(super) fn is_fp8(self) -> bool {
        self.dtype >= DType::E4m3 as u32
    }

    /// Returns whether the type is an 8-bit float or the sum is premultiplied.
    /// [`flagged`](super::flagged()) does not reduce those.
    #[inline(always)]
    pub fn is_rare(self) -> bool {
        self.premultiplies() | self.is_fp8()
    }

    #[inline(always)]
    fn is(self, dtype: DType) -> bool {
        self.dtype == dtype as u32
    }

    #[inline(always)]
    fn is_integer(self) -> bool {
        is_integer(self.dtype)
    }

    /// The sign bit of the lowest integer in a word, if it has one.
    #[inline(always)]
    fn sign(self) -> u64 {
        u64::from(self.dtype <= DType::I8 as u32).wrapping_shl(self.bits.wrapping_sub(1))
    }

    /// For all types but the 8-bit floats.
    #[inline(always)]
    pub(super) fn widen(self, Vec16(words): Vec16) -> Totals {
        let mut wide = [words[0], words[1], words[2], words[3], 0, 0, 0, 0];
        if self.is(DType::Bf16) {
            for i in 0..8 {
                wide[i] = Bf16::unpack(words[i / 2])[i % 2].to_bits();
            }
        } else if self.is(DType::F16) {
            for i in 0..8 {
                wide[i] = F16::from_bits((words[i / 2] >> (i % 2 * 16)) as u16).to_f32().to_bits();
            }
        }
        wide
    }

    /// Of 8-bit floats, this takes the `upper` or the lower half of the vector.
    #[inline(always)]
    pub(super) fn widen_any(self, vector @ Vec16(words): Vec16, upper: bool) -> Totals {
        if !self.is_fp8() {
            return self.widen(vector);
        }
        let (half, mut wide) =
            (if upper { [words[2], words[3]] } else { [words[0], words[1]] }, [0; 8]);
        for i in 0..8 {
            let value = match self.is(DType::E4m3) {
                true => E4m3::unpack(half[i / 4])[i % 4],
                false => e5m2::widen((half[i / 4] >> (i % 4 * 8)) as u8),
            };
            wide[i] = value.to_bits();
        }
        wide
    }

    /// Multiplies `values` by the element that is in the lowest bits of `factor`.
    #[inline(always)]
    pub(super) fn scale(self, values: Totals, factor: u64) -> Totals {
        if self.is_integer() {
            each_word(
                values,
                values,
                #[inline(always)]
                |word, _| self.each_integer(word, word, |one, _| one.wrapping_mul(factor)),
            )
        } else if self.is(DType::F64) {
            each_f64(values, values, |one, _| one * f64::from_bits(factor))
        } else {
            let factor = f32::from_bits(self.widen_any(Vec16([factor as u32, 0, 0, 0]), false)[0]);
            each_f32(values, values, |one, _| one * factor)
        }
    }

    #[inline(always)]
    pub(super) fn fold(self, total: Totals, next: Totals) -> Totals {
        if self.is_integer() {
            each_word(
                total,
                next,
                #[inline(always)]
                |a, b| self.fold_integers(a, b),
            )
        } else if self.is(DType::F64) {
            floats!(self.op, each_f64, f64, total, next)
        } else {
            floats!(self.op, each_f32, f32, total, next)
        }
    }

    /// The results, once all `ranks` are in the total.
    #[inline(always)]
    pub(super) fn finish(self, mut total: Totals, ranks: u32) -> Totals {
        if self.averages() {
            total = if self.is_integer() {
                each_word(
                    total,
                    total,
                    #[inline(always)]
                    |sums, _| self.divide_integers(sums, ranks),
                )
            } else if self.is(DType::F64) {
                each_f64(total, total, |sum, _| sum / f64::from(ranks))
            } else {
                each_f32(total, total, |sum, _| sum / ranks as f32)
            };
        }
        total
    }

    /// Undoes [`widen`](Self::widen).
    #[inline(always)]
    pub(super) fn narrow(self, total: Totals) -> Vec16 {
        let mut words = [total[0], total[1], total[2], total[3]];
        let float = |i: usize| f32::from_bits(total[i]);
        if self.is(DType::Bf16) {
            for i in 0..4 {
                words[i] = Bf16::pack([float(2 * i), float(2 * i + 1)]);
            }
        } else if self.is(DType::F16) {
            let half = |i: usize| u32::from(F16::from_f32(float(i)).to_bits());
            for i in 0..4 {
                words[i] = half(2 * i) | half(2 * i + 1) << 16;
            }
        }
        Vec16(words)
    }

    /// Returns half a vector of 8-bit floats.
    #[inline(always)]
    pub(super) fn narrow_fp8(self, total: Totals) -> [u32; 2] {
        let (float, mut words) = (|i: usize| f32::from_bits(total[i]), [0; 2]);
        for i in 0..2 {
            let four = [float(4 * i), float(4 * i + 1), float(4 * i + 2), float(4 * i + 3)];
            words[i] = if self.is(DType::E4m3) { E4m3::pack(four) } else { e5m2::pack(four) };
        }
        words
    }

    #[inline(always)]
    fn fold_integers(self, a: u64, b: u64) -> u64 {
        if self.op <= ReduceOp::Avg as i32 {
            // Without their top bits, no sum carries into its neighbour.
            return ((a & !self.tops) + (b & !self.tops)) ^ ((a ^ b) & self.tops);
        }
        if self.op >= ReduceOp::BitAnd as i32 {
            let both = if self.op == ReduceOp::BitXor as i32 { 0 } else { a & b };
            return both | if self.op == ReduceOp::BitAnd as i32 { 0 } else { a ^ b };
        }
        // With these bits flipped, the wanted one is the larger as an unsigned number.
        let flip = self.sign() ^ if self.op == ReduceOp::Min as i32 { u64::MAX } else { 0 };
        self.each_integer(a, b, |a, b| match self.op == ReduceOp::Product as i32 {
            true => a.wrapping_mul(b),
            false => (a ^ flip).max(b ^ flip) ^ flip,
        })
    }

    #[inline(always)]
    fn divide_integers(self, sums: u64, ranks: u32) -> u64 {
        self.each_integer(sums, sums, |sum, _| {
            let negative = sum & self.sign() != 0;
            let size = if negative { (self.sign() << 1).wrapping_sub(sum) } else { sum };
            let share = size / u64::from(ranks.max(1));
            if negative { share.wrapping_neg() } else { share }
        })
    }

    /// Applies `f` to each pair of integers in two words, zero-extended.
    #[inline(always)]
    fn each_integer(self, a: u64, b: u64, f: impl Fn(u64, u64) -> u64) -> u64 {
        let mask = u64::MAX.wrapping_shr(64_u32.wrapping_sub(self.bits));
        let (mut results, mut shift) = (0, 0);
        while shift < 64 {
            results |= (f(a >> shift & mask, b >> shift & mask) & mask) << shift;
            shift += self.bits;
        }
        results
    }
}

#[inline(always)]
fn each_f32(mut a: Totals, b: Totals, f: impl Fn(f32, f32) -> f32) -> Totals {
    for i in 0..8 {
        a[i] = f(f32::from_bits(a[i]), f32::from_bits(b[i])).to_bits();
    }
    a
}

#[inline(always)]
fn each_f64(a: Totals, b: Totals, f: impl Fn(f64, f64) -> f64) -> Totals {
    each_word(a, b, |a, b| f(f64::from_bits(a), f64::from_bits(b)).to_bits())
}

#[inline(always)]
fn each_word(a: Totals, b: Totals, f: impl Fn(u64, u64) -> u64) -> Totals {
    let word = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
    let (low, high) =
        (f(word(a[0], a[1]), word(b[0], b[1])), f(word(a[2], a[3]), word(b[2], b[3])));
    [low as u32, (low >> 32) as u32, high as u32, (high >> 32) as u32, a[4], a[5], a[6], a[7]]
}
