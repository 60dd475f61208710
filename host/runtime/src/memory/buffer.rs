//! Ordinary memory of one rank.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use warpwire_bootstrap::{Result, ensure, error};
use warpwire_device::Span;
use warpwire_simt::launcher::{Arg, Holds};

use crate::memory::{self, Location, Memory};

/// Elements on this rank's device. A kernel takes `&Buffer<T>` as a `Span<T>`.
///
/// Clones and slices share the memory, and launches and graphs keep it alive. Read and write it
/// through a [`Stream`](crate::stream::Stream).
#[derive(Clone)]
pub struct Buffer<T> {
    pub(crate) memory: Arc<Memory>,
    /// Bytes from the start of `memory`.
    pub(crate) offset: usize,
    len: usize,
    _elements: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn whole(memory: Arc<Memory>, len: usize) -> Self {
        Self { memory, offset: 0, len, _elements: PhantomData }
    }

    /// The address of the first element, on the device.
    pub fn as_ptr(&self) -> *mut T {
        (self.memory.address + self.offset as u64) as *mut T
    }

    /// How many elements there are.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements in `range`.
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

    /// The same bytes as elements of `U`. Their address and size must allow it.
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

    /// Its bytes, cut wherever they pass between the device's memory and the host's.
    pub(crate) fn stretches(&self) -> Vec<(Range<usize>, Location)> {
        self.memory.stretches(self.offset, self.len * size_of::<T>())
    }

    /// For a kernel's use only.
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
