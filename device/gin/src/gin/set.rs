//! Setting a peer's signal.
//!
//! A signal is the sum of several words. A set reads all but one, and stores the difference in that. So
//! the value changes in one store, and a waiter never sees one that nobody has asked for. Across a network the reads and the
//! store are remote atomics: those wait for the earlier puts, and a link's recovery never repeats one, as it can a write.

use warpwire_abi::{AtomicUpdate, OpKind};
use warpwire_simt::thread;

use crate::inspect::TraceSpan;
use crate::route::direct;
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
        let _quiet = check::set(self, coop, (peer, set.word()), set.value);
        let trace = TraceSpan::transfer(self, OpKind::Signal, peer, 0, ());
        trace.end(coop, self.store_difference(coop, peer, set))
    }

    #[inline(always)]
    #[track_caller]
    fn store_difference(self, coop: impl Coop, peer: Peer, set: SignalSet) -> Result<()> {
        let (word, mut rest, mut nth) = (set.word(), set.value, 0);
        if word.table.is_direct(self.comm, peer) {
            direct::send(self, coop, peer, (), || ())?;
        }
        while self.comm.network
            && let Some(other) = set.other_word(self.comm, nth)
        {
            thread::keep_rolled();
            nth += 1;
            rest = rest.wrapping_sub(match other.direct(self.comm, peer) {
                Some(other) => other.atomic(0, Scope::System).load(Ordering::Relaxed),
                None => self.ask(coop, (peer, other), AtomicUpdate::Add(0))?,
            });
        }
        match word.direct(self.comm, peer) {
            // Released to `Words::acquire`.
            Some(word) if coop.is_leader() => {
                word.atomic(0, Scope::System).store(rest, Ordering::Release)
            }
            Some(_) => {}
            None => {
                let old = self.ask(coop, (peer, word), AtomicUpdate::Add(0))?;
                self.ask(coop, (peer, word), AtomicUpdate::Add(rest.wrapping_sub(old)))?;
            }
        }
        Ok(())
    }
}
