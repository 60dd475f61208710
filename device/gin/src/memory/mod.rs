//! Memory as a kernel sees it. Other threads and ranks write it at any time, so it is read and
//! written by value and never becomes a `&[T]`.

mod atomic;
mod forms;
mod ranges;
mod shared;
mod span;
mod table;
mod uneven;
mod view;

use bytemuck::{Pod, Zeroable};

pub use atomic::{Atomic, AtomicNumber, AtomicWord, fence};
pub use shared::SharedMemory;
pub use span::Span;
pub(crate) use table::Table;
pub use uneven::UnevenView;
pub use view::View;

use crate::Peer;
use crate::sealed::Sealed;

/// Sixteen aligned bytes that move in one access, like CUDA's `uint4`. Cast a [`Span`] or [`View`] to it.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Vec16(pub [u32; 4]);

/// The local side of a put or get: a [`View`], an [`UnevenView`] or a [`Span`].
pub trait LocalMemory<T>: Copy + Sealed {
    #[doc(hidden)]
    fn span(self) -> Span<T>;
    #[doc(hidden)]
    fn view(self) -> Option<View<T>>;
}

impl<T> Sealed for Span<T> {}
impl<T: Pod> LocalMemory<T> for Span<T> {
    #[inline(always)]
    fn span(self) -> Span<T> {
        self
    }

    #[inline(always)]
    fn view(self) -> Option<View<T>> {
        None
    }
}

impl<T> Sealed for View<T> {}
impl<T: Pod> LocalMemory<T> for View<T> {
    #[inline(always)]
    fn span(self) -> Span<T> {
        self.local()
    }

    #[inline(always)]
    fn view(self) -> Option<View<T>> {
        Some(self)
    }
}

/// The remote side of a put or get: a [`View`] or an [`UnevenView`].
pub trait RemoteMemory<T>: Copy + Sealed {
    /// Stops the thread unless `peer` has every element.
    #[doc(hidden)]
    fn reach(self, peer: Peer) -> Reached<T>;
}

/// A view whose elements one peer is known to have. Other ranks, this one included, may lack some.
pub struct Reached<T>(pub(crate) View<T>);

impl<T: Pod> RemoteMemory<T> for View<T> {
    #[inline(always)]
    fn reach(self, _: Peer) -> Reached<T> {
        Reached(self)
    }
}
