//! What `moe` prints. A job that fails its check has no report.

use std::fmt;

use serde::Serialize;

use super::check::Accuracy;
use super::tokens::Sizes;
use crate::console::bytes;
use crate::setup::Setup;

#[derive(Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) setup: Setup,
    pub(super) mode: String,
    pub(super) dtype: String,
    #[serde(flatten)]
    pub(super) sizes: Sizes,
    pub(super) check: Check,
    pub(super) iters: usize,
    pub(super) calls_per_graph: usize,
    pub(super) sets: usize,
    pub(super) dispatch: Timing,
    pub(super) combine: Timing,
    pub(super) dispatch_combine: Timing,
    /// The time of a dispatch and a combine, with each send and each receive a kernel of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) in_phases: Option<Timing>,
    #[serde(flatten)]
    pub(super) traffic: Traffic,
    pub(super) load: Load,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) prefill: Option<super::prefill::Extras>,
}

#[derive(Serialize)]
pub(super) struct Check {
    pub(super) rounds: usize,
    pub(super) tolerance: f64,
    #[serde(flatten)]
    pub(super) accuracy: Accuracy,
}

#[derive(Serialize)]
pub(super) struct Timing {
    pub(super) us: f64,
    pub(super) gb_per_s: f64,
}

/// The bytes of one round, on all ranks together.
#[derive(Serialize)]
pub(super) struct Traffic {
    /// The rows that the experts give.
    pub(super) expert_bytes: usize,
    /// What dispatch and combine send from one rank to another.
    pub(super) crossed_bytes: usize,
    /// The rows and scales that they must send.
    pub(super) least_crossed_bytes: usize,
}

/// The rows that the experts received in the first round.
#[derive(Serialize)]
pub(super) struct Load {
    min: i32,
    mean: f64,
    max: i32,
    pub(super) per_expert: Vec<i32>,
}

impl Timing {
    pub(super) fn new(seconds: f64, bytes: usize) -> Self {
        Self { us: seconds * 1e6, gb_per_s: bytes as f64 / seconds / 1e9 }
    }
}

impl Load {
    pub(super) fn new(per_expert: Vec<i32>) -> Self {
        let counts = || per_expert.iter().copied();
        Self {
            min: counts().min().unwrap_or(0),
            mean: counts().map(f64::from).sum::<f64>() / per_expert.len() as f64,
            max: counts().max().unwrap_or(0),
            per_expert,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { setup, mode, dtype, check, iters, calls_per_graph, sets, traffic, .. } = self;
        let Sizes { experts, tokens, hidden, topk, .. } = self.sizes;
        let Accuracy { worst_row_error, cancelling_rows } = check.accuracy;
        let Load { min, mean, max, .. } = self.load;

        write!(f, "{setup}")?;
        writeln!(
            f,
            "job       {mode} in {dtype}: {tokens} tokens in all, hidden {hidden}, top-{topk} of \
             {experts} experts"
        )?;
        writeln!(f, "load      rows for an expert: min {min}, mean {mean:.1}, max {max}")?;
        writeln!(
            f,
            "check     passed {} rounds: dispatched rows exact, worst combined row off by {:.2}% \
             (limit {:.0}%)",
            check.rounds,
            100.0 * worst_row_error,
            100.0 * check.tolerance
        )?;
        if cancelling_rows > 0 {
            writeln!(
                f,
                "          {cancelling_rows} rows whose terms cancel were held to rounding instead"
            )?;
        }
        writeln!(f)?;
        for (name, Timing { us, gb_per_s }) in [
            ("dispatch", &self.dispatch),
            ("combine", &self.combine),
            ("dispatch + combine", &self.dispatch_combine),
        ]
        .into_iter()
        .chain(self.in_phases.iter().map(|timing| ("  in four kernels", timing)))
        {
            writeln!(f, "{name:<18} {us:>12.1} µs {gb_per_s:>10.2} GB/s")?;
        }
        self.prefill.iter().try_for_each(|extras| write!(f, "{extras}"))?;
        writeln!(
            f,
            "\nTimes are the slowest rank's median of {iters} replay(s) of a graph of \
             {calls_per_graph} call(s), over {sets} set(s) of buffers.\n\
             GB/s counts the experts' rows on all ranks, which are {} in BF16.\n\
             Dispatch and combine crossed ranks with {}; the rows that must cross are {}.",
            bytes(traffic.expert_bytes as f64),
            bytes(traffic.crossed_bytes as f64),
            bytes(traffic.least_crossed_bytes as f64)
        )
    }
}
