//! Why a call or a work request failed, in words. Hardware gives only a number.

use std::io::Write;

/// An error's flushes and retries could otherwise fill the memory.
const MOST_LOGGED: usize = 1024;

pub(super) struct Refusal {
    pub(super) errno: i32,
    pub(super) why: String,
}

pub(super) type Result<T = ()> = std::result::Result<T, Refusal>;

/// `refusal!(EINVAL, "format", ..)`.
macro_rules! refusal {
    ($errno:ident, $($why:tt)*) => {
        $crate::refusal::Refusal { errno: libc::$errno, why: format!($($why)*) }
    };
}

/// Returns a refusal unless the condition holds. It is `EINVAL` unless another comes first.
macro_rules! require {
    ($errno:ident: $condition:expr, $($why:tt)*) => {
        if !$condition {
            return Err($crate::refusal::refusal!($errno, $($why)*));
        }
    };
    ($condition:expr, $($why:tt)*) => { require!(EINVAL: $condition, $($why)*) };
}
pub(super) use {refusal, require};

impl From<std::io::Error> for Refusal {
    fn from(cause: std::io::Error) -> Self {
        Self { errno: cause.raw_os_error().unwrap_or(libc::EIO), why: cause.to_string() }
    }
}

impl Refusal {
    /// Sets `errno`, and returns it.
    pub(super) fn report(self) -> i32 {
        warpwire_rdma::PROVIDERS_REASON.set(Some(self.why));
        // SAFETY: this is the thread's own `errno`.
        unsafe { *libc::__errno_location() = self.errno };
        self.errno
    }
}

pub(super) struct Log {
    pub(super) nic: String,
    pub(super) to_stderr: bool,
    pub(super) errors: Vec<String>,
}

impl Log {
    pub(super) fn error(&mut self, why: String) {
        if self.errors.len() == MOST_LOGGED {
            return;
        }
        tracing::info!(nic = self.nic, "{why}");
        if self.to_stderr {
            let _ = writeln!(std::io::stderr(), "{}: {why}", self.nic);
        }
        self.errors.push(why);
    }
}
