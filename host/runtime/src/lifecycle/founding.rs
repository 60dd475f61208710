//! Turns a connected control link into a communicator: for the builder, and for split, shrink and grow.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use warpwire_bootstrap as bootstrap;
use warpwire_bootstrap::{ErrorKind, Link, Mailbox, RecoveryListener, Result, ensure, error};
use warpwire_simt::Routes;

use super::route_choice;
use crate::collective::CollectiveCall;
use crate::communicator::lineage::{Lineage, Parent, RankConfig, Roster};
use crate::communicator::{Communicator, Member};
use crate::control::Control;
use crate::cuda;
use crate::cuda::reach::Clique;
use crate::deadline::Deadline;
use crate::inspector::{self, Outputs};
use crate::loading;
use crate::rank::Rank;
use crate::settings::{self, DeviceKind, SettingSource, Settings};
use crate::topology::{self, Place, Wishes};

/// The membership that the survivors of a failure have agreed on.
pub(super) struct Survivors {
    pub(super) roster: Roster,
    /// Each survivor's old rank, as this rank knows it. A rank on which an earlier attempt succeeded has a different
    /// parent communicator, and so different numbers.
    pub(super) parent_ranks: Vec<Option<usize>>,
}

impl Communicator {
    /// Returns this rank's options for a communicator that is split, shrunk or grown from this one.
    pub(super) fn config(&self) -> RankConfig {
        let (rank, Member { lineage, rank: Rank { topology, device, .. }, .. }) =
            (self.rank(), &*self.0);
        let (host, outputs) = (topology.places[rank].host, lineage.outputs.clone());
        let checked = self.0.control.checked.get().map(|rank| rank.host().clone());
        let parent = Parent { rank, host, device: *device, outputs, checked };
        RankConfig { parent: Some(parent), patience: None, ..lineage.config.clone() }
    }
}

impl RankConfig {
    pub(super) fn deadline(&self) -> Result<Deadline> {
        Deadline::of(&self.settings, self.timeout_argument.as_deref())
    }

    /// Collective: sets the communicator up. After a shrink, `survivors` brings the recovery listeners; otherwise new
    /// ones are opened.
    pub(super) fn found(self, link: Link, survivors: Option<Survivors>) -> Result<Communicator> {
        let (me, size, settings) = (link.rank, link.size, self.settings.clone());
        settings.warn_once();
        let control = Arc::new(Control::new(link, self.deadline()?)?);
        let mut call = control.begin("connect");
        call.expect("warpwire version", env!("CARGO_PKG_VERSION"));
        call.allow(self.patience.map(|span| Deadline::new(span, "the invitation's `timeout`")));
        let prepare = || {
            let host = self.host(me, size)?;
            settings.check()?;
            let kind = device_kind(&settings)?;
            let net_config = self.network.net_config(&settings, kind)?;
            let seed = settings.read(&settings::SEED)?.or(net_config.chaos).unwrap_or(0);
            Ok((host, kind, seed, net_config, Mailbox::open()?, bootstrap::random_token()?))
        };
        let (host, kind, seed, mut net_config, mailbox, id) = call.all_ok(prepare())?;
        call.expect("number of hosts", settings.value(&settings::HOSTS)?);
        let is_checked = settings.read(&settings::CHECK)?.is_some();
        call.expect("use of WARPWIRE_CHECK", if is_checked { "on" } else { "off" });
        net_config.compare(call.expect("device", kind));
        *control.relay.lock() = super::relay::open(&mut call, &control)?;
        let kept = self.parent.as_ref().and_then(|parent| Some(&parent.device.gpu()?.info));
        let place = Place::here(mailbox.name, host, kept.map(|gpu| gpu.uuid));
        let parent_rank = self.parent.as_ref().map(|parent| parent.rank);
        let (places, parent_ranks): (Vec<Place>, _) =
            call.gather_distinct(place.map(|place| (place, parent_rank)))?.into_iter().unzip();
        if is_checked {
            self.start_checker(&control, &places)?;
        }
        let cores = places.iter().map(|place| place.cores_among(&places));
        net_config.widen(kind, size, || cores.min().unwrap_or(1));
        control
            .addresses
            .get_or_init(|| places.iter().map(|place| place.address.clone()).collect());
        let (roster, parent_ranks) = match survivors {
            Some(Survivors { roster, parent_ranks }) => (roster, parent_ranks),
            None => (open_recovery_listeners(&mut call, &control.link, &places)?, parent_ranks),
        };
        name_successors(&mut call, &control.link, &roster)?;
        let ordinal = kept.map(|gpu| gpu.ordinal).or(self.gpu);
        let (reach, clique) =
            (settings.value(&settings::NVLINK)?, settings.read(&settings::CLIQUE)?);
        let clique = clique.map(|name| Clique { domain: name.0.into(), id: name.1 });
        call.expect("value of WARPWIRE_NVLINK", format!("{reach:?}").to_lowercase());
        let wishes = Wishes { kind, ordinal, share: self.share, reach, clique };
        let (device, topology) = topology::discover(&mut call, me, places, wishes, &net_config)?;
        if let Some(gpu) = device.gpu() {
            let is_direct = topology.network_peers.is_empty();
            let routes = if is_direct { Routes::Direct } else { net_config.routes() };
            loading::at_connect(&mut call, gpu, routes, &topology)?;
        }
        let kept = self.parent.as_ref().map(|parent| &parent.outputs);
        let outputs = Outputs::agree(&mut call, (me, &topology), &settings, kept)?;
        drop(call);
        tracing::debug!(rank = me, size, %device, direct = ?topology.direct, "connected");
        let lineage =
            Lineage { config: self, roster, parent_ranks, aborts: AtomicU64::new(0), outputs };
        let max_shared_bytes = settings.read(&settings::SHARED_BYTES)?.unwrap_or(usize::MAX);
        let rank = Rank {
            id,
            control,
            mailbox,
            device,
            topology,
            seed,
            max_shared_bytes,
            settings,
            multimem: Default::default(),
        };
        let member = Member { network: None, inspector: None, rank, lineage };
        let mut member = route_choice::establish(member, &net_config)?;
        member.control.relay.lock().take();
        let is_far = |rank: &usize| member.topology.direct.binary_search(rank).is_err();
        member.control.far_ranks.get_or_init(|| (0..size).filter(is_far).collect());
        member.inspector =
            inspector::start(&member, |peer| member.route(peer), &member.lineage.outputs)?;
        Ok(Communicator(Arc::new(member)))
    }

