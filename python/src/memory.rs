//! Buffers, windows, and the caller's own memory.

use pyo3::prelude::*;
use warpwire::{Communicator, Location, Pod, WindowSet};

use crate::comm::Comm;
use crate::dlpack::{self, Description};
use crate::error::OrRaise;
use crate::waiting::{Owned, collective};

#[pyclass(frozen)]
pub(crate) struct Buffer(Owned<warpwire::Buffer<u8>>);

#[pyclass(frozen)]
pub(crate) struct Window {
    comm: Owned<Communicator>,
    pub(crate) bytes: Owned<warpwire::Window<u8>>,
}

/// An argument that is memory.
#[derive(FromPyObject)]
pub(crate) enum Place {
    /// An address and a size.
    Foreign(usize, usize),
    Window(Py<Window>),
    Buffer(Py<Buffer>),
}

/// The caller's `len` elements at `address`.
pub(crate) fn foreign<T: Pod>(
    comm: &Communicator,
    address: usize,
    len: usize,
) -> warpwire::Result<warpwire::Buffer<T>> {
    assert!(address != 0 || len == 0, "an array has elements and no address");
    // An empty array may have no address at all.
    let address = if len == 0 { 256 } else { address };
    // SAFETY: the package passes arrays on `comm`'s device, and keeps them until their stream has run.
    unsafe { warpwire::Buffer::from_raw_parts(comm, address as *mut T, len) }
}

impl Place {
    pub(crate) fn local(&self, comm: &Communicator) -> warpwire::Result<warpwire::Buffer<u8>> {
        match self {
            &Self::Foreign(address, bytes) => foreign(comm, address, bytes),
            Self::Window(window) => Ok(window.get().bytes.local()),
            Self::Buffer(buffer) => Ok(buffer.get().0.clone()),
        }
    }

    pub(crate) fn window(&self) -> Option<&warpwire::Window<u8>> {
        match self {
            Self::Window(window) => Some(&window.get().bytes),
            _ => None,
        }
    }
}

#[pymethods]
impl Buffer {
    #[new]
    fn new(py: Python<'_>, comm: &Comm, bytes: usize) -> PyResult<Self> {
        Ok(Self(py.detach(|| comm.0.buffer(bytes)).or_raise()?.into()))
    }

    fn address(&self) -> usize {
        self.0.as_ptr() as usize
    }

    fn slice(&self, start: usize, end: usize) -> PyResult<Self> {
        Ok(Self(self.0.slice(start..end).or_raise()?.into()))
    }

    fn dlpack<'py>(
        &self,
        py: Python<'py>,
        description: Description,
        versioned: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        dlpack::export(py, self.0.clone(), description, versioned)
    }
}

#[pymethods]
impl Window {
    #[new]
    fn new(py: Python<'_>, comm: &Comm, name: &str, bytes: usize, uneven: bool) -> PyResult<Self> {
        let builder = warpwire::Window::builder(name).segment(Location::Device, bytes);
        let builder = if uneven { builder.uneven() } else { builder };
        let window = collective(py, &comm.0, || builder.build(&comm.0))?;
        Ok(Self { comm: comm.0.clone().into(), bytes: window.into() })
    }

    #[staticmethod]
    fn register(
        py: Python<'_>,
        comm: &Comm,
        name: &str,
        array: (usize, usize),
        owner: Py<PyAny>,
        uneven: bool,
    ) -> PyResult<Self> {
        let builder = warpwire::Window::builder(name);
        let builder = if uneven { builder.uneven() } else { builder };
        // SAFETY: the package passes an array, and keeps it until `unregister` or the communicator's end.
        let register = || unsafe { builder.register(&comm.0, array.0 as *mut u8, array.1) };
        let window = collective(py, &comm.0, register)?;
        warpwire_runtime::layer::keep_owner(&window, owner);
        Ok(Self { comm: comm.0.clone().into(), bytes: window.into() })
    }

    fn unregister(&self, py: Python<'_>) -> PyResult<()> {
        collective(py, &self.comm, || self.bytes.clone().close())
    }

    /// The most bytes that any rank has, and this rank's.
    fn sizes(&self) -> (usize, usize) {
        (self.bytes.len(), self.bytes.local().len())
    }

    /// What a foreign kernel gets.
    fn handle(&self) -> [u64; 5] {
        let view = warpwire_runtime::foreign::view(&self.bytes);
        [view.table, view.start, view.local, view.len, view.common]
    }

    fn local(&self) -> Buffer {
        Buffer(self.bytes.local().into())
    }

    fn slice(&self, start: usize, end: usize) -> PyResult<Self> {
        let bytes = self.bytes.slice(start..end).or_raise()?.into();
        Ok(Self { comm: self.comm.clone().into(), bytes })
    }

    fn multimem(&self, py: Python<'_>) -> PyResult<bool> {
        collective(py, &self.comm, || self.bytes.multimem())
    }

    fn suspend(&self, py: Python<'_>, keep: bool) -> PyResult<()> {
        let (set, window) = (WindowSet::new(), &*self.bytes);
        let set = if keep { set.keep(window) } else { set.discard(window) };
        collective(py, &self.comm, || set.suspend())
    }

    fn resume(&self, py: Python<'_>) -> PyResult<()> {
        collective(py, &self.comm, || self.bytes.resume())
    }
}
