//! What `bench` prints.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::setup::Setup;

#[derive(Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) setup: Setup,
    pub(super) iters: usize,
    pub(super) rows: Vec<Row>,
}

/// One figure.
#[derive(Serialize)]
pub(super) struct Row {
    name: &'static str,
    parameters: BTreeMap<&'static str, usize>,
    value: f64,
    unit: &'static str,
}

impl Row {
    pub(super) fn new(
        name: &'static str,
        parameters: &[(&'static str, usize)],
        value: f64,
        unit: &'static str,
    ) -> Self {
        Self { name, parameters: parameters.iter().copied().collect(), value, unit }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.setup)?;
        for Row { name, parameters, value, unit } in &self.rows {
            let pairs = parameters.iter().map(|(key, value)| format!("{key}={value}"));
            writeln!(f, "{name:<14} {:<40} {value:>10.2} {unit}", Vec::from_iter(pairs).join(" "))?;
        }
        writeln!(
            f,
            "\nEach is a median of {} launches, with the contents checked. Puts go from rank 0 to \
             the last rank.",
            self.iters
        )
    }
}
