//! Settings from the environment. An empty variable counts as unset.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use crate::Result;
use crate::error::{ensure, error};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

pub(crate) fn read<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>> {
    parse(name, text(name))
}

pub(crate) fn text(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

pub(crate) fn parse<T: FromStr<Err: Display>>(
    name: &str,
    value: Option<String>,
) -> Result<Option<T>> {
    let Some(value) = value.filter(|value| !value.is_empty()) else { return Ok(None) };
    value.trim().parse().map(Some).map_err(|cause| error!(Invalid, "{name} is `{value}`: {cause}"))
}

pub(crate) fn timeout() -> Result<Duration> {
    let name = "WARPWIRE_TIMEOUT_MS";
    checked_timeout(name, read(name)?.map_or(DEFAULT_TIMEOUT, Duration::from_millis))
}

pub(crate) fn checked_timeout(name: &str, timeout: Duration) -> Result<Duration> {
    ensure!(
        !timeout.is_zero() && timeout <= LONGEST_TIMEOUT,
        "{name} is {timeout:?}; a deadline is above zero and at most a year"
    );
    Ok(timeout)
}
