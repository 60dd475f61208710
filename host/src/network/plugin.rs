//! The route of a user's transport.

use std::fmt;
use std::sync::Arc;

use warpwire_proxy::transport::tcp::{self, Socket};

use super::Plan;
use super::connect::{self, Sockets};
use crate::communicator::{Collective, Control};
use crate::error::{Context, error};
use crate::plugin::Transport;
use crate::{Result, Settings, settings};

#[derive(Clone)]
pub(crate) struct Plugin(pub(crate) Arc<dyn Transport>);

/// A builder only passes it on, so a panic can leave nothing of ours half done.
impl std::panic::RefUnwindSafe for Plugin {}
impl std::panic::UnwindSafe for Plugin {}

impl Plugin {
    /// The one that the settings name, if any.
    pub(super) fn load(settings: &Settings) -> Result<Option<Self>> {
        let options: String = settings.read(&settings::PLUGIN_OPTIONS)?.unwrap_or_default();
        let load = |path: String| {
            // SAFETY: whoever names a library vouches for it, as with `LD_PRELOAD`.
            let loaded = unsafe { warpwire_proxy::transport::plugin::load(&path, &options) };
            loaded.map_err(|cause| error!(Unavailable, "cannot load the plugin {path:?}: {cause}"))
        };
        Ok(settings.read(&settings::PLUGIN)?.map(load).transpose()?.map(Self))
    }
}

impl fmt::Debug for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.name().fmt(f)
    }
}

/// Collective: each engine's channels.
pub(super) fn channels(
    call: &mut Collective<'_>,
    control: &Control,
    plan: &Plan,
    peers: &[usize],
) -> Result<Vec<Sockets<Socket>>> {
    let missing = || error!(Unavailable, "there is none; set {}", settings::PLUGIN.0.name);
    let transport = &*plan.plugin.as_ref().ok_or_else(missing)?.0;
    let mut listener = call.all_ok(transport.listen().cannot("listen for network peers"))?;
    connect::all_peers(
        call,
        (control, plan, peers),
        listener.address(),
        |_, address, greeting, key| {
            tcp::dial_channel(transport, address, greeting, key, control.deadline.span)
        },
        |expected, key, stop| tcp::accept_channels(&mut *listener, expected, key, stop),
    )
}
