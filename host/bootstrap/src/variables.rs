//! Environment variables: those that place a process in its job, and other programs'.

use std::fmt::Display;
use std::str::FromStr;

use crate::{Result, error};

pub(crate) const JOB_KEY: &str = "WARPWIRE_JOB_KEY";
/// How the manual words the default of a job's variables. As a value, it counts as unset.
pub const FROM_LAUNCHER: &str = "the launcher's";
/// How the manual words the default of `WARPWIRE_JOB_KEY`. As a value, it too counts as unset.
pub const FROM_KEY_FILE: &str = "the key file";

/// A variable's text, unless it counts as unset. It can be a setting or not.
pub(crate) fn variable(name: &str) -> Option<String> {
    let default = if name == JOB_KEY { FROM_KEY_FILE } else { FROM_LAUNCHER };
    foreign(name).filter(|text| !text.is_empty() && !text.trim().eq_ignore_ascii_case(default))
}

/// The variable of another program, such as a launcher or CUDA.
pub fn foreign(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// Parses such a variable. An empty one counts as unset.
pub fn parse<T: FromStr<Err: Display>>(name: &str, value: Option<String>) -> Result<Option<T>> {
    let Some(value) = value.filter(|value| !value.is_empty()) else { return Ok(None) };
    value.trim().parse().map(Some).map_err(|cause| error!(Invalid, "{name} is `{value}`: {cause}"))
}
