//! Which links a group has to each rank, and at which ports.

use super::GroupSpec;
use crate::transport::verbs::ports::{Layout, Ports, Role};

/// Contexts share links beyond this many to one peer, or this many to all.
const LINKS_EACH: usize = 32;
const LINKS: usize = 2048;

/// The links to one rank. Their other ends are in the same order.
pub(super) struct Plan {
    /// The role of each, and its port unless that is the rank's home.
    pub(super) links: Vec<(Role, Option<usize>)>,
    /// Those on which this rank's contexts send. A side link is as many places after its link.
    pub(super) sending: std::ops::Range<usize>,
}

impl GroupSpec<'_> {
    pub(super) fn plan(&self, ports: &Ports, rank: usize) -> Plan {
        let (me, is_peer) = (self.me, self.peers.binary_search(&rank).is_ok());
        let count = match (is_peer, self.staged) {
            (true, None) => self.contexts.min((LINKS / self.ranks).clamp(1, LINKS_EACH)),
            (true, Some(_)) => 1,
            // Its own is also for counters, and the flush of gets.
            (false, None) => usize::from(self.atomics || rank == me),
            (false, Some(_)) => 0,
        };
        let run = |role, port| vec![(role, port); count];
        let (links, first) = match &ports.layout {
            Layout::Striped if is_peer && rank != me && self.staged.is_none() => {
                ([run(Role::Home, None), run(Role::Side, Some(1))].concat(), 0)
            }
            Layout::Single | Layout::Standby | Layout::Striped => (run(Role::Home, None), 0),
            // A mailbox has one writer, so either rank's rail will do.
            Layout::Rails(rails) if self.staged.is_some() => {
                let on_mine = (me < rank) == (me + rank).is_multiple_of(2);
                (run(Role::Fixed, Some(if on_mine { 0 } else { rails[rank] })), 0)
            }
            // A get is flushed through the port that made it.
            Layout::Rails(_) if rank == me => {
                let others = (1..ports.nics.len()).map(|port| (Role::Fixed, Some(port)));
                (run(Role::Fixed, None).into_iter().chain(others).collect(), 0)
            }
            Layout::Rails(rails) if rails[rank] == 0 => (run(Role::Fixed, None), 0),
            // Each sends on the other's rail. The lower rank's links come first.
            Layout::Rails(rails) => {
                let (out, back) = (run(Role::Fixed, Some(rails[rank])), run(Role::Fixed, None));
                if me < rank { ([out, back].concat(), 0) } else { ([back, out].concat(), count) }
            }
        };
        Plan { links, sending: first..first + count }
    }
}
