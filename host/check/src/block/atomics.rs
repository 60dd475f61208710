//! Remote atomics: rule 12 of the contract.
//!
//! The route makes the update somewhere between the call's start and its end. So it releases at the start, and acquires at
//! the end all that has been released by then.

use warpwire_simt::Scope;
use warpwire_simt::event::{Place, Transfer};
use warpwire_simt::observer::Site;

use super::Block;
use crate::access::{Action, Class};
use crate::clock::Clock;
use crate::finding::Checked;
use crate::known::Join;

/// Keeps a cell's release sequence from that of the owner's own atomics on the word, which synchronise with no remote ones.
const APART: usize = 1;

impl Block<'_> {
    pub(super) fn remote_atomic(
        &mut self,
        by @ (leader, site): (u32, Site),
        atomic: Transfer,
    ) -> Checked {
        let (Transfer { context, peer, remote, sharers, .. }, launch) =
            (atomic, self.memory.launch);
        self.use_queue(by, context, sharers)?;
        let Some(shadow) = launch.remote(remote, peer as usize, site) else { return Ok(()) };
        // A plain store to the cell can come before the release that this reads.
        self.acquire_cell(by, peer, remote);
        let (offset, arrived) = (remote.offset as usize, self.arrival_plane(context, peer));
        let (origin, view) = self.threads.act(
            leader,
            site,
            (Action::RemoteAtomic, Class::AtomicWrite(Scope::System)),
        );
        shadow.access(offset..offset + 8, origin, &view)?;

        let (me, clock) = (self.threads.stamp(leader), self.threads.publish(leader));
        let carried =
            clock.join(&clock.known.projected(launch.stream.host, [arrived].into_iter()).into());
        let released = [Clock::default(), Clock::default(), carried];
        shadow.chunk(offset).sequences.entry(offset + APART).or_default().release(me, &released);
        Ok(())
    }

    pub(super) fn acquire_cell(&mut self, (leader, site): (u32, Site), peer: u32, cell: Place) {
        let Some(shadow) = self.memory.launch.remote(cell, peer as usize, site) else { return };
        let (offset, me) = (cell.offset as usize, self.threads.stamp(leader));
        if let Some(sequence) = shadow.chunk(offset).sequences.get(&(offset + APART)) {
            sequence.offers(me).for_each(|(_, clock)| self.threads.learn(leader, clock));
        }
    }
}
