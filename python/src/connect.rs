//! Making a communicator.

use std::io;
use std::net::IpAddr;
use std::sync::Once;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use pyo3::prelude::*;
use warpwire::{Builder, Communicator, ErrorKind, Job, Rendezvous};

use crate::comm::{Comm, JobParts};
use crate::error::{InvalidError, OrRaise, unsigned};
use crate::waiting::receive;

/// Settings by name, and the GPU.
type Options = (Vec<(String, String)>, Option<usize>);

/// What the connecting thread tells the caller's.
enum News {
    Gather(Vec<u8>, Duration, Sender<Vec<Vec<u8>>>),
    Done(warpwire::Result<Communicator>),
}

/// Has the caller's thread run each all-gather, so that it sees that thread's state and signals.
struct CallerRendezvous {
    place: (usize, usize),
    address: Option<IpAddr>,
    caller: Sender<News>,
}

impl Rendezvous for CallerRendezvous {
    fn rank(&self) -> usize {
        self.place.0
    }

    fn size(&self) -> usize {
        self.place.1
    }

    fn all_gather(&mut self, part: &[u8], timeout: Duration) -> io::Result<Vec<Vec<u8>>> {
        let (sender, parts) = mpsc::channel();
        self.caller.send(News::Gather(part.to_vec(), timeout, sender)).map_err(io::Error::other)?;
        parts.recv().map_err(io::Error::other)
    }

    fn address(&self) -> Option<IpAddr> {
        self.address
    }
}

/// Connects through `all_gather(part, seconds)`.
#[pyfunction]
pub(crate) fn connect(
    py: Python<'_>,
    options: Options,
    place: (usize, usize),
    all_gather: Py<PyAny>,
    address: Option<IpAddr>,
) -> PyResult<Comm> {
    let builder = builder(options)?;
    let work = move |caller| builder.connect(&mut CallerRendezvous { place, address, caller });
    serve(py, work, |part, timeout| {
        Python::attach(|py| all_gather.call1(py, (part, timeout.as_secs_f64()))?.extract(py))
    })
}

fn job_of((rank, size, root, key): JobParts) -> Job {
    Job::new(rank, size, root, key)
}

#[pyfunction]
pub(crate) fn job_variables(
    #[pyo3(from_py_with = unsigned)] job: JobParts,
) -> Vec<(&'static str, String)> {
    job_of(job).variables()
}

/// Joins `job`, or else the launcher's, or makes one of a single rank if there is no launcher.
#[pyfunction]
pub(crate) fn join(
    py: Python<'_>,
    options: Options,
    #[pyo3(from_py_with = unsigned)] job: Option<JobParts>,
) -> PyResult<Comm> {
    let builder = builder(options)?;
    let job = job.map_or_else(Job::from_env, |job| Ok(Some(job_of(job)))).or_raise()?;
    let work = move |caller| match job {
        Some(job) => builder.join(&job),
        None => builder.connect(&mut CallerRendezvous { place: (0, 1), address: None, caller }),
    };
    serve(py, work, |part, _| Ok(vec![part]))
}

/// Whether there is a GPU. It raises if the driver is too old or broken.
#[pyfunction]
pub(crate) fn has_gpu(py: Python<'_>) -> PyResult<bool> {
    match py.detach(warpwire::gpus) {
        Err(cause) if cause.kind() == ErrorKind::Unavailable => Ok(false),
        found => found.map(|_| true).or_raise(),
    }
}

fn builder((settings, gpu): Options) -> PyResult<Builder> {
    static LOGGING: Once = Once::new();
    let mut logging = Ok(());
    LOGGING.call_once(|| logging = warpwire_cli::start_logging());
    logging.map_err(|cause| InvalidError::new_err(cause.to_string()))?;

    let builder = gpu.into_iter().fold(Communicator::builder(), Builder::gpu);
    Ok(settings.iter().fold(builder, |builder, (name, value)| match name.as_str() {
        "timeout argument" => {
            warpwire_runtime::lifecycle::builder::timeout_argument(builder, value)
        }
        _ => builder.set(name, value),
    }))
}

/// After Ctrl-C the thread goes on to its deadline, or leaves the job as soon as it has joined.
fn serve(
    py: Python<'_>,
    work: impl FnOnce(Sender<News>) -> warpwire::Result<Communicator> + Send + 'static,
    gather: impl Fn(Vec<u8>, Duration) -> PyResult<Vec<Vec<u8>>> + Send,
) -> PyResult<Comm> {
    py.detach(move || {
        let (sender, news) = mpsc::channel();
        std::thread::Builder::new().name("warpwire-connect".into()).spawn(move || {
            if let Err(mpsc::SendError(News::Done(Ok(comm)))) =
                sender.send(News::Done(work(sender.clone())))
            {
                comm.abort("it was interrupted");
            }
        })?;
        loop {
            match receive(&news)? {
                News::Gather(part, timeout, reply) => drop(reply.send(gather(part, timeout)?)),
                News::Done(comm) => return comm.map(Comm::from).or_raise(),
            }
        }
    })
}
