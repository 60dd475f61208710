//! A window's or a devcomm's entry in the proxy's table, from its id to its retirement.
//!
//! An entry outlives its handle. It goes when this rank's kernels have ended, their operations have
//! completed, and every other rank has said the same or is gone. Until then a peer's get still works,
//! as it would on the direct route.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use warpwire_abi::WINDOW_IDS;
use warpwire_bootstrap::{Result, error};
use warpwire_proxy::transport::one_sided::Exposure;
use warpwire_proxy::transport::verbs::Ports;
use warpwire_proxy::{Handle, Region, Windows};
use warpwire_rdma::Keys;

use super::one_sided::Endpoints;
use super::{Network, keys};
use crate::collective::CollectiveCall;
use crate::control::Control;
use crate::cuda::retire::{self, Quiet};
use crate::device::Device;
use crate::memory::Memory;
use crate::network::gdaki::{Drain, Gdaki};

/// A rank's entries. The registry is kept from the trial of one route to the next, since messages that retire its
/// entries may still be on their way.
#[derive(Default)]
pub(crate) struct Registry {
    pub(super) windows: Arc<Windows>,
    /// The last id that was chosen. Only rank 0's is used.
    last_id: AtomicU32,
    /// What is to be dropped when each entry is retired, such as a devcomm's queue pairs.
    kept: Mutex<HashMap<u32, Box<dyn Send>>>,
}

impl Registry {
    pub(crate) fn new(control: &Control) -> Arc<Self> {
        let registry = Arc::new(Self::default());
        let weak = Arc::downgrade(&registry);
        control.link.on_retired(move |id| weak.upgrade().iter().for_each(|all| all.retire(id)));
        registry
    }

    /// Drops `guard` once every rank is done with the entry `id`.
    pub(super) fn keep(&self, id: u32, guard: impl Send + 'static) {
        self.kept.lock().insert(id, Box::new(guard));
    }

    fn retire(&self, id: u32) {
        let guard = self.kept.lock().remove(&id);
        drop(guard);
        self.windows.remove(id);
    }
}

pub(crate) struct Registered {
    pub(crate) id: u32,
    device: Device,
    windows: Weak<Windows>,
    /// The ports that have to reach the memory.
    ports: Option<Arc<Ports>>,
    endpoints: Option<Endpoints>,
    engines: Vec<Handle>,
    /// On the GDAKI route, these stand in for the engines, and kernels read the keys themselves.
    drain: Option<Drain>,
    key_table: OnceLock<Memory>,
    control: Weak<Control>,
}

/// Tells the bootstrap root, when it is dropped, that this rank is done with the entry.
struct Retirement(u32, Weak<Control>);

impl Network {
    /// Collective: takes a free id, which rank 0 chooses. An id that is free on rank 0 is free on the others by the
    /// time they hear of the choice, since its retirement reaches them earlier on the same link.
    pub(crate) fn register(&self, call: &mut CollectiveCall<'_>) -> Result<Registered> {
        let Registry { windows, last_id, .. } = &*self.registry;
        let next = || last_id.fetch_add(1, Ordering::Relaxed) % (WINDOW_IDS - 1) + 1;
        let choose = || {
            let mut ids = std::iter::repeat_with(next).take(WINDOW_IDS as usize);
            ids.find(|id| !windows.contains(*id)).ok_or_else(|| {
                error!(Invalid, "a communicator has at most 2^24 windows and devcomms")
            })
        };
        let id = if call.rank() == 0 { choose() } else { Ok(0) };
        let id = call.gather(id)?[0];
        let engines = self.engines.iter().map(|engine| engine.handle().clone()).collect();
        Ok(Registered {
            id,
            device: self.device,
            windows: Arc::downgrade(windows),
            ports: self.ports.clone().filter(|_| !self.net_config.staged),
            endpoints: self.endpoints.clone(),
            engines,
            drain: self.gdaki.as_ref().map(Gdaki::drain),
            key_table: OnceLock::new(),
            control: self.control.clone(),
        })
    }
}

