//! Runs launches and copies in order, on a GPU or on the emulator. A [`Stream`](crate::stream::Stream) adds the
//! checks.

pub(crate) mod cpu;
pub(crate) mod cuda;
mod resources;
mod waiter;

use std::sync::Arc;

use warpwire_abi::Dimensions;
use warpwire_bootstrap::Result;
use warpwire_simt::launcher::Call;

pub(crate) use self::resources::{Emulation, Resources, header_for};
pub(crate) use self::waiter::{Awaited, Waiter};
use crate::device::Device;
use crate::memory::Buffer;

/// The shape of a launch, like CUDA's `<<<blocks, threads, shared_bytes>>>`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Grid {
    pub(crate) blocks: usize,
    pub(crate) threads: usize,
    pub(crate) shared_bytes: usize,
    /// `None` if a size along y or z is past CUDA's limit.
    pub(crate) dimensions: Option<Dimensions>,
    /// The number, from `report::number_call`, of the library's call that the launch serves; or zero.
    pub(crate) call: u32,
}

impl Grid {
    pub(crate) fn for_call(self, name: &'static str) -> Self {
        Self { call: crate::report::number_call(name), ..self }
    }

    /// Returns a grid of `blocks` blocks of `threads` threads each. A launch needs `threads` to be a multiple of 32.
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks, threads, shared_bytes: 0, dimensions: Some(Dimensions::FLAT), call: 0 }
    }

    /// Returns a grid with these numbers of blocks along x, y and z, and of threads in each block, like CUDA's `dim3`s.
    /// A launch needs a block's threads to be a multiple of 32 in all, and at most 65,535 blocks along y and along z.
    pub fn new_3d(blocks: [usize; 3], threads: [usize; 3]) -> Self {
        let all = |sizes: [usize; 3]| sizes.into_iter().fold(1, usize::saturating_mul);
        let folds = |[_, y, z]: [usize; 3]| Some([y.try_into().ok()?, z.try_into().ok()?]);
        let dimensions = folds(blocks)
            .zip(folds(threads))
            .map(|(blocks, threads)| Dimensions::new(blocks, threads));
        Self { dimensions, ..Self::new(all(blocks), all(threads)) }
    }

    /// Gives each block this many bytes of dynamic shared memory. The default is none.
    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }
}

pub(crate) enum Queue {
    Cpu(cpu::CpuQueue),
    Cuda(cuda::CudaQueue),
}

impl Queue {
    pub(crate) fn new(device: Device, checked: Option<warpwire_check::Stream>) -> Result<Self> {
        match device {
            Device::Cpu => cpu::CpuQueue::new(checked).map(Self::Cpu),
            Device::Cuda(gpu) => cuda::CudaQueue::new(gpu).map(Self::Cuda),
        }
    }

    pub(crate) fn cuda(&self) -> Option<&cuda::CudaQueue> {
        if let Self::Cuda(queue) = self { Some(queue) } else { None }
    }

    pub(crate) fn checked(&self) -> Option<&warpwire_check::Stream> {
        if let Self::Cpu(queue) = self { queue.checked.as_deref() } else { None }
    }

    pub(crate) fn launch(&self, resources: &Arc<Resources>, grid: Grid, call: &Call) -> Result<()> {
        match self {
            Self::Cpu(queue) => queue.launch(resources, grid, call, None),
            Self::Cuda(queue) => queue.launch(resources, grid, call, &|_| Ok(())),
        }
    }

    pub(crate) fn copy(&self, to: Buffer<u8>, from: Buffer<u8>) -> Result<()> {
        match self {
            Self::Cpu(queue) => queue.copy(to, from),
            Self::Cuda(queue) => queue.copy(to, from),
        }
    }

    pub(crate) fn synchronize(&self, waiter: &mut Waiter) -> Result<()> {
        match self {
            Self::Cpu(queue) => queue.synchronize(),
            Self::Cuda(queue) => queue.synchronize(waiter),
        }
    }
}
