//! Waiting without the GIL, and without missing Ctrl-C.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use pyo3::prelude::*;
use warpwire::Communicator;

use crate::error::{Error, OrRaise};

/// How often a wait looks for signals.
pub(crate) const POLL: Duration = Duration::from_millis(50);

/// Runs Python's signal handlers, from a thread that is detached.
pub(crate) fn check_signals() -> PyResult<()> {
    Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()))
}

/// Runs Python's signal handlers as [`check_signals`] does, and keeps their exception for [`OrSignal`].
pub(crate) fn is_interrupted() -> bool {
    let check = |py: Python<'_>| py.check_signals().map_err(|raised| raised.restore(py)).is_err();
    Python::try_attach(check).unwrap_or(false)
}

pub(crate) trait OrSignal {
    /// Replaces the error of a call that [`is_interrupted`] has ended with the signal handler's.
    fn or_signal(self, py: Python<'_>) -> Self;
}

impl<T> OrSignal for PyResult<T> {
    fn or_signal(self, py: Python<'_>) -> Self {
        self.map_err(|error| PyErr::take(py).unwrap_or(error))
    }
}

/// Runs the check that the package may have set for this thread, which is detached.
fn check_watch() -> PyResult<()> {
    let poll = |py: Python<'_>| py.import("warpwire._watch")?.call_method0("poll").map(drop);
    Python::try_attach(poll).unwrap_or(Ok(()))
}

/// The next message, unless a signal's handler or that check raises first. The thread is detached.
pub(crate) fn receive<T>(messages: &Receiver<T>) -> PyResult<T> {
    loop {
        match messages.recv_timeout(POLL) {
            Ok(message) => return Ok(message),
            Err(RecvTimeoutError::Timeout) => check_signals().and_then(|()| check_watch())?,
            Err(RecvTimeoutError::Disconnected) => return Err(Error::new_err("a call panicked")),
        }
    }
}

/// Makes a collective call. It cannot be taken back, so Ctrl-C aborts the communicator.
pub(crate) fn collective<T: Send>(
    py: Python<'_>,
    comm: &Communicator,
    call: impl FnOnce() -> warpwire::Result<T> + Send,
) -> PyResult<T> {
    py.detach(|| {
        std::thread::scope(|scope| {
            let (sender, outcome) = mpsc::channel();
            std::thread::Builder::new().spawn_scoped(scope, move || drop(sender.send(call())))?;
            receive(&outcome).inspect_err(|_| comm.abort("it was interrupted"))?.or_raise()
        })
    })
}

/// A value that is dropped without the GIL, since a rank that leaves lets its last puts go first. A
/// forked child never drops it: the sockets are its parent's.
pub(crate) struct Owned<T: Send> {
    value: ManuallyDrop<T>,
    process: u32,
}

impl<T: Send> From<T> for Owned<T> {
    fn from(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), process: std::process::id() }
    }
}

impl<T: Send> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Send> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            // SAFETY: the value is not used again.
            let value = unsafe { ManuallyDrop::take(&mut self.value) };
            Python::try_attach(|py| py.detach(|| drop(value)));
        }
    }
}
