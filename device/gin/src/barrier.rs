//! Barriers among ranks.

use core::mem::offset_of;
use core::ops::Range;

use warpwire_abi::{
    Addition, BarrierKind, BarrierSlot, Descriptor, OWN_DEVCOMM, OpKind, Place, RankList,
};
use warpwire_simt::{event, thread};

use crate::comm::Resources;
use crate::fault::{Number, outcome_of, stop};
use crate::inspect::TraceSpan;
use crate::route::{gdaki, ring};
use crate::wait::{self, Watch};
use crate::{Atomic, Coop, DevComm, Gin, Ordering, Peer, Result, Scope, Team, check, fence};

/// Direct peers need no delivery to arrive. Their barrier polls this often before it also starts to read the receive
/// ring, which takes as long as ten polls.
const EAGER_POLLS: u32 = 16;

/// One group's handle on a barrier among the ranks of a team, made by [`DevComm::barrier`].
///
/// It corresponds to NCCL's `ncclLsaBarrierSession` and `ncclGinBarrierSession`, and works on any mix of direct
/// and network peers. The barrier's state lives in the devcomm, so sessions can be made and dropped freely,
/// across kernels too.
#[derive(Clone, Copy)]
pub struct BarrierSession<C> {
    comm: DevComm,
    coop: C,
    team: Team,
    index: u32,
    /// The contexts whose puts it covers.
    contexts: (u32, u32),
}

/// A group's arrival at a barrier, returned by [`BarrierSession::arrive`]. The group has yet to wait for the
/// other ranks.
#[must_use = "wait before this barrier is used again"]
pub struct Arrival<C>(pub(crate) BarrierSession<C>);

/// A two-level barrier among all ranks, like NCCL's `ncclBarrierSession`. [`DevComm::hybrid_barrier`] makes
/// one.
///
/// It synchronises within each direct team and then along one rail, so only one rank of each host uses the
/// network. It makes earlier direct stores visible, and promises nothing about puts.
#[derive(Clone, Copy)]
pub struct HybridBarrier<C> {
    direct: BarrierSession<C>,
}

impl<C: Coop> BarrierSession<C> {
    #[inline(always)]
    pub(crate) fn new(comm: DevComm, coop: C, team: Team, index: u32) -> Self {
        Self { comm, coop, team, index, contexts: (0, comm.header.contexts) }
    }

    /// Returns a session that makes visible only the puts on this range of contexts, instead of on all. Every
    /// member must name the same range.
    ///
    /// Each context costs a message to every network peer. With an empty range the barrier is *relaxed*, like
    /// NCCL's `ncclGinFenceLevel::None`: it covers no puts, and costs one message.
    ///
    /// Stops the thread if the range is inverted or the devcomm lacks one of its contexts.
    #[inline(always)]
    #[track_caller]
    #[must_use]
    pub fn contexts(self, Range { start, end }: Range<usize>) -> Self {
        if start > end || end > self.comm.header.contexts as usize {
            stop!(
                "contexts {}..{} are out of range: the devcomm has {}",
                start,
                end,
                self.comm.header.contexts
            );
        }
        Self { contexts: (start as u32, end as u32), ..self }
    }

    /// Waits until every member's group has reached the barrier. Their earlier direct stores, and their puts to
    /// this rank on the covered contexts, are then visible.
    ///
    /// Like NCCL's `ncclGinBarrierSession::sync` with `ncclGinAllContexts` and `ncclGinFenceLevel::Put`, and
    /// NVSHMEM's `nvshmem_barrier`.
    ///
    /// # Errors
    /// A [wait fault](crate::Fault#wait-faults) if a member does not arrive. Its message names the missing
    /// ranks.
    #[inline(always)]
    #[track_caller]
    pub fn sync(self) -> Result<()> {
        self.arrive().wait()
    }

