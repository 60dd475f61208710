//! Symmetric windows.

mod builder;
pub mod deferred;
mod registration;
mod suspendable;
mod usage;

use std::any::TypeId;
use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

pub(crate) use self::suspendable::{Offloaded, Suspendable};
pub use builder::WindowBuilder;
use bytemuck::Pod;
pub(crate) use registration::Registration;
pub use usage::WindowMemory;
use warpwire_bootstrap::{Result, ensure};
use warpwire_device::{AtomicCell, SignalCell, UnevenView, View};
use warpwire_simt::launcher::{Arg, Holds};

use crate::communicator::Communicator;
use crate::memory::{Buffer, Location};

/// A symmetric array: each rank has its own elements, which peers can put to and get from by their index. It is like
/// an `ncclWindow_t`, or memory from `nvshmem_malloc`. A kernel takes `&Window<T>` as a `View<T>` if every rank has
/// all the elements, and always as an `UnevenView<T>`.
///
/// Clones and slices share the memory, and launches and graphs keep it alive. Dropping a window
/// waits for nobody, and is safe while peers still put to it: each rank's part is freed once the
/// ranks that can reach it have dropped theirs too, or died.
#[derive(Clone)]
pub struct Window<T> {
    pub(crate) comm: Communicator,
    pub(crate) registration: Arc<Registration>,
    /// The elements of the longest rank. It can reach past the end of this rank's memory, so it is never handed out
    /// as it is.
    places: Buffer<T>,
}

/// A range of this rank's part of a window that lies in one [`Location`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// Its bytes, counted from the first element.
    pub bytes: Range<usize>,
    /// Where they lie.
    pub location: Location,
}

impl Communicator {
    /// Collective: allocates a symmetric window of `len` zeroed elements on each rank, like `nvshmem_calloc`, or
    /// `ncclMemAlloc` and `ncclCommWindowRegister`. The ranks compare `name`, which catches windows that they make in
    /// different orders.
    ///
    /// # Errors
    /// - `Invalid` if the elements take 2^48 bytes or more, if their host memory would exceed the machine's, or
    ///   during a graph capture.
    /// - `Mismatch` if the ranks differ in `name`, `T` or `len`.
    /// - `System` if memory runs out or cannot be shared, and `Unavailable` if the NIC cannot reach it.
    /// - The other [errors of a collective call](Communicator#errors).
    pub fn window<T: Pod>(&self, name: &str, len: usize) -> Result<Window<T>> {
        Window::builder(name).segment(Location::Device, len).build(self)
    }
}

impl<T: Pod> Window<T> {
    fn whole(comm: &Communicator, registration: Arc<Registration>) -> Self {
        let longest = registration.sizes.iter().copied().max().unwrap_or(0);
        let places = Buffer::whole(registration.memory.own.clone(), longest / size_of::<T>());
        Self { comm: comm.clone(), registration, places }
    }

    /// Returns how many elements each rank has, or if they differ, the most that any has.
    pub fn len(&self) -> usize {
        self.places.len()
    }

    /// Returns whether no rank has any elements.
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// Returns how many of the elements `rank` has, counted from the first, or `None` if there is no such rank.
    pub fn len_on(&self, rank: usize) -> Option<usize> {
        self.registration.sizes.get(rank).map(|&bytes| self.len_within(bytes))
    }

    fn len_within(&self, bytes: usize) -> usize {
        self.len().min(bytes.saturating_sub(self.places.offset) / size_of::<T>())
    }

    pub(crate) fn bytes(&self) -> Range<usize> {
        self.places.offset..self.places.offset + self.len() * size_of::<T>()
    }

    /// Refuses unless `rank` has every element.
    pub(crate) fn check_on(&self, rank: usize) -> Result<()> {
        let (Registration { name, sizes, .. }, bytes) = (&*self.registration, self.bytes());
        ensure!(
            bytes.end <= sizes[rank],
            "bytes {bytes:?} of window {name:?} are out of bounds on rank {rank}, which has {}",
            sizes[rank]
        );
        Ok(())
    }

