//! Finding out that a rank which waits for its last calls before it leaves does so in vain.
//!
//! It may be waiting for a peer that in turn waits for a call which it will never make. No wait can see
//! that, so the rank says how many calls it has made, and its peers compare that with their own.

use std::collections::BTreeMap;

use super::Link;
use super::news::Shared;
use crate::wire::{Calls, ToRoot};

#[derive(Default)]
pub(super) struct Ledger {
    own: Calls,
    /// For each rank that makes no more: its collectives, and its sends, receives and signals with this one.
    closed: BTreeMap<usize, [u64; 4]>,
    /// Some calls are in a graph, whose replays nobody counts.
    partial: bool,
}

impl Ledger {
    /// Finds a rank that has made too few calls, once.
    fn objection(&mut self, me: usize) -> Option<ToRoot> {
        if self.partial {
            return None;
        }
        let (rank, reason) = self.closed.iter().find_map(|(&rank, made)| {
            let [sends, receives, _, awaited] = self.own.with(rank);
            let needed = [self.own.collectives, receives, sends, awaited];
            let kind = (0..4).find(|&kind| made[kind] < needed[kind])?;
            let what =
                ["collectives", "sends to that rank", "receives from that rank", "signals"][kind];
            let (made, needed) = (made[kind], needed[kind]);
            Some((rank, format!("it is leaving, and rank {me} needs {needed} {what}, not {made}")))
        })?;
        self.closed.remove(&rank);
        Some(ToRoot::Expel { rank, reason })
    }
}

impl Link {
    /// Counts a collective, or else these transfers: whether each sends, and its peer.
    pub fn count(&self, transfers: &[(bool, usize)]) {
        self.shared.audit(|Ledger { own, .. }| {
            own.collectives += u64::from(transfers.is_empty());
            for &(sends, peer) in transfers {
                own.transfers.entry(peer).or_default()[usize::from(!sends)] += 1;
            }
        });
    }

    /// Counts signals that this rank sends to each of `peers`, or else waits for.
    pub fn count_signals(&self, sends: bool, peers: &[usize], count: u64) {
        self.shared.audit(|Ledger { own, .. }| {
            for &peer in peers {
                let counted = &mut own.transfers.entry(peer).or_default()[2 + usize::from(!sends)];
                *counted = counted.saturating_add(count);
            }
        });
    }

    /// From now on this rank's counts prove nothing.
    pub fn void_ledger(&self) {
        self.shared.state.lock().ledger.partial = true;
    }

    /// Says that this rank will count no more calls. It fails as soon as a peer has counted more.
    pub fn close_ledger(&self) {
        let state = self.shared.state.lock();
        let calls = (!state.ledger.partial).then(|| ToRoot::LastCalls(state.ledger.own.clone()));
        drop(state);
        calls.inspect(|calls| self.shared.send(calls));
    }
}

impl Shared {
    pub(super) fn note_last_calls(&self, rank: usize, calls: &Calls) {
        let [sends, receives, signals, _] = calls.with(self.rank);
        let made = [calls.collectives, sends, receives, signals];
        self.audit(|ledger| _ = ledger.closed.insert(rank, made));
    }

    fn audit(&self, change: impl FnOnce(&mut Ledger)) {
        let mut state = self.state.lock();
        change(&mut state.ledger);
        let objection = state.ledger.objection(self.rank);
        drop(state);
        objection.inspect(|objection| self.send(objection));
    }
}
