//! The device API of warpwire. Kernels written with it call put, get and signal themselves, and run unchanged
//! on an NVIDIA GPU or on the CPU emulator. It corresponds to NCCL's device API (`nccl_device.h`) and to
//! NVSHMEM's device calls.
//!
//! ```
//! use warpwire_device::prelude::*;
//!
//! // With #[kernel] in front, this is a kernel.
//! fn all_to_all(block: Block, comm: DevComm, send: View<f32>, recv: View<f32>, round: u64) -> Result<()> {
//!     let (world, gin) = (comm.world(), comm.gin(0)?);
//!     let arrived = comm.signal(block.index())?;
//!     comm.barrier(block, world, block.index())?.sync()?;
//!     for peer in world.peers() {
//!         let from = send.chunk(peer, world).share_of(block);
//!         let to = recv.chunk(world.me(), world).share_of(block);
//!         gin.put(block, peer, to, from, arrived.add(1))?;
//!     }
//!     gin.wait(block, arrived, round * world.size() as u64)?;
//!     gin.flush(block)
//! }
//! ```
//!
//! A method that takes a [`Coop`] is collective: every thread of that group calls it, with the same arguments,
//! and all get the same result. The group's first thread is its *leader*. A *direct peer* is a rank whose
//! windows this rank can load from and store to (a member of NCCL's LSA team); any other is a *network peer*.
//! Sizes and offsets count elements, not bytes.
//!
//! Safe code cannot write out of bounds, and every wait for a signal, a peer or a queue has a deadline.
//! A failed call records a [`Fault`] for the host and returns it. A bad index, like a panic, records one and
//! *stops the thread*: the thread exits at once, and the CUDA context stays usable.
//!
//! Two mistakes can still hang a kernel with no report. One is a loop of your own that never ends, such
//! as a spin on a load: use [`DevComm::wait_until`]. The other, on a GPU, is threads of one group at
//! different [`Coop::sync`]s or collective calls; the emulator reports that.
//!
//! Spans, views, peers, signals and all other handles are good for one launch. None is `Send` or `Sync`,
//! so none can be kept in a static:
//!
//! ```compile_fail,E0277
//! static KEPT: std::sync::Mutex<Option<warpwire_device::Signal>> = std::sync::Mutex::new(None);
//! ```
#![no_std]

mod barrier;
mod bulk;
mod caller;
mod check;
mod clock;
mod comm;
mod coop;
mod entry;
mod fault;
mod float;
#[cfg(feature = "__foreign")]
#[doc(hidden)]
pub mod foreign;
mod gin;
mod grid;
mod inspect;
mod low_latency;
mod math;
mod matrix;
mod memory;
mod multimem;
mod notify;
mod reduce;
mod route;
mod team;
mod unroll;
mod wait;

pub use barrier::{Arrival, BarrierSession, HybridBarrier};
pub use bulk::BulkBuffer;
pub use bytemuck::{Pod, Zeroable};
pub use check::allow_races;
pub use comm::DevComm;
pub use coop::{Block, Coop, Part, Thread, Tile, Warp, WarpGroup};
pub use core::sync::atomic::Ordering;
pub use fault::{Fault, Result};
pub use float::{Bf16, E4m3, F16};
pub use gin::{AtomicCell, Compare, Gin, Sharing, Ticket};
pub use low_latency::{LowLatency, LowLatencySlot};
pub use math::{cos, exp, exp2, fma, log, log2, rsqrt, sin, sqrt, tanh};
pub use matrix::{Accumulator, Half, MatrixA, MatrixB};
pub use memory::{
    Atomic, AtomicNumber, AtomicWord, LocalMemory, RemoteMemory, SharedMemory, Span, UnevenView,
    Vec16, View, fence,
};
pub use multimem::Summable;
pub use notify::{
    Counter, CounterTick, Notify, Signal, SignalAdd, SignalCell, SignalSet, SignalUpdate, Waitable,
};
pub use reduce::{Reducible, Reduction, Spans, reduce_copy};
pub use team::{Peer, Team};
pub use warpwire_simt::{ON_GPU, Scope};

/// Turns a function into a kernel, like CUDA's `__global__`, and gives the host a launcher of the same name.
///
/// The function takes a [`Block`], a [`DevComm`] and then its own parameters, and returns
/// [`Result<()>`]. The launcher takes those own parameters and returns a `warpwire::Call`. Kernels
/// belong in the library of a package whose `build.rs` calls `warpwire_build::compile()`.
///
/// | Option | Meaning |
/// |---|---|
/// | `max_threads = N` | The largest block; 1,024 by default. A smaller one leaves each thread more registers. |
/// | `min_blocks = N` | Limits the registers so that `N` such blocks fit on an SM, as CUDA's `__launch_bounds__` does. |
/// | `barriers_per_block = N` | Refuses a launch unless the devcomm has `N` barriers for each block. |
/// | `signals_per_block = N` | Refuses a launch unless the devcomm has `N` signals for each block. |
/// | `never_waits` | Declares that no block waits for another block or rank, so not all need be resident at once. |
/// | `instances(<f32, 4>, <Bf16, 8>)` | The generic arguments for which a generic kernel is compiled. |
/// | `emulator_only` | Makes no GPU code, so the kernel can use `std`, and can be in a test or a program. |
///
/// Each `N` is a constant expression of type `usize`, and can use the kernel's generic parameters.
///
/// In a `never_waits` kernel, a block that does wait for one that has yet to start times out.
///
/// The launcher of an `unsafe fn` is unsafe too: its caller must meet the function's safety conditions at every
/// launch of the call.
///
/// The crate does not compile if a `cfg` lays a kernel's parameters out differently for the host and
/// for the GPU, whose build never has `debug_assertions`.
pub use warpwire_macros::kernel;

/// Lets a kernel take a struct, whose fields are any types that a kernel can take.
///
/// The struct must be `#[repr(C)]` and `Copy`. The host gets a matching struct, with `Arg` at the end of its
/// name, and fills each field as it would pass that parameter:
///
/// ```
/// use warpwire_device::prelude::*;
///
/// #[derive(Clone, Copy, Param)]
/// #[repr(C)]
/// pub struct Rod {
///     pub cells: Span<f32>,
///     pub halo: View<f32>,
///     pub rate: f32,
/// }
///
/// // On the host: `diffuse(RodArg { cells: &buffer, halo: &window, rate: 0.25 })`
/// ```
pub use warpwire_macros::Param;

/// Re-exports the names that most kernels need.
pub mod prelude {
    pub use crate::{
        Bf16, Block, Coop, DevComm, Ordering, Param, Part, Peer, Result, Scope, Span, Team, Vec16,
        View, Warp, fault, kernel, unroll,
    };
}

/// Returns the time in nanoseconds on a monotonic clock that the threads of one rank share. On a GPU this is
/// PTX's `%globaltimer`.
#[inline(always)]
pub fn now_ns() -> u64 {
    warpwire_simt::thread::now_ns()
}

/// For this crate's macros and for the host crate. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::entry::enter;
    pub use crate::fault::{Number, Origin, raise, record};
    pub use crate::low_latency::skip_to_wrap;
    pub use warpwire_abi::CommHeader;
    pub use warpwire_simt as simt;
    pub use warpwire_simt::{Limits, kernel};
}

/// Keeps a handle on the thread that it was made for, and so within its launch.
type NotSend = core::marker::PhantomData<*const ()>;

mod sealed {
    pub trait Sealed {}
}
