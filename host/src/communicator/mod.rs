//! The communicator: a group of ranks, each with its device.

mod builder;
mod children;
mod control;
mod founding;
mod recovery;
mod topology;

use std::fmt;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use bytemuck::Pod;
use parking_lot::Mutex;

pub use builder::Builder;
pub use children::Invitation;
pub(crate) use control::{Collective, Control};
pub(crate) use topology::Topology;

use crate::bootstrap::{Mailbox, Token};
use crate::devcomm::Resources;
use crate::device::Device;
use crate::error::ensure;
use crate::identity::element_name;
use crate::memory::{self, Memory};
use crate::network::Network;
use crate::{Buffer, DevComm, DeviceKind, Requirements, Result, Route, Settings, Stream, Window};

/// The most ranks in a communicator.
pub const MAX_RANKS: usize = 4096;

pub(crate) fn check_place(rank: usize, size: usize) -> Result<()> {
    ensure!((1..=MAX_RANKS).contains(&size), "a job has 1 to {MAX_RANKS} ranks, not {size}");
    ensure!(rank < size, "rank {rank} is out of range: the job has {size}");
    Ok(())
}

/// One rank's handle to its group. Clones are the same rank.
///
/// The rank leaves the group when its last handle, window, devcomm and stream are dropped. That waits
/// only until its last puts have left: for at most two seconds if a peer takes none. Peers go on, but
/// their waits for what it never sent end with an error, and across a network they cannot get from it.
///
/// A forked child is not the rank. Its calls on what it has inherited are refused, and it can drop that.
#[derive(Clone)]
pub struct Communicator(pub(crate) Arc<Rank>);

pub(crate) struct Rank {
    /// Tells this rank's windows and streams from those of others in the process.
    pub(crate) id: Token,
    /// Dropped before `control`, so that the last puts are sent before the rank says that it has left.
    pub(crate) network: Option<Network>,
    pub(crate) inspecting: OnceLock<crate::inspector::Running>,
    pub(crate) control: Arc<Control>,
    pub(crate) mailbox: Mailbox,
    pub(crate) device: Device,
    pub(crate) topology: Topology,
    pub(crate) seed: u64,
    pub(crate) settings: Settings,
    lineage: founding::Lineage,
    devcomms: Mutex<Vec<Weak<Resources>>>,
}

impl Rank {
    /// Has [`Communicator::check`] look at a devcomm for as long as that lives.
    pub(crate) fn adopt(&self, resources: Resources) -> Arc<Resources> {
        let (resources, mut known) = (Arc::new(resources), self.devcomms.lock());
        known.retain(|other| other.strong_count() > 0);
        known.push(Arc::downgrade(&resources));
        resources
    }
}

impl Communicator {
    /// The way to make one.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.0.control.link.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.0.control.link.size
    }

    /// Where kernels run. It is the same for all ranks.
    pub fn device(&self) -> DeviceKind {
        self.0.device.kind()
    }

    /// This rank's GPU, or `None` on the emulator.
    pub fn gpu(&self) -> Option<&crate::GpuInfo> {
        match self.0.device {
            Device::Cuda(gpu) => Some(&gpu.info),
            Device::Cpu => None,
        }
    }

    /// The memory that all processes use of this rank's GPU, or zero on the emulator. Not part of the API.
    #[doc(hidden)]
    pub fn __gpu_bytes_in_use(&self) -> Result<usize> {
        match self.0.device {
            Device::Cuda(gpu) => gpu.bytes_in_use(),
            Device::Cpu => Ok(0),
        }
    }

    /// How many ranks run on this rank's GPU, or on its machine's CPUs. It counts this one.
    pub fn ranks_on_device(&self) -> usize {
        self.0.topology.on_device
    }

    /// This rank's share of the SMs. A kernel that waits can always have this many blocks.
    pub fn sms(&self) -> usize {
        self.0.topology.sms
    }

    /// The default deadline of waits and collective calls.
    pub fn timeout(&self) -> Duration {
        self.0.control.deadline.span
    }

    /// The settings as they were when this rank connected.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// How puts reach `peer`, or `None` if there is no such rank.
    pub fn route(&self, peer: usize) -> Option<Route> {
        let mapped = self.0.topology.direct.binary_search(&peer).is_ok();
        let network = self.0.network.as_ref().filter(|network| !mapped || network.plan.for_all());
        (peer < self.size()).then(|| network.map_or(Route::Direct, |network| network.route))
    }

    /// A new stream on this rank's device.
    pub fn stream(&self) -> Result<Stream> {
        self.0.control.link.refuse_child()?;
        Ok(Stream::on(self.0.device)?.listed(&self.0))
    }

    /// `len` zeroed elements of this rank's own.
    pub fn buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.0.control.link.refuse_child()?;
        Buffer::new(self.0.device, len)
    }

    /// Like [`buffer`](Self::buffer), in pinned host memory: the CPU and this rank's kernels both reach
    /// it at [`Buffer::as_ptr`]. They must never both make atomic updates to one word.
    pub fn host_buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.0.control.link.refuse_child()?;
        Ok(Buffer::whole(
            Arc::new(Memory::pinned(self.0.device, memory::bytes_of::<T>(len)?.max(1))?),
            len,
        ))
    }

    /// A buffer that holds `data`.
    pub fn buffer_from<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        let buffer = self.buffer(data.len())?;
        buffer.memory.initialise(bytemuck::cast_slice(data))?;
        Ok(buffer)
    }

    /// Collective: a symmetric window of `len` zeroed elements on each rank. Ranks compare `name`
    /// too, which shows when they make their windows in different orders.
    pub fn window<T: Pod>(&self, name: &str, len: usize) -> Result<Window<T>> {
        Window::new(self, name, len)
    }

    /// Collective: a devcomm with its own contexts, signals, counters and barriers.
    pub fn devcomm(&self, requirements: Requirements) -> Result<DevComm> {
        DevComm::new(self, requirements)
    }

    /// Collective: waits for the host side of every rank. It waits for no stream.
    pub fn barrier(&self) -> Result<()> {
        self.0.control.begin("barrier").all_ok(Ok(()))
    }

    /// Collective: every rank's `part`, in rank order. The parts can differ in length. They pass
    /// through rank 0, so this suits results and settings, up to 128 MiB in all.
    pub fn all_gather<T: Pod>(&self, part: &[T]) -> Result<Vec<Vec<T>>> {
        let mut call = self.0.control.begin("all_gather");
        call.expect("element size", size_of::<T>()).expect("element type", element_name::<T>());
        let total: usize = call.gather(Ok(size_of_val(part)))?.into_iter().sum();
        ensure!(total <= 128 << 20, "all_gather takes up to 128 MiB in all, not {total} bytes");
        let parts = call.gather(Ok(bytemuck::cast_slice::<T, u8>(part).to_vec()))?;
        Ok(parts.iter().map(|bytes| bytemuck::pod_collect_to_vec(bytes)).collect())
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {} on {}", self.rank(), self.size(), self.0.device)
    }
}
