//! Detects a deadlock of a rank that is waiting for its last calls to finish before it leaves.
//!
//! It may be waiting for a peer that in turn waits for a call which it will never make. No single wait can see
//! that, so the leaving rank announces how many calls it has made, and its peers compare that with their own
//! counts.

use std::collections::BTreeMap;

use super::Link;
use super::news::Shared;
use crate::wire::{Calls, ToRoot};

#[derive(Default)]
pub(super) struct Ledger {
    own: Calls,
    /// For each rank that has announced its final counts: its collectives, and its sends, receives and signals with
    /// this one.
    closed: BTreeMap<usize, [u64; 4]>,
    /// Some calls are in a graph, whose replays nobody counts, so the counts are too low.
    partial: bool,
}

impl Ledger {
    /// Returns the message that expels a rank whose final counts are too low, once for each such rank.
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
    /// Counts `transfers`, each given as whether it sends and its peer. An empty list counts one collective.
    pub fn count(&self, transfers: &[(bool, usize)]) {
        self.shared.audit(|Ledger { own, .. }| {
            own.collectives += u64::from(transfers.is_empty());
            for &(sends, peer) in transfers {
                own.transfers.entry(peer).or_default()[usize::from(!sends)] += 1;
            }
        });
    }

    /// Counts `count` signals for each of `peers`: sent to it if `sends`, and otherwise awaited from it.
    pub fn count_signals(&self, sends: bool, peers: &[usize], count: u64) {
        self.shared.audit(|Ledger { own, .. }| {
            for &peer in peers {
                let counted = &mut own.transfers.entry(peer).or_default()[2 + usize::from(!sends)];
                *counted = counted.saturating_add(count);
            }
        });
    }

    /// Stops comparing this rank's counts, because some of its calls cannot be counted.
    pub fn void_ledger(&self) {
        self.shared.state.lock().ledger.partial = true;
    }

    /// Announces this rank's final counts. A peer that has counted more then declares this rank failed.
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