impl Registered {
    /// Collective: lets peers reach the bytes `open` of `memory`. They may do so once another
    /// all-gather has followed. `ends` says where those bytes end on each rank, unless that is the same.
    pub(crate) fn expose(
        &self,
        call: &mut CollectiveCall<'_>,
        memory: &Arc<Memory>,
        open: Range<usize>,
        ends: &[usize],
    ) -> Result<()> {
        let exposure = self.endpoints.as_ref().map(|all| all.expose(call, memory, open.clone()));
        self.enter(call, memory, (open, ends), exposure.transpose()?)
    }

    /// Collective: the same for the `resources` of a devcomm, whose `rings` this rank's own transfers may use.
    pub(super) fn expose_devcomm(
        &self,
        call: &mut CollectiveCall<'_>,
        [resources, rings]: [&Arc<Memory>; 2],
        open: Range<usize>,
    ) -> Result<()> {
        let exposure = self.endpoints.as_ref().map(|all| call.all_ok(all.expose_staging(rings)));
        self.enter(call, resources, (open, &[]), exposure.transpose()?)
    }

    fn enter(
        &self,
        call: &mut CollectiveCall<'_>,
        memory: &Arc<Memory>,
        (open, ends): (Range<usize>, &[usize]),
        exposure: Option<Exposure>,
    ) -> Result<()> {
        let ends: Vec<_> = ends.iter().map(|&end| end as u64).collect();
        // SAFETY: the region holds the memory, and drops the keys before it.
        let keys = self
            .ports
            .as_ref()
            .map(|ports| unsafe { keys::exchange(call, ports, memory, open.clone()) });
        let (keys, open) =
            (keys.transpose()?.unwrap_or_default(), open.start as u64..open.end as u64);
        if let (Some(keys), Some(_)) = (keys.first(), &self.drain) {
            let published = self.publish(keys, call.rank());
            call.all_ok(published)?;
        }
        let owner = Arc::new(Quiet::new(memory.clone()));
        // SAFETY: the range lies in `memory`, which the region holds.
        let region = unsafe { Region::new(memory.address, open, owner) };
        if let Some(windows) = self.windows.upgrade() {
            let region = region.with_keys(keys).with_exposure(exposure.unwrap_or_default());
            windows.insert(self.id, region.with_ends(&ends));
        }
        Ok(())
    }

    /// Denies peers all access, and drops the memory and the NIC's keys. The id stays taken.
    pub(crate) fn withdraw(&self) {
        if let Some(windows) = self.windows.upgrade() {
            // SAFETY: no bytes are open.
            windows.insert(self.id, unsafe { Region::new(0, 0..0, Arc::new(())) });
        }
    }

    /// Writes the keys into the table that kernels read. New keys overwrite the old in place, so captured graphs find
    /// them.
    fn publish(&self, keys: &Keys, me: usize) -> Result<()> {
        let words = keys::table(keys, me);
        if self.key_table.get().is_none() {
            let _ = self.key_table.set(Memory::private(self.device, size_of_val(&words[..]))?);
        }
        self.key_table.wait().initialise(bytemuck::cast_slice(&words))
    }

    /// Returns the key table's address and the id, which precede the table of ranks' addresses. Call it after
    /// `expose`.
    pub(crate) fn table_prefix(&self) -> [u64; 2] {
        [self.key_table.get().map_or(0, |table| table.address), self.id.into()]
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let (id, engines) = (self.id, std::mem::take(&mut self.engines));
        let retirement = Arc::new(Retirement(id, self.control.clone()));
        let drain = self.drain.take();
        let retire = move || {
            drain.iter().for_each(|drain| drain.after_posted(retirement.clone()));
            for engine in engines {
                engine.after_posted(retirement.clone());
                engine.close(id);
            }
            Ok(())
        };
        match self.device {
            // Launches on a GPU do not hold their windows.
            Device::Cuda(gpu) => retire::later(gpu, retire),
            Device::Cpu => drop(retire()),
        }
    }
}

impl Drop for Retirement {
    fn drop(&mut self) {
        if let Some(control) = self.1.upgrade() {
            control.link.retire(self.0);
        }
    }
}
