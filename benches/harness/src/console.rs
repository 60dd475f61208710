//! Reports go to stdout, and all else to stderr. Each message is one write, so that the lines of
//! ranks do not mix, and a closed pipe is never a panic.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Prints a command's result, as text or as one JSON document.
pub fn report(report: &(impl Serialize + Display), json: bool) -> Result<()> {
    print(&if json { serde_json::to_string_pretty(report)? + "\n" } else { report.to_string() })
}

/// Says what went wrong.
pub fn complain(cause: impl Display) {
    print_aside(&format!("warpwire: {cause}\n"));
}

/// Prints the help, the version or a mistake in the arguments.
pub fn usage(usage: &clap::Error) -> Result<u8> {
    let text = usage.to_string();
    if !usage.use_stderr() {
        return print(&text).map(|()| 0);
    }
    match text.strip_prefix("error: ") {
        Some(cause) => complain(cause.trim_end()),
        None => print_aside(&text),
    }
    Ok(2)
}

/// Logs warnings, or what `WARPWIRE_LOG` asks for: a level, or a list of `target=level`.
pub fn start_logging() -> Result<()> {
    let wanted = warpwire::Settings::from_env().get("WARPWIRE_LOG")?.value.unwrap_or_default();
    let filter: Targets =
        wanted.parse().map_err(|cause| anyhow!("WARPWIRE_LOG is `{wanted}`: {cause}"))?;
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    tracing_subscriber::registry().with(filter).with(lines).try_init().context("cannot log")
}

/// A size for people to read.
pub fn bytes(count: f64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match (count.max(1.0).log2() as usize / 10).min(UNITS.len() - 1) {
        0 => format!("{count:.0} B"),
        power => format!("{:.1} {}", count / 1024_f64.powi(power as i32), UNITS[power]),
    }
}

/// Writes to stdout.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
    written.context("cannot write to stdout")
}

pub(crate) fn print_aside(text: &str) {
    // If stderr is gone, there is nobody left to tell.
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Formats an error with its causes. A `warpwire::Error` already has its own in its message.
pub fn describe(error: &anyhow::Error) -> String {
    let ours = error.chain().position(<dyn std::error::Error>::is::<warpwire::Error>);
    let causes = error.chain().take(ours.map_or(usize::MAX, |at| at + 1));
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}
