//! Launching a kernel, and refusing launches that could hang.

use std::borrow::Borrow;

use warpwire_bootstrap::{Result, ensure, error};
use warpwire_simt::launcher::Call;
use warpwire_simt::launcher::Kernel;

use crate::caller::Caller;
use crate::cuda::{Gpu, cu_get, sys};
use crate::devcomm::DevComm;
use crate::device::Device;
use crate::memory::Memory;
use crate::queue::Grid;
use crate::stream::Stream;
use crate::window::Registration;

/// The shared memory that a block of an H100 can have, and how much of that warpwire reserves.
const EMULATED_SHARED_BYTES: (usize, usize) = (227 << 10, 512);

impl DevComm {
    /// Enqueues a kernel on `stream` and returns at once, like `nvshmemx_collective_launch`, or a CUDA launch with an
    /// `ncclDevComm` as an argument. The kernel's fault, if any, is reported by [`Stream::synchronize`] or
    /// [`check`](Self::check).
    ///
    /// # Errors
    /// A launch that is refused poisons nothing. It returns:
    /// - `Invalid` if the blocks could not all be resident at once, since the running ones could wait for ever on the
    ///   rest. See [`max_blocks`](Self::max_blocks). A kernel that is declared never to wait is exempt.
    /// - `Invalid` if the grid is empty, if its threads are not a multiple of 32 up to the kernel's limit, if it has
    ///   too much shared memory, or if the kernel needs more barriers or signals than the devcomm has.
    /// - `Invalid` if the stream or a buffer is on another device, or if a window belongs to another communicator or
    ///   is suspended. A window passed as a `View` must also be whole on every rank, and hold no signals or atomic
    ///   cells in host memory.
    /// - `Unavailable` if the kernel cannot run on this GPU, and `System` if the driver refuses the launch.
    /// - `Timeout` if the kernel is not loaded yet, and another one keeps running, so that CUDA cannot load it.
    /// - The error of [`check`](Self::check), if the devcomm is poisoned.
    #[track_caller]
    pub fn launch(&self, stream: &Stream, grid: Grid, call: impl Borrow<Call>) -> Result<()> {
        let (call, _caller) = (call.borrow(), Caller::note());
        let Kernel { name, limits, .. } = call.kernel();
        self.check()?;
        self.check_owners(stream, call)?;
        self.check_block(call.kernel(), grid)?;

        let blocks = grid.blocks;
        ensure!(
            (1..=i32::MAX as usize).contains(&blocks),
            "kernel `{name}` cannot have {blocks} blocks"
        );
        ensure!(
            grid.dimensions.is_some(),
            "kernel `{name}` can have at most 65535 blocks along y and along z"
        );
        let header = &self.resources.header;
        for (what, each, reserved) in [
            ("barriers", limits.barriers_per_block, header.barriers),
            ("signals", limits.signals_per_block, header.signals),
        ] {
            let needed = blocks.saturating_mul(each);
            ensure!(
                needed <= reserved as usize,
                "kernel `{name}` needs {needed} {what} for {blocks} blocks, and the devcomm has {reserved}"
            );
        }
        // One block for each SM of this rank's share always fits, which saves the slow occupancy query.
        let surely_fits = self.comm.gpu().is_some() && blocks <= self.comm.sms();
        if !surely_fits {
            let most = self.resident(call.kernel(), grid)?;
            if !limits.never_waits || most == 0 {
                self.check_resident(name, grid, most)?;
            }
        }
        stream.launch(self, grid, call)
    }

    /// Returns the most blocks of `call` that can be resident at once, with the threads and shared memory of `grid`,
    /// like `nvshmemx_collective_launch_query_gridsize`.
    ///
    /// # Errors
    /// `Invalid` if the kernel cannot have those threads or that shared memory, and `Unavailable` if it cannot run on
    /// this GPU.
    pub fn max_blocks(&self, grid: Grid, call: &Call) -> Result<usize> {
        self.check_block(call.kernel(), grid)?;
        self.resident(call.kernel(), grid)
    }

    /// Returns how many registers each thread of `call` uses with this devcomm's routes, or `None` on the emulator.
    /// CUDA's equivalent is `cudaFuncAttributes::numRegs`.
    ///
    /// # Errors
    /// `Unavailable` if the kernel cannot run on this GPU.
    pub fn registers(&self, call: &Call) -> Result<Option<usize>> {
        let function = |gpu: &Gpu| gpu.function(call.kernel(), self.resources.routes);
        Ok(self.comm.0.device.gpu().map(function).transpose()?.map(|one| one.registers))
    }

