//! The clock of every deadline on the host. It stands still while the process is suspended, so a job
//! that is stopped as a whole goes on afterwards.
//!
//! No system clock does that. This one follows the monotonic clock, but never runs more than
//! [`LONGEST_GAP`] past its last [`tick`]. While nobody ticks it, it runs free.

use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The most that one suspension counts for.
pub const LONGEST_GAP: Duration = Duration::from_nanos(warpwire_abi::LONGEST_GAP_NS);

static CLOCK: Clock = Clock::new();

struct Clock {
    /// How far it is behind the monotonic clock.
    skipped: AtomicU64,
    /// Where it stops until the next tick. Storing this releases `skipped`.
    ceiling: AtomicU64,
}

impl Clock {
    const fn new() -> Self {
        Self { skipped: AtomicU64::new(0), ceiling: AtomicU64::new(u64::MAX) }
    }

    fn read(&self, monotonic: impl FnOnce() -> u64) -> u64 {
        let ceiling = self.ceiling.load(Ordering::Acquire);
        let skipped = self.skipped.load(Ordering::Relaxed);
        ceiling.min(monotonic() - skipped)
    }

    /// Lets it run on from where it is, for at most `allowance`.
    fn wind(&self, monotonic: u64, allowance: u64) -> u64 {
        let now = self.read(|| monotonic);
        self.skipped.store(monotonic - now, Ordering::Relaxed);
        self.ceiling.store(now.saturating_add(allowance), Ordering::Release);
        now
    }
}

fn monotonic_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// Shows that the process is running. One thread at a time calls this or [`stop_ticking`].
pub fn tick() -> Instant {
    Instant(Duration::from_nanos(CLOCK.wind(monotonic_ns(), warpwire_abi::LONGEST_GAP_NS)))
}

/// Lets the clock run free until the next tick. It is safe to call in a child that was just forked.
pub fn stop_ticking() {
    CLOCK.wind(monotonic_ns(), u64::MAX);
}

/// Like [`std::time::Instant`], on this clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(Duration);

impl Instant {
    /// The present.
    pub fn now() -> Self {
        Self(Duration::from_nanos(CLOCK.read(monotonic_ns)))
    }

    /// The time since an arbitrary moment in the past.
    pub fn since_origin(self) -> Duration {
        self.0
    }

    /// How long the process has run since then.
    pub fn elapsed(&self) -> Duration {
        Self::now() - *self
    }

    /// How long the process has to run until then, or zero.
    pub fn remaining(&self) -> Duration {
        *self - Self::now()
    }

    /// The time from `earlier` to this, or zero.
    pub fn saturating_duration_since(&self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }

    /// A later instant, if there is one so late.
    pub fn checked_add(&self, span: Duration) -> Option<Self> {
        self.0.checked_add(span).map(Self)
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span))
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.saturating_duration_since(earlier)
    }
}

/// Puts a wait of the system's on this clock. `wait` blocks for at most the time that it is given, and
/// says whether what it awaits has happened. It is called until it has, or `patience` has run out.
pub fn within(patience: Duration, mut wait: impl FnMut(Duration) -> bool) -> bool {
    let deadline = Instant::now() + patience;
    while !wait(deadline.remaining()) {
        if deadline.remaining().is_zero() {
            return false;
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_between_ticks_counts_only_for_the_allowance() {
        let clock = Clock::new();
        assert_eq!(clock.wind(1000, 20), 1000);
        assert_eq!([1010, 1020, 5000].map(|at| clock.read(|| at)), [1010, 1020, 1020]);
        assert_eq!(clock.wind(5000, 20), 1020);
        assert_eq!(clock.read(|| 5007), 1027);
        assert_eq!(clock.wind(5010, u64::MAX), 1030);
        assert_eq!(clock.read(|| 9010), 5030);
    }
}
