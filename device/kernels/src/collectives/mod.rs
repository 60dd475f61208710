//! Collectives, and sends and receives.
//!
//! A [`Plan`] says who sends what to whom, so four kernels serve every collective, type and reduction:
//!
//! | Kernel | Serves |
//! |---|---|
//! | [`flagged()`] | Small calls among direct peers |
//! | [`short()`] | Small calls across a network |
//! | [`staged()`] | Calls of any size, in which each rank sends straight to the others. [`staged_small()`] is a leaner build of it. |
//! | [`hierarchical()`] | Large calls, within the hosts and between them in turn |
//!
//! [`multicast()`] serves a few calls on windows that have a multicast address.
//!
//! Block `b` talks only to block `b` of other ranks. Ranks that disagree on a call find out even if they chose different
//! kernels. Among direct peers, all open with the same exchange of labels. Across a network, the host launches
//! [`short()`] with no data ahead of the other two.
//!
//! All that lasts from call to call is in device memory, so a graph can be replayed.

mod arithmetic;
mod e5m2;
mod flagged;
mod fold;
mod hierarchical;
mod hosts;
mod inspect;
mod job;
mod label;
mod multicast;
mod pairs;
mod plan;
mod short;
mod staged;
mod step;
mod sum;
pub(crate) mod vectors;

pub use arithmetic::{Arithmetic, DType, ReduceOp};
pub use flagged::flagged;
pub use hierarchical::{BankLayout, hierarchical};
pub use hosts::{ENDS_HOST, Hosts};
pub use inspect::{mark, mark_call};
pub use job::staged_shared_bytes;
pub use label::{Disagreement, Label, MAX_COUNT, MAX_PIECES, ROOT_SHIFT};
pub use multicast::{MULTICAST_SHARED_BYTES, multicast};
pub use pairs::{BATCH, Channels, Passage, SLOTS, Transfer, Transfers, transfer};
pub use plan::{BlockState, Plan, Ranks, SPLITS_AT_ONCE, Workspace, store_splits};
pub use short::{Mail, MailShape, Message, short};
pub use staged::{staged, staged_small};

/// Threads in a block of each kernel.
pub const THREADS: usize = 512;

/// The unit of reductions and of flagged values.
pub const VECTOR_BYTES: usize = size_of::<warpwire_device::Vec16>();
