//! One rank's part in `--mode prefill`.

pub(super) mod rank;

use std::fmt;

use anyhow::Result;
use serde::Serialize;
use warpwire::{Bf16, Communicator};

use self::rank::{Form, Rank};
use super::job::Pace;
use super::report::{Check, Load, Report, Timing, Traffic};
use super::workload::Workload;
use super::{Args, memory};
use crate::console::bytes;
use crate::ranks::{gather, name_of};
use crate::setup::Setup;

/// One for each [`Form`].
const ROUNDS: usize = 2;

/// What only prefill reports. The report's other times are of rows in ordinary buffers.
#[derive(Serialize)]
pub(super) struct Extras {
    sms: usize,
    /// The exchange's own window on a rank.
    staging_bytes: usize,
    /// The part of `crossed_bytes` that went between hosts. It is the least possible.
    network_bytes: usize,
    route_us: f64,
    window_dispatch: Timing,
    window_dispatch_combine: Timing,
}

/// Gives the report and, on rank 0 if there is an `--output`, all of `y`.
pub(super) fn run(
    comm: &Communicator,
    setup: Setup,
    args: &Args,
    workload: &Workload,
) -> Result<(Report, Vec<Bf16>)> {
    let sizes = workload.sizes;
    // Each rank holds a copy of its tokens and rows for the checks, and on the emulator several.
    let rows = sizes.tokens as f64 * sizes.topk.min(sizes.ranks) as f64 / sizes.ranks as f64;
    let copies = if setup.emulated() { 5.0 } else { 2.0 } * setup.ranks_per_device as f64;
    let row = 2.0 * sizes.hidden as f64 + 12.0 * sizes.topk as f64;
    memory::check_host((4.0 * sizes.tokens as f64 + copies * rows) * row)?;

    let mut rank = Rank::new(comm, args.dtype, args.sms, workload, ROUNDS)?;
    let pace = Pace::new(&setup, args.flags.iters, sizes, 1);
    let (accuracy, moved) = rank.checked_round(Form::Buffer, workload.round(0))?;
    let load = Load::new(comm.all_gather(&rank.expert_rows()?)?.concat());
    let y = if args.output.is_some() { rank.job.gather_y(&rank.y)? } else { Vec::new() };
    let route = rank.time_route(pace)?;
    let [dispatch, combine, both] = rank.time_and_check(Form::Buffer, pace, workload.round(0))?;

    let accuracy = accuracy.and(rank.checked_round(Form::Window, workload.round(1))?.0);
    let [in_window, _, both_in_window] =
        rank.time_and_check(Form::Window, pace, workload.round(1))?;

    let each_way = moved.rows * sizes.hidden * size_of::<Bf16>();
    let report = Report {
        setup,
        mode: name_of(&args.mode),
        dtype: name_of(&args.dtype),
        sizes,
        check: Check {
            rounds: ROUNDS,
            tolerance: args.dtype.tolerance(),
            accuracy: gather(comm, &accuracy)?
                .into_iter()
                .fold(Default::default(), |a, b| b.and(a)),
        },
        iters: pace.iters,
        calls_per_graph: pace.calls,
        sets: 1,
        dispatch: Timing::new(dispatch, each_way),
        combine: Timing::new(combine, each_way),
        dispatch_combine: Timing::new(both, 2 * each_way),
        traffic: Traffic {
            expert_bytes: each_way,
            crossed_bytes: moved.crossed_bytes,
            least_crossed_bytes: moved.least_crossed_bytes,
        },
        in_phases: None,
        load,
        prefill: Some(Extras {
            sms: rank.prefill.sms(),
            staging_bytes: rank.staging_bytes,
            network_bytes: moved.network_bytes,
            route_us: route * 1e6,
            window_dispatch: Timing::new(in_window, each_way),
            window_dispatch_combine: Timing::new(both_in_window, 2 * each_way),
        }),
    };
    Ok((report, y))
}

impl fmt::Display for Extras {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sms, route_us, window_dispatch, window_dispatch_combine, .. } = self;
        writeln!(f, "\nWith the rows kept in a window, instead of ordinary buffers:")?;
        for (name, Timing { us, gb_per_s }) in
            [("dispatch", window_dispatch), ("dispatch + combine", window_dispatch_combine)]
        {
            writeln!(f, "{name:<18} {us:>12.1} µs {gb_per_s:>10.2} GB/s")?;
        }
        writeln!(
            f,
            "\nAll follow a routing that took {route_us:.1} µs. A rank uses {sms} SM(s) and {} of \
             staging. Between hosts went {}.",
            bytes(self.staging_bytes as f64),
            bytes(self.network_bytes as f64)
        )
    }
}
