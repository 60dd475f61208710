//! What windows and devcomms have in common, for suspending them.

use std::sync::Arc;

use parking_lot::Mutex;
use warpwire_bootstrap::Result;

use crate::collective::CollectiveCall;
use crate::memory::{Location, Memory, Residency};
use crate::rank::Rank;
use crate::symmetric::Symmetric;

pub(crate) trait Suspendable: Send + Sync {
    /// The number of the collective call that made it.
    fn number(&self) -> u64;

    fn memory(&self) -> &Symmetric;

    fn residency(&self) -> &Arc<Residency>;

    fn offloaded(&self) -> &Mutex<Option<Offloaded>>;

    /// Denies the network all access. No rank uses the memory.
    fn withdraw(&self);

    /// Collective: undoes [`withdraw`](Self::withdraw), as of the next all-gather.
    fn expose(&self, rank: &Rank, call: &mut CollectiveCall<'_>) -> Result<()>;
}

/// The offloaded state of suspended memory.
pub(crate) struct Offloaded {
    /// The locations whose memory was freed.
    pub(crate) locations: &'static [Location],
    /// Copies in host memory, each with its address and size in the window.
    pub(crate) copies: Vec<(Memory, u64, usize)>,
}
