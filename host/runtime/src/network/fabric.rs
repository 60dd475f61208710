//! Chooses a rank's NICs on the fabric route.

use std::path::Path;

use warpwire_bootstrap::{OrCannot, Result, error};
use warpwire_proxy::transport::fabric::{self, Domain, Wanted};
use warpwire_proxy::transport::tcp;

use super::nic::{gpus, turn, unavailable};
use crate::network_config::NetworkConfig;
use crate::rank::Rank;
use crate::settings::{self, PortCount, Settings};

/// A rank's NICs, at least one.
pub(crate) struct Domains(pub(super) Vec<Domain>);

/// The provider that the settings name, or else that of this machine's EFA or Slingshot NICs.
pub(crate) fn provider(settings: &Settings) -> Result<Option<String>> {
    let native = || fabric::native_provider(Path::new("/sys")).map(str::to_owned);
    Ok(settings.read(&settings::FABRIC_PROVIDER)?.or_else(native))
}

impl Domains {
    /// With `WARPWIRE_NET=auto`, libfabric is not even loaded unless there is a [`provider`].
    pub(crate) fn find(rank: &Rank, net_config: &NetworkConfig) -> Result<Self> {
        let (provider, topology) = (provider(&rank.settings)?, &rank.topology);
        if provider.is_none() && net_config.net.is_none() {
            return Err(error!(Unavailable, "this machine has no EFA or Slingshot NIC"));
        }
        let one_machine = topology.on_machine == topology.places.len();
        let interfaces =
            tcp::interfaces().and_then(|all| net_config.interfaces.choose(&all, one_machine));
        let mut all = Domain::find(&Wanted {
            path: &rank.settings.value(&settings::FABRIC_LIBRARY)?,
            provider: provider.as_deref(),
            address: interfaces
                .cannot("choose this machine's address")?
                .first()
                .map(|one| one.address),
            gpu: rank.device.gpu().is_some() && !net_config.always_staged,
        })
        .map_err(unavailable)?;
        let (filter, offered) =
            (rank.settings.read(&settings::NICS)?.unwrap_or_default(), all[0].to_string());
        all.retain(|domain| {
            domain.folder.is_none() || filter.admits(domain.name.trim_end_matches("-rdm"), None)
        });
        if all.is_empty() {
            return Err(error!(
                Unavailable,
                "WARPWIRE_NICS allows none of libfabric's domains, such as {offered}"
            ));
        }
        let folders = Vec::from_iter(all.iter().map(|domain| domain.folder.as_deref()));
        let mine = gpus(rank)?
            .map_or_else(|| vec![turn(rank) % all.len()], |gpus| gpus.share_of(&folders));
        let mut kept = (0..).map(|index| mine.contains(&index));
        all.retain(|_| kept.next() == Some(true));
        tracing::debug!(rank = rank.control.link.rank, first = %all[0], count = all.len(), "chose libfabric's domains");
        Ok(Self(all))
    }

    /// How many endpoints each proxy thread spreads its puts over. They take the NICs in turn.
    pub(super) fn rails(&self, rank: &Rank) -> Result<usize> {
        Ok(match rank.settings.value(&settings::PORTS)?.0 {
            Some(PortCount::One) => 1,
            Some(PortCount::Two) => 2,
            None => self.0.len(),
        })
    }
}
