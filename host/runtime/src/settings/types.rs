//! Types of settings.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use warpwire_bootstrap::{Error, Result, ensure, error};

const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
const TIMEOUT_RULE: &str = "a deadline is above zero and at most a year";

/// A `T`, or `None` for the word `auto`.
pub(crate) struct OrAuto<T>(pub(crate) Option<T>);

impl<T: FromStr> FromStr for OrAuto<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        (text != "auto").then(|| text.parse()).transpose().map(Self)
    }
}

/// A time to wait. It can have a fraction.
pub(crate) struct Milliseconds(pub(crate) Duration);

impl FromStr for Milliseconds {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let count: f64 = text.parse().map_err(|_| "that is no number of milliseconds")?;
        let time = Duration::from_nanos((count * 1e6).round() as u64);
        is_timeout(time).then_some(Self(time)).ok_or(TIMEOUT_RULE)
    }
}

impl Display for Milliseconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.as_nanos() as f64 / 1e6)
    }
}

fn is_timeout(time: Duration) -> bool {
    !time.is_zero() && time <= LONGEST_TIMEOUT
}

pub(crate) fn checked_timeout(name: &str, timeout: Duration) -> Result<Duration> {
    ensure!(is_timeout(timeout), "{name} is {timeout:?}; {TIMEOUT_RULE}");
    Ok(timeout)
}

/// Where kernels run. NCCL and NVSHMEM have no equivalent, since they always need a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DeviceKind {
    /// An NVIDIA GPU.
    Cuda,
    /// The emulator, which runs kernels on the CPU.
    Cpu,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "cuda",
            Self::Cpu => "cpu",
        })
    }
}

impl FromStr for DeviceKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "cuda" => Ok(Self::Cuda),
            "cpu" => Ok(Self::Cpu),
            _ => Err(error!(Invalid, "a device is `cuda` or `cpu`")),
        }
    }
}

/// Says how a collective moves its data. By default, a cost model chooses the fastest for each call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// Sends small calls with no barrier before or after the data. Among direct peers every word has a flag, as in
    /// NCCL's LL protocol. Across a network one rank of each host sends one message to each other host, or in rounds
    /// to a few.
    LowLatency,
    /// Pipelines the data through staging. Every rank sends straight to those that need its data.
    OneHop,
    /// Gives each rank one part of an `all_reduce`, `reduce` or `broadcast`, and has it pass its result on, so no
    /// rank sends more than it must. Other collectives take one hop.
    TwoHops,
    /// Reduces and spreads within each host, so that no more crosses between hosts than must. It serves `all_reduce`,
    /// `reduce_scatter`, `all_gather`, `broadcast` and `reduce` on several hosts.
    Hierarchical,
    /// Has the GPU's copy engines move an `all_gather` or `all_to_all` among direct peers, so that no SM is held
    /// meanwhile. Like `NCCL_CTA_POLICY_ZERO`.
    CopyEngines,
    /// Has the NVLink switch sum and spread the data of windows that have a multicast address, like NCCL's NVLS. It is taken
    /// only if asked for, since the switch adds in an order of its own.
    Multimem,
}

const ALGORITHMS: [(Algorithm, &str); 6] = [
    (Algorithm::LowLatency, "low_latency"),
    (Algorithm::OneHop, "one_hop"),
    (Algorithm::TwoHops, "two_hops"),
    (Algorithm::Hierarchical, "hierarchical"),
    (Algorithm::CopyEngines, "copy_engines"),
    (Algorithm::Multimem, "multimem"),
];

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(ALGORITHMS[*self as usize].1)
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = ALGORITHMS.iter().find(|(_, name)| *name == text);
        let names = || ALGORITHMS.map(|(_, name)| name).join(", ");
        found
            .map(|(algorithm, _)| *algorithm)
            .ok_or_else(|| error!(Invalid, "the algorithms are {}", names()))
    }
}

/// The value of `WARPWIRE_ON_FAULT`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OnFault {
    Exit,
    Continue,
}

