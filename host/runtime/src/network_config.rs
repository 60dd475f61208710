//! The settings of the network route.

use std::net::IpAddr;

use warpwire_bootstrap::{OrCannot, Result, error};
use warpwire_proxy::transport::plugin::{self, Plugin};
use warpwire_proxy::transport::tcp::{self, InterfaceFilter};
use warpwire_simt::Routes;

use crate::collective::CollectiveCall;
use crate::route::Route;
use crate::settings::{self, Connecting, DeviceKind, PeerAccess, Settings, Staging};

/// What the builder was told, beside the settings.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub(crate) plugin: Option<Plugin>,
}

#[derive(Clone, Debug)]
pub(crate) struct NetworkConfig {
    /// The route that was named, if any.
    pub(crate) net: Option<Route>,
    pub(crate) plugin: Option<Plugin>,
    pub(crate) chaos: Option<u64>,
    /// Whether the proxy leaves it to kernels to make what it cannot: additions, and unless a NIC does, copies.
    pub(crate) staged: bool,
    /// Whether to stage even where the NIC could reach the windows directly.
    pub(crate) always_staged: bool,
    /// Whether the verbs route may take out-of-order queue pairs.
    pub(crate) may_reorder: bool,
    pub(crate) threads: usize,
    /// Connections to each peer, for each thread.
    pub(crate) substreams: usize,
    substreams_are_set: bool,
    pub(crate) interfaces: InterfaceFilter,
    /// The size of each devcomm's staging buffers.
    pub(crate) staging_bytes: usize,
    pub(crate) peer_access: PeerAccess,
    connecting: Option<Connecting>,
}

/// The addresses at which other machines might reach this one, the best first. A host name would not do, since a pod's
/// resolves nowhere else.
pub(crate) fn own_addresses(settings: &Settings) -> Result<Vec<IpAddr>> {
    let filter = settings.read(&settings::INTERFACES)?.unwrap_or_default();
    let chosen = tcp::interfaces().and_then(|all| filter.choose(&all, false));
    Ok(chosen
        .cannot("choose this machine's address")?
        .iter()
        .map(|interface| interface.address)
        .collect())
}

impl Options {
    pub(crate) fn net_config(
        &self,
        settings: &Settings,
        device: DeviceKind,
    ) -> Result<NetworkConfig> {
        // Emulated ranks share their cores with the kernels.
        let substreams = if device == DeviceKind::Cuda { 5 } else { 3 };
        let sockets = settings.read(&settings::TCP_SOCKETS)?;
        let plugin =
            self.plugin.clone().map_or_else(|| load_plugin(settings), |one| Ok(Some(one)))?;
        let net = settings.value(&settings::NET)?.0.or(plugin.as_ref().map(|_| Route::Plugin));
        let proxied = !net.is_some_and(Route::is_gdaki);
        let staging = settings.value(&settings::STAGING)?.0;
        Ok(NetworkConfig {
            net,
            plugin,
            chaos: settings.read(&settings::CHAOS)?,
            staged: proxied && (staging.is_some() || device == DeviceKind::Cuda),
            always_staged: staging == Some(Staging::Always),
            may_reorder: settings.value(&settings::OUT_OF_ORDER)?.0.is_none(),
            threads: settings.value(&settings::PROXY_THREADS)?,
            substreams: sockets.unwrap_or(substreams),
            substreams_are_set: sockets.is_some(),
            interfaces: settings.read(&settings::INTERFACES)?.unwrap_or_default(),
            staging_bytes: settings.value(&settings::STAGING_BYTES)?,
            peer_access: settings.value(&settings::PEER_ACCESS)?,
            connecting: settings.value(&settings::CONNECT)?.0,
        })
    }
}

impl NetworkConfig {
    /// Whether direct peers, and the rank itself, are reached through the proxy too.
    pub(crate) fn for_all(&self) -> bool {
        self.chaos.is_some()
    }

    /// Whether `route` connects two of `ranks` ranks only when one has something for the other.
    pub(crate) fn connects_on_use(&self, route: Route, ranks: usize) -> bool {
        let is_wanted = self.connecting.map_or(ranks > 32, |when| when == Connecting::OnUse);
        is_wanted
            && (matches!(route, Route::Tcp | Route::Shm) || route.is_verbs())
            && !self.for_all()
    }

    /// The variant of the kernels, if there is a network.
    pub(crate) fn routes(&self) -> Routes {
        if self.net.is_some_and(Route::is_gdaki) { Routes::Gdaki } else { Routes::Proxy }
    }

    pub(crate) fn compare(&self, call: &mut CollectiveCall<'_>) {
        call.expect("plugin", self.plugin.as_ref().map_or("none".into(), |one| format!("{one:?}")));
        call.expect("network route", self.net.map_or("auto".into(), |net| net.to_string()));
        call.expect("use of chaos mode", self.chaos.is_some());
        call.expect("value of WARPWIRE_PEER_ACCESS", format!("{:?}", self.peer_access));
        let when = self
            .connecting
            .map(|when| if when == Connecting::OnUse { "on-use" } else { "at-start" });
        call.expect("value of WARPWIRE_CONNECT", when.unwrap_or("auto"));
        let sockets = self.substreams_are_set.then(|| self.substreams.to_string());
        call.expect("number of proxy threads", self.threads)
            .expect("number of TCP sockets", sockets.unwrap_or("the default".into()));
    }

    /// Takes more sockets by default if every rank has a core for the thread of each. They make a pair of GPUs
    /// faster, and a large job slower to connect.
    pub(crate) fn widen(
        &mut self,
        device: DeviceKind,
        ranks: usize,
        fewest_cores: impl FnOnce() -> usize,
    ) {
        const SOCKETS: usize = 7;
        let may = !self.substreams_are_set && device == DeviceKind::Cuda && ranks <= 32;
        if may && fewest_cores() > SOCKETS * self.threads {
            self.substreams = SOCKETS;
        }
    }
}

/// The plugin that the settings name, if any.
fn load_plugin(settings: &Settings) -> Result<Option<Plugin>> {
    let options: String = settings.read(&settings::PLUGIN_OPTIONS)?.unwrap_or_default();
    let load = |path: String| {
        // SAFETY: the user who names a library in the settings guarantees that it is a sound plugin, as with `LD_PRELOAD`.
        let loaded = unsafe { plugin::load(&path, &options) };
        loaded.map_err(
            |cause| error!(Unavailable, source: cause, "cannot load the plugin {path:?}: {cause}"),
        )
    };
    settings.read(&settings::PLUGIN)?.map(load).transpose()
}
