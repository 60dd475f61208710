//! A C program has no way to subscribe to the log, so the library writes it.

use std::fs::File;

use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::prelude::*;
use warpwire::{Result, Settings};
use warpwire_bootstrap::error;

/// Starts to log what `WARPWIRE_LOG` says, or else `level`, to `file` or else to stderr. Only the first call counts.
pub fn start(level: Option<&str>, file: Option<File>) -> Result<()> {
    let setting = Settings::from_env().get("WARPWIRE_LOG")?;
    let is_given = setting.source != warpwire::SettingSource::Default;
    let wanted = level.filter(|_| !is_given).or(setting.value.as_deref()).unwrap_or_default();
    let filter: Targets =
        wanted.parse().map_err(|cause| error!(Invalid, "WARPWIRE_LOG is `{wanted}`: {cause}"))?;
    let writer = file.map_or_else(|| BoxMakeWriter::new(std::io::stderr), BoxMakeWriter::new);
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).log_internal_errors(false);
    let _ = tracing_subscriber::registry().with(filter).with(lines).try_init();
    Ok(())
}
