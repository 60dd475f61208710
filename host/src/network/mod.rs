//! The proxy route of a rank: its engines, its window table, and on a GPU its inbox.

mod connect;
mod contexts;
mod options;
mod registration;
mod relay;
pub(crate) mod softnic;

use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub(crate) use options::{Options, Plan};
pub(crate) use registration::Registered;
use warpwire_abi::{InboxRing, InboxState, Proxy};
use warpwire_proxy::transport::tcp::{LANE_STAGING_BYTES, Tcp};
use warpwire_proxy::transport::{Chaos, Discard};
use warpwire_proxy::{Engine, Inbox, Transport, Windows};

use self::relay::Relay;
use crate::Result;
use crate::communicator::{Collective, Control, Topology};
use crate::cuda::retire::Quiet;
use crate::device::Device;
use crate::error::Context;
use crate::memory::Memory;

/// How long an engine polls without napping after any work: with a core of its own, and without.
const ALERT: Duration = Duration::from_millis(20);
const CROWDED_ALERT: Duration = Duration::from_micros(50);

pub(crate) struct Network {
    /// Dropped first, because sending what is left can need the relay.
    engines: Vec<Engine>,
    _relay: Option<Relay>,
    windows: Arc<Windows>,
    control: Weak<Control>,
    device: Device,
    /// The header's part that all devcomms have in common.
    proxy: Proxy,
    /// Keeps the addresses in `proxy` valid.
    inbox_memory: Vec<Arc<Memory>>,
    pub(crate) plan: Plan,
    /// Only rank 0's counts.
    last_id: AtomicU32,
}

impl Network {
    /// Collective. There is none if every peer is reached directly.
    pub(crate) fn connect(
        call: &mut Collective<'_>,
        control: &Arc<Control>,
        device: Device,
        topology: &Topology,
        plan: Plan,
    ) -> Result<Option<Self>> {
        let (me, size) = (control.link.rank, control.link.size);
        if topology.direct.len() == size && !plan.for_all() {
            return Ok(None);
        }
        let peers =
            (0..size).filter(|peer| plan.for_all() || topology.direct.binary_search(peer).is_err());
        let peers: Vec<_> = peers.filter(|_| plan.discard.is_none()).collect();
        let mut sockets = connect::sockets(call, control, topology, &plan, &peers)?;

        let start = || {
            let mut network = Self::new(control, device, &topology.direct, plan);
            let inbox = network.open_inbox()?;
            let spare_cores = topology.cores >= 2 * network.plan.threads + 2;
            for (index, sockets) in sockets.drain(..).enumerate() {
                let (lanes, windows) = (network.plan.lanes, network.windows.clone());
                let tcp = || {
                    Tcp::new(size, lanes, sockets, windows, inbox.clone(), spare_cores)
                        .cannot("start the TCP transport")
                };
                let alert = if spare_cores { ALERT } else { CROWDED_ALERT };
                match (network.plan.discard.clone(), network.plan.chaos) {
                    (Some(tally), _) => network.spawn(Discard::new(tally), alert),
                    (_, Some(seed)) => network
                        .spawn(Chaos::new(tcp()?, seed << 24 ^ (me << 8 | index) as u64), alert),
                    _ => network.spawn(tcp()?, alert),
                }?;
            }
            Ok(network)
        };
        call.all_ok(start()).map(Some)
    }

    fn new(control: &Arc<Control>, device: Device, direct: &[usize], plan: Plan) -> Self {
        let direct_span =
            if plan.for_all() { 0 } else { direct[direct.len() - 1] + 1 - direct[0] } as u32;
        let windows = Arc::new(Windows::default());
        let table = Arc::downgrade(&windows);
        control
            .link
            .on_retired(move |id| table.upgrade().iter().for_each(|windows| windows.remove(id)));
        Self {
            engines: Vec::new(),
            _relay: None,
            windows,
            control: Arc::downgrade(control),
            device,
            proxy: Proxy { direct_from: direct[0] as u32, direct_span, ..Proxy::default() },
            inbox_memory: Vec::new(),
            plan,
            last_id: AtomicU32::new(0),
        }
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
        self.inbox_memory = vec![ring, state];
        self._relay = Some(Relay::start(self, inbox.clone())?);
        Ok(Some(inbox))
    }

    fn spawn(&mut self, transport: impl Transport, alert: Duration) -> Result<()> {
        let control = self.control.clone();
        let lost = move |peer: usize, cause: Option<&str>| {
            control.upgrade().iter().for_each(|control| control.link.lose(peer, cause))
        };
        self.engines.push(
            Engine::spawn(transport, self.windows.clone(), alert, lost)
                .cannot("start the proxy's thread")?,
        );
        Ok(())
    }

    /// A kernel is about to start.
    pub(crate) fn wake(&self) {
        self.engines.iter().for_each(|engine| engine.handle().wake());
    }
}