    /// Tells the other members that this group has reached the barrier, without waiting for them, like NCCL's
    /// `ncclLsaBarrierSession::arrive`. The group can do other work before it calls [`Arrival::wait`], which
    /// also returns any fault of this call.
    #[inline(always)]
    #[track_caller]
    pub fn arrive(self) -> Arrival<C> {
        check::arrive(self.coop, self.for_checker(), self.team);
        self.coop.sync();
        let _quiet = check::quiet();
        // Every arrival is sent before any is awaited. Otherwise a team with more members than the
        // group has threads would deadlock.
        let mut steps = self.first_other() + self.coop.thread_rank();
        if steps < self.team.size() && !self.comm.faulted() {
            // The first lookup is a trip to L2, which the fence can hide.
            let mut member = self.look_up(steps);
            // Released to the load of `arrived` in `has_arrived`.
            fence(Ordering::Release, Scope::System);
            // If the first pass were peeled off this loop, the assembler would await the lookup before the fence.
            while steps < self.team.size() {
                thread::keep_rolled();
                self.greet(member);
                steps += self.coop.size();
                if steps < self.team.size() {
                    member = self.look_up(steps);
                }
                thread::keep_rolled();
            }
        }
        Arrival(self)
    }

    #[inline(always)]
    fn for_checker(self) -> event::Barrier {
        let (kind, index, contexts) = (self.team.kind, self.index, self.contexts.into());
        event::Barrier {
            kind: kind as u32,
            index,
            contexts,
            may_use_queues: kind != BarrierKind::Direct,
        }
    }

    /// Returns the member that is `steps` after this rank, with its resource block if it is a direct peer.
    #[inline(always)]
    fn look_up(self, steps: usize) -> (Peer, Option<Resources>) {
        let peer = self.team.after(steps as u32);
        (peer, self.comm.direct_resources(peer).map(Resources::pinned))
    }

    /// Returns 0 if this rank must also signal and wait for itself, and otherwise 1. A rank that reaches itself
    /// through the proxy has to wait for its own puts too.
    #[inline(always)]
    fn first_other(self) -> usize {
        usize::from(!self.comm.network || self.comm.header.proxy.direct_span != 0)
    }

    /// The offset of a field of `peer`'s slot, in any rank's resource block.
    #[inline(always)]
    fn field(self, peer: Peer, field: usize, bank: u64) -> u32 {
        let header = self.comm.header;
        header.layout.barrier(self.index, self.team.kind, peer.0, header.size)
            + (field + 8 * bank as usize) as u32
    }

    #[inline(always)]
    fn own(self, peer: Peer, field: usize, bank: u64) -> Atomic<u64> {
        self.comm.word(self.field(peer, field, bank), Scope::Gpu)
    }

    #[inline(always)]
    #[track_caller]
    fn greet(self, (peer, direct): (Peer, Option<Resources>)) {
        let arrived = |bank| self.field(self.team.me(), offset_of!(BarrierSlot, arrived), bank);
        let (mut bank, mut messages) = (0, 1);
        if let (true, Some(theirs)) = (self.comm.lacks_atomics(), direct) {
            // The peer is due as often as this rank has arrived there.
            let due = self.own(peer, offset_of!(BarrierSlot, due), bank);
            let arrivals = due.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
            return theirs.word::<u64>(arrived(bank)).store(arrivals, Ordering::Relaxed);
        }
        if let Some(theirs) = direct {
            theirs.word::<u64>(arrived(bank)).add(1, Ordering::Relaxed);
        } else {
            let round = self.own(peer, offset_of!(BarrierSlot, round), 0);
            bank = round.fetch_add(1, Ordering::Relaxed).wrapping_add(1) % 2;
            let (first, end) = self.contexts;
            let at = Place { window: OWN_DEVCOMM, offset: arrived(bank).into() };
            let signal = Some(Addition { at, value: 1, weak: first == end });
            let contexts = if first == end { 0..1 } else { first..end };
            messages = contexts.len() as u64;
            for context in contexts {
                // SAFETY: `arrive` has synchronised the group, and fenced on this thread.
                let gin = unsafe { Gin::new(self.comm, context).released() };
                match self.comm.gdaki {
                    true => gdaki::arrive(gin, peer, arrived(bank)),
                    false => ring::submit(gin, Descriptor { signal, ..Descriptor::empty(peer.0) }),
                }
            }
        }
        self.own(peer, offset_of!(BarrierSlot, due), bank).add(messages, Ordering::Relaxed);
    }

