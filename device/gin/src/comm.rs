//! The devcomm, as a kernel sees it.

use core::marker::PhantomData;
use core::time::Duration;

use warpwire_abi::{BarrierKind, CommHeader, OpKind};
use warpwire_simt::Routes;

use crate::caller::Caller;
use crate::fault::Number;
use crate::inspect::TraceSpan;
use crate::memory::Table;
use crate::route::{gdaki, receive_ring};
use crate::wait::{self, Watch};
use crate::{
    Atomic, AtomicWord, BarrierSession, Block, Coop, Counter, Gin, HybridBarrier, NotSend, Peer,
    Result, Scope, Signal, Span, Team, Thread, grid,
};

/// The device communicator (*devcomm*) of a launch, like NCCL's `ncclDevComm`. It gives a kernel its teams,
/// contexts, signals, counters and barriers.
#[derive(Clone, Copy)]
pub struct DevComm {
    pub(crate) header: CommHeader,
    /// Whether some peers are reached through a network, and whether by GDAKI instead of a proxy. On a
    /// GPU these are constants, so the other routes fold away.
    pub(crate) network: bool,
    pub(crate) gdaki: bool,
    pub(crate) caller: Caller,
    pub(crate) _here: NotSend,
}

/// The resource block of a direct peer.
#[derive(Clone, Copy)]
pub(crate) struct Resources(u64);

impl Resources {
    /// The word at `offset`, which comes from the devcomm's layout.
    #[inline(always)]
    pub(crate) fn word<T: AtomicWord>(self, offset: u32) -> Atomic<T> {
        // SAFETY: the block outlives the launch, and all ranks share one layout.
        unsafe { Atomic::global(self.0 + u64::from(offset), Scope::System) }
    }

    /// Makes the compiler look the block up by here, instead of where it is first used.
    #[inline(always)]
    pub(crate) fn pinned(self) -> Self {
        Self(warpwire_simt::mem::pin(self.0))
    }
}

impl DevComm {
    #[inline(always)]
    pub(crate) fn new(header: CommHeader, routes: Routes) -> Self {
        let (network, gdaki) = (routes != Routes::Direct, routes == Routes::Gdaki);
        Self { header, network, gdaki, caller: Caller::OURS, _here: PhantomData }
    }

    /// See [`Caller::faulted`].
    #[inline(always)]
    pub(crate) fn faulted(self) -> bool {
        self.caller.faulted()
    }

