//! Errors as the package's exceptions.

use pyo3::exceptions::PyOverflowError;
use pyo3::import_exception;
use pyo3::prelude::*;
use warpwire::{ErrorCode, ErrorKind};

import_exception!(warpwire._errors, Error);
import_exception!(warpwire._errors, InvalidError);
import_exception!(warpwire._errors, MismatchError);
import_exception!(warpwire._errors, DeadlineError);
import_exception!(warpwire._errors, PeerFailedError);
import_exception!(warpwire._errors, AbortedError);
import_exception!(warpwire._errors, KernelError);
import_exception!(warpwire._errors, UnavailableError);
import_exception!(warpwire._errors, SystemCallError);

pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for warpwire::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| {
            let raise: fn(String) -> PyErr = match error.kind() {
                ErrorKind::Invalid => InvalidError::new_err,
                ErrorKind::Mismatch => MismatchError::new_err,
                ErrorKind::Timeout => DeadlineError::new_err,
                ErrorKind::PeerFailed => PeerFailedError::new_err,
                ErrorKind::Aborted => AbortedError::new_err,
                ErrorKind::Kernel => KernelError::new_err,
                ErrorKind::Unavailable => UnavailableError::new_err,
                ErrorKind::System => SystemCallError::new_err,
                _ => Error::new_err,
            };
            let raised = raise(error.to_string());
            let (name, number) = match error.code() {
                Some(ErrorCode::Os(errno)) => ("errno", i64::from(errno)),
                Some(ErrorCode::Cuda(result)) => ("cuda_error", i64::from(result)),
                _ => return raised,
            };
            Python::attach(|py| raised.value(py).setattr(name, number)).err().unwrap_or(raised)
        })
    }
}

/// Converts an argument that holds unsigned numbers. One that does not fit is an `InvalidError`, as any other
/// that is out of range.
pub(crate) fn unsigned<'a, 'py, T: FromPyObject<'a, 'py>>(
    argument: &'a Bound<'py, PyAny>,
) -> PyResult<T> {
    argument.extract::<T>().map_err(Into::into).map_err(|cause: PyErr| {
        match cause.is_instance_of::<PyOverflowError>(argument.py()) {
            true => InvalidError::new_err("a rank, an index or a count is negative, or too large"),
            false => cause,
        }
    })
}
