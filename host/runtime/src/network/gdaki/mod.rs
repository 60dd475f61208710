//! The host side of GDAKI: it makes the queues that kernels then drive by themselves.

mod doorbell;
mod drain;
mod queues;
mod watch;

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use warpwire_bootstrap::{Departure, Result, ensure};
use warpwire_proxy::transport::verbs::Ports;
use warpwire_rdma::{Address, Nic};

pub(crate) use self::drain::Drain;
pub(crate) use self::queues::Queues;
use self::watch::Watcher;
use crate::collective::CollectiveCall;
use crate::device::Device;
use crate::network::Losses;
use crate::network_config::NetworkConfig;
use crate::rank::Rank;
use crate::route::Route;
use crate::settings;
use crate::settings::DoorbellMode;

/// One rank's GDAKI route.
pub(crate) struct Gdaki {
    /// Dropped first: the last requests may still need their doorbells rung.
    drainer: drain::Drainer,
    watcher: Watcher,
    devcomms: Arc<Devcomms>,
    nic: Arc<Nic>,
    /// The network peers, in order, with their ports.
    peers: Vec<(usize, Address)>,
    /// And all ranks, which remote atomics need.
    everyone: Vec<(usize, Address)>,
    device: Device,
    doorbell_mode: DoorbellMode,
    /// Whether the NIC is the software one, whose doorbell pages are ordinary memory.
    soft: bool,
}

/// The queues of the devcomms that have not been retired.
#[derive(Default)]
struct Devcomms {
    queues: Mutex<Vec<Weak<Queues>>>,
    /// The ranks that are gone, until their queue pairs have been halted.
    gone: Mutex<Vec<usize>>,
}

impl Gdaki {
    /// Collective: starts the route. A thread that rings doorbells busy-polls for the time `alert` after any work.
    pub(crate) fn start(
        call: &mut CollectiveCall<'_>,
        rank: &Rank,
        (route, ports): (Route, &Ports),
        (net_config, peers): (&NetworkConfig, &[usize]),
        (losses, alert): (Losses, Duration),
    ) -> Result<Self> {
        let (device, soft, nic) = (rank.device, route.is_soft(), ports.nics[0].clone());
        let prepare = || {
            ensure!(
                !net_config.for_all(),
                "chaos mode needs a proxy; the software NIC has `reorder` instead"
            );
            device.gpu().map_or(Ok(()), |gpu| gpu.check_rdma_order(soft))?;
            DoorbellMode::choose(rank.settings.value(&settings::DOORBELL)?.0, &nic, device, soft)
        };
        let doorbell_mode = call.all_ok(prepare())?;
        let everyone = Vec::from_iter(ports.addresses.iter().map(|of_rank| of_rank[0]).enumerate());
        let (peers, devcomms) =
            (peers.iter().map(|&peer| everyone[peer]).collect(), Arc::new(Devcomms::default()));
        rank.control.link.watch(devcomms.clone());
        let alert = if doorbell_mode == DoorbellMode::Cpu { alert } else { Duration::ZERO };
        let start = || {
            let watcher = Watcher::start(devcomms.clone(), nic.clone(), losses, alert)?;
            Ok((watcher, drain::Drainer::start(devcomms.clone())?))
        };
        let (watcher, drainer) = call.all_ok(start())?;
        Ok(Self { drainer, watcher, devcomms, nic, peers, everyone, device, doorbell_mode, soft })
    }

    /// Wakes the thread that rings doorbells, if there is one, since a kernel is about to start.
    pub(crate) fn wake(&self) {
        if self.doorbell_mode == DoorbellMode::Cpu {
            self.watcher.wake();
        }
    }

    pub(crate) fn drain(&self) -> Drain {
        self.drainer.handle()
    }
}

impl Devcomms {
    fn all(&self) -> Vec<Arc<Queues>> {
        let mut known = self.queues.lock();
        known.retain(|queues| queues.strong_count() > 0);
        known.iter().filter_map(Weak::upgrade).collect()
    }
}

/// Requests to a rank that is gone would otherwise hold their queue up until the NIC's last retry.
impl warpwire_bootstrap::Watcher for Devcomms {
    fn departed(&self, _: &Departure) {}

    fn gone(&self, rank: usize) {
        self.gone.lock().push(rank);
    }
}

impl Drop for Devcomms {
    /// Destroys the queue pairs before any window is deregistered. A peer's late put then gets no answer, which is
    /// tolerated from a rank that has left, in place of an access error.
    fn drop(&mut self) {
        self.all().iter().for_each(|queues| queues.pairs.lock().clear());
    }
}
