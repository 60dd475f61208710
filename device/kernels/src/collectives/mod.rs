//! Collectives, and sends and receives.
//!
//! A [`Plan`] says who sends what to whom, so two kernels serve every collective, type and
//! reduction: [`flagged`] for small sizes among direct peers, and [`staged`] for the rest. Only 8-bit
//! floats and premultiplied sums take a second build of that, [`staged_rare`]. Block `b`
//! talks only to block `b` of each other rank. Both kernels open with the same exchange of labels, so
//! ranks that disagree on a call find out even if they chose different kernels.
//!
//! All that lasts from call to call is in device memory, so a graph can be replayed.

mod arithmetic;
mod e5m2;
mod flagged;
mod inspect;
mod label;
mod pairs;
mod plan;
mod runs;
mod staged;
mod step;
pub(crate) mod vectors;

pub use arithmetic::{Arithmetic, DType, ReduceOp};
pub use flagged::flagged;
pub use inspect::{mark, mark_call};
pub use label::{Disagreement, Label, MAX_COUNT, MAX_PIECES, ROOT_SHIFT};
pub use pairs::{BATCH, Channels, Passage, SLOTS, Transfer, Transfers, transfer};
pub use plan::{BlockState, Plan, Ranks, SPLITS_AT_ONCE, Workspace, store_splits};
pub use staged::{STAGED_SHARED_BYTES, staged, staged_rare};

/// Threads in a block of each kernel.
pub const THREADS: usize = 512;

/// The unit of reductions and of flagged values.
pub const VECTOR_BYTES: usize = size_of::<warpwire_device::Vec16>();
