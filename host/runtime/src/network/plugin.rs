//! The route of a user's transport.

use warpwire_bootstrap::{Result, error};
use warpwire_proxy::transport::plugin::Transport;

use super::NetworkConfig;
use crate::settings;

pub(super) fn given(net_config: &NetworkConfig) -> Result<&dyn Transport> {
    let missing = || error!(Unavailable, "there is none; set {}", settings::PLUGIN.0.name);
    Ok(&*net_config.plugin.as_ref().ok_or_else(missing)?.0)
}