    /// Returns this devcomm with `timeout` as its deadline. That applies to the waits of every context and
    /// barrier that is made from the result, like the `timeoutCycles` argument of NCCL's waits.
    #[inline(always)]
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        self.with_timeout_ns(timeout.as_nanos().min(1 << 62) as u64)
    }

    #[inline(always)]
    pub(crate) fn with_timeout_ns(self, timeout_ns: u64) -> Self {
        Self { header: CommHeader { timeout_ns, ..self.header }, ..self }
    }

    /// Returns the team of all ranks, like `ncclTeamWorld` and `NVSHMEM_TEAM_WORLD`.
    #[inline(always)]
    pub fn world(self) -> Team {
        Team::world(self.header.rank, self.header.size)
    }

    /// Returns the *direct team*: the ranks whose windows this rank can load from and store to, itself
    /// included. Like `ncclTeamLsa` and `NVSHMEM_TEAM_SHARED`.
    #[inline(always)]
    pub fn direct(self) -> Team {
        let CommHeader { resources, layout, direct, rank, .. } = self.header;
        if !self.network {
            // The compiler can then see that all ranks are members.
            return Team { kind: BarrierKind::Direct, ..self.world() };
        }
        Team::listed(resources + u64::from(layout.direct), direct, rank, BarrierKind::Direct)
    }

    /// Returns the *rail*: the ranks that have this rank's position in their own direct team. Like
    /// `ncclTeamRail` and `NVSHMEMX_TEAM_SAME_MYPE_NODE`.
    ///
    /// If hosts have different numbers of ranks, some hosts may have no member.
    #[inline(always)]
    pub fn rail(self) -> Team {
        let CommHeader { resources, layout, rail, rank, .. } = self.header;
        Team::listed(resources + u64::from(layout.rail), rail, rank, BarrierKind::Rail)
    }

    /// Returns whether any peer is reached through a network, which in chaos mode all are. On a GPU it is a constant,
    /// so code that it guards costs a job of direct peers no register.
    #[inline(always)]
    pub fn has_network(self) -> bool {
        self.network
    }

    /// Returns the team of `ranks`, like `MPI_Group_incl`. It involves no other rank, and shares the world's barriers.
    ///
    /// Barriers count for each pair of ranks. So ranks can each meet their own neighbours at one barrier, as in MPI's
    /// neighbourhood collectives, provided that any two are in each other's teams or in neither.
    ///
    /// # Safety
    /// `ranks` has one or more ranks of the world, in ascending order, and does not change during the launch.
    #[inline(always)]
    pub unsafe fn team(self, ranks: Span<u32>) -> Team {
        let (mut below, mut above, me) = (0, ranks.len(), self.header.rank);
        while below < above {
            let middle = below.midpoint(above);
            if ranks.load(middle) < me { below = middle + 1 } else { above = middle }
        }
        let position = (below < ranks.len() && ranks.load(below) == me).then_some(below as u32);
        Team { list: ranks.as_ptr() as u64, size: ranks.len() as u32, position, ..self.world() }
    }

    /// Returns context `index`, through which to put, get and signal. Like constructing an `ncclGin`.
    ///
    /// # Errors
    /// Faults if `index` is not below the devcomm's number of contexts.
    #[inline(always)]
    #[track_caller]
    pub fn gin(self, index: usize) -> Result<Gin> {
        let message = "context {} is out of range: the devcomm has {}";
        Ok(Gin::new(self, self.reserved(index, self.header.contexts, message)?))
    }

    /// Returns the devcomm's signal `index`, which corresponds to an `ncclGinSignal_t`. All contexts share the
    /// same signals, whereas NCCL has a set for each.
    ///
    /// # Errors
    /// Faults if `index` is not below the devcomm's number of signals.
    #[inline(always)]
    #[track_caller]
    pub fn signal(self, index: usize) -> Result<Signal> {
        let message = "signal {} is out of range: the devcomm has {}";
        Ok(Signal::indexed(self, self.reserved(index, self.header.signals, message)?))
    }

    /// Returns the devcomm's counter `index`, which corresponds to an `ncclGinCounter_t`.
    ///
    /// # Errors
    /// Faults if `index` is not below the devcomm's number of counters.
    #[inline(always)]
    #[track_caller]
    pub fn counter(self, index: usize) -> Result<Counter> {
        let message = "counter {} is out of range: the devcomm has {}";
        Ok(Counter::new(self, self.reserved(index, self.header.counters, message)?))
    }

    /// Returns a session on barrier `index` among `team`, like constructing an `ncclLsaBarrierSession` or an
    /// `ncclGinBarrierSession`.
    ///
    /// Every member uses the same index, and groups that run at the same time use different ones. The world,
    /// the direct team and the rail each have their own set of barriers, which their strided teams share.
    ///
    /// # Errors
    /// Faults if `index` is not below the devcomm's number of barriers, or if this rank is not in `team`.
    #[inline(always)]
    #[track_caller]
    pub fn barrier<C: Coop>(self, coop: C, team: Team, index: usize) -> Result<BarrierSession<C>> {
        let message = "barrier {} is out of range: the devcomm has {}";
        let index = self.reserved(index, self.header.barriers, message)?;
        if team.index_of(team.me()).is_none() {
            let message = "this rank is not in the team of barrier {}";
            return Err(self.caller.raise(message, [index.encode()]));
        }
        Ok(BarrierSession::new(self, coop, team, index))
    }

    /// Returns a session on hybrid barrier `index`, like constructing an `ncclBarrierSession`. Unlike NCCL's by
    /// default, it covers no puts or gets. It shares no state with the other barriers of that index.
    ///
    /// # Errors
    /// Faults if `index` is not below the devcomm's number of barriers.
    #[inline(always)]
    #[track_caller]
    pub fn hybrid_barrier<C: Coop>(self, coop: C, index: usize) -> Result<HybridBarrier<C>> {
        self.barrier(coop, self.direct(), index).map(HybridBarrier::new)
    }

    /// Waits for every block of the grid, on this rank alone, like `cooperative_groups::grid_group::sync`. What any
    /// thread stored before the call is visible to all after it.
    ///
    /// Kernels that run at the same time on one devcomm use different indices. The call shares no state with the other
    /// barriers of that index.
    ///
    /// # Errors
    /// Faults if `index` is not below the devcomm's number of barriers, and otherwise with a
    /// [wait fault](crate::Fault#wait-faults).
    #[inline(always)]
    #[track_caller]
    pub fn sync_grid(self, block: Block, index: usize) -> Result<()> {
        let message = "barrier {} is out of range: the devcomm has {}";
        grid::sync(self, block, self.reserved(index, self.header.barriers, message)?)
    }

    /// Copies some of the data that has arrived from the network into its windows, and returns whether there
    /// was any. With GDAKI it rings the block's deferred doorbell instead. NCCL has no equivalent.
    ///
    /// Every wait does this, and so does warpwire's progress kernel whenever there is an SM for it. Call it
    /// only in a kernel that fills the GPU and computes for long without waiting.
    #[inline(always)]
    pub fn progress(self, coop: impl Coop) -> bool {
        gdaki::release(self);
        receive_ring::serve(self, coop)
    }

    /// Polls `ready` on the calling thread until it returns `Some`, and returns that value.
    ///
    /// Use it in place of a bare loop around an atomic load, since it has the same deadline as every other
    /// wait. The nearest equivalent is NVSHMEM's `nvshmem_uint64_wait_until`, which takes a comparison instead
    /// of a closure.
    ///
    /// # Errors
    /// A [wait fault](crate::Fault#wait-faults), with `what` as its message, such as "waiting for the queue to
    /// drain". The failure of any peer ends the wait.
    #[inline(always)]
    #[track_caller]
    pub fn wait_until<T>(
        self,
        what: &'static str,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        let (trace, mut value) = (TraceSpan::begin(Gin::new(self, 0), OpKind::Poll, 0), None);
        let outcome = wait::leader_until(self, Thread::new(), Watch::ANY_PEER, || {
            value = ready();
            value.is_some()
        });
        if let Err(why) = outcome {
            why.raise(what, []);
        }
        trace.end(Thread::new(), value.ok_or(crate::Fault))
    }

    #[inline(always)]
    pub(crate) fn has_receive_ring(self) -> bool {
        self.network && !self.gdaki && self.header.proxy.receive_ring != 0
    }

    /// Whether direct peers keep their atomics off each other's memory. GDAKI has no such peers.
    #[inline(always)]
    pub(crate) fn lacks_atomics(self) -> bool {
        self.network && !self.gdaki && self.header.proxy.senders != 0
    }

    /// Whether this rank may use atomics on the memory of `peer`, which is a direct one.
    #[inline(always)]
    pub(crate) fn has_atomics_on(self, peer: Peer) -> bool {
        !self.lacks_atomics() || peer.0 == self.header.rank
    }

    /// The resource block of `peer`, if its route is the direct one.
    #[inline(always)]
    pub(crate) fn direct_resources(self, peer: Peer) -> Option<Resources> {
        self.table().direct(self, peer).map(Resources)
    }

    /// A word of this rank's resource block.
    #[inline(always)]
    pub(crate) fn word<T: AtomicWord>(self, offset: u32, scope: Scope) -> Atomic<T> {
        Resources(self.header.resources).word(offset).with_scope(scope)
    }

    #[inline(always)]
    pub(crate) fn resources_of(self, peer: Peer) -> Option<Resources> {
        self.table().base(peer).map(Resources)
    }

    #[inline(always)]
    pub(crate) fn table(self) -> Table {
        // SAFETY: the layout says where the table is.
        unsafe { Table::new(self.header.resources + u64::from(self.header.layout.peers)) }
    }

    /// Returns `index` if it is below `count`, and otherwise faults with `message`, formatted with those two.
    #[inline(always)]
    #[track_caller]
    fn reserved(self, index: usize, count: u32, message: &'static str) -> Result<u32> {
        match index < count as usize {
            true => Ok(index as u32),
            false => Err(self.caller.raise(message, [index.encode(), count.encode()])),
        }
    }
}
