//! What the soak prints.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::Totals;
use super::growth::Holdings;
use crate::console::bytes;
use crate::setup::Setup;

#[derive(Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) setup: Setup,
    pub(super) seed: u64,
    pub(super) runs: Vec<Run>,
    /// The routes that the machine lacks, and why.
    pub(super) absent: BTreeMap<String, String>,
}

/// The soak of one route.
#[derive(Serialize)]
pub(super) struct Run {
    pub(super) route: String,
    pub(super) hosts: usize,
    pub(super) seconds: f64,
    pub(super) steps: usize,
    pub(super) warm_up_steps: usize,
    /// Of all ranks together.
    #[serde(flatten)]
    pub(super) totals: Totals,
    /// By the process of rank 0.
    pub(super) after_warm_up: Holdings,
    pub(super) at_end: Holdings,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}seed      {}\n", self.setup, self.seed)?;
        writeln!(f, "route      hosts  seconds     steps  operations       moved     checked")?;
        for Run { route, hosts, seconds, steps, totals, .. } in &self.runs {
            let [moved, checked] =
                [totals.moved_bytes, totals.checked_bytes].map(|n| bytes(n as f64));
            let operations = totals.operations;
            writeln!(
                f,
                "{route:<10} {hosts:>5} {seconds:>8.1} {steps:>9} {operations:>11} {moved:>11} {checked:>11}"
            )?;
        }
        let heads = ["resident MiB", "GPU MiB", "descriptors", "threads", "mappings", "shared"];
        writeln!(f, "\nHeld after the warm-up, and at the end:")?;
        writeln!(f, "route     {}", heads.map(|head| format!("{head:>14}")).concat())?;
        for Run { route, after_warm_up, at_end, .. } in &self.runs {
            let [before, after] = [after_warm_up, at_end].map(|all| {
                let [resident, gpu] = [all.resident_bytes >> 20, all.gpu_bytes >> 20];
                [resident, gpu, all.descriptors, all.threads, all.mappings, all.shared_mappings]
            });
            let cells =
                before.iter().zip(after).map(|(before, after)| format!("{before}, {after}"));
            writeln!(
                f,
                "{route:<10}{}",
                String::from_iter(cells.map(|cell| format!("{cell:>14}")))
            )?;
        }
        writeln!(f, "\nEvery byte was right, and nothing grew past its allowance.")?;
        writeln!(f, "Between hosts that are one machine, the network is loopback.")?;
        for (route, why) in &self.absent {
            writeln!(f, "Not tried: {route}, because {}", why.lines().next().unwrap_or_default())?;
        }
        Ok(())
    }
}
