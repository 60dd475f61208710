//! Ordinary memory of one rank.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use warpwire_bootstrap::{Result, ensure, error};
use warpwire_check::Shadow;
use warpwire_device::Span;
use warpwire_simt::launcher::{Arg, Holds};

use crate::memory::{self, Location, Memory};

/// An array on this rank's device, like memory from `cudaMalloc`, which peers cannot access. A kernel takes
/// `&Buffer<T>` as a `Span<T>`.
///
/// Clones and slices share the memory, and launches and graphs keep it alive. Read and write it
/// through a [`Stream`](crate::stream::Stream).
#[derive(Clone)]
pub struct Buffer<T> {
    pub(crate) memory: Arc<Memory>,
    /// The offset in bytes from the start of `memory`.
    pub(crate) offset: usize,
    len: usize,
    _elements: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn whole(memory: Arc<Memory>, len: usize) -> Self {
        Self { memory, offset: 0, len, _elements: PhantomData }
    }

    /// Returns the device address of the first element.
    pub fn as_ptr(&self) -> *mut T {
        (self.memory.address + self.offset as u64) as *mut T
    }

    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the buffer has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns a buffer of the elements in `range`, which shares their memory.
    ///
    /// # Errors
    /// `Invalid` if `range` is reversed or out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        ensure!(
            start <= end && end <= self.len,
            "range {start}..{end} is out of bounds: the length is {}",
            self.len
        );
        Ok(Self { offset: self.offset + start * size_of::<T>(), len: end - start, ..self.clone() })
    }

    /// Returns a buffer of the same bytes as elements of `U`.
    ///
    /// # Errors
    /// `Invalid` if the address is not aligned for `U`, or if the bytes are not a whole number of `U`s.
    pub fn cast<U: Pod>(&self) -> Result<Buffer<U>> {
        let len = self.span().cast::<U>().map(Span::len).ok_or_else(|| {
            error!(
                Invalid,
                "{self:?} has the wrong address or size for {}",
                std::any::type_name::<U>()
            )
        })?;
        memory::bytes_of::<U>(len)?;
        Ok(Buffer { memory: self.memory.clone(), offset: self.offset, len, _elements: PhantomData })
    }

    /// The first `len` elements, or all if there are fewer.
    pub(crate) fn first(&self, len: usize) -> Self {
        Self { len: len.min(self.len), ..self.clone() }
    }

    /// Returns its byte ranges, split wherever the location changes between device and host memory.
    pub(crate) fn stretches(&self) -> Vec<(Range<usize>, Location)> {
        self.memory.stretches(self.offset, self.len * size_of::<T>())
    }

    /// Its bytes as the race checker knows them, if it does.
    pub(crate) fn shadow(&self) -> Option<(&Shadow, Range<usize>)> {
        Some((self.memory.shadow.get()?, self.offset..self.offset + self.len * size_of::<T>()))
    }

    /// Returns the span to pass to a kernel. The host must not access memory through it.
    pub(crate) fn span(&self) -> Span<T> {
        // SAFETY: the range lies in `memory`. The host never loads or stores through the span.
        unsafe { Span::from_raw_parts(self.as_ptr(), self.len) }
    }
}

// SAFETY: `Span` is `repr(C)`, and `holds` gets its memory.
unsafe impl<T: Pod> Arg<Span<T>> for &Buffer<T> {
    unsafe fn bind(self, holds: &mut Holds) -> Span<T> {
        holds.memory.push(self.memory.clone());
        self.span()
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}; {}] at offset {}", std::any::type_name::<T>(), self.len, self.offset)
    }
}
