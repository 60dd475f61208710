//! The one error type.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// Says what kind of thing went wrong, like `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is wrong, or past a limit, and nothing was done. It is like `ncclInvalidArgument`.
    Invalid,
    /// The ranks made different collective calls, or gave different arguments. The nearest in NCCL is
    /// `ncclInvalidUsage`.
    Mismatch,
    /// A kernel's wait or a collective call passed its deadline. It is like `ncclTimeout`.
    Timeout,
    /// Another rank failed first, and its own error is the cause. It is like `ncclRemoteError`.
    PeerFailed,
    /// This rank aborted.
    Aborted,
    /// A kernel panicked, diverged, used a bad index or raised a fault, or the race checker has found something.
    Kernel,
    /// This machine or this build lacks what was asked for.
    Unavailable,
    /// The operating system, the NIC or the CUDA driver refused, like `ncclSystemError` or
    /// `ncclUnhandledCudaError`.
    System,
}

/// The number with which the system, the driver or the NIC refused a call. NCCL returns no such number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorCode {
    /// An `errno`, from the operating system or from libibverbs.
    Os(i32),
    /// A `CUresult`, from the CUDA driver.
    Cuda(u32),
    /// The syndrome of a failed completion that a kernel read from its NIC, with the vendor's in the high byte.
    Nic(u16),
}

/// The error of any host call. It holds what NCCL gives as an `ncclResult_t` and through `ncclGetLastError`.
///
/// Its message is complete: it names the call and the cause, and often the remedy. To act on an error, match
/// on its [`kind`](Self::kind) and its [`code`](Self::code). [`source`](std::error::Error::source) gives the
/// error that caused it, such as an [`io::Error`], or that of the rank that failed first.
#[derive(Clone, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    code: Option<ErrorCode>,
    #[serde(skip)]
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

/// The result of a host call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can be kept as the source of an [`Error`].
type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Makes an error. This is a free function so that users, who see only `Error`, cannot make one.
pub fn new_error(kind: ErrorKind, message: impl Into<String>) -> Error {
    Error { kind, message: message.into(), code: None, source: None }
}

/// Gives `error` a code.
pub fn with_code(error: Error, code: ErrorCode) -> Error {
    Error { code: Some(code), ..error }
}

/// Gives `error` its source, and the first code in that source's chain.
pub fn with_source(error: Error, source: impl Into<Cause>) -> Error {
    let source = Arc::<dyn std::error::Error + Send + Sync>::from(source.into());
    Error { code: code_of(&*source), source: Some(source), ..error }
}

/// Gives `error` another message, and keeps its kind, its code and its source.
pub fn reword(error: Error, message: impl FnOnce(&str) -> String) -> Error {
    Error { message: message(&error.message), ..error }
}

fn code_of(cause: &(dyn std::error::Error + 'static)) -> Option<ErrorCode> {
    let errno = cause.downcast_ref().and_then(io::Error::raw_os_error);
    let errno = errno.or(cause.downcast_ref().copied().map(Errno::raw_os_error));
    let own = errno.map(ErrorCode::Os).or(cause.downcast_ref().and_then(Error::code));
    own.or_else(|| code_of(cause.source()?))
}

impl Error {
    /// Says what kind of thing went wrong, much as an `ncclResult_t` does.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Gives the `errno`, `CUresult` or NIC syndrome behind the error, if there is one. When a collective call
    /// fails because of another rank, it is that rank's code.
    pub fn code(&self) -> Option<ErrorCode> {
        self.code
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

// An error never changes.
impl std::panic::UnwindSafe for Error {}
impl std::panic::RefUnwindSafe for Error {}

impl Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

/// Shows the message as it is, since this is what `main` and `unwrap` print.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

/// Makes an [`Error`]: `error!(Kind, "format", args)`, or `error!(Kind, source: cause, "format",
/// args)`.
#[macro_export]
macro_rules! error {
    ($kind:ident, source: $source:expr, $($message:tt)*) => {
        $crate::with_source($crate::new_error($crate::ErrorKind::$kind, format!($($message)*)), $source)
    };
    ($kind:ident, $($message:tt)*) => {
        $crate::new_error($crate::ErrorKind::$kind, format!($($message)*))
    };
}

/// Returns an [`ErrorKind::Invalid`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::error!(Invalid, $($message)*).into());
        }
    };
}

/// Turns a system call's error into ours.
pub trait OrCannot<T> {
    /// Makes a `System` error with the message "cannot `what`: cause". If the process has hit a resource limit, the
    /// message names it.
    fn cannot(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<Cause>> OrCannot<T> for Result<T, E> {
    fn cannot(self, what: impl Display) -> Result<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            let limit = match code_of(&*cause) {
                Some(ErrorCode::Os(errno)) => crate::rlimits::behind(errno),
                _ => None,
            };
            let limit = limit.map(|limit| format!("; {limit}")).unwrap_or_default();
            error!(System, source: cause, "cannot {what}: {cause}{limit}")
        })
    }
}

/// "rank 3", or "ranks 0, 2 and 5", cut short if there are many.
pub fn name_ranks(ranks: &[usize]) -> String {
    name_some_ranks(&ranks[..ranks.len().min(8)], ranks.len())
}

/// Names ranks as [`name_ranks`] does, when only the `first` few of `count` are known.
pub fn name_some_ranks(first: &[usize], count: usize) -> String {
    let list = |ranks: &[usize]| ranks.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    match first {
        [] => "no rank".to_owned(),
        _ if count > first.len() => {
            format!("ranks {} and {} more", list(first), count - first.len())
        }
        [only] => format!("rank {only}"),
        [most @ .., last] => format!("ranks {} and {last}", list(most)),
    }
}
