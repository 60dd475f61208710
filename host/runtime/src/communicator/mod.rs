//! The communicator: a group of ranks, each with its device.

pub(crate) mod lineage;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use warpwire_bootstrap::{Result, ensure};
use warpwire_check::{Label, Shadow};
use warpwire_simt::Routes;

use self::lineage::Lineage;
use crate::caller::Caller;
use crate::identity::element_name;
use crate::inspector::Inspector;
use crate::memory::{self, Buffer, Memory};
use crate::network::Network;
use crate::rank::Rank;
use crate::route::Route;
use crate::settings::{DeviceKind, Settings};

/// One rank's handle to its group of ranks, like `ncclComm_t`. Clones are the same rank.
///
/// The rank leaves the group when its last handle, window, devcomm and stream are dropped, which takes the place of
/// `ncclCommDestroy`. Leaving waits only until the rank's last puts have been sent, and for at most two seconds if a
/// peer accepts none. Peers go on, but their waits for what it never sent end with an error, and across a network
/// they can no longer get from it.
///
/// A forked child is not the rank. Its calls on the handles that it has inherited are refused, but it can drop them.
///
/// # Errors
/// Any call that can fail, here or on what was made from a communicator, can return:
/// - `Invalid` in a forked child;
/// - `System` if the operating system or the CUDA driver refuses, as when memory runs out.
///
/// Every rank must make each *collective* call, in the same order. Such a call can also return:
/// - `Mismatch` if the ranks make different calls, or differ in an argument that they must share;
/// - `Timeout` if a rank does not arrive within the [`timeout`](Self::timeout);
/// - `PeerFailed` if the call fails on another rank, or if another rank has aborted, died or left;
/// - `Aborted` if this rank has aborted.
#[derive(Clone)]
pub struct Communicator(pub(crate) Arc<Member>);

/// A [`Rank`] together with its network and its inspector.
pub(crate) struct Member {
    pub(crate) network: Option<Network>,
    pub(crate) inspector: Option<Inspector>,
    pub(crate) rank: Rank,
    pub(crate) lineage: Lineage,
}

/// Kernels in flight still need the network. It goes before the lease, so that the last puts are sent before the rank
/// says that it has left.
impl Drop for Member {
    fn drop(&mut self) {
        let control = &self.rank.control;
        control.unattended.outlast((self.network.take(), control.link.lease()));
    }
}

impl Deref for Member {
    type Target = Rank;

    fn deref(&self) -> &Rank {
        &self.rank
    }
}

impl Member {
    /// Returns which variant of each kernel this rank launches.
    pub(crate) fn routes(&self) -> Routes {
        self.network.as_ref().map_or(Routes::Direct, |network| network.net_config.routes())
    }

    pub(crate) fn route(&self, peer: usize) -> Route {
        let mapped = self.topology.direct.binary_search(&peer).is_ok();
        let network =
            self.network.as_ref().filter(|network| !mapped || network.net_config.for_all());
        match network.map_or(Route::Direct, |network| network.route) {
            Route::Shm if !self.topology.is_on_host(self.control.link.rank, peer) => Route::Tcp,
            route => route,
        }
    }
}

impl Communicator {
    /// Returns this rank's number, from 0, like `ncclCommUserRank` and `nvshmem_my_pe`.
    pub fn rank(&self) -> usize {
        self.0.control.link.rank
    }

    /// Returns the number of ranks, like `ncclCommCount` and `nvshmem_n_pes`.
    pub fn size(&self) -> usize {
        self.0.control.link.size
    }

    /// Returns whether kernels run on a GPU or on the emulator. That is the same for all ranks.
    pub fn device(&self) -> DeviceKind {
        self.0.device.kind()
    }

    /// Returns this rank's GPU, or `None` on the emulator. Its `ordinal` is what `ncclCommCuDevice` gives.
    pub fn gpu(&self) -> Option<&crate::cuda::GpuInfo> {
        self.0.device.gpu().map(|gpu| &gpu.info)
    }

    /// Returns how many ranks share this rank's GPU, or on the emulator its machine. The count includes this rank.
    pub fn ranks_on_device(&self) -> usize {
        self.0.topology.on_device
    }

    /// Returns this rank's share of the GPU's SMs. A kernel that waits for peers can always have this many blocks.
    pub fn sms(&self) -> usize {
        self.0.topology.sms
    }

