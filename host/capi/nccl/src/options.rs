//! What a communicator takes from its `ncclConfig_t` and from the environment.

use std::ffi::c_int;
use std::time::Duration;

use warpwire::{Builder, Result, Route, SettingSource, Settings};
use warpwire_bootstrap::ensure;
use warpwire_capi_common::pointers::{below, text};
use warpwire_runtime::settings::timeout_of;

use crate::environment;
use crate::types::{Config, UNDEFINED, Versioned};

/// NCCL waits for a late rank for ever, and its callers have deadlines of their own. This is our longest.
const A_YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub(crate) blocking: bool,
    pub(crate) sms: Option<usize>,
    /// The copy engines are to move what they can.
    pub(crate) no_ctas: bool,
    net: Option<Route>,
    traffic_class: Option<usize>,
    /// The contexts of the one-sided calls, and the signals of each.
    pub(crate) contexts: usize,
    pub(crate) signals: usize,
    /// How long a late rank is waited for.
    pub(crate) patience: Duration,
}

impl Options {
    /// A communicator that has a `parent` and no config takes the parent's options.
    pub(crate) unsafe fn read(config: *const Config, parent: Option<Self>) -> Result<Self> {
        environment::start()?;
        let config = match (Config::read(config)?, parent) {
            (None, Some(parent)) => return Ok(parent),
            (config, _) => config.unwrap_or_else(Config::unset),
        };
        // Before its version, a field may be padding.
        let since = |version, value: c_int| {
            (config.header.version >= version && value != UNDEFINED).then_some(value)
        };
        let count = |name, value: Option<c_int>, end| {
            value.map(|value| below(name, value, end)).transpose()
        };
        let blocking = environment::number("NCCL_COMM_BLOCKING")?.or(count(
            "blocking",
            since(0, config.blocking),
            2,
        )?);
        let limits = [
            environment::number("NCCL_MAX_CTAS")?.or(count(
                "maxCTAs",
                since(0, config.max_ctas),
                usize::MAX,
            )?),
            environment::number("NCCL_MAX_NCHANNELS")?,
        ];
        let sms = limits.into_iter().flatten().min();
        ensure!(sms != Some(0), "maxCTAs, NCCL_MAX_CTAS and NCCL_MAX_NCHANNELS must be at least 1");
        let net = (!config.net_name.is_null())
            .then(|| environment::route("netName", text("netName", config.net_name)?));
        let settings = Settings::from_env();
        let has_deadline = settings.get("WARPWIRE_TIMEOUT_MS")?.source != SettingSource::Default;
        Ok(Self {
            blocking: blocking != Some(0),
            sms,
            no_ctas: environment::wants_no_ctas(since(22700, config.cta_policy))?,
            net: net.transpose()?,
            traffic_class: count(
                "trafficClass",
                since(22600, config.traffic_class).filter(|class| *class >= 0),
                256,
            )?,
            contexts: count("numRmaCtx", since(22900, config.rma_contexts), 4097)?.unwrap_or(1),
            signals: count("numRmaSig", since(23100, config.rma_signals), 4097)?.unwrap_or(8),
            patience: if has_deadline { timeout_of(&settings)? } else { A_YEAR },
        })
    }

    /// Returns a builder for a communicator of `ranks`.
    pub(crate) fn builder(&self, ranks: usize) -> Result<Builder> {
        environment::builder(ranks, self.net, self.traffic_class)
    }
}