impl FromStr for OnFault {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "exit" => Ok(Self::Exit),
            "continue" => Ok(Self::Continue),
            _ => Err("it can be exit or continue"),
        }
    }
}

/// The value of a setting that is only on or off.
#[derive(Clone, Copy)]
pub(crate) struct On;

impl FromStr for On {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_on = ["1", "on", "yes", "true"].iter().any(|word| word.eq_ignore_ascii_case(text));
        is_on.then_some(Self).ok_or("it can be 1 or 0")
    }
}

/// The value of `WARPWIRE_MOE_DECODE`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Exchange {
    Flat,
    Hierarchical,
}

impl FromStr for Exchange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "flat" => Ok(Self::Flat),
            "hierarchical" => Ok(Self::Hierarchical),
            _ => Err("it can be auto, flat or hierarchical"),
        }
    }
}

/// Who rings the NIC's doorbell, which is a store to its user access region (UAR).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DoorbellMode {
    /// The kernel.
    Gpu,
    /// A thread of the host, when the kernel tells it to.
    Cpu,
}

impl FromStr for DoorbellMode {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "gpu" => Ok(Self::Gpu),
            "cpu" => Ok(Self::Cpu),
            _ => Err("doorbells are rung by the `gpu` or the `cpu`"),
        }
    }
}

/// The value of `WARPWIRE_CONNECT`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Connecting {
    AtStart,
    OnUse,
}

impl FromStr for Connecting {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "at-start" => Ok(Self::AtStart),
            "on-use" => Ok(Self::OnUse),
            _ => Err("it can be auto, at-start or on-use"),
        }
    }
}

/// The value of `WARPWIRE_PORTS`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PortCount {
    One,
    Two,
}

impl FromStr for PortCount {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "1" => Ok(Self::One),
            "2" => Ok(Self::Two),
            _ => Err("it can be auto, 1 or 2"),
        }
    }
}

/// The value of `WARPWIRE_NVLINK`: the most that a direct team may span.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NvlinkReach {
    /// The setting has no word for this. It is what remains if peer access fails.
    Gpu,
    Host,
    Clique,
    Domain,
}

impl FromStr for NvlinkReach {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "host" => Ok(Self::Host),
            "clique" => Ok(Self::Clique),
            "domain" => Ok(Self::Domain),
            _ => Err("it can be host, clique or domain"),
        }
    }
}

/// The numbers of an NVLink domain and of a clique in it.
pub(crate) struct CliqueName(pub(crate) u32, pub(crate) u32);

impl FromStr for CliqueName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text
            .split_once(':')
            .and_then(|(domain, clique)| domain.parse().ok().zip(clique.parse().ok()));
        numbers.map(|(domain, clique)| Self(domain, clique)).ok_or("it is two numbers, as in 1:0")
    }
}

/// The most that ranks of one host may do in each other's memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PeerAccess {
    Auto,
    NoAtomics,
    None,
}

impl FromStr for PeerAccess {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "no-atomics" => Ok(Self::NoAtomics),
            "none" => Ok(Self::None),
            _ => Err("it can be auto, no-atomics or none"),
        }
    }
}

/// The word `off`.
pub(crate) struct Off;

impl FromStr for Off {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        (text == "off").then_some(Self).ok_or("it can be auto or off")
    }
}

/// What passes through pinned memory, beyond what has to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Staging {
    /// On the emulator, what would on a GPU.
    AsOnGpu,
    Always,
}

impl FromStr for Staging {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "gpu" => Ok(Self::AsOnGpu),
            "always" => Ok(Self::Always),
            _ => Err("it can be auto, gpu or always"),
        }
    }
}

/// An architecture that PTX is made for: 80 for `sm_80`.
pub(crate) struct Arch(pub(crate) u32);

impl FromStr for Arch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "sm_80" => Ok(Self(80)),
            "sm_90" => Ok(Self(90)),
            _ => Err("it can be sm_80, sm_90 or both"),
        }
    }
}
