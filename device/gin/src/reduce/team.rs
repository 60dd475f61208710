//! Reducing from, and copying to, every member of a team, on any route.

use bytemuck::Pod;
use warpwire_simt::thread;

use crate::{
    Coop, Gin, LocalMemory, Notify, Reducible, Reduction, Result, Team, Vec16, View, fault,
    reduce_copy,
};

impl Gin {
    /// Reduces `from` on every member of `team`, in the team's order, into `to` on this rank. The result does
    /// not depend on the routes, and can be read when this returns. Like NCCL's `ncclLsaReduceSum`, but network
    /// peers can be members too.
    ///
    /// It is one-sided: the members call nothing. Use a barrier or signals to learn that their `from` is ready,
    /// and later to tell them that it may change. `to` may be exactly this rank's `from`, if no other rank
    /// reads that meanwhile.
    ///
    /// Direct peers are read in place. The others' elements are fetched into `scratch`, which is
    /// this group's alone, at a round trip for each `scratch.len() / team.size()` of them. It may be
    /// empty if all members are direct peers.
    ///
    /// ```
    /// use warpwire_device::Reduction;
    /// use warpwire_device::prelude::*;
    ///
    /// // Each rank reduces one chunk, and hands it to all.
    /// fn all_reduce(block: Block, comm: DevComm, data: View<Bf16>, scratch: View<Bf16>) -> Result<()> {
    ///     let (world, gin) = (comm.world(), comm.gin(0)?);
    ///     let barrier = comm.barrier(block, world, block.index())?;
    ///     let mine = data.chunk(world.me(), world).share_of(block);
    ///     barrier.sync()?;
    ///     gin.reduce(block, world, Reduction::Sum, mine, mine, scratch.share_of(block))?;
    ///     gin.put_to_all(block, world, mine, mine, ())?;
    ///     barrier.sync()?;
    ///     gin.flush(block)
    /// }
    /// ```
    ///
    /// # Errors
    /// Faults if `to` and `from` differ in length, or if the team has a network peer and `scratch` is shorter
    /// than the team's size. Otherwise it fails as [`get`](Self::get) and [`flush`](Self::flush) do.
    #[inline(always)]
    #[track_caller]
    pub fn reduce<T: Reducible>(
        self,
        coop: impl Coop,
        team: Team,
        reduction: Reduction,
        to: impl LocalMemory<T>,
        from: View<T>,
        scratch: View<T>,
    ) -> Result<()> {
        let (to, len) = (to.span(), from.len());
        if to.len() != len {
            return Err(fault!(
                "a reduction's source has {} elements and its target {}",
                len,
                to.len()
            ));
        }
        let fetching = self.comm.network && team.peers().any(|peer| from.on(peer).is_none());
        let tile = if fetching { tile_len(scratch, team)? } else { len };
        let mut done = 0;
        loop {
            let end = len.min(done + tile);
            let part = from.slice(done..end);
            let landing = |member: usize| scratch.slice(member * tile..member * tile + part.len());
            if fetching {
                for member in 0..team.size() {
                    thread::keep_rolled();
                    let peer = team.member(member as u32);
                    if part.on(peer).is_none() {
                        self.get(coop, peer, landing(member), part)?;
                    }
                }
                self.flush(coop)?;
            }
            reduce_copy(
                coop,
                reduction,
                to.slice(done..end),
                (
                    team.size(),
                    #[inline(always)]
                    |member| match part.on(team.member(member as u32)) {
                        Some(mapped) => mapped,
                        None => landing(member).local(),
                    },
                ),
            )?;
            if end == len {
                return Ok(());
            }
            done = end;
        }
    }

    /// Puts `from` into `to` on every member of `team`, this rank too if it is one. Like NCCL's `ncclLsaCopy`,
    /// but network peers can be members too.
    ///
    /// Each [`put`](Self::put) notifies as `then` asks, so a counter ticks once for each member. `from` may be
    /// exactly this rank's `to`.
    ///
    /// # Errors
    /// The same as for [`put`](Self::put).
    #[inline(always)]
    #[track_caller]
    pub fn put_to_all<T: Pod>(
        self,
        coop: impl Coop,
        team: Team,
        to: View<T>,
        from: impl LocalMemory<T>,
        then: impl Notify,
    ) -> Result<()> {
        for peer in team.peers() {
            thread::keep_rolled();
            self.put(coop, peer, to, from, then)?;
        }
        Ok(())
    }
}

/// Each member's part of `scratch`: whole vectors if there is room, so that every tile is aligned.
#[inline(always)]
#[track_caller]
fn tile_len<T: Reducible>(scratch: View<T>, team: Team) -> Result<usize> {
    let lanes = const { size_of::<Vec16>() / size_of::<T>() };
    match scratch.len() / team.size().max(1) {
        0 => Err(fault!(
            "a reduction among {} ranks needs an element of scratch for each, but has {}",
            team.size(),
            scratch.len()
        )),
        room if room < lanes => Ok(room),
        room => Ok(room - room % lanes),
    }
}