    #[inline(always)]
    fn has_arrived(self, peer: Peer) -> bool {
        let round = || self.own(peer, offset_of!(BarrierSlot, round), 0).load(Ordering::Relaxed);
        let direct = self.comm.direct_resources(peer).is_some();
        let bank = if direct { 0 } else { round() % 2 };
        let due = self.own(peer, offset_of!(BarrierSlot, due), bank).load(Ordering::Relaxed);
        let arrived =
            self.own(peer, offset_of!(BarrierSlot, arrived), bank).with_scope(Scope::System);
        wait::reached(arrived.load(Ordering::Acquire), due)
    }

    #[inline(always)]
    fn missing(self) -> RankList {
        (0..self.team.size() as u32).map(|index| self.team.member(index)).fold(
            RankList::default(),
            |missing, peer| {
                thread::keep_rolled();
                if self.has_arrived(peer) { missing } else { missing.and(peer.0) }
            },
        )
    }
}

impl<C: Coop> Arrival<C> {
    /// Waits until every member has arrived, with the guarantees of [`BarrierSession::sync`]. Like NCCL's
    /// `ncclLsaBarrierSession::wait`.
    ///
    /// # Errors
    /// A [wait fault](crate::Fault#wait-faults) if a member does not arrive. Its message names the missing
    /// ranks.
    #[inline(always)]
    #[track_caller]
    pub fn wait(self) -> Result<()> {
        let session = self.0;
        let BarrierSession { comm, coop, team, index, .. } = session;
        let mut steps = session.first_other() + coop.thread_rank();
        let trace = TraceSpan::begin(Gin::new(comm, 0), OpKind::Barrier, index.into());
        let mut eager = if comm.has_receive_ring() && team.kind == BarrierKind::Direct {
            EAGER_POLLS
        } else {
            0
        };
        let outcome = wait::until(comm, coop, || {
            let _quiet = check::quiet();
            while steps < team.size() {
                let peer = team.after(steps as u32);
                match session.has_arrived(peer) {
                    true => steps += coop.size(),
                    false if eager > 0 => eager -= 1,
                    false => return Some(Watch::peer(peer)),
                }
            }
            None
        });
        if let Err(why) = outcome {
            why.raise(
                "waiting at barrier {} for {ranks}",
                [index.encode(), session.missing().0.encode()],
            );
        }
        check::arrived(coop, session.for_checker(), team, session.first_other());
        trace.end(coop, outcome_of(coop.all(!comm.faulted())))
    }
}

impl<C: Coop> HybridBarrier<C> {
    #[inline(always)]
    pub(crate) fn new(direct: BarrierSession<C>) -> Self {
        let team = Team { kind: BarrierKind::Hybrid, ..direct.team };
        Self { direct: BarrierSession { team, contexts: (0, 0), ..direct } }
    }

    /// Waits until every rank's group has reached the barrier, like NCCL's `ncclBarrierSession::sync` with
    /// `ncclGinFenceLevel::None`, and NVSHMEM's `nvshmem_team_sync`.
    ///
    /// # Errors
    /// A [wait fault](crate::Fault#wait-faults) if a rank does not arrive.
    #[inline(always)]
    #[track_caller]
    pub fn sync(self) -> Result<()> {
        let header = self.direct.comm.header;
        self.direct.sync()?;
        if header.direct.size == header.size {
            return Ok(());
        }
        // However uneven the hosts, the rail of their first ranks has a member on each.
        if header.direct.me == 0 {
            let team = Team { kind: BarrierKind::Hybrid, ..self.direct.comm.rail() };
            BarrierSession { team, ..self.direct }.sync()?;
        }
        self.direct.sync()
    }
}