    /// Returns the default timeout of kernels' waits and of collective calls.
    pub fn timeout(&self) -> Duration {
        self.0.control.deadline.span
    }

    /// Returns the settings as they were when this rank connected.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Returns the route by which puts reach `peer`, or `None` if there is no such rank.
    pub fn route(&self, peer: usize) -> Option<Route> {
        (peer < self.size()).then(|| self.0.route(peer))
    }

    /// Allocates `len` zeroed elements on this rank's device, like `cudaMalloc`. Peers cannot access them.
    ///
    /// # Errors
    /// `Invalid` if they take 2^48 bytes or more, `System` if memory runs out, and the other
    /// [common errors](Communicator#errors).
    #[track_caller]
    pub fn buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.0.control.link.refuse_child()?;
        Ok(self.buffer_in(Memory::private(self.0.device, memory::bytes_of::<T>(len)?)?, len))
    }

    #[track_caller]
    fn buffer_in<T: Pod>(&self, memory: Memory, len: usize) -> Buffer<T> {
        if self.0.control.checked.get().is_some() {
            let label = Label::Buffer { made: Caller::site(), element: size_of::<T>() };
            memory.shadow.get_or_init(|| Shadow::new(label, len * size_of::<T>()).into());
        }
        Buffer::whole(Arc::new(memory), len)
    }

    /// Allocates `len` zeroed elements of pinned host memory, like `cudaHostAlloc`. The CPU and this rank's kernels
    /// both reach them at [`Buffer::as_ptr`], but must never both make atomic updates to one word.
    ///
    /// # Errors
    /// Fails as [`buffer`](Self::buffer) does.
    #[track_caller]
    pub fn host_buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.0.control.link.refuse_child()?;
        let memory = Memory::pinned(self.0.device, memory::bytes_of::<T>(len)?.max(1))?;
        Ok(self.buffer_in(memory, len))
    }

    /// Allocates a buffer on this rank's device and copies `data` into it, like `cudaMalloc` and `cudaMemcpy`.
    ///
    /// # Errors
    /// Fails as [`buffer`](Self::buffer) does.
    #[track_caller]
    pub fn buffer_from<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        let buffer = self.buffer(data.len())?;
        buffer.memory.initialise(bytemuck::cast_slice(data))?;
        Ok(buffer)
    }

    /// Collective: blocks the calling thread until every rank has called it, like `MPI_Barrier`. Unlike
    /// `nvshmem_barrier_all`, it waits for no put, and for no stream. NCCL has no barrier on the host.
    ///
    /// # Errors
    /// Returns the [errors of a collective call](Communicator#errors).
    pub fn barrier(&self) -> Result<()> {
        self.0.control.begin("barrier").all_ok(Ok(()))
    }

    /// Collective: returns every rank's `part`, in rank order, like `MPI_Allgatherv`. The parts can differ in length.
    /// They pass through rank 0's host, so this suits results and settings; `ncclAllGather`'s equivalent is
    /// `Collectives::all_gather`.
    ///
    /// # Errors
    /// `Invalid` if the parts exceed 128 MiB in all, `Mismatch` if the ranks differ in `T`, and the other
    /// [errors of a collective call](Communicator#errors).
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
    /// Wraps device memory that the caller owns, such as a PyTorch tensor, without copying it.
    ///
    /// # Errors
    /// `Invalid` if `start` is not aligned for `T`, or if the elements take 2^48 bytes or more.
    ///
    /// # Safety
    /// `start` is valid for reads and writes of `len` elements on `comm`'s device, for as long as
    /// any launch, graph or copy uses the buffer.
    #[track_caller]
    pub unsafe fn from_raw_parts(comm: &Communicator, start: *mut T, len: usize) -> Result<Self> {
        ensure!(
            start.is_aligned(),
            "address {start:?} is not aligned to {} bytes",
            align_of::<T>()
        );
        let memory = Memory::foreign(comm.0.device, start as u64, memory::bytes_of::<T>(len)?);
        Ok(comm.buffer_in(memory, len))
    }
}

/// A forked child leaks the communicator. Freeing it would join threads that the child does not have, and deregister
/// memory from the parent's NIC.
impl Drop for Communicator {
    fn drop(&mut self) {
        if self.0.control.link.is_inherited() {
            std::mem::forget(self.0.clone());
        }
    }
}
