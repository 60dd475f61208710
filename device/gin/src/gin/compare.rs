//! Waits for a signal with NVSHMEM's comparisons.

use warpwire_abi::OpKind;

use crate::fault::{Number, outcome_of};
use crate::inspect::TraceSpan;
use crate::wait::{self, Watch};
use crate::{Coop, Gin, Result, Signal, Waitable, check};

/// How [`Gin::wait_until`] compares a signal with a value, as unsigned numbers. Like `NVSHMEM_CMP_EQ` and the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compare {
    /// The signal is equal to the value.
    Eq,
    /// It is not.
    Ne,
    /// It is greater.
    Gt,
    /// It is greater or equal.
    Ge,
    /// It is less.
    Lt,
    /// It is less or equal.
    Le,
}

impl Compare {
    #[inline(always)]
    fn holds(self, signal: u64, value: u64) -> bool {
        match self {
            Self::Eq => signal == value,
            Self::Ne => signal != value,
            Self::Gt => signal > value,
            Self::Ge => signal >= value,
            Self::Lt => signal < value,
            Self::Le => signal <= value,
        }
    }

    #[inline(always)]
    fn waiting(self) -> &'static str {
        match self {
            Self::Eq => "waiting for a signal to be {}; it is {}",
            Self::Ne => "waiting for a signal to be other than {}; it is {}",
            Self::Gt => "waiting for a signal to be over {}; it is {}",
            Self::Ge => "waiting for a signal to be at least {}; it is {}",
            Self::Lt => "waiting for a signal to be under {}; it is {}",
            Self::Le => "waiting for a signal to be at most {}; it is {}",
        }
    }
}

impl Gin {
    /// Waits until a signal on this rank compares with `value` as `compare` says, and returns the signal's value then. The
    /// whole group then sees the puts that this covers. Like NVSHMEM's `nvshmem_signal_wait_until`.
    ///
    /// The wait polls, so it misses a value that the signal has only briefly. For a count, [`wait`](Self::wait) is quicker,
    /// and allows for wrapping around.
    ///
    /// # Errors
    /// The same as for [`wait`](Self::wait).
    #[inline(always)]
    #[track_caller]
    pub fn wait_until(
        self,
        coop: impl Coop,
        signal: Signal,
        compare: Compare,
        value: u64,
    ) -> Result<u64> {
        check::wait(coop, signal.words(), value);
        coop.sync();
        let (trace, mut seen) = (TraceSpan::begin(self, OpKind::WaitSignal, signal.waiting().1), 0);
        let outcome = wait::leader_until(self.comm, coop, Watch::ANY_PEER, || {
            seen = signal.words().acquire(self.comm);
            compare.holds(seen, value)
        });
        if let Err(why) = outcome {
            why.raise(compare.waiting(), [value.encode(), seen.encode()]);
        }
        let seen =
            coop.broadcast(if coop.is_leader() { check::read(signal.words(), seen) } else { 0 });
        trace.end(coop, outcome_of(coop.all(!self.comm.faulted())).map(|()| seen))
    }
}
