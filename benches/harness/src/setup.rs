//! What a command ran on. It heads every report, because a figure means nothing without it.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use warpwire::Communicator;

use crate::ranks::gather;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum RanksAs {
    Threads,
    Processes,
}

/// It is the same on all ranks.
#[derive(Serialize, Deserialize)]
pub(crate) struct Setup {
    device: String,
    /// The models in use: none on the emulator.
    gpus: BTreeSet<String>,
    routes: BTreeSet<String>,
    ranks: usize,
    pub(crate) ranks_as: RanksAs,
    hosts: usize,
    /// The most ranks on one GPU, or on one machine's CPUs.
    pub(crate) ranks_per_device: usize,
    pub(crate) mps: bool,
    chaos: bool,
}

#[derive(Serialize, Deserialize)]
struct Rank {
    gpu: Option<String>,
    routes: BTreeSet<String>,
    on_device: usize,
    mps: bool,
}

impl Setup {
    /// Collective.
    pub(crate) fn survey(comm: &Communicator, ranks_as: RanksAs, hosts: usize) -> Result<Self> {
        let routes = (0..comm.size()).filter_map(|peer| comm.route(peer));
        let mine = Rank {
            gpu: comm.gpu().map(|gpu| gpu.name.clone()),
            routes: routes.map(|route| route.to_string()).collect(),
            on_device: comm.ranks_on_device(),
            mps: comm.gpu().is_some_and(|gpu| gpu.mps),
        };
        let all = gather(comm, &mine)?;
        Ok(Self {
            device: comm.device().to_string(),
            gpus: all.iter().filter_map(|rank| rank.gpu.clone()).collect(),
            routes: all.iter().flat_map(|rank| rank.routes.clone()).collect(),
            ranks: comm.size(),
            ranks_as,
            hosts,
            ranks_per_device: all.iter().map(|rank| rank.on_device).fold(1, usize::max),
            mps: all.iter().all(|rank| rank.mps),
            chaos: comm.settings().get("WARPWIRE_CHAOS")?.value.is_some(),
        })
    }

    /// Adds the routes of another communicator of the same ranks.
    pub(crate) fn include(&mut self, other: Self) {
        self.routes.extend(other.routes);
    }

    /// The models of GPU, or "the emulator".
    pub(crate) fn model(&self) -> String {
        if self.emulated() { "the emulator".to_owned() } else { list(&self.gpus) }
    }

    pub(crate) fn ranks_per_process(&self) -> usize {
        if self.ranks_as == RanksAs::Threads { self.ranks } else { 1 }
    }

    pub(crate) fn uses(&self, route: &str) -> bool {
        self.routes.contains(route)
    }

    pub(crate) fn emulated(&self) -> bool {
        self.gpus.is_empty()
    }

    /// Whether a wait takes microseconds, so that thousands of them make a short measurement.
    pub(crate) fn is_fast(&self) -> bool {
        !self.emulated() && !self.takes_turns() && !self.chaos && !self.has_software_nic()
    }

    pub(crate) fn has_software_nic(&self) -> bool {
        self.routes.iter().any(|route| route.ends_with("-soft"))
    }

    fn takes_turns(&self) -> bool {
        self.ranks_as == RanksAs::Processes && self.ranks_per_device > 1 && !self.mps
    }
}

fn list(names: &BTreeSet<String>) -> String {
    Vec::from_iter(names.iter().cloned()).join(", ")
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, ranks, hosts, ranks_per_device: sharing, .. } = self;
        writeln!(f, "device    {device} ({})", self.model())?;
        writeln!(f, "routes    {}", list(&self.routes))?;
        match self.ranks_as {
            RanksAs::Threads => write!(f, "ranks     {ranks}, as threads of one process")?,
            RanksAs::Processes => write!(f, "ranks     {ranks}, as processes")?,
        }
        if *hosts > 1 {
            write!(f, ", treated as {hosts} hosts (on one machine, the network is loopback)")?;
        }
        if self.has_software_nic() {
            write!(f, "; the NIC is a software model")?;
        }
        if self.chaos {
            write!(f, "; chaos mode delays everything")?;
        }
        if self.emulated() {
            return writeln!(f, "; the times are a CPU's");
        }
        match sharing {
            1 => write!(f, "; each has its own GPU")?,
            _ => write!(f, "; {sharing} share one GPU, so their bytes cross no link")?,
        }
        let mps = if self.mps { "with" } else { "without" };
        let turns = if self.takes_turns() { ", so they take turns" } else { "" };
        writeln!(f, "; {mps} MPS{turns}")
    }
}
