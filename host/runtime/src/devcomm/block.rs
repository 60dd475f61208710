//! A devcomm's memory.

use std::sync::Arc;

use parking_lot::Mutex;
use warpwire_bootstrap::Result;

use crate::collective::CollectiveCall;
use crate::live::Live;
use crate::memory::Residency;
use crate::network::{Attached, Registered};
use crate::rank::Rank;
use crate::symmetric::Symmetric;
use crate::window::{Offloaded, Suspendable};

static LIVE: Live<Block> = Live::new();

/// The resource block, and its place in the network.
pub(crate) struct Block {
    number: u64,
    memory: Symmetric,
    network: Option<(Attached, Registered)>,
    residency: Arc<Residency>,
    offloaded: Mutex<Option<Offloaded>>,
}

impl Block {
    pub(super) fn new(
        rank: &Rank,
        number: u64,
        memory: Symmetric,
        network: Option<(Attached, Registered)>,
    ) -> Arc<Self> {
        let residency = Arc::new(Residency::new("the devcomm".to_owned(), None));
        let block =
            Arc::new(Self { number, memory, network, residency, offloaded: Mutex::new(None) });
        LIVE.add(rank.id, &block);
        block
    }

    /// Those of `rank` that are alive, by number.
    pub(crate) fn all_of(rank: &Rank) -> Vec<Arc<Self>> {
        LIVE.of(rank.id)
    }
}

impl Suspendable for Block {
    fn number(&self) -> u64 {
        self.number
    }

    fn memory(&self) -> &Symmetric {
        &self.memory
    }

    fn residency(&self) -> &Arc<Residency> {
        &self.residency
    }

    fn offloaded(&self) -> &Mutex<Option<Offloaded>> {
        &self.offloaded
    }

    fn withdraw(&self) {
        self.network.iter().for_each(|(_, registered)| registered.withdraw());
    }

    fn expose(&self, _: &Rank, call: &mut CollectiveCall<'_>) -> Result<()> {
        self.network.iter().try_for_each(|(attached, registered)| {
            attached.expose(call, registered, &self.memory.own)
        })
    }
}