    /// Returns the most shared memory that a launch of `call` can ask for with [`Grid::shared_bytes`]. That is a
    /// little under 227 KiB on Hopper, on a B200 and on the emulator, 163 KiB on an A100, and 99 KiB on an L40S or an
    /// RTX card. CUDA's equivalent is `cudaDevAttrMaxSharedMemoryPerBlockOptin`.
    ///
    /// # Errors
    /// [`Unavailable`](warpwire_bootstrap::ErrorKind::Unavailable) if the kernel cannot run on this GPU.
    pub fn max_shared_bytes(&self, call: &Call) -> Result<usize> {
        self.shared_room(call.kernel())
    }

    fn shared_room(&self, kernel: &'static Kernel) -> Result<usize> {
        let (all, taken) = match self.comm.0.device {
            Device::Cpu => EMULATED_SHARED_BYTES,
            Device::Cuda(gpu) => (
                gpu.info.max_shared_bytes,
                gpu.function(kernel, self.resources.routes)?.static_shared_bytes,
            ),
        };
        Ok(all.min(self.comm.0.max_shared_bytes) - taken)
    }

    fn resident(&self, kernel: &'static Kernel, grid: Grid) -> Result<usize> {
        let Device::Cuda(gpu) = self.comm.0.device else {
            return Ok(self.comm.0.topology.lanes / grid.threads);
        };
        // SAFETY: the function is that GPU's.
        unsafe {
            self.resident_on(gpu, gpu.function(kernel, self.resources.routes)?.handle.0, grid)
        }
    }

    /// # Safety
    /// `function` belongs to the primary context of `gpu`.
    pub(crate) unsafe fn resident_on(
        &self,
        gpu: &'static Gpu,
        function: sys::CUfunction,
        Grid { threads, shared_bytes, .. }: Grid,
    ) -> Result<usize> {
        let topology = &self.comm.0.topology;
        // The GPU spreads blocks over all SMs. Only while there are no more blocks than SMs is
        // one sure to be empty for a rank whose blocks need a whole one.
        if topology.on_device > 1 {
            return Ok(topology.sms);
        }
        let _current = gpu.enter()?;
        // SAFETY: the function belongs to the current context.
        let each = unsafe {
            cu_get!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                function,
                threads as i32,
                shared_bytes
            ))
        };
        Ok(each? as usize * topology.sms)
    }

    pub(crate) fn check_resident(&self, name: &str, grid: Grid, most: usize) -> Result<()> {
        ensure!(
            grid.blocks <= most,
            "kernel `{name}` has {} blocks of {} threads, but only {most} can be resident on {}, \
             which has {} rank(s)",
            grid.blocks,
            grid.threads,
            self.comm.0.device,
            self.comm.ranks_on_device()
        );
        Ok(())
    }

    fn check_block(
        &self,
        kernel: &'static Kernel,
        Grid { threads, shared_bytes, .. }: Grid,
    ) -> Result<()> {
        let (name, most) = (kernel.name, kernel.limits.max_threads);
        ensure!(
            (32..=most).contains(&threads) && threads.is_multiple_of(32),
            "kernel `{name}` takes a multiple of 32 threads up to {most}, not {threads}"
        );
        let most = self.shared_room(kernel)?;
        ensure!(
            shared_bytes <= most,
            "kernel `{name}` can have {most} bytes of shared memory, not {shared_bytes}"
        );
        Ok(())
    }

    fn check_owners(&self, stream: &Stream, call: &Call) -> Result<()> {
        let (rank, name) = (&self.comm.0, call.kernel().name);
        self.check_stream(name, stream)?;
        if let Some(refusal) = &call.holds().refusal {
            return Err(error!(Invalid, "kernel `{name}` is refused: {refusal}"));
        }
        for held in &call.holds().memory {
            if let Some(Memory { device, .. }) = held.downcast_ref() {
                ensure!(
                    *device == rank.device,
                    "kernel `{name}` runs on {}, but a buffer is on {device}",
                    rank.device
                );
            }
            held.downcast_ref().map_or(Ok(()), |window| self.check_window(name, window))?;
        }
        Ok(())
    }

    pub(crate) fn check_stream(&self, name: &str, stream: &Stream) -> Result<()> {
        let (ours, theirs) = (self.comm.0.device, stream.device());
        ensure!(ours == theirs, "kernel `{name}` runs on {ours}, but its stream is on {theirs}");
        stream.check_checker(self)
    }

    pub(crate) fn check_window(&self, name: &str, window: &Registration) -> Result<()> {
        ensure!(
            window.owner == self.comm.0.id,
            "window {:?}, passed to kernel `{name}`, belongs to another communicator",
            window.name
        );
        Ok(())
    }
}
