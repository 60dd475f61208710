//! All that is known of one rank of one communicator, at one moment.

use std::collections::{BTreeMap, VecDeque};
use std::time::{SystemTime, UNIX_EPOCH};

use warpwire_abi::{Act, Event, Tally};

use crate::settings::DeviceKind;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cell {
    pub(super) act: Act,
    pub(super) context: u32,
    pub(super) peer: Option<u32>,
}

pub(super) type Tallies = BTreeMap<Cell, Tally>;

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
    /// By peer.
    pub(super) routes: Vec<String>,
    /// Over all devcomms, closed ones too.
    pub(super) tallies: Tallies,
    /// By context: the slots in flight, and the most that one devcomm ever had.
    pub(super) queues: BTreeMap<u32, (u32, u32)>,
    pub(super) windows: BTreeMap<String, usize>,
    pub(super) failures: Vec<Failure>,
    /// The latest, with their devcomms. Their times count from 1970.
    pub(super) events: VecDeque<(u64, Event)>,
    pub(super) events_lost: u64,
}

#[derive(Clone)]
pub(super) struct Failure {
    pub(super) peer: usize,
    pub(super) reason: String,
    pub(super) at_ns: u64,
}

pub(super) fn add(sums: &mut Tallies, more: &Tallies) {
    for (cell, Tally { count, amount, failures }) in more {
        let sum = sums.entry(*cell).or_default();
        (sum.count, sum.amount) = (sum.count + count, sum.amount + amount);
        sum.failures += failures;
    }
}

pub(super) fn name(act: Act) -> &'static str {
    match act {
        Act::Put => "put",
        Act::Get => "get",
        Act::Signal => "signal",
        Act::Stall => "stall",
        Act::WaitSignal => "wait_signal",
        Act::WaitCounter => "wait_counter",
        Act::Flush => "flush",
        Act::Barrier => "barrier",
        Act::Poll => "wait_until",
    }
}

pub(super) fn wall_ns() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}
