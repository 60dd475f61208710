//! Part of a symmetric window.

use bytemuck::Pod;
use warpwire_abi::Place;

use super::Table;
use super::ranges::ranges;
use crate::fault::stop;
use crate::{DevComm, Peer, Span};

/// A range of elements in a symmetric window, which names the same offsets on every rank. It is an
/// `ncclSymPtr`, or an NVSHMEM symmetric address, with a length.
#[repr(C)]
#[derive(Debug)]
pub struct View<T> {
    pub(crate) table: Table,
    /// Bytes from the start of the window.
    pub(crate) offset: usize,
    local: Span<T>,
}

impl<T> Clone for View<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<T> {}

impl<T: Pod> View<T> {
    /// # Safety
    /// `table` is a window's table, and `local` lies `offset` bytes into this rank's part of it.
    #[doc(hidden)]
    pub unsafe fn __new(table: u64, offset: usize, local: Span<T>) -> Self {
        // SAFETY: the caller guarantees that `table` is the table of a window, which outlives the launch.
        unsafe { Self::within(Table::new(table), offset, local) }
    }

    /// # Safety
    /// `local` lies `offset` bytes into this rank's part of the memory of `table`, and every rank has those bytes.
    #[inline(always)]
    pub(crate) unsafe fn within(table: Table, offset: usize, local: Span<T>) -> Self {
        Self { table, offset, local }
    }

    /// Returns the number of elements on each rank.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.local.len()
    }

    ranges!();

    #[inline(always)]
    pub(super) fn part(self, start: usize, len: usize) -> Self {
        Self {
            offset: self.offset + start * size_of::<T>(),
            local: self.local.part(start, len),
            ..self
        }
    }

    /// Returns the same bytes as elements of `U`, or `None` if they are not aligned for `U` or are not a whole
    /// number of them.
    #[inline(always)]
    pub fn cast<U: Pod>(self) -> Option<View<U>> {
        // Windows are aligned to 256 bytes, so what is aligned here is aligned on every rank.
        const { assert!(align_of::<U>() <= 256) };
        Some(View { table: self.table, offset: self.offset, local: self.local.cast()? })
    }

    /// Returns the elements on this rank, like `ncclGetLocalPointer`.
    #[inline(always)]
    pub fn local(self) -> Span<T> {
        self.local
    }

    /// Returns the elements on `peer`, or `None` if it is not in the direct team. Like `ncclGetPeerPointer` and
    /// `nvshmem_ptr`.
    ///
    /// Stores to them are visible to the peer after a later signal to it, or a barrier.
    #[inline(always)]
    pub fn on(self, peer: Peer) -> Option<Span<T>> {
        self.table.base(peer).map(|base| self.mapped_at(base))
    }

    /// Returns the elements on `peer`, if its route is the direct one.
    #[inline(always)]
    pub(crate) fn direct(self, comm: DevComm, peer: Peer) -> Option<Span<T>> {
        self.table.direct(comm, peer).map(|base| self.mapped_at(base))
    }

    /// `base` is where a peer's part of the window is mapped.
    #[inline(always)]
    pub(crate) fn mapped_at(self, base: u64) -> Span<T> {
        // SAFETY: each mapped part has all of a view.
        unsafe { Span::from_raw_parts((base + self.offset as u64) as *mut T, self.len()) }
    }

    #[inline(always)]
    pub(crate) fn place(self) -> Place {
        Place { window: self.table.window(), offset: self.offset as u64 }
    }
}
