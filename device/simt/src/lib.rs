//! The SIMT machine, twice: as PTX for NVIDIA GPUs, and as an emulator for any CPU.
//!
//! This crate is internal: `warpwire-device` wraps it in safe types. Both machines export the same
//! functions from `thread`, `sync`, `warp`, `mem`, `multimem`, `bulk`, `atomic`, `float`, `matrix`, `promise` and `check`. No other
//! crate holds inline PTX or asks what it is compiled for.
#![cfg_attr(target_arch = "nvptx64", no_std, allow(internal_features))]
#![cfg_attr(
    target_arch = "nvptx64",
    feature(abi_unadjusted, allow_internal_unstable, asm_experimental_arch, link_llvm_intrinsics)
)]

#[cfg(not(target_arch = "nvptx64"))]
mod cpu;
#[cfg(not(target_arch = "nvptx64"))]
pub use cpu::*;

#[cfg(target_arch = "nvptx64")]
mod nvptx;
#[cfg(target_arch = "nvptx64")]
pub use nvptx::*;

#[cfg(not(target_feature = "sm_89"))]
mod e4m3;
pub mod event;
pub mod foreign;
pub mod form;
mod host_only;
pub mod layout;
#[cfg(any(test, all(target_arch = "nvptx64", not(feature = "foreign"))))]
mod remainder;

use core::sync::atomic::Ordering;

/// Whether this is the GPU's build, and not the emulator's.
pub const ON_GPU: bool = cfg!(target_arch = "nvptx64");

/// Lanes in a warp.
pub const WARP_SIZE: u32 = 32;

/// Named barriers in a block.
pub const NAMED_BARRIERS: u32 = 16;

/// The addresses and sizes of bulk copies are multiples of this.
pub const BULK_ALIGN: usize = 16;

/// The bulk buffers that a block can have at once: one for each bit of a word.
pub const BULK_BUFFERS: u32 = u64::BITS;

/// The barriers of each.
pub const BULK_BARRIERS: usize = 4;

/// The threads for which an atomic operation or a fence holds, like CUDA's `cuda::thread_scope`.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// The caller's block, like `thread_scope_block`.
    Block,
    /// The caller's GPU, like `thread_scope_device`. Ranks may be on different GPUs, so this serves within a
    /// rank only.
    Gpu,
    /// Every GPU and CPU, like `thread_scope_system`.
    System,
}

/// Where a load or a read-modify-write takes place.
#[derive(Clone, Copy, Debug)]
pub struct Reach {
    /// For whom it is atomic.
    pub scope: Scope,
    /// The word is known not to be in shared memory. Otherwise a GPU has to wait for the answer, and
    /// to carry a slow path.
    pub global: bool,
}

/// The threads that a caller has promised are the only users of a context's queue.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Sharers {
    /// The threads of its block.
    pub in_block: bool,
    /// The thread itself.
    pub alone: bool,
}

/// The floats that the 16 bytes of a reducing load hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lanes {
    /// Four `f32`s.
    F32,
    /// Eight IEEE halves.
    F16,
    /// Eight bfloat16s.
    Bf16,
}

/// An atomic read-modify-write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    /// Wrapping addition.
    Add,
    /// Unsigned minimum.
    Min,
    /// Unsigned maximum.
    Max,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Addition of the floats that have these bits.
    AddFloat,
    /// Replacement.
    Swap,
}

/// The integers that have atomic operations.
///
/// # Safety
/// For every method, `at` is aligned and valid for reads and writes.
#[allow(clippy::missing_safety_doc, reason = "stated once, above")]
pub trait Word: bytemuck::Pod + Eq {
    /// Reads `at`.
    unsafe fn load(at: *mut Self, order: Ordering, reach: Reach) -> Self;
    /// Writes `at`.
    unsafe fn store(at: *mut Self, value: Self, order: Ordering, scope: Scope);
    /// Updates `at` and returns what it held.
    unsafe fn update(at: *mut Self, how: Update, by: Self, order: Ordering, reach: Reach) -> Self;
    /// Adds to `at` without waiting for an answer. It acquires nothing, whatever `order` is.
    unsafe fn add(at: *mut Self, value: Self, order: Ordering, reach: Reach);
    /// Writes `new` if `at` holds `old`, and returns what it held.
    unsafe fn swap_if(at: *mut Self, old: Self, new: Self, order: Ordering, scope: Scope) -> Self;
}

/// The routes that one variant of a kernel has. Those that it lacks cost it no register.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routes {
    /// Only the direct one.
    Direct,
    /// That and the proxy's.
    Proxy,
    /// That and GDAKI.
    Gdaki,
}

/// What a kernel asks of its launches.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most threads in a block.
    pub max_threads: usize,
    /// How many such blocks must fit on an SM at once.
    pub min_blocks: usize,
    /// Barriers that each block takes.
    pub barriers_per_block: usize,
    /// Signals that each block takes.
    pub signals_per_block: usize,
    /// No block waits for another block or rank, so they need not all be resident.
    pub never_waits: bool,
}

impl Limits {
    /// Those of a kernel that names none.
    pub const DEFAULT: Self = Self {
        max_threads: 1024,
        min_blocks: 1,
        barriers_per_block: 0,
        signals_per_block: 0,
        never_waits: false,
    };

    /// Panics, which in a constant is an error of the build, if no GPU could meet them.
    #[must_use]
    pub const fn checked(self) -> Self {
        let Self { max_threads: threads, min_blocks: blocks, .. } = self;
        assert!(
            matches!(threads, 32..=1024) && threads.is_multiple_of(32),
            "max_threads is a multiple of 32, up to 1024"
        );
        assert!(
            matches!(blocks, 1..=32) && blocks * threads <= 2048,
            "min_blocks is from 1 to 32, and that many blocks of max_threads have at most 2048 threads"
        );
        self
    }
}
