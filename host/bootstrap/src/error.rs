//! The one error type.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is wrong, or past a limit. Nothing was done.
    Invalid,
    /// The ranks made different collective calls, or gave different arguments.
    Mismatch,
    /// A kernel's wait or a collective call passed its deadline.
    Timeout,
    /// Another rank failed first. Its own error is the cause.
    PeerFailed,
    /// This rank aborted.
    Aborted,
    /// A kernel panicked, diverged, used a bad index or raised a fault.
    Kernel,
    /// This machine or this build lacks what was asked for.
    Unavailable,
    /// The operating system or the CUDA driver refused.
    System,
}

/// An error, with a message that names its cause.
#[derive(Clone, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The result of a host call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Makes an error. Users cannot.
pub fn new_error(kind: ErrorKind, message: impl Into<String>) -> Error {
    Error { kind, message: message.into() }
}

impl Error {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Shows the message as it is, since this is what `main` and `unwrap` print.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

/// `error!(Kind, "format", args)`
#[macro_export]
macro_rules! error {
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
    /// The message is "cannot `what`: cause", and names the limit if the cause is one.
    fn cannot(self, what: impl Display) -> Result<T>;
}

impl<T, E: Display> OrCannot<T> for Result<T, E> {
    fn cannot(self, what: impl Display) -> Result<T> {
        self.map_err(|cause| refused(format!("cannot {what}: {cause}")))
    }
}

fn refused(message: String) -> Error {
    match crate::limits::behind(&message) {
        Some(limit) => error!(System, "{message}; {limit}"),
        None => new_error(ErrorKind::System, message),
    }
}

/// "rank 3", or "ranks 0, 2 and 5", cut short if there are many.
pub fn name_ranks(ranks: &[usize]) -> String {
    name_some_ranks(&ranks[..ranks.len().min(8)], ranks.len())
}

/// The same, when only the `first` few of `count` are known.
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
