//! Devcomms, and the user's kernels.

use std::ffi::CString;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use warpwire::{Communicator, Grid, Requirements};
use warpwire_runtime::foreign;
use warpwire_runtime::library::{Argument, LoadedKernel, load};
use warpwire_simt::form::Kind;

use crate::comm::Comm;
use crate::error::{OrRaise, unsigned};
use crate::memory::{Place, Window};
use crate::stream::Stream;
use crate::waiting::{Owned, collective};

#[pyclass(frozen)]
pub(crate) struct DevComm(Owned<(Communicator, warpwire::DevComm)>);

#[pyclass(frozen)]
pub(crate) struct Kernel(LoadedKernel);

#[derive(FromPyObject)]
enum Given {
    Bytes(PyBackedBytes),
    Memory(Place),
}

#[pymethods]
impl Kernel {
    #[staticmethod]
    fn load(py: Python<'_>, comm: &Comm, path: PathBuf) -> PyResult<Vec<Self>> {
        // SAFETY: as with any extension module, the user guarantees the code that they load.
        let kernels = py.detach(|| unsafe { load(&comm.0, &path) }).or_raise()?;
        Ok(kernels.into_iter().map(Self).collect())
    }

    fn name(&self) -> &'static str {
        self.0.kernel.name
    }

    /// The name of each, whether it is memory, and its type or that of its elements.
    fn parameters(&self) -> Vec<(&'static str, bool, &'static str)> {
        let is_memory = |kind| !matches!(kind, Kind::Plain | Kind::Opaque);
        self.0.fields.iter().map(|one| (one.name(), is_memory(one.kind), one.element())).collect()
    }
}

#[pymethods]
impl DevComm {
    #[new]
    fn new(
        py: Python<'_>,
        comm: &Comm,
        #[pyo3(from_py_with = unsigned)] counts: [usize; 4],
        remote_atomics: bool,
    ) -> PyResult<Self> {
        let [contexts, signals, counters, barriers] = counts;
        let wanted = Requirements::new().contexts(contexts).signals(signals);
        let wanted = wanted.counters(counters).barriers(barriers);
        let wanted = if remote_atomics { wanted.remote_atomics() } else { wanted };
        let devcomm = collective(py, &comm.0, || comm.0.devcomm(wanted))?;
        Ok(Self((comm.0.clone(), devcomm).into()))
    }

    fn launch(
        &self,
        py: Python<'_>,
        stream: &Stream,
        kernel: &Kernel,
        arguments: Vec<Given>,
        #[pyo3(from_py_with = unsigned)] grid: [usize; 3],
    ) -> PyResult<()> {
        let ((comm, devcomm), [blocks, threads, shared_bytes]) = (&*self.0, grid);
        stream.enqueue(py, |stream| {
            let arguments = arguments.iter().map(|given| match given {
                Given::Bytes(bytes) => Ok(Argument::Bytes(bytes.to_vec())),
                Given::Memory(place) => match place.window() {
                    Some(window) => Ok(Argument::Window(window.clone())),
                    None => place.local(comm).map(Argument::Buffer),
                },
            });
            let call = kernel.0.call(&arguments.collect::<Result<Vec<_>, _>>()?)?;
            devcomm.launch(stream, Grid::new(blocks, threads).shared_bytes(shared_bytes), call)
        })
    }

    /// What a foreign kernel gets.
    fn handle(&self) -> ([u64; 4], [u32; 6]) {
        let it = foreign::handle(&self.0.1);
        (
            [it.resources, it.shape.0, it.shape.1, it.timeout_ns],
            [it.rank, it.size, it.contexts, it.signals, it.peers_at, it.signals_at],
        )
    }

    /// Checks and prepares the launch of a foreign kernel.
    fn admit(
        &self,
        py: Python<'_>,
        stream: &Stream,
        kernel: (String, usize, bool),
        #[pyo3(from_py_with = unsigned)] grid: [usize; 3],
        windows: Vec<Py<Window>>,
    ) -> PyResult<()> {
        let windows = &Vec::from_iter(windows.iter().map(|one| (*one.get().bytes).clone()));
        let (name, function, waits) = (&kernel.0, kernel.1, kernel.2);
        let grid = Grid::new(grid[0], grid[1]).shared_bytes(grid[2]);
        stream.enqueue(py, |stream| {
            let launch =
                foreign::Launch { name, function: function as *mut _, grid, waits, windows };
            // SAFETY: the package passes a function that it has loaded on this GPU.
            unsafe { foreign::admit(&self.0.1, stream, &launch) }
        })
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.1.check()).or_raise()
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.0.1.abort(reason));
    }
}

/// Links a relocatable cubin with the PTX of the device functions.
#[pyfunction]
pub(crate) fn link(
    py: Python<'_>,
    comm: &Comm,
    cubin: &[u8],
    functions: CString,
) -> PyResult<Vec<u8>> {
    py.detach(|| foreign::link(&comm.0, cubin, functions)).or_raise()
}
