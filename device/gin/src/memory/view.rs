//! Part of a symmetric window.

use bytemuck::Pod;
use warpwire_abi::NOT_MAPPED;
use warpwire_simt::mem;

use super::ranges::ranges;
use crate::fault::stop;
use crate::{Peer, Span};

/// Elements of a symmetric window. It names the same place on every rank.
#[repr(C)]
#[derive(Debug)]
pub struct View<T> {
    /// The window's table in device memory: its address on each rank, or `NOT_MAPPED`.
    table: *const u64,
    /// Bytes from the start of the window.
    offset: usize,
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
        Self { table: table as *const u64, offset, local }
    }

    /// How many elements there are on each rank.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.local.len()
    }

    ranges!();

    #[inline(always)]
    fn part(self, start: usize, len: usize) -> Self {
        Self {
            offset: self.offset + start * size_of::<T>(),
            local: self.local.part(start, len),
            ..self
        }
    }

    /// The same bytes as elements of `U`, if their address and size allow it.
    #[inline(always)]
    pub fn cast<U: Pod>(self) -> Option<View<U>> {
        // Windows start on a page boundary, so what is aligned here is aligned on every rank.
        const { assert!(align_of::<U>() <= 4096) };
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
        // SAFETY: the table has an entry for every rank, and each mapped part is as long as ours.
        unsafe {
            let base = mem::load_constant(self.table.add(peer.rank()));
            let start = (base + self.offset as u64) as *mut T;
            (base != NOT_MAPPED).then(|| Span::from_raw_parts(start, self.len()))
        }
    }
}
