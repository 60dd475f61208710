//! Barriers among ranks: rule 6 of the contract. They pair the ranks' arrivals as the routes do.

use std::collections::hash_map::Entry;

use warpwire_simt::Sharers;
use warpwire_simt::event::{Barrier, Members};
use warpwire_simt::observer::Site;

use super::Block;
use crate::access::{Action, Class};
use crate::finding::{Checked, Who, compare_windows, finding};
use crate::known::Join;
use crate::symmetric::Arrival;

fn ranks(Members { list, first, stride, size }: Members) -> impl Iterator<Item = u32> {
    (0..size).map(move |index| first + index * stride).map(move |entry| match list {
        0 => entry,
        // SAFETY: a team's entries lie within its list, which outlives the launch and does not change.
        _ => unsafe { (list as *const u32).add(entry as usize).read() },
    })
}

impl Block<'_> {
    pub(super) fn arrive(
        &mut self,
        by @ (leader, site): (u32, Site),
        barrier: Barrier,
        members: Members,
    ) -> Checked {
        let (Barrier { kind, index, contexts: [first, end], may_use_queues }, launch) =
            (barrier, self.memory.launch);
        let (devcomm, me) = (&launch.kernel.devcomm, launch.kernel.rank as u32);
        for context in (first..end).filter(|_| may_use_queues) {
            self.use_queue(by, context, Sharers { in_block: false, alone: false })?;
        }
        let access = self.threads.access(leader, site, (Action::Barrier { index }, Class::Write));
        let clock = self.threads.publish(leader);
        for peer in ranks(members) {
            // Groups that meet different peers can share an index.
            if peer != me && kind != Barrier::ON_SIGNAL {
                let at = devcomm.barrier(kind, index, peer);
                devcomm.parts[me as usize].access(
                    at..at + 1,
                    &access.origin,
                    &self.threads.view(leader),
                )?;
            }
            let planes = (first..end).map(|context| self.arrival_plane(context, peer));
            let carried = clock.join(&clock.known.projected(launch.stream.host, planes).into());
            let arrival = Arrival { access: access.clone(), contexts: [first, end], carried };
            // A rank waits for itself through no state, so each of its groups has its own.
            let to = if peer == me { self.own_pairing(leader) } else { peer };
            devcomm.arrivals.lock().entry([kind, index, me, to]).or_default().push_back(arrival);
        }
        Ok(())
    }

    /// No block is more than one round ahead of another, so two clocks serve a barrier.
    pub(super) fn sync_grid(
        &mut self,
        (leader, site): (u32, Site),
        index: u32,
        passed: bool,
    ) -> Checked {
        let (launch, phase) = (self.memory.launch, self.grid_phases.entry(index).or_default());
        let round = (index, *phase);
        *phase ^= passed;
        if passed {
            let all = launch.grid_arrivals.lock().get(&round).cloned();
            self.threads.learn(leader, &all.unwrap_or_default());
            return Ok(());
        }
        if self.threads.stamp(leader).block == 0 {
            // The stand-in of a rank's own arrivals serves no barrier among ranks.
            let (devcomm, me) = (&launch.kernel.devcomm, launch.kernel.rank);
            let (origin, view) =
                self.threads.act(leader, site, (Action::Barrier { index }, Class::Write));
            let at = devcomm.barrier(0, index, me as u32);
            devcomm.parts[me].access(at..at + 1, origin, &view)?;
        }
        let clock = self.threads.publish(leader);
        launch
            .grid_arrivals
            .lock()
            .entry(round)
            .and_modify(|all| *all = all.join(&clock))
            .or_insert(clock);
        Ok(())
    }

    /// A number for the group of `leader` that is no rank's.
    fn own_pairing(&self, leader: u32) -> u32 {
        !(self.threads.stamp(leader).block << 10 | leader)
    }

    pub(super) fn hear(
        &mut self,
        (thread, site): (u32, Site),
        barrier: Barrier,
        peer: u32,
    ) -> Checked {
        let (Barrier { kind, index, contexts, .. }, launch) = (barrier, self.memory.launch);
        let me = launch.kernel.rank as u32;
        let to = if peer == me { self.own_pairing(thread) } else { me };
        let arrival = match launch.kernel.devcomm.arrivals.lock().entry([kind, index, peer, to]) {
            Entry::Occupied(mut queue) if queue.get().len() > 1 => queue.get_mut().pop_front(),
            Entry::Occupied(queue) => queue.remove().pop_front(),
            Entry::Vacant(_) => None,
        };
        let Some(Arrival { access, contexts: [first, end], carried }) = arrival else {
            return Ok(());
        };
        if contexts != [first, end] {
            let (ours, [own_first, own_end]) =
                (Who(&launch.task, self.threads.stamp(thread), site), contexts);
            return Err(finding!(
                "has found that the members of barrier {index} name different contexts\n  \
                 {first}..{end}: {}\n  {own_first}..{own_end}: {ours}\n  every member must name the same range",
                access.who()
            ));
        }
        self.threads.learn(thread, &carried);
        compare_windows(&launch.task, &access.origin.task)
    }
}
