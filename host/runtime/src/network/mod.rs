//! The network route of a rank: its window table, and the engines or the NIC that serve it.

mod connect;
mod contexts;
pub(crate) mod descriptors;
mod drain;
mod gdaki;
mod keys;
mod losses;
pub(crate) mod nic;
mod plugin;
mod registration;
mod relay;
mod softnic;
mod verbs;

use std::sync::{Arc, Weak};
use std::time::Duration;

pub(crate) use losses::Losses;
pub(crate) use registration::{Registered, Registry};
pub(crate) use softnic::soft_nic_is_blocked;
use warpwire_abi::{InboxRing, InboxState, Proxy};
use warpwire_bootstrap::{Context, Result, error};
use warpwire_proxy::transport::tcp::{LANE_STAGING_BYTES, Socket, Tcp};
use warpwire_proxy::transport::{Chaos, Discard};
use warpwire_proxy::{Engine, Inbox, Transport};
use warpwire_rdma::Nic;

use self::relay::Relay;
use crate::collective::Collective;
use crate::control::Control;
use crate::cuda::retire::Quiet;
use crate::device::Device;
use crate::memory::Memory;
use crate::network::gdaki::Gdaki;
use crate::network_config::Plan;
use crate::rank::Rank;
use crate::route::Route;

/// How long an engine polls without napping after any work: with a core of its own, and without.
const ALERT: Duration = Duration::from_millis(20);
const CROWDED_ALERT: Duration = Duration::from_micros(50);

pub(crate) struct Network {
    /// Dropped first, because sending what is left can need the relay.
    engines: Vec<Engine>,
    _relay: Option<Relay>,
    gdaki: Option<Gdaki>,
    registry: Arc<Registry>,
    control: Weak<Control>,
    pub(crate) losses: Losses,
    device: Device,
    pub(crate) route: Route,
    /// On an RDMA route. Windows are registered with it, unless the plan is a staged one.
    nic: Option<Arc<Nic>>,
    /// On a verbs route.
    ports: Option<verbs::Ports>,
    /// The header's part that all devcomms have in common.
    proxy: Proxy,
    /// Keeps the addresses in `proxy` valid.
    inbox_memory: Vec<Arc<Memory>>,
    pub(crate) plan: Plan,
}

impl Network {
    /// Collective.
    pub(crate) fn connect(
        call: &mut Collective<'_>,
        rank: &Rank,
        plan: Plan,
        (route, nic): (Route, Option<Arc<Nic>>),
        registry: Arc<Registry>,
        tentative: bool,
    ) -> Result<Self> {
        let direct = &rank.topology.direct;
        let direct_span =
            if plan.for_all() { 0 } else { direct[direct.len() - 1] + 1 - direct[0] } as u32;
        let peers = (0..rank.control.link.size)
            .filter(|peer| plan.for_all() || direct.binary_search(peer).is_err());
        let peers: Vec<_> = peers.filter(|_| plan.discard.is_none()).collect();
        let mut network = Self {
            engines: Vec::new(),
            _relay: None,
            gdaki: None,
            registry,
            control: Arc::downgrade(&rank.control),
            losses: Losses::new(&rank.control, tentative),
            device: rank.device,
            route,
            nic,
            ports: None,
            proxy: Proxy { direct_from: direct[0] as u32, direct_span, ..Proxy::default() },
            inbox_memory: Vec::new(),
            plan,
        };
        match route {
            Route::Direct => return Err(error!(Unavailable, "not all ranks can map each other")),
            Route::Tcp => {
                let sockets =
                    connect::sockets(call, &rank.control, &rank.topology, &network.plan, &peers)?;
                network.start_tcp(call, rank, sockets)?
            }
            Route::Plugin => {
                let channels = plugin::channels(call, &rank.control, &network.plan, &peers)?;
                network.start_tcp(call, rank, channels)?
            }
            Route::Verbs | Route::VerbsSoft => network.start_verbs(call, rank, &peers)?,
            Route::Gdaki | Route::GdakiSoft => {
                let nic = (route, network.nic.clone().expect("the route has a NIC"));
                let watching = (network.losses.clone(), network.alert(rank));
                network.gdaki =
                    Some(Gdaki::start(call, rank, nic, (&network.plan, &peers), watching)?);
            }
        }
        Ok(network)
    }

    /// Collective.
    fn start_tcp(
        &mut self,
        call: &mut Collective<'_>,
        rank: &Rank,
        sockets: Vec<connect::Sockets<impl Into<Socket>>>,
    ) -> Result<()> {
        let start = || {
            let inbox = self.open_inbox()?;
            for sockets in sockets {
                if let Some(tally) = self.plan.discard.clone() {
                    self.spawn(Discard::new(tally), rank)?;
                    continue;
                }
                let (size, windows) = (rank.control.link.size, self.registry.windows.clone());
                let spare_cores = self.has_spare_cores(rank);
                let tcp =
                    Tcp::new(size, self.plan.lanes, sockets, windows, inbox.clone(), spare_cores);
                self.spawn(tcp.cannot("start the TCP transport")?, rank)?;
            }
            Ok(())
        };
        call.all_ok(start())
    }

    fn has_spare_cores(&self, rank: &Rank) -> bool {
        rank.topology.cores >= 2 * self.plan.threads + 2
    }

    fn alert(&self, rank: &Rank) -> Duration {
        if self.has_spare_cores(rank) { ALERT } else { CROWDED_ALERT }
    }

    fn open_inbox(&mut self) -> Result<Option<Arc<Inbox>>> {
        if !self.plan.staged {
            return Ok(None);
        }
        let bytes = InboxRing::BYTES + self.plan.threads * self.plan.lanes * LANE_STAGING_BYTES;
        let ring = Arc::new(Memory::pinned(self.device, bytes)?);
        let state = Arc::new(Memory::private(self.device, size_of::<InboxState>())?);
        (self.proxy.inbox_ring, self.proxy.inbox_state) = (ring.address, state.address);
        // SAFETY: the memory is new and pinned, and the inbox holds it.
        let inbox = Arc::new(unsafe {
            Inbox::new(ring.address, bytes, Arc::new(Quiet::new(ring.clone())))
        });
        self.control
            .upgrade()
            .inspect(|control| control.link.deliver_through(Arc::<Inbox>::downgrade(&inbox)));
        self.inbox_memory = vec![ring, state];
        self._relay = Some(Relay::start(self, inbox.clone())?);
        Ok(Some(inbox))
    }

    /// Starts the next engine, in chaos mode if the plan says so.
    fn spawn(&mut self, transport: impl Transport, rank: &Rank) -> Result<()> {
        let (losses, windows) = (self.losses.clone(), self.registry.windows.clone());
        let lost = move |peer: usize, cause: Option<&str>| losses.lose(peer, cause);
        let (alert, which) = (self.alert(rank), rank.control.link.rank << 8 | self.engines.len());
        let engine = match self.plan.chaos.filter(|_| self.plan.discard.is_none()) {
            Some(seed) => Engine::spawn(
                Chaos::new(transport, seed << 24 ^ which as u64),
                windows,
                alert,
                lost,
            ),
            None => Engine::spawn(transport, windows, alert, lost),
        };
        self.engines.push(engine.cannot("start the proxy's thread")?);
        Ok(())
    }

    /// A kernel is about to start.
    pub(crate) fn wake(&self) {
        self.engines.iter().for_each(|engine| engine.handle().wake());
        self.gdaki.iter().for_each(Gdaki::wake);
    }
}
