//! What a NIC can be told to do badly.

use std::str::FromStr;
use std::time::Duration;

use super::address::{Fabric, MOST_PORTS};
use super::work::Syndrome;

/// Something that befalls one work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It is not executed, and ends with this syndrome.
    Syndrome(u8),
    /// It is executed, and ends with "retries exhausted". This waits for one that leaves the NIC.
    LostAck,
    /// The same, but this waits for a fetch-add.
    LostAddAck,
    /// The port goes down for so long.
    Outage(Duration),
    /// The same, but nothing fails until its queue pair's retries have run out.
    Blackout(Duration),
}

/// How a NIC behaves. It is parsed from the comma-separated words that `docs/softnic.md` lists.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(super) log: bool,
    pub(super) late_reads: bool,
    pub(super) reorder: bool,
    pub(super) adaptive_routing: bool,
    /// It has out-of-order queue pairs, and whether a switch drops their packets.
    pub(super) out_of_order: bool,
    pub(super) drops_out_of_order: bool,
    /// A queue pair cannot be connected while its port is down.
    pub(super) resolves_routes: bool,
    pub(super) no_dmabuf: bool,
    pub(super) no_peermem: bool,
    pub(super) no_dedicated_uar: bool,
    pub(super) real_time_clock: bool,
    /// How many devices each fabric has, if not one.
    pub(super) ports: Option<usize>,
    /// A device reaches only the devices of its own number.
    pub(super) rails: bool,
    /// The largest packet that reaches another NIC.
    pub(super) path_mtu: Option<u32>,
    /// On InfiniBand, the port is a full member only of its second partition.
    pub(super) tenant: bool,
    /// One request in so many is lost, or loses its acknowledgement.
    pub(super) flaky: Option<u32>,
    pub(super) seed: u64,
    /// Each after so many work requests.
    pub(super) faults: Vec<(u64, Fault)>,
}

impl Options {
    pub(super) fn from_env() -> Result<Self, String> {
        const NAME: &str = "WARPWIRE_SOFTNIC";
        let text = std::env::var_os(NAME).unwrap_or_default();
        text.to_string_lossy().parse().map_err(|cause| format!("{NAME}: {cause}"))
    }

    /// The table of partitions. Its entries have the top bit set for a full member.
    pub(super) fn partitions(&self, fabric: Fabric) -> &'static [u16] {
        if self.tenant && fabric == Fabric::InfiniBand { &[0x7fff, 0x8001] } else { &[0xffff] }
    }

    fn add(&mut self, word: &str) -> Option<()> {
        let time = |ms: &str| Some(Duration::from_millis(ms.parse::<u32>().ok()?.into()));
        if let Some((fault, after)) = word.split_once('@') {
            let fault = match fault.split_once('=') {
                None if fault == "lose-ack" => Fault::LostAck,
                None if fault == "lose-add-ack" => Fault::LostAddAck,
                Some(("outage", ms)) => Fault::Outage(time(ms)?),
                Some(("blackout", ms)) => Fault::Blackout(time(ms)?),
                Some(("fail", code)) => {
                    let code = u8::from_str_radix(code.strip_prefix("0x")?, 16).ok();
                    Fault::Syndrome(code.filter(|code| Syndrome(*code) != Syndrome::NONE)?)
                }
                _ => return None,
            };
            self.faults.push((after.parse().ok()?, fault));
            return Some(());
        }
        match word.split_once('=').ok_or(word) {
            Ok(("flaky", one_in)) => self.flaky = Some(one_in.parse().ok().filter(|n| *n > 0)?),
            Ok(("seed", seed)) => self.seed = seed.parse().ok()?,
            Ok(("ports", count)) => {
                self.ports =
                    Some(count.parse().ok().filter(|count| (1..=MOST_PORTS).contains(count))?);
            }
            Ok(("path-mtu", bytes)) => self.path_mtu = Some(bytes.parse().ok()?),
            Err("rails") => self.rails = true,
            Err("tenant") => self.tenant = true,
            Err("log") => self.log = true,
            Err("late-reads") => self.late_reads = true,
            Err("reorder") => self.reorder = true,
            Err("adaptive-routing") => self.adaptive_routing = true,
            Err("out-of-order") => self.out_of_order = true,
            Err("drop-out-of-order") => self.drops_out_of_order = true,
            Err("resolve-routes") => self.resolves_routes = true,
            Err("no-dmabuf") => self.no_dmabuf = true,
            Err("no-peermem") => self.no_peermem = true,
            Err("no-dedicated-uar") => self.no_dedicated_uar = true,
            Err("real-time-clock") => self.real_time_clock = true,
            _ => return None,
        }
        Some(())
    }
}

impl FromStr for Options {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut options = Self::default();
        for word in text.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            options.add(word).ok_or_else(|| {
                format!(
                    "`{word}` is none of log, late-reads, reorder, adaptive-routing, out-of-order, \
                     drop-out-of-order, resolve-routes, no-dmabuf, \
                     no-peermem, no-dedicated-uar, real-time-clock, tenant, ports=N, rails, \
                     path-mtu=N, flaky=N, seed=N, fail=0xHH@N, lose-ack@N, lose-add-ack@N, \
                     outage=MS@N and blackout=MS@N"
                )
            })?;
        }
        Ok(options)
    }
}
