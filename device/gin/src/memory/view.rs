//! Part of a symmetric window.

use bytemuck::Pod;
use warpwire_abi::Place;

use super::Table;
use super::ranges::ranges;
use crate::fault::stop;
use crate::{DevComm, Peer, Span};

/// Elements of a symmetric window. It names the same place on every rank.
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
        // SAFETY: the caller guarantees the table.
        Self { table: unsafe { Table::new(table) }, offset, local }
    }

    /// How many elements there are on each rank.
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

    /// The same bytes as elements of `U`, if their address and size allow it.
    #[inline(always)]
    pub fn cast<U: Pod>(self) -> Option<View<U>> {
        // Windows are aligned to 256 bytes, so what is aligned here is aligned on every rank.
        const { assert!(align_of::<U>() <= 256) };
        Some(View { table: self.table, offset: self.offset, local: self.local.cast()? })
    }

    /// The elements on this rank.
    #[inline(always)]
    pub fn local(self) -> Span<T> {
        self.local
    }

    /// The elements on `peer`, if it is in the direct team. Stores to them are visible to the peer
    /// after a later signal to it, or a barrier.
    #[inline(always)]
    pub fn on(self, peer: Peer) -> Option<Span<T>> {
        self.table.base(peer).map(|base| self.mapped_at(base))
    }

    /// The same, if `peer`'s route is the direct one.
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
