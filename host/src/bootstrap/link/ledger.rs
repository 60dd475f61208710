//! Finding out that a rank which waits for its last calls before it leaves does so in vain.
//!
//! It may be waiting for a peer that in turn waits for a call which it will never make. No wait can see
//! that, so the rank says how many calls it has made, and its peers compare that with their own.

use std::collections::BTreeMap;

use super::Link;
use super::news::Shared;
use crate::bootstrap::wire::{Calls, ToHub};

#[derive(Default)]
pub(super) struct Ledger {
    own: Calls,
    /// For each rank that makes no more: its collectives, its sends to this one, and its receives.
    closed: BTreeMap<usize, [u64; 3]>,
}

impl Ledger {
    /// Finds a rank that has made too few calls, once.
    fn objection(&mut self, me: usize) -> Option<ToHub> {
        let (rank, reason) = self.closed.iter().find_map(|(&rank, made)| {
            let [sends, receives] = self.own.with(rank);
            let needed = [self.own.collectives, receives, sends];
            let kind = (0..3).find(|&kind| made[kind] < needed[kind])?;
            let what = ["collectives", "sends to that rank", "receives from that rank"][kind];
            let (made, needed) = (made[kind], needed[kind]);
            Some((rank, format!("it is leaving, and rank {me} needs {needed} {what}, not {made}")))
        })?;
        self.closed.remove(&rank);
        Some(ToHub::Expel { rank, reason })
    }
}

impl Link {
    /// Counts a collective, or else these transfers: whether each sends, and its peer.
    pub(crate) fn count(&self, transfers: &[(bool, usize)]) {
        self.shared.audit(|Ledger { own, .. }| {
            own.collectives += u64::from(transfers.is_empty());
            for &(sends, peer) in transfers {
                own.transfers.entry(peer).or_default()[usize::from(!sends)] += 1;
            }
        });
    }

    /// Says that this rank will count no more calls. It fails as soon as a peer has counted more.
    pub(crate) fn close_ledger(&self) {
        let calls = self.shared.state.lock().ledger.own.clone();
        self.shared.send(&ToHub::LastCalls(calls));
    }
}

impl Shared {
    pub(super) fn note_last_calls(&self, rank: usize, calls: &Calls) {
        let [sends, receives] = calls.with(self.rank);
        self.audit(|ledger| _ = ledger.closed.insert(rank, [calls.collectives, sends, receives]));
    }

    fn audit(&self, change: impl FnOnce(&mut Ledger)) {
        let mut state = self.state.lock();
        change(&mut state.ledger);
        let objection = state.ledger.objection(self.rank);
        drop(state);
        objection.inspect(|objection| self.send(objection));
    }
}
