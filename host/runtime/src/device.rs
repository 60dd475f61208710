//! The machine that runs a rank's kernels.

use std::fmt;

use crate::cuda::Gpu;
use crate::settings::DeviceKind;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Device {
    Cpu,
    Cuda(&'static Gpu),
}

impl Device {
    pub(crate) fn gpu(self) -> Option<&'static Gpu> {
        match self {
            Self::Cpu => None,
            Self::Cuda(gpu) => Some(gpu),
        }
    }

    pub(crate) fn kind(self) -> DeviceKind {
        match self {
            Self::Cpu => DeviceKind::Cpu,
            Self::Cuda(_) => DeviceKind::Cuda,
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("the CPU emulator"),
            Self::Cuda(gpu) => gpu.fmt(f),
        }
    }
}
