//! Turns a link into a communicator: for the builder, and for split, shrink and grow.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use warpwire_bootstrap as bootstrap;
use warpwire_bootstrap::{Door, ErrorKind, Link, Mailbox, Result, ensure};

use super::route_choice;
use crate::collective::Collective;
use crate::communicator::lineage::{Lineage, Parent, Recipe, Seating};
use crate::communicator::{Communicator, Member};
use crate::control::Control;
use crate::cuda;
use crate::deadline::Deadline;
use crate::inspector::{self, Outputs};
use crate::rank::Rank;
use crate::settings::{self, DeviceKind, SettingSource, Settings};
use crate::topology::{self, Place, Wishes};

/// What a muster has agreed on.
pub(super) struct Survivors {
    pub(super) seating: Seating,
    /// As this rank knows them. Those that saw an earlier attempt succeed have another parent.
    pub(super) parent_ranks: Vec<Option<usize>>,
}

impl Communicator {
    /// What this rank brings to a child.
    pub(super) fn recipe(&self) -> Recipe {
        let (rank, Member { lineage, rank: Rank { topology, device, .. }, .. }) =
            (self.rank(), &*self.0);
        let (host, outputs) = (topology.places[rank].host, lineage.outputs.clone());
        let parent = Parent { rank, host, device: *device, outputs };
        Recipe { parent: Some(parent), patience: None, ..lineage.recipe.clone() }
    }
}

impl Recipe {
    pub(super) fn deadline(&self) -> Result<Deadline> {
        Deadline::of(&self.settings, self.timeout_argument.as_deref())
    }

    /// Collective. Ranks that are no `survivors` open new doors.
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
            let plan = self.network.plan(&settings, kind)?;
            let seed = settings.read(&settings::SEED)?.or(plan.chaos).unwrap_or(0);
            Ok((host, kind, seed, plan, Mailbox::open()?, bootstrap::random_token()?))
        };
        let (host, kind, seed, plan, mailbox, id) = call.all_ok(prepare())?;
        call.expect("number of hosts", settings.value(&settings::HOSTS)?);
        plan.compare(call.expect("device", kind));
        let kept = self.parent.as_ref().and_then(|parent| Some(&parent.device.gpu()?.info));
        let place = Place::here(mailbox.name, host, kept.map(|gpu| gpu.uuid));
        let parent_rank = self.parent.as_ref().map(|parent| parent.rank);
        let (places, parent_ranks): (Vec<Place>, _) =
            call.gather(place.map(|place| (place, parent_rank)))?.into_iter().unzip();
        control
            .addresses
            .get_or_init(|| places.iter().map(|place| place.address.clone()).collect());
        let (seating, parent_ranks) = match survivors {
            Some(Survivors { seating, parent_ranks }) => (seating, parent_ranks),
            None => (open_doors(&mut call, &control.link, &places)?, parent_ranks),
        };
        name_heirs(&mut call, &control.link, &seating)?;
        let ordinal = kept.map(|gpu| gpu.ordinal).or(self.gpu);
        let wishes = Wishes { kind, ordinal, share: self.share };
        let (device, topology) = topology::discover(&mut call, me, places, wishes, &plan)?;
        let kept = self.parent.as_ref().map(|parent| &parent.outputs);
        let outputs = Outputs::agree(&mut call, (me, &topology), &settings, kept)?;
        drop(call);
        let is_far = |rank: &usize| topology.direct.binary_search(rank).is_err();
        control.far_ranks.get_or_init(|| (0..size).filter(is_far).collect());
        tracing::debug!(rank = me, size, %device, direct = ?topology.direct, "connected");
        let lineage =
            Lineage { recipe: self, seating, parent_ranks, aborts: AtomicU64::new(0), outputs };
        let rank = Rank { id, control, mailbox, device, topology, seed, settings };
        let member = Member { network: None, inspector: None, rank, lineage };
        let mut member = route_choice::establish(member, &plan)?;
        member.inspector =
            inspector::start(&member, |peer| member.route(peer), &member.lineage.outputs)?;
        Ok(Communicator(Arc::new(member)))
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

fn open_doors(call: &mut Collective<'_>, link: &Link, places: &[Place]) -> Result<Seating> {
    let remote = (0..link.size).filter(|&rank| places[rank].machine != places[link.rank].machine);
    let remote: Vec<_> = remote.collect();
    let door = Door::open(link, remote.is_empty());
    let offer = door.as_ref().map_err(Clone::clone);
    let offer = offer.and_then(|door| Ok((door.address, bootstrap::random_token()?)));
    let (addresses, nonces): (Vec<_>, Vec<_>) = call.gather(offer)?.into_iter().unzip();
    let doors = Arc::new(door?.among(link, addresses, &remote, nonces[0]));
    Ok(Seating { doors, seats: (0..link.size).collect() })
}

/// Collective: lets another rank take over the news if rank 0's process ends. That takes two others.
fn name_heirs(call: &mut Collective<'_>, link: &Link, seating: &Seating) -> Result<()> {
    let Seating { doors, seats } = seating;
    if link.size < 3 {
        return Ok(());
    }
    let opened = doors.listen_beside();
    let port = opened.as_ref().map(|(_, port)| doors.are_reachable().then_some(*port));
    let ports = call.gather(port.map_err(Clone::clone))?;
    // Behind a firewall, every heir would look gone.
    let address = |(&seat, port): (_, Option<u16>)| Some(doors.beside(seat, port?));
    if let Some(addresses) = seats.iter().zip(ports).map(address).collect() {
        link.name_heirs(opened?.0, addresses);
    }
    Ok(())
}

pub(super) fn device_kind(settings: &Settings) -> Result<DeviceKind> {
    match settings.value(&settings::DEVICE)?.0 {
        Some(DeviceKind::Cuda) => cuda::gpus().map(|_| DeviceKind::Cuda),
        Some(kind) => Ok(kind),
        None => match cuda::gpus() {
            Err(cause) if cause.kind() == ErrorKind::Unavailable => Ok(DeviceKind::Cpu),
            found => found.map(|_| DeviceKind::Cuda),
        },
    }
}
