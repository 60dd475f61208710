//! Prometheus' text format.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Arc;

use warpwire_abi::{OpCounters, OpKind};

use super::snapshot::{self, Cell, Snapshot};

type Labels = Vec<(&'static str, String)>;
type Samples = Vec<(Labels, f64)>;
type Sampler = fn(&Snapshot) -> Samples;

/// The name after `warpwire_`, the help, and one rank's samples. Those that end in `_total` are counters.
const FAMILIES: &[(&str, &str, Sampler)] = &[
    ("operations_total", "Puts, gets and signals that kernels have made.", |rank| {
        counted(
            rank,
            |kind_of_op| kind_of_op <= OpKind::Signal,
            |op_counters| op_counters.count as f64,
        )
    }),
    ("transferred_bytes_total", "Bytes of puts and gets.", |rank| {
        counted(
            rank,
            |kind_of_op| kind_of_op < OpKind::Signal,
            |op_counters| op_counters.amount as f64,
        )
    }),
    ("calls_total", "Collectives, sends and receives that have ended.", |rank| {
        counted(rank, OpKind::is_call, |op_counters| op_counters.count as f64)
    }),
    ("call_bytes_total", "Bytes of those calls.", |rank| {
        counted(rank, OpKind::is_call, |op_counters| op_counters.amount as f64)
    }),
    ("stalls_total", "Times that an operation found its queue full.", |rank| {
        counted(
            rank,
            |kind_of_op| kind_of_op == OpKind::Stall,
            |op_counters| op_counters.count as f64,
        )
    }),
    ("stall_seconds_total", "Time that groups have waited for room in a queue.", |rank| {
        counted(
            rank,
            |kind_of_op| kind_of_op == OpKind::Stall,
            |op_counters| op_counters.amount as f64 / 1e9,
        )
    }),
    ("waits_total", "Waits of kernels that have ended.", |rank| {
        counted(
            rank,
            |kind_of_op| kind_of_op > OpKind::Stall,
            |op_counters| op_counters.count as f64,
        )
    }),
    ("wait_seconds_total", "Time that groups have spent in those waits.", |rank| {
        counted(
            rank,
            |kind_of_op| kind_of_op > OpKind::Stall,
            |op_counters| op_counters.amount as f64 / 1e9,
        )
    }),
    ("errors_total", "Operations and waits that failed.", |rank| {
        counted(rank, |_| true, |op_counters| op_counters.failures as f64)
    }),
    ("queue_depth", "Descriptors that the proxy has taken and not completed.", |rank| {
        rank.queues.iter().map(|(context, queue)| one("context", context, queue.0.into())).collect()
    }),
    ("queue_depth_peak", "The greatest queue depth so far.", |rank| {
        rank.queues.iter().map(|(context, queue)| one("context", context, queue.1.into())).collect()
    }),
    ("window_bytes", "This rank's part of each window.", |rank| {
        rank.windows.iter().map(|(name, bytes)| one("window", name, *bytes as f64)).collect()
    }),
    ("failure_info", "A rank that has faulted, aborted or died, and why.", |rank| {
        let labels = |why: &snapshot::Failure| {
            vec![("peer", why.peer.to_string()), ("reason", why.reason.clone())]
        };
        rank.failures.iter().map(|why| (labels(why), 1.0)).collect()
    }),
    ("communicator_open", "1 until this rank has dropped the communicator.", |rank| {
        let labels = vec![("size", rank.size.to_string()), ("device", rank.device.to_string())];
        vec![(labels, u8::from(rank.open).into())]
    }),
    ("snapshot_timestamp_seconds", "When these figures were read.", |rank| {
        vec![(Vec::new(), (rank.taken_ns / 1_000_000) as f64 / 1e3)]
    }),
];

fn one(label: &'static str, text: impl Display, value: f64) -> (Labels, f64) {
    (vec![(label, text.to_string())], value)
}

fn counted(rank: &Snapshot, wanted: fn(OpKind) -> bool, value: fn(&OpCounters) -> f64) -> Samples {
    let labels = |&Cell { kind_of_op, context, peer }: &Cell| {
        let route = peer.and_then(|peer| rank.routes.get(peer as usize));
        vec![
            ("context", context.to_string()),
            ("peer", peer.map_or("any".into(), |peer| peer.to_string())),
            ("route", route.map_or("any".into(), String::clone)),
            ("kind", snapshot::name(kind_of_op).into()),
        ]
    };
    let cells = rank.all_op_counters.iter().filter(|(cell, _)| wanted(cell.kind_of_op));
    cells.map(|(cell, op_counters)| (labels(cell), value(op_counters))).collect()
}

pub(super) fn write(out: &mut dyn Write, ranks: &[Arc<Snapshot>]) -> io::Result<()> {
    for (name, help, samples) in FAMILIES {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        writeln!(out, "# HELP warpwire_{name} {help}\n# TYPE warpwire_{name} {kind}")?;
        for rank in ranks {
            for (labels, value) in samples(rank) {
                write!(out, "warpwire_{name}{{comm=\"{}\",rank=\"{}\"", rank.comm, rank.rank)?;
                for (label, text) in labels {
                    let text = text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
                    write!(out, ",{label}=\"{text}\"")?;
                }
                writeln!(out, "}} {value}")?;
            }
        }
    }
    Ok(())
}
