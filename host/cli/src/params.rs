//! `warpwire params`: the settings, their values, and where those came from.

use std::fmt;

use anyhow::Result;
use serde::Serialize;
use warpwire::{Setting, Settings};
use warpwire_harness::console;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Show only these, with their help
    names: Vec<String>,
    /// Show every setting's type, default and help too
    #[arg(long, short)]
    long: bool,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    settings: Vec<Row>,
    warnings: Vec<String>,
    #[serde(skip)]
    long: bool,
}

#[derive(Serialize)]
struct Row {
    name: &'static str,
    value: Option<String>,
    source: String,
    #[serde(rename = "type")]
    kind: String,
    default: &'static str,
    help: &'static str,
    shared: bool,
    error: Option<String>,
}

pub(crate) fn main(args: &Args) -> Result<()> {
    let settings = Settings::from_env();
    let shown: Vec<Setting> = match &args.names[..] {
        [] => settings.iter().collect(),
        names => names.iter().map(|name| settings.get(name)).collect::<Result<_, _>>()?,
    };
    let bad = shown.iter().find_map(|setting| setting.error.clone());
    let report = Report {
        settings: shown.into_iter().map(Row::from).collect(),
        warnings: settings.warnings(),
        long: args.long || !args.names.is_empty(),
    };
    console::report(&report, args.json)?;
    report.warnings.iter().for_each(console::complain);
    bad.map_or(Ok(()), |error| Err(error.into()))
}

impl From<Setting> for Row {
    fn from(setting: Setting) -> Self {
        let Setting { name, value, source, kind, default, help, shared, error, .. } = setting;
        let (source, error) = (source.to_string(), error.map(|error| error.to_string()));
        Self { name, value, source, kind, default, help, shared, error }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.settings.iter().map(|row| row.name.len()).max().unwrap_or(0);
        for Row { name, value, source, kind, default, help, shared, error } in &self.settings {
            let value = value.as_ref().map_or(format!("({default})"), |value| {
                value.chars().map(|c| if c.is_control() { '\u{fffd}' } else { c }).collect()
            });
            let bad = if error.is_some() { "  BAD" } else { "" };
            writeln!(f, "{name:<width$}  {source:<11}  {value}{bad}")?;
            if self.long {
                let shared = if *shared { "; the same on all ranks" } else { "" };
                writeln!(f, "    {help}\n    Type: {kind}; default: {default}{shared}")?;
            }
        }
        Ok(())
    }
}
