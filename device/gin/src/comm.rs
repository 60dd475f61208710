//! The devcomm, as a kernel sees it.

use warpwire_abi::{CommHeader, NOT_MAPPED};
use warpwire_simt::mem;

use crate::wait::{self, Watch};
use crate::{
    Atomic, AtomicWord, BarrierSession, Coop, Counter, Gin, Peer, Result, Scope, Signal, Team,
    fault,
};

/// The launch's device communicator: its teams, contexts, signals, counters and barriers.
#[derive(Clone, Copy)]
pub struct DevComm {
    pub(crate) header: CommHeader,
}

/// The resource block of a direct peer.
#[derive(Clone, Copy)]
pub(crate) struct Resources(u64);

impl Resources {
    /// The word at `offset`, which comes from the devcomm's layout.
    #[inline(always)]
    pub(crate) fn word<T: AtomicWord>(self, offset: u32) -> Atomic<T> {
        // SAFETY: the block outlives the launch, and all ranks share one layout.
        unsafe { Atomic::new((self.0 + u64::from(offset)) as *mut T, Scope::System) }
    }
}

impl DevComm {
    #[inline(always)]
    pub(crate) fn new(header: CommHeader) -> Self {
        Self { header }
    }

    /// All ranks.
    #[inline(always)]
    pub fn world(self) -> Team {
        Team::world(self.header.rank, self.header.size)
    }

    /// The ranks whose windows this rank can load from and store to, itself included.
    #[inline(always)]
    pub fn direct(self) -> Team {
        let CommHeader { resources, layout, direct, rank, .. } = self.header;
        Team::listed(resources + u64::from(layout.direct), direct, rank)
    }

    /// The ranks that have this rank's position in their own direct team. Where hosts are uneven,
    /// some hosts have no member.
    #[inline(always)]
    pub fn rail(self) -> Team {
        let CommHeader { resources, layout, rail, rank, .. } = self.header;
        Team::listed(resources + u64::from(layout.rail), rail, rank)
    }

    /// Context `index`, through which to put, get and signal.
    #[inline(always)]
    #[track_caller]
    pub fn gin(self, index: usize) -> Result<Gin> {
        match self.header.contexts {
            reserved if index < reserved as usize => Ok(Gin::new(self, index as u32)),
            reserved => {
                Err(fault!("context {} is out of range: the devcomm has {}", index, reserved))
            }
        }
    }

    /// Signal `index`.
    #[inline(always)]
    #[track_caller]
    pub fn signal(self, index: usize) -> Result<Signal> {
        match self.header.signals {
            reserved if index < reserved as usize => Ok(Signal(index as u32)),
            reserved => {
                Err(fault!("signal {} is out of range: the devcomm has {}", index, reserved))
            }
        }
    }

    /// Counter `index`.
    #[inline(always)]
    #[track_caller]
    pub fn counter(self, index: usize) -> Result<Counter> {
        match self.header.counters {
            reserved if index < reserved as usize => Ok(Counter(index as u32)),
            reserved => {
                Err(fault!("counter {} is out of range: the devcomm has {}", index, reserved))
            }
        }
    }

    /// A session on barrier `index` among `team`, of which this rank is a member. Every member uses
    /// the same index, and groups that run at the same time use different ones.
    #[inline(always)]
    #[track_caller]
    pub fn barrier<C: Coop>(self, coop: C, team: Team, index: usize) -> Result<BarrierSession<C>> {
        let reserved = self.header.barriers;
        if index >= reserved as usize {
            return Err(fault!("barrier {} is out of range: the devcomm has {}", index, reserved));
        }
        if team.index_of(team.me()).is_none() {
            return Err(fault!("this rank is not in the team of barrier {}", index));
        }
        Ok(BarrierSession::new(self, coop, team, index as u32))
    }

    /// Polls `ready` on the calling thread until it gives a value, under the deadline of every
    /// other wait. Use it in place of a bare loop around an atomic load. `what` is the fault's
    /// message, such as "waiting for the queue to drain".
    #[inline(always)]
    #[track_caller]
    pub fn wait_until<T>(self, what: &'static str, ready: impl FnMut() -> Option<T>) -> Result<T> {
        match wait::poll(Watch::ANY_PEER, ready) {
            Ok(value) => Ok(value),
            Err(why) => Err(why.raise(what, [])),
        }
    }

    /// A word of this rank's resource block.
    #[inline(always)]
    pub(crate) fn word<T: AtomicWord>(self, offset: u32, scope: Scope) -> Atomic<T> {
        Resources(self.header.resources).word(offset).with_scope(scope)
    }

    #[inline(always)]
    pub(crate) fn resources_of(self, peer: Peer) -> Option<Resources> {
        let table = (self.header.resources + u64::from(self.header.layout.peers)) as *const u64;
        // SAFETY: the table has an entry for every rank, and only teams make peers.
        let base = unsafe { mem::load_constant(table.add(peer.rank())) };
        (base != NOT_MAPPED).then_some(Resources(base))
    }
}
