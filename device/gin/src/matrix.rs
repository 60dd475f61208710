//! A warp's matrix multiply on the tensor cores, of 16 x 16 by 16 x 8 elements.
//!
//! The lanes hold the matrices in their registers, as PTX's `mma.m16n8k16` lays them out: each has two neighbouring
//! elements of every 8 x 8 part.

use core::marker::PhantomData;

use bytemuck::{Pod, cast};
use warpwire_simt::{matrix, mem};

use crate::sealed::Sealed;
use crate::{Bf16, Coop, F16, Span, Warp};

/// The floats that the tensor cores multiply: [`Bf16`] and [`F16`].
pub trait Half: Pod + Into<f32> + Sealed {
    #[doc(hidden)]
    const IS_BF16: bool;

    /// Rounds to nearest, with ties to even.
    fn round(value: f32) -> Self;
}

impl Half for Bf16 {
    const IS_BF16: bool = true;

    #[inline(always)]
    fn round(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Half for F16 {
    const IS_BF16: bool = false;

    #[inline(always)]
    fn round(value: f32) -> Self {
        Self::from_f32(value)
    }
}

/// The calling thread's part of the left factor of [`Warp::mma`], which has 16 rows and 16 columns. Like CUDA's
/// `wmma::fragment<matrix_a>`.
#[derive(Clone, Copy, Debug)]
pub struct MatrixA<T>([u32; 4], PhantomData<T>);

/// The calling thread's part of the right factor, which has 16 rows and 8 columns. Like `wmma::fragment<matrix_b>`.
#[derive(Clone, Copy, Debug)]
pub struct MatrixB<T>([u32; 2], PhantomData<T>);

/// The calling thread's four elements of a product, which has 16 rows and 8 columns. Like
/// `wmma::fragment<accumulator>`, but [`position`](Self::position) says which they are. The default is zero.
///
/// The first two are in one row and the last two in another. Each `Tile<4>` has all of its two rows, and so can
/// [`reduce`](Coop::reduce) them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Accumulator(pub [f32; 4]);

/// The row, and the first column, of the calling thread's pair in 8 x 8 part `part`. The parts go down, then across.
#[inline(always)]
fn pair_at(warp: Warp, part: usize) -> (usize, usize) {
    (warp.thread_rank() / 4 + part % 2 * 8, warp.thread_rank() % 4 * 2 + part / 2 * 8)
}

#[inline(always)]
fn pack<T: Half>(warp: Warp, part: usize, mut element: impl FnMut(usize, usize) -> T) -> u32 {
    let (row, column) = pair_at(warp, part);
    cast([element(row, column), element(row, column + 1)])
}

/// Rows in memory whose bounds have been checked. One check serves a whole matrix.
#[derive(Clone, Copy)]
struct Rows<T> {
    start: *mut T,
    stride: usize,
}

impl<T: Pod> Rows<T> {
    #[inline(always)]
    #[track_caller]
    fn new(memory: Span<T>, stride: usize, [rows, columns]: [usize; 2]) -> Self {
        Self {
            start: memory.slice(..stride.saturating_mul(rows - 1).saturating_add(columns)).as_ptr(),
            stride,
        }
    }

    #[inline(always)]
    fn at(self, (row, column): (usize, usize)) -> *mut T {
        self.start.wrapping_add(row * self.stride + column)
    }

    /// Loads the calling thread's pair of `part`, in one access if the rows are aligned.
    ///
    /// # Safety
    /// The rows have that part, and `T` has 16 bits.
    #[inline(always)]
    #[track_caller]
    unsafe fn pair(self, warp: Warp, part: usize) -> u32 {
        let at = self.at(pair_at(warp, part)).cast::<u16>();
        // SAFETY: the caller guarantees the pair, whose column is even.
        unsafe {
            match (self.start.addr() | (2 * self.stride)).is_multiple_of(4) {
                true => mem::load(at.cast()),
                false => cast([mem::load(at), mem::load(at.add(1))]),
            }
        }
    }
}

impl<T: Half> MatrixA<T> {
    /// Returns the matrix whose elements are `element(row, column)`. Each thread asks only for its own.
    #[inline(always)]
    pub fn from_fn(warp: Warp, mut element: impl FnMut(usize, usize) -> T) -> Self {
        let mut word = |part| pack(warp, part, &mut element);
        Self([word(0), word(1), word(2), word(3)], PhantomData)
    }

    /// Loads the matrix whose rows start every `stride` elements of `rows`, like `wmma::load_matrix_sync`. Stops the
    /// thread if that is too short.
    #[inline(always)]
    #[track_caller]
    pub fn load(warp: Warp, rows: Span<T>, stride: usize) -> Self {
        let rows = Rows::new(rows, stride, [16, 16]);
        // SAFETY: 16 x 16 elements have four parts.
        Self(
            unsafe {
                [rows.pair(warp, 0), rows.pair(warp, 1), rows.pair(warp, 2), rows.pair(warp, 3)]
            },
            PhantomData,
        )
    }

    /// Rounds two products, side by side, to the factor of another. No element changes threads.
    #[inline(always)]
    pub fn from_products(Accumulator(left): Accumulator, Accumulator(right): Accumulator) -> Self {
        let word = |from: [f32; 4], at: usize| cast([T::round(from[at]), T::round(from[at + 1])]);
        Self([word(left, 0), word(left, 2), word(right, 0), word(right, 2)], PhantomData)
    }
}

impl<T: Half> MatrixB<T> {
    /// Returns the matrix whose elements are `element(row, column)`. Each thread asks only for its own.
    #[inline(always)]
    pub fn from_fn(warp: Warp, mut element: impl FnMut(usize, usize) -> T) -> Self {
        let mut word = |part| pack(warp, part, |column, row| element(row, column));
        Self([word(0), word(2)], PhantomData)
    }

    /// Loads the matrix whose rows start every `stride` elements of `rows`. Stops the thread if that is too short.
    #[inline(always)]
    #[track_caller]
    pub fn load(warp: Warp, rows: Span<T>, stride: usize) -> Self {
        let (rows, (column, row)) = (Rows::new(rows, stride, [16, 8]), pair_at(warp, 0));
        let at = |below: usize| rows.at((row + below, column));
        // SAFETY: the thread's first element is in one of the first seven rows.
        let pairs =
            unsafe { [[mem::load(at(0)), mem::load(at(1))], [mem::load(at(8)), mem::load(at(9))]] };
        Self(cast(pairs), PhantomData)
    }

    /// Loads the matrix whose columns start every `stride` elements of `columns`, as a layer's weights and attention's
    /// keys are stored. It takes half the loads of [`load`](Self::load). Stops the thread if `columns` is too short.
    #[inline(always)]
    #[track_caller]
    pub fn load_transposed(warp: Warp, columns: Span<T>, stride: usize) -> Self {
        let columns = Rows::new(columns, stride, [8, 16]);
        // SAFETY: 8 x 16 elements have the upper two parts.
        Self(unsafe { [columns.pair(warp, 0), columns.pair(warp, 2)] }, PhantomData)
    }
}

impl Accumulator {
    /// Returns the row and the column of the calling thread's element `index`, from 0 to 3.
    #[inline(always)]
    pub fn position(warp: Warp, index: usize) -> (usize, usize) {
        let (row, column) = pair_at(warp, index / 2 % 2);
        (row, column + index % 2)
    }

    /// Returns the matrix whose elements are `element(row, column)`. Each thread asks only for its own.
    #[inline(always)]
    pub fn from_fn(warp: Warp, mut element: impl FnMut(usize, usize) -> f32) -> Self {
        let mut at = |index| {
            let (row, column) = Self::position(warp, index);
            element(row, column)
        };
        Self([at(0), at(1), at(2), at(3)])
    }

    /// Stores the rows every `stride` elements of `rows`, like `wmma::store_matrix_sync`. Stops the thread if that is
    /// too short.
    #[inline(always)]
    #[track_caller]
    pub fn store(self, warp: Warp, rows: Span<f32>, stride: usize) {
        let rows = Rows::new(rows, stride, [16, 8]);
        for index in 0..4 {
            // SAFETY: every position is within 16 x 8 elements.
            unsafe { mem::store(rows.at(Self::position(warp, index)), self.0[index]) };
        }
    }
}

impl Warp {
    /// Returns `a * b + c`, like PTX's `mma.sync.aligned.m16n8k16`. Every thread of the warp calls it. It orders no
    /// memory.
    ///
    /// The products are exact, and are summed in `f32` in an order that depends on the GPU. So the last bits can differ
    /// between GPUs, and from the emulator's.
    #[inline(always)]
    #[track_caller]
    pub fn mma<T: Half>(self, a: MatrixA<T>, b: MatrixB<T>, c: Accumulator) -> Accumulator {
        Accumulator(matrix::mma(T::IS_BF16, a.0, b.0, c.0))
    }
}
