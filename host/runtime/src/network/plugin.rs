//! The route of a user's transport.

use warpwire_bootstrap::{Context, Result, error};
use warpwire_proxy::transport::tcp::{self, Socket};

use super::Plan;
use super::connect::{self, Sockets};
use crate::collective::Collective;
use crate::control::Control;
use crate::settings;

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
