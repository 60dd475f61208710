//! All that is known of one rank of one communicator, at one moment.

use std::collections::{BTreeMap, VecDeque};
use std::time::{SystemTime, UNIX_EPOCH};

use warpwire_abi::{Event, OpCounters, OpKind};

use crate::settings::DeviceKind;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cell {
    pub(super) kind_of_op: OpKind,
    pub(super) context: u32,
    pub(super) peer: Option<u32>,
}

pub(super) type CountersByOp = BTreeMap<Cell, OpCounters>;

#[derive(Clone)]
pub(super) struct Snapshot {
    /// Names the communicator, on all its ranks.
    pub(super) comm: String,
    pub(super) rank: usize,
    pub(super) size: usize,
    /// What `{rank}` stands for.
    pub(super) number: usize,
    pub(super) device: DeviceKind,
    pub(super) open: bool,
    pub(super) taken_ns: u64,
    /// The name of the route to each peer.
    pub(super) routes: Vec<String>,
    /// The totals over all devcomms, including closed ones.
    pub(super) all_op_counters: CountersByOp,
    /// By context: the slots in flight, and the most that one devcomm ever had.
    pub(super) queues: BTreeMap<u32, (u32, u32)>,
    pub(super) windows: BTreeMap<String, usize>,
    pub(super) failures: Vec<Failure>,
    /// The latest trace events, each with its devcomm's number. Their times count from 1970.
    pub(super) events: VecDeque<(u64, Event)>,
    pub(super) events_lost: u64,
}

#[derive(Clone)]
pub(super) struct Failure {
    pub(super) peer: usize,
    pub(super) reason: String,
    pub(super) at_ns: u64,
}

pub(super) fn add(sums: &mut CountersByOp, more: &CountersByOp) {
    for (cell, OpCounters { count, amount, failures }) in more {
        let sum = sums.entry(*cell).or_default();
        (sum.count, sum.amount) = (sum.count + count, sum.amount + amount);
        sum.failures += failures;
    }
}

pub(super) fn name(kind_of_op: OpKind) -> &'static str {
    match kind_of_op {
        OpKind::Put => "put",
        OpKind::Get => "get",
        OpKind::Signal => "signal",
        OpKind::Collective => "collective",
        OpKind::Send => "send",
        OpKind::Recv => "recv",
        OpKind::Stall => "stall",
        OpKind::WaitSignal => "wait_signal",
        OpKind::WaitCounter => "wait_counter",
        OpKind::Flush => "flush",
        OpKind::Barrier => "barrier",
        OpKind::Poll => "wait_until",
    }
}

pub(super) fn wall_ns() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}
