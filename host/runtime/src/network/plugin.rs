//! The route of a user's transport.

use warpwire_bootstrap::{OrCannot, Result, error};
use warpwire_proxy::transport::tcp::{self, Socket};

use super::NetworkConfig;
use super::connect::{self, Sockets};
use crate::collective::CollectiveCall;
use crate::control::Control;
use crate::settings;

/// Collective: each engine's channels.
pub(super) fn channels(
    call: &mut CollectiveCall<'_>,
    control: &Control,
    net_config: &NetworkConfig,
    peers: &[usize],
) -> Result<Vec<Sockets<Socket>>> {
    let missing = || error!(Unavailable, "there is none; set {}", settings::PLUGIN.0.name);
    let transport = &*net_config.plugin.as_ref().ok_or_else(missing)?.0;
    let mut listener = call.all_ok(transport.listen().cannot("listen for network peers"))?;
    connect::all_peers(
        call,
        (control, net_config, peers),
        listener.address(),
        |_, address, greeting, key| {
            tcp::dial_channel(transport, address, greeting, key, control.deadline.span)
        },
        |expected, key, stop| tcp::accept_channels(&mut *listener, expected, key, stop),
    )
}
