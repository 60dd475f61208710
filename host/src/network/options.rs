//! The settings of the proxy route.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use warpwire_proxy::transport::tcp::InterfaceFilter;

use crate::communicator::Collective;
use crate::error::{ensure, error};
use crate::{DeviceKind, Result, settings};

/// What the builder was told. The environment fills in the rest.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub(crate) chaos: Option<u64>,
    pub(crate) threads: Option<usize>,
    pub(crate) interfaces: Option<String>,
    pub(crate) staged: bool,
    pub(crate) discard: Option<Arc<[AtomicU64; 2]>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) chaos: Option<u64>,
    pub(crate) discard: Option<Arc<[AtomicU64; 2]>>,
    /// The CPU does not touch windows.
    pub(crate) staged: bool,
    pub(super) threads: usize,
    /// Connections to each peer, for each thread.
    pub(super) lanes: usize,
    pub(super) interfaces: InterfaceFilter,
    /// For each devcomm.
    pub(super) staging_bytes: usize,
}

fn bounded(
    name: &str,
    given: Option<usize>,
    default: usize,
    range: std::ops::RangeInclusive<usize>,
) -> Result<usize> {
    let value =
        given.map_or_else(|| settings::read(name), |given| Ok(Some(given)))?.unwrap_or(default);
    ensure!(
        range.contains(&value),
        "{name} is {value}; it can be {} to {}",
        range.start(),
        range.end()
    );
    Ok(value)
}

impl Options {
    pub(crate) fn plan(&self, device: DeviceKind) -> Result<Plan> {
        let interfaces = self
            .interfaces
            .clone()
            .map_or_else(|| settings::read("WARPWIRE_INTERFACES"), |given| Ok(Some(given)))?;
        let interfaces: String = interfaces.unwrap_or_default();
        // Emulated ranks share their cores with the kernels.
        let lanes = if device == DeviceKind::Cuda { 5 } else { 3 };
        Ok(Plan {
            chaos: self
                .chaos
                .map_or_else(|| settings::read("WARPWIRE_CHAOS"), |seed| Ok(Some(seed)))?,
            discard: self.discard.clone(),
            staged: self.discard.is_none() && (self.staged || device == DeviceKind::Cuda),
            threads: bounded("WARPWIRE_PROXY_THREADS", self.threads, 1, 1..=64)?,
            lanes: bounded("WARPWIRE_TCP_SOCKETS", None, lanes, 1..=17)?,
            interfaces: interfaces.parse().map_err(|cause| {
                error!(Invalid, "WARPWIRE_INTERFACES is `{interfaces}`: {cause}")
            })?,
            staging_bytes: bounded("WARPWIRE_STAGING_BYTES", None, 8 << 20, 8 << 10..=1 << 30)?,
        })
    }
}

impl Plan {
    /// Whether direct peers, and the rank itself, are reached through the proxy too.
    pub(crate) fn for_all(&self) -> bool {
        self.chaos.is_some() || self.discard.is_some()
    }

    pub(crate) fn compare(&self, call: &mut Collective<'_>) {
        call.expect("use of chaos mode", self.chaos.is_some())
            .expect("use of a transport", self.discard.is_none());
        call.expect("number of proxy threads", self.threads)
            .expect("number of TCP sockets", self.lanes);
    }
}
