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
mod bootstrap;
mod buffer;
mod collectives;
mod communicator;
mod cuda;
mod deadline;
mod devcomm;
mod device;
mod error;
mod fork;
mod gdaki;
mod hold;
mod identity;
mod inspector;
mod launch;
mod library;
mod limits;
mod memory;
mod moe;
mod network;
mod notice;
pub mod plugin;
mod report;
mod requirements;
mod rma;
mod settings;
mod stall;
mod status;
mod stream;
mod watchdog;
mod window;

pub use bootstrap::{Job, Rendezvous};
pub use buffer::Buffer;
pub use collectives::{
    Algorithm, Collectives, CollectivesBuilder, DType, Element, Operand, ReduceOp, Transfer,
};
pub use communicator::{Builder, Communicator, Invitation, MAX_RANKS};
pub use cuda::{GpuInfo, gpus};
pub use devcomm::DevComm;
pub use device::DeviceKind;
pub use error::{Error, ErrorKind, Result};
pub use launch::Grid;
pub use memory::Location;
pub use moe::prefill::{
    Prefill, PrefillBuilder, PrefillLayout, PrefillTraffic, RoutedCounts, Routing, TopK,
};
pub use moe::{Batch, ExpertOutputs, Moe, MoeBuilder, MoeFormat, MoeShape, SentCall};
pub use network::Route;
pub use requirements::Requirements;
pub use rma::{LocalMemory, Rma, RmaBuilder};
pub use settings::{Setting, SettingSource, Settings};
pub use stream::{Graph, Stream};
pub use warpwire_device::{Bf16, E4m3, F16, Pod};
use warpwire_simt::launcher::Holds;
pub use warpwire_simt::launcher::{Arg, Call};
pub use window::{Segment, Window, WindowBuilder, WindowMemory, WindowSet};

/// For the Python package. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use warpwire_kernels::HAS_PTX;
    pub use warpwire_simt::form::Kind;

    pub use warpwire_proxy::clock::Instant;

    pub use crate::bootstrap::exiting;
    pub use crate::library::{Argument, LoadedKernel, load};
    pub use crate::moe::raw::RawPlan;
    pub use crate::stream::mark::{Mark, check, keep, mark, point, release};
}
