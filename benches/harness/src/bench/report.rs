//! What `bench` prints.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::setup::Setup;

#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) setup: Setup,
    pub(super) iters: usize,
    pub(super) rows: Vec<Row>,
}

/// One figure.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Row {
    pub(super) name: String,
    pub(super) parameters: BTreeMap<String, usize>,
    pub(super) value: f64,
    pub(super) unit: String,
}

impl Row {
    pub(super) fn new(name: &str, parameters: &[(&str, usize)], value: f64, unit: &str) -> Self {
        let parameters = parameters.iter().map(|&(key, value)| (key.to_owned(), value)).collect();
        Self { name: name.to_owned(), parameters, value, unit: unit.to_owned() }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, parameters, value, unit } = self;
        let pairs = parameters.iter().map(|(key, value)| format!("{key}={value}"));
        writeln!(f, "{name:<17} {:<40} {value:>10.2} {unit}", Vec::from_iter(pairs).join(" "))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.setup)?;
        self.rows.iter().try_for_each(|row| row.fmt(f))?;
        let iters = self.iters;
        writeln!(f, "\nEach is a median of up to {iters} samples, with the contents checked.")?;
        writeln!(f, "Puts go from rank 0 to the last rank.")?;
        if self.rows.iter().any(|row| row.name.starts_with("ring")) {
            writeln!(f, "The ring's rows use a transport that sends nothing.")?;
        }
        Ok(())
    }
}
