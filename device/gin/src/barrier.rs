//! Barriers among ranks.

use core::mem::offset_of;

use warpwire_abi::BarrierSlot;
use warpwire_simt::thread::block_faulted;

use crate::fault::{Number, verdict};
use crate::route::direct;
use crate::wait::{self, Watch};
use crate::{Coop, DevComm, Ordering, Peer, Result, Scope, Team, fence};

/// One group's use of a barrier among the ranks of a team. The barrier's state lives in the
/// devcomm, so sessions can be made and dropped freely, across kernels too.
#[derive(Clone, Copy)]
pub struct BarrierSession<C> {
    comm: DevComm,
    coop: C,
    team: Team,
    index: u32,
}

impl<C: Coop> BarrierSession<C> {
    #[inline(always)]
    pub(crate) fn new(comm: DevComm, coop: C, team: Team, index: u32) -> Self {
        Self { comm, coop, team, index }
    }

    /// Waits for the groups of all members. Their earlier direct stores and puts are then visible.
    #[inline(always)]
    #[track_caller]
    pub fn sync(self) -> Result<()> {
        self.coop.sync();
        // Every arrival is sent before any is awaited. Otherwise a team with more members than the
        // group has threads would deadlock.
        self.arrive();
        if !block_faulted() {
            self.await_others();
        }
        verdict(self.coop.all(!block_faulted()))
    }

    /// The other members that fall to the calling thread.
    #[inline(always)]
    fn others(self) -> impl Iterator<Item = Peer> {
        self.coop.each(self.team.size() - 1).map(move |steps| self.team.after(steps as u32 + 1))
    }

    #[inline(always)]
    fn slot(self, peer: Peer) -> u32 {
        self.comm.header.layout.barrier(self.index, peer.0, self.comm.header.size)
    }

    #[inline(always)]
    #[track_caller]
    fn arrive(self) {
        if block_faulted() {
            return;
        }
        let mut fenced = false;
        for peer in self.others() {
            let Ok(theirs) = direct::resources(self.comm, peer) else { return };
            if !core::mem::replace(&mut fenced, true) {
                // Released to the load of `arrived` below.
                fence(Ordering::Release, Scope::System);
            }
            theirs.word::<u64>(self.slot(self.team.me())).add(1, Ordering::Relaxed);
        }
    }

    #[inline(always)]
    #[track_caller]
    fn await_others(self) {
        for peer in self.others() {
            let arrived = self.comm.word::<u64>(self.slot(peer), Scope::System);
            let passed = self.slot(peer) + offset_of!(BarrierSlot, passed) as u32;
            let passed = self.comm.word::<u64>(passed, Scope::Gpu);
            let due = passed.load(Ordering::Relaxed).wrapping_add(1);
            let here = || wait::reached(arrived.load(Ordering::Acquire), due).then_some(());
            if let Err(why) = wait::poll(Watch::peer(peer), here) {
                why.raise(
                    "waiting at barrier {} for rank {}",
                    [self.index.encode(), peer.0.encode()],
                );
                return;
            }
            passed.store(due, Ordering::Relaxed);
        }
    }
}
