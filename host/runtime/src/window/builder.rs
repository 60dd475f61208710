//! Windows of several segments, of uneven sizes, or of the caller's memory.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
use warpwire_bootstrap::{Result, ensure};

use super::Registration;
use crate::communicator::Communicator;
use crate::identity::element_name;
use crate::memory::{self, Location};
use crate::symmetric::Source;
use crate::window::Window;

const MOST_SEGMENTS: usize = 64;

/// Options for a [`Window`], and the calls that allocate or register one.
#[derive(Clone)]
#[must_use]
pub struct WindowBuilder<T> {
    name: String,
    segments: Vec<(Location, usize)>,
    uneven: bool,
    _of: PhantomData<T>,
}

impl<T: Pod> Window<T> {
    /// Returns a builder for a window of several segments, of sizes that differ by rank, or of the caller's own
    /// memory. All ranks must give the same `name`.
    pub fn builder(name: &str) -> WindowBuilder<T> {
        WindowBuilder { name: name.into(), segments: Vec::new(), uneven: false, _of: PhantomData }
    }
}

impl<T: Pod> WindowBuilder<T> {
    /// Appends a segment of `len` elements in `location`. A window has up to 64, and the ranks need to agree only on
    /// their total length.
    ///
    /// Each boundary between segments is rounded up to a multiple of 2 MiB, so a segment can take over the first
    /// elements of the next. [`Window::segments`] says where each lies.
    pub fn segment(mut self, location: Location, len: usize) -> Self {
        self.segments.push((location, len));
        self
    }

    /// Lets each rank have its own number of elements. All ranks must call this, or none.
    pub fn uneven(self) -> Self {
        Self { uneven: true, ..self }
    }

    /// Collective: allocates the segments, zeroed, and makes a window of them, like `ncclMemAlloc` and
    /// `ncclCommWindowRegister`.
    ///
    /// # Errors
    /// `Invalid` if there are over 64 segments, and the errors of [`Communicator::window`].
    pub fn build(self, comm: &Communicator) -> Result<Window<T>> {
        let len = self.segments.iter().fold(0, |len: usize, one| len.saturating_add(one.1));
        self.make(comm, "window", len, |_| {
            let count = self.segments.len();
            ensure!(
                count <= MOST_SEGMENTS,
                "a window has at most {MOST_SEGMENTS} segments, not {count}"
            );
            let sizes =
                self.segments.iter().map(|&(location, len)| (location, len * size_of::<T>()));
            Ok(Source::New(sizes.collect()))
        })
    }

    /// Collective: makes a window of the caller's `len` elements at `start`, and keeps their contents, like
    /// `ncclCommWindowRegister` and `nvshmemx_buffer_register_symmetric`.
    ///
    /// The elements can be any part, aligned to 256 bytes, of one allocation from `cudaMalloc` on this rank's GPU, or
    /// of up to 16,384 allocations on that GPU or its host that the caller has mapped with `cuMemMap`. On the emulator,
    /// they must lie in shared mappings of open files. Several communicators can register the same memory.
    ///
    /// Unless it is from `cudaMalloc`, the window maps the memory again at addresses of its own, and so keeps it alive
    /// even if the caller unmaps it.
    ///
    /// # Errors
    /// `Invalid` if the memory is not of that kind or not aligned, or if the builder was given segments. It also
    /// returns the errors of [`Communicator::window`].
    ///
    /// # Safety
    /// Peers can write the elements at any time, until [`Window::close`] has succeeded for the last
    /// handle, or all peers are gone. Until then no Rust reference covers them, no allocator hands them out again, and
    /// memory from `cudaMalloc` is not freed.
    pub unsafe fn register(
        self,
        comm: &Communicator,
        start: *mut T,
        len: usize,
    ) -> Result<Window<T>> {
        self.make(comm, "register", len, |bytes| {
            ensure!(self.segments.is_empty(), "the caller's memory cannot be given segments");
            Ok(Source::Borrowed { address: start as u64, bytes })
        })
    }

    fn make(
        &self,
        comm: &Communicator,
        what: &'static str,
        len: usize,
        source: impl FnOnce(usize) -> Result<Source>,
    ) -> Result<Window<T>> {
        let mut call = comm.0.control.begin(what);
        let length: &dyn fmt::Display = if self.uneven { &"uneven lengths" } else { &len };
        call.expect("name", format_args!("{:?}", self.name))
            .expect("element size", size_of::<T>())
            .expect("element type", element_name::<T>())
            .expect("length", length);
        let sizes = call.gather(memory::bytes_of::<T>(len))?;
        let source = source(sizes[comm.rank()]);
        Ok(Window::whole(
            comm,
            Registration::new(&comm.0, &mut call, (&self.name, size_of::<T>()), sizes, source)?,
        ))
    }
}

impl<T> fmt::Debug for WindowBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, segments, uneven, .. } = self;
        let mut out = f.debug_struct("WindowBuilder");
        out.field("name", name).field("segments", segments).field("uneven", uneven).finish()
    }
}
