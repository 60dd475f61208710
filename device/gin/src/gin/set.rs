//! Setting a peer's signal.
//!
//! A signal is the sum of two words. A set reads the one that networks add to, and stores the difference in the other. So
//! the value changes in one store, and a waiter never sees one that nobody has asked for. Across a network the read is a
//! remote atomic, which also holds the store back until the earlier puts have landed.

use warpwire_abi::{AtomicUpdate, OpKind};

use crate::inspect::TraceSpan;
use crate::route::{direct, gdaki, proxy};
use crate::{Coop, Gin, Notify, Ordering, Peer, Result, Scope, SignalSet, check};

impl Gin {
    /// Makes the set that `then` asks for, if any, after a put with this `outcome`.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn then_set(
        self,
        coop: impl Coop,
        peer: Peer,
        then: impl Notify,
        outcome: Result<()>,
    ) -> Result<()> {
        match then.set() {
            Some(set) if outcome.is_ok() => self.set(coop, peer, set),
            _ => outcome,
        }
    }

    #[inline(always)]
    #[track_caller]
    fn set(self, coop: impl Coop, peer: Peer, set: SignalSet) -> Result<()> {
        let (stored, added) = set.words();
        let _quiet = check::set(self, coop, (peer, stored), set.value);
        let trace = TraceSpan::transfer(self, OpKind::Signal, peer, 0, ());
        let outcome = match (stored.direct(self.comm, peer), added.direct(self.comm, peer)) {
            (Some(stored), Some(added)) => {
                let outcome = direct::send(self, coop, peer, (), || ());
                if coop.is_leader() && outcome.is_ok() {
                    let added = if self.comm.network {
                        added.atomic(0, Scope::System).load(Ordering::Relaxed)
                    } else {
                        0
                    };
                    // Released to `Words::acquire`.
                    stored
                        .atomic(0, Scope::System)
                        .store(set.value.wrapping_sub(added), Ordering::Release);
                }
                outcome
            }
            _ => match self
                .ask(coop, (peer, added), AtomicUpdate::Add(0))
                .map(|added| set.value.wrapping_sub(added))
            {
                Ok(rest) if self.comm.gdaki => gdaki::put_value(self, coop, peer, stored, rest, ()),
                Ok(rest) => proxy::put_value(self, coop, peer, stored, rest, ()),
                Err(fault) => Err(fault),
            },
        };
        trace.end(coop, outcome)
    }
}
