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
    /// Those on which this rank's contexts send, each followed by its side links; and how far apart they are.
    pub(super) sending: std::ops::Range<usize>,
    pub(super) stride: usize,
}

impl GroupSpec<'_> {
    pub(super) fn plan(&self, ports: &Ports, rank: usize) -> Plan {
        let (me, is_peer) = (self.me, self.peers.binary_search(&rank).is_ok());
        let spreads = is_peer
            && rank != me
            && self.staged.is_none()
            && !matches!(ports.layout, Layout::Rails(_));
        let contexts = self.contexts.min((LINKS / self.ranks).clamp(1, LINKS_EACH));
        // Many peers or contexts fill the network anyway, and are too many for several pairs each. Each port still has one.
        let room = (LINKS / self.ranks).min(LINKS_EACH) / contexts.max(1);
        let least = if ports.layout == Layout::Striped { 2 } else { 1 };
        let stride = if spreads { self.spread.pairs.min(room.max(least)) } else { 1 };
        let count = match (is_peer, self.staged) {
            (true, None) => contexts,
            (true, Some(_)) => 1,
            // Its own is also for counters, and the flush of gets.
            (false, None) => usize::from(self.atomics || rank == me),
            (false, Some(_)) => 0,
        };
        let run = |role, port| vec![(role, port); count];
        let (links, first) = match &ports.layout {
            Layout::Single | Layout::Standby | Layout::Striped => {
                let side = |nth| {
                    (Role::Side, (ports.layout == Layout::Striped && nth % 2 == 1).then_some(1))
                };
                let one =
                    Vec::from_iter([(Role::Home, None)].into_iter().chain((1..stride).map(side)));
                (one.repeat(count), 0)
            }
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
        Plan { links, sending: first..first + count * stride, stride }
    }
}
