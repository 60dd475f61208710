//! The communicator: a group of ranks, each with its device.

pub(crate) mod lineage;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use warpwire_bootstrap::{Result, ensure};
use warpwire_simt::Routes;

use self::lineage::Lineage;
use crate::identity::element_name;
use crate::inspector::Inspector;
use crate::memory::{self, Buffer, Memory};
use crate::network::Network;
use crate::rank::Rank;
use crate::route::Route;
use crate::settings::{DeviceKind, Settings};

/// One rank's handle to its group. Clones are the same rank.
///
/// The rank leaves the group when its last handle, window, devcomm and stream are dropped. That waits
/// only until its last puts have left: for at most two seconds if a peer takes none. Peers go on, but
/// their waits for what it never sent end with an error, and across a network they cannot get from it.
///
/// A forked child is not the rank. Its calls on what it has inherited are refused, and it can drop that.
#[derive(Clone)]
pub struct Communicator(pub(crate) Arc<Member>);

/// A rank with all that it has set up.
pub(crate) struct Member {
    /// Dropped before `rank`, so that the last puts are sent before the rank says that it has left.
    pub(crate) network: Option<Network>,
    pub(crate) inspector: Option<Inspector>,
    pub(crate) rank: Rank,
    pub(crate) lineage: Lineage,
}

impl Deref for Member {
    type Target = Rank;

    fn deref(&self) -> &Rank {
        &self.rank
    }
}

impl Member {
    /// Which variant of each kernel runs.
    pub(crate) fn routes(&self) -> Routes {
        self.network.as_ref().map_or(Routes::Direct, |network| network.net_config.routes())
    }

    pub(crate) fn route(&self, peer: usize) -> Route {
        let mapped = self.topology.direct.binary_search(&peer).is_ok();
        let network =
            self.network.as_ref().filter(|network| !mapped || network.net_config.for_all());
        network.map_or(Route::Direct, |network| network.route)
    }
}

impl Communicator {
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
    pub fn gpu(&self) -> Option<&crate::cuda::GpuInfo> {
        self.0.device.gpu().map(|gpu| &gpu.info)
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
        (peer < self.size()).then(|| self.0.route(peer))
    }

    /// `len` zeroed elements of this rank's own.
    pub fn buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.0.control.link.refuse_child()?;
        Ok(Buffer::whole(
            Arc::new(Memory::private(self.0.device, memory::bytes_of::<T>(len)?)?),
            len,
        ))
    }

    /// Like [`buffer`](Self::buffer), in pinned host memory: the CPU and this rank's kernels both reach
    /// it at [`Buffer::as_ptr`]. They must never both make atomic updates to one word.
    pub fn host_buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.0.control.link.refuse_child()?;
        let memory = Memory::pinned(self.0.device, memory::bytes_of::<T>(len)?.max(1))?;
        Ok(Buffer::whole(Arc::new(memory), len))
    }

    /// A buffer that holds `data`.
    pub fn buffer_from<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        let buffer = self.buffer(data.len())?;
        buffer.memory.initialise(bytemuck::cast_slice(data))?;
        Ok(buffer)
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

impl<T: Pod> Buffer<T> {
    /// Wraps memory that the caller owns, such as a PyTorch tensor.
    ///
    /// # Safety
    /// `start` is valid for reads and writes of `len` elements on `comm`'s device, for as long as
    /// any launch, graph or copy uses the buffer.
    pub unsafe fn from_raw_parts(comm: &Communicator, start: *mut T, len: usize) -> Result<Self> {
        ensure!(
            start.is_aligned(),
            "address {start:?} is not aligned to {} bytes",
            align_of::<T>()
        );
        let memory = Memory::foreign(comm.0.device, start as u64, memory::bytes_of::<T>(len)?);
        Ok(Self::whole(Arc::new(memory), len))
    }
}

/// A forked child frees nothing of its parent's. That would wait for threads that it does not have, and take
/// memory away from the parent's NIC.
impl Drop for Communicator {
    fn drop(&mut self) {
        if self.0.control.link.is_inherited() {
            std::mem::forget(self.0.clone());
        }
    }
}
