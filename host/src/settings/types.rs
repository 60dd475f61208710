//! Types of settings that the standard library lacks.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

use crate::Result;
use crate::error::ensure;

const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
const TIMEOUT_RULE: &str = "a deadline is above zero and at most a year";

/// A `T`, or `None` for the word `auto`.
pub(crate) struct OrAuto<T>(pub(crate) Option<T>);

impl<T: FromStr> FromStr for OrAuto<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        (text != "auto").then(|| text.parse()).transpose().map(Self)
    }
}

/// A time to wait. It can have a fraction.
pub(crate) struct Milliseconds(pub(crate) Duration);

impl FromStr for Milliseconds {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let count: f64 = text.parse().map_err(|_| "that is no number of milliseconds")?;
        let time = Duration::from_nanos((count * 1e6).round() as u64);
        is_timeout(time).then_some(Self(time)).ok_or(TIMEOUT_RULE)
    }
}

impl Display for Milliseconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.as_nanos() as f64 / 1e6)
    }
}

fn is_timeout(time: Duration) -> bool {
    !time.is_zero() && time <= LONGEST_TIMEOUT
}

pub(crate) fn checked_timeout(name: &str, timeout: Duration) -> Result<Duration> {
    ensure!(is_timeout(timeout), "{name} is {timeout:?}; {TIMEOUT_RULE}");
    Ok(timeout)
}
