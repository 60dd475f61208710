//! Another library's figures for the same work, from its harness in `benches/peers`.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Row;

/// What a harness prints.
#[derive(Serialize, Deserialize)]
pub(super) struct Baseline {
    pub(super) peer: String,
    pub(super) rows: Vec<Row>,
}

pub(super) fn run(folder: &Path, harness: &[&str]) -> Result<Baseline> {
    let script = folder.join("run");
    let what = format!("{} {}", script.display(), harness.join(" "));
    let output = Command::new(&script).args(harness).stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {what}"))?;
    ensure!(output.status.success(), "{what} failed ({})", output.status);
    serde_json::from_slice(&output.stdout).with_context(|| format!("{what} printed no report"))
}