    /// Returns this rank's elements as a buffer, which shares their memory. For a kernel, NCCL has
    /// `ncclGetLocalPointer`.
    pub fn local(&self) -> Buffer<T> {
        self.places.first(self.len_within(self.registration.sizes[self.comm.rank()]))
    }

    /// Returns the segments of this rank's elements, in order.
    pub fn segments(&self) -> Vec<Segment> {
        let stretches = self.local().stretches().into_iter();
        stretches.map(|(bytes, location)| Segment { bytes, location }).collect()
    }

    /// Returns a window of the elements in `range`, on every rank that has them. It takes the place of the offset
    /// that NCCL's calls take beside a window.
    ///
    /// # Errors
    /// `Invalid` if `range` is reversed or reaches past [`len`](Self::len).
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(self.with(self.places.slice(range)?))
    }

    /// Returns a window of the same bytes as elements of `U`.
    ///
    /// # Errors
    /// `Invalid` if the address is not aligned for `U`, or if the bytes are not a whole number of `U`s.
    pub fn cast<U: Pod>(&self) -> Result<Window<U>> {
        Ok(self.with(self.places.cast()?))
    }

    /// Most machines have no atomics between their GPUs and host memory, and would lose adds there.
    pub(crate) fn refuse_for_atomics(&self, holds: &mut Holds) {
        if self.segments().iter().any(|segment| segment.location == Location::Host) {
            holds.refusal =
                Some(format!("the signals or atomic cells of {self:?} lie in a host segment"));
        }
    }

    fn with<U>(&self, places: Buffer<U>) -> Window<U> {
        Window { comm: self.comm.clone(), registration: self.registration.clone(), places }
    }

    /// Returns whether the window is suspended.
    pub fn is_suspended(&self) -> bool {
        self.registration.residency.is_suspended()
    }

    /// # Safety
    /// As for `Arg::bind`. The kernel touches only those of `places` that a rank has.
    unsafe fn view(&self, places: &Buffer<T>, holds: &mut Holds) -> View<T> {
        holds.memory.push(self.registration.clone());
        if [TypeId::of::<SignalCell>(), TypeId::of::<AtomicCell>()].contains(&TypeId::of::<T>()) {
            self.refuse_for_atomics(holds);
        }
        // SAFETY: that is the window's table of addresses, and `holds` keeps it alive. The caller guarantees that the
        // view goes only into the call that takes `holds`, and stays within each rank's elements.
        unsafe { View::__new(self.registration.tables()[0], places.offset, places.span()) }
    }
}

// SAFETY: `View` is `repr(C)`, and `holds` gets the table and all the memory that it lists.
unsafe impl<T: Pod> Arg<View<T>> for &Window<T> {
    unsafe fn bind(self, holds: &mut Holds) -> View<T> {
        let common = self.registration.common;
        if self.bytes().end > common
            && let Some(cause) = (0..self.comm.size()).find_map(|rank| self.check_on(rank).err())
        {
            holds.refusal = Some(format!("{cause}; slice it, or take it as an UnevenView"));
        }
        // SAFETY: every rank has the first `common` bytes, and the view covers no more.
        unsafe { self.view(&self.places.first(self.len_within(common)), holds) }
    }
}

// SAFETY: `UnevenView` is `repr(C)`, and `holds` gets the tables and all the memory that they list.
unsafe impl<T: Pod> Arg<UnevenView<T>> for &Window<T> {
    unsafe fn bind(self, holds: &mut Holds) -> UnevenView<T> {
        let ([_, sizes], own) =
            (self.registration.tables(), self.registration.sizes[self.comm.rank()]);
        // SAFETY: an `UnevenView` checks each access against those sizes.
        unsafe { UnevenView::__new(self.view(&self.places, holds), sizes, own) }
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of window {:?}", self.places, self.registration.name)
    }
}

impl<T> Drop for Window<T> {
    fn drop(&mut self) {
        if self.comm.0.control.link.is_inherited() {
            std::mem::forget(self.registration.clone());
        }
    }
}