    /// All ranks do so between the same two all-gathers.
    fn start_checker(&self, control: &Control, places: &[Place]) -> Result<()> {
        if let Some(rank) = places.iter().position(|place| place.process != places[0].process) {
            return Err(error!(
                Invalid,
                "WARPWIRE_CHECK needs the ranks to be threads of one process, in whose memory it keeps their clocks, but \
                 rank 0 is {} and rank {rank} is {}. Start them with `run_threads`",
                places[0].address,
                places[rank].address
            ));
        }
        let host = self.parent.as_ref().and_then(|parent| parent.checked.clone());
        let host = host.unwrap_or_else(warpwire_check::Host::of_this_thread);
        control.checked.get_or_init(|| {
            warpwire_check::Rank::new(places[0].mailbox, host, control.link.rank, places.len())
        });
        Ok(())
    }

    fn host(&self, rank: usize, size: usize) -> Result<usize> {
        let mut hosts = self.settings.value(&settings::HOSTS)?;
        if let Some(parent) = &self.parent {
            return Ok(parent.host);
        }
        // The variable is meant for the whole job, and its smaller groups see it too.
        if self.settings.source(&settings::HOSTS) == SettingSource::Environment {
            hosts = hosts.min(size);
        }
        ensure!(hosts <= size, "{size} ranks cannot be divided among {hosts} hosts");
        Ok(topology::host_of(rank, size, hosts))
    }
}

fn open_recovery_listeners(
    call: &mut CollectiveCall<'_>,
    link: &Link,
    places: &[Place],
) -> Result<Roster> {
    let remote = (0..link.size).filter(|&rank| places[rank].machine != places[link.rank].machine);
    let remote: Vec<_> = remote.collect();
    let recovery_listener = RecoveryListener::open(link, remote.is_empty());
    let offer = recovery_listener.as_ref().map_err(Clone::clone);
    let offer = offer
        .and_then(|recovery_listener| Ok((recovery_listener.address, bootstrap::random_token()?)));
    let (addresses, nonces): (Vec<_>, Vec<_>) = call.gather_distinct(offer)?.into_iter().unzip();
    let recovery_listeners =
        Arc::new(recovery_listener?.among(link, addresses, &remote, nonces[0]));
    Ok(Roster { recovery_listeners, candidates: (0..link.size).collect() })
}

/// Collective: lets another rank take over reporting failures if rank 0's process ends. With under three ranks there
/// would be nobody to report to.
fn name_successors(call: &mut CollectiveCall<'_>, link: &Link, roster: &Roster) -> Result<()> {
    let Roster { recovery_listeners, candidates } = roster;
    if link.size < 3 {
        return Ok(());
    }
    let opened = recovery_listeners.listen_beside();
    let port = opened.as_ref().map(|(_, port)| recovery_listeners.are_reachable().then_some(*port));
    let ports = call.gather_distinct(port.map_err(Clone::clone))?;
    // Behind a firewall, every successor would look gone.
    let address =
        |(&candidate, port): (_, Option<u16>)| Some(recovery_listeners.beside(candidate, port?));
    if let Some(addresses) = candidates.iter().zip(ports).map(address).collect() {
        link.name_successors(opened?.0, addresses);
    }
    Ok(())
}

pub(super) fn device_kind(settings: &Settings) -> Result<DeviceKind> {
    let is_checked = settings.read(&settings::CHECK)?.is_some();
    match settings.value(&settings::DEVICE)?.0 {
        Some(DeviceKind::Cuda) if is_checked => Err(error!(
            Invalid,
            "WARPWIRE_CHECK works only on the emulator, but the device is `cuda`"
        )),
        None if is_checked => Ok(DeviceKind::Cpu),
        Some(DeviceKind::Cuda) => cuda::gpus().map(|_| DeviceKind::Cuda),
        Some(kind) => Ok(kind),
        None => match cuda::gpus() {
            Err(cause) if cause.kind() == ErrorKind::Unavailable => Ok(DeviceKind::Cpu),
            found => found.map(|_| DeviceKind::Cuda),
        },
    }
}
