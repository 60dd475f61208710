//! The host side of warpwire: communicators, symmetric windows, devcomms, launches and MoE.
//!
//! ```
//! use warpwire::{Communicator, Requirements};
//!
//! let sums = Communicator::builder().run_threads(3, |comm| {
//!     let stream = comm.stream()?;
//!     let inbox = comm.window::<f32>("inbox", 1024)?;
//!     let devcomm = comm.devcomm(Requirements::new().signals(1).barriers(1))?;
//!     // devcomm.launch(&stream, Grid::new(1, 256), my_kernel(&inbox))?;
//!     stream.read(&inbox.local()).map(|data| data.iter().sum::<f32>())
//! })?;
//! assert_eq!(sums, [0.0; 3]);
//! # Ok::<(), warpwire::Error>(())
//! ```
//!
//! Kernels are written with `warpwire-device`. A *collective* call is made by every rank, in the
//! same order and with the same arguments; if they differ, every rank gets an error that says how.

mod bind;
mod collectives;
mod moe;
mod norm;
mod placement;
pub mod plugin;

pub use collectives::{
    Algorithm, Collectives, CollectivesBuilder, DType, Element, Factor, Operand, ReduceOp, Transfer,
};
pub use moe::prefill::{
    DispatchOptions, Prefill, PrefillBuilder, PrefillLayout, PrefillTraffic, RoutedCounts, Routing,
    RowIndex, TopK,
};
pub use moe::{Batch, ExpertOutputs, Moe, MoeBuilder, MoeFormat, MoeShape, SentCall};
pub use norm::{FusedNorm, NormArrays, NormOutput};
pub use warpwire_bootstrap::{Error, ErrorCode, ErrorKind, Job, MAX_RANKS, Rendezvous, Result};
pub use warpwire_device::{Bf16, E4m3, F16, Pod};
pub use warpwire_runtime::communicator::Communicator;
pub use warpwire_runtime::cuda::{GpuInfo, gpus};
pub use warpwire_runtime::devcomm::DevComm;
pub use warpwire_runtime::lifecycle::{Builder, Invitation};
pub use warpwire_runtime::memory::{Buffer, Location};
pub use warpwire_runtime::queue::Grid;
pub use warpwire_runtime::requirements::Requirements;
pub use warpwire_runtime::rma::{LocalMemory, Pages, Rma, RmaBuilder, WaitOutcome};
pub use warpwire_runtime::route::Route;
pub use warpwire_runtime::settings::{DeviceKind, Setting, SettingSource, Settings};
pub use warpwire_runtime::stream::{Graph, Stream};
pub use warpwire_runtime::suspend::WindowSet;
pub use warpwire_runtime::window::{Segment, Window, WindowBuilder, WindowMemory};
use warpwire_simt::launcher::Holds;
pub use warpwire_simt::launcher::{Arg, Call};

/// For the Python package, the C libraries and the command. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use warpwire_kernels::HAS_PTX;
    pub use warpwire_runtime::foreign::FUNCTION_REGISTERS;

    pub use crate::collectives::{
        DirectLink, Forecast, LinkFile, Links, NetworkLink, Operation, Question, any_tag, follow,
        forecast, forecast_on, growing, is_busy, planning_by, standing_for,
    };
    pub use crate::moe::prefill::dispatch_as;
    pub use crate::moe::raw::RawPlan;
    pub use crate::placement::Placement;
}
