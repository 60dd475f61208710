//! Part of a window whose size differs by rank.
//!
//! It is a type of its own so that a [`View`] needs no look-up before a put.

use bytemuck::Pod;
use warpwire_simt::mem;

use super::ranges::ranges;
use super::{LocalMemory, Reached, RemoteMemory};
use crate::fault::stop;
use crate::sealed::Sealed;
use crate::{Peer, Span, View};

/// A range of elements in a window whose size differs by rank. NCCL 2.30.7 also lets ranks register different
/// sizes, but checks no bounds. NVSHMEM's heap is always symmetric.
///
/// The whole window's view is as long as the longest rank's part. Each rank has only those of the elements that
/// lie within its own part.
///
/// A put or get that names an element which the peer lacks stops the thread.
#[repr(C)]
#[derive(Debug)]
pub struct UnevenView<T> {
    /// It can reach past the end of any rank's part, so it is never handed out unchecked.
    places: View<T>,
    /// The address of a `u64` for each rank: the bytes in its part.
    sizes: u64,
    /// This rank's entry.
    own_bytes: usize,
}

impl<T> Clone for UnevenView<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for UnevenView<T> {}

impl<T: Pod> UnevenView<T> {
    /// # Safety
    /// `sizes` lists the size of each rank's part of the window of `places`, and outlives the launch.
    #[doc(hidden)]
    pub unsafe fn __new(places: View<T>, sizes: u64, own_bytes: usize) -> Self {
        Self { places, sizes, own_bytes }
    }

    /// Returns the number of elements in the range, including those that some ranks lack.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.places.len()
    }

    /// Returns how many of the elements `peer` has. They are the first ones.
    #[inline(always)]
    pub fn len_on(self, peer: Peer) -> usize {
        self.within(self.bytes_on(peer)).len()
    }

    ranges!();

    #[inline(always)]
    fn part(self, start: usize, len: usize) -> Self {
        Self { places: self.places.part(start, len), ..self }
    }

    /// Returns the same bytes as elements of `U`, or `None` if they are not aligned for `U` or are not a whole
    /// number of them.
    #[inline(always)]
    pub fn cast<U: Pod>(self) -> Option<UnevenView<U>> {
        let Self { places, sizes, own_bytes } = self;
        Some(UnevenView { places: places.cast()?, sizes, own_bytes })
    }

    /// Returns the elements that this rank has, like `ncclGetLocalPointer`.
    #[inline(always)]
    pub fn local(self) -> Span<T> {
        self.within(self.own_bytes).local()
    }

    /// Returns the elements that `peer` has, or `None` if it is not in the direct team. Like
    /// `ncclGetPeerPointer`.
    #[inline(always)]
    pub fn on(self, peer: Peer) -> Option<Span<T>> {
        self.within(self.bytes_on(peer)).on(peer)
    }

    #[inline(always)]
    fn bytes_on(self, peer: Peer) -> usize {
        // SAFETY: there is an entry for every rank, and only teams make peers.
        unsafe { mem::load_constant((self.sizes as *const u64).add(peer.rank())) as usize }
    }

    /// The elements in a part of `bytes`.
    #[inline(always)]
    fn within(self, bytes: usize) -> View<T> {
        let room = bytes.saturating_sub(self.places.offset) / size_of::<T>();
        self.places.part(0, self.len().min(room))
    }
}

impl<T> Sealed for UnevenView<T> {}

impl<T: Pod> LocalMemory<T> for UnevenView<T> {
    #[inline(always)]
    fn span(self) -> Span<T> {
        self.local()
    }

    #[inline(always)]
    fn view(self) -> Option<View<T>> {
        (self.places.offset <= self.own_bytes).then(|| self.within(self.own_bytes))
    }
}

impl<T: Pod> RemoteMemory<T> for UnevenView<T> {
    #[inline(always)]
    #[track_caller]
    fn reach(self, peer: Peer) -> Reached<T> {
        let (start, size) = (self.places.offset, self.bytes_on(peer));
        let end = start + self.len() * size_of::<T>();
        if end > size {
            stop!(
                "bytes {}..{} of a window are out of bounds on rank {}, which has {}",
                start,
                end,
                peer.rank(),
                size
            );
        }
        Reached(self.places)
    }
}
