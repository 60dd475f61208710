//! An all-to-all in which each word carries its own flag, so that it needs no signal and no fence.

mod slots;

use core::marker::PhantomData;

use bytemuck::Pod;
use warpwire_simt::thread::{self, block_faulted};

pub use slots::LowLatencySlot;

use self::slots::HEADER;
use crate::fault::{Number, outcome_of};
use crate::wait::{self, Watch};
use crate::{
    Coop, Gin, Ordering, Peer, Reducible, Reduction, Result, Scope, Team, Thread, View, check,
    fault, fence,
};

/// Epochs count up to this and start again. It is even, so that the banks go on alternating, and a
/// word's flag is one more than its epoch, so that zeroed memory matches none.
const EPOCHS: u32 = u32::MAX - 1;
/// Members whose values a reducing receive polls at once.
const IN_FLIGHT: usize = 4;
const WAITING: &str = "waiting for a value of a low-latency exchange";

/// One group's end of an all-to-all exchange of small values among a team, on any route. Like NCCL's
/// `ncclLLA2ASession`. [`Gin::low_latency`] opens one.
///
/// As in NCCL's LL protocol, each 4 bytes of data travel with a 4-byte flag. So a value costs one trip, where a
/// put and its signal cost a fence as well. In return it takes twice the bytes, and across a network one
/// message for every 4 bytes of data.
///
/// Time is divided into *epochs*. In each, single threads send values to numbered places on the
/// members and receive those at their own, and then the group calls [`end_epoch`](Self::end_epoch).
/// Two rules make barriers unnecessary. Breaking one loses values, and a receive then times out:
///
/// - **In every epoch, every member sends to and receives from every other member.** Nobody can then
///   be more than one epoch ahead.
/// - A place is sent at most one value in an epoch, and that value is received in the same epoch.
///
/// A received value implies nothing about any other memory.
///
/// ```
/// use warpwire_device::prelude::*;
/// use warpwire_device::{LowLatencySlot, Reduction};
///
/// // For one block. `slots` has `LowLatencySlot::needed::<f32>(ranks * data.len())` elements.
/// fn all_reduce(block: Block, comm: DevComm, slots: View<LowLatencySlot>, data: Span<f32>) -> Result<()> {
///     let world = comm.world();
///     let mut exchange = comm.gin(0)?.low_latency(block, world, slots)?;
///     for i in block.each(data.len()) {
///         exchange.broadcast(world.me().rank() * data.len() + i, data.load(i))?;
///     }
///     for i in block.each(data.len()) {
///         data.store(i, exchange.receive_reduced(Reduction::Sum, i, data.len())?);
///     }
///     exchange.end_epoch()
/// }
/// ```
pub struct LowLatency<C, T> {
    gin: Gin,
    coop: C,
    team: Team,
    /// The header and two banks. A bank has every value's first word, then every second and so on,
    /// so that neighbouring threads touch neighbouring words.
    slots: View<u64>,
    epoch: u32,
    _values: PhantomData<T>,
}

impl Gin {
    /// Opens an exchange of `T`s among `team`, like constructing an `ncclLLA2ASession`.
    /// [`LowLatencySlot::needed`] gives the length of `slots`.
    ///
    /// The epoch is kept in `slots`, so an exchange carries on from kernel to kernel, and in a
    /// replayed graph. Those slots serve one team, and one group on each member at a time.
    ///
    /// # Errors
    /// Faults if this rank is not in `team`, or if `slots` has fewer than the four elements of its header.
    #[inline(always)]
    #[track_caller]
    pub fn low_latency<C: Coop, T: Pod>(
        self,
        coop: C,
        team: Team,
        slots: View<LowLatencySlot>,
    ) -> Result<LowLatency<C, T>> {
        const { assert!(size_of::<T>() > 0, "a value has at least one byte") };
        if team.index_of(team.me()).is_none() {
            return Err(fault!("this rank is not in the team of its low-latency exchange"));
        }
        let Some(slots) = slots.cast::<u64>().filter(|slots| slots.len() >= HEADER) else {
            return Err(fault!("{} slots are too few for a low-latency exchange", slots.len()));
        };
        // The leader may just have ended an epoch.
        coop.sync();
        let epoch = slots.local().load(0) as u32;
        // SAFETY: a flagged word is passed by value and implies nothing about other memory, so no store needs
        // releasing.
        let gin = unsafe { self.released() };
        Ok(LowLatency { gin, coop, team, slots, epoch, _values: PhantomData })
    }
}

impl<C: Coop, T: Pod> LowLatency<C, T> {
    /// Sends `value`, from the calling thread, to place `index` on `peer`, which may be this rank. Like NCCL's
    /// `ncclLLA2ASession::send`.
    ///
    /// # Errors
    /// Faults if `peer` is not in the team or `index` is out of range, and otherwise as [`Gin::put_value`]
    /// does.
    #[inline(always)]
    #[track_caller]
    pub fn send(&self, peer: Peer, index: usize, value: T) -> Result<()> {
        if self.team.index_of(peer).is_none() {
            return Err(fault!("rank {} is not in the team", peer.rank()));
        }
        self.check(index)?;
        self.post(peer, index, value)
    }

    /// Sends `value`, from the calling thread, to place `index` on every member, this rank too. Like NCCL's
    /// `ncclLLA2ASession::bcast`.
    ///
    /// # Errors
    /// Faults if `index` is out of range, and otherwise as [`Gin::put_value`] does.
    #[inline(always)]
    #[track_caller]
    pub fn broadcast(&self, index: usize, value: T) -> Result<()> {
        self.check(index)?;
        for peer in self.team.peers() {
            thread::keep_rolled();
            self.post(peer, index, value)?;
        }
        Ok(())
    }

    /// Waits, on the calling thread, for this epoch's value at place `index`, and returns it. Like NCCL's
    /// `ncclLLA2ASession::recv`.
    ///
    /// # Errors
    /// Faults if `index` is out of range. A [wait fault](crate::Fault#wait-faults) if the value does not
    /// arrive; the failure of any peer ends the wait.
    #[inline(always)]
    #[track_caller]
    pub fn receive(&self, index: usize) -> Result<T> {
        self.check(index)?;
        self.gin.comm.wait_until(
            WAITING,
            #[inline(always)]
            || {
                let (value, arrived) = self.peek(index);
                arrived.then_some(value)
            },
        )
    }

    /// Receives as [`receive`](Self::receive) does, for a value that `peer` sends.
    ///
    /// # Errors
    /// Faults if `index` is out of range. A [wait fault](crate::Fault#wait-faults) that names `peer` if the
    /// value does not arrive; the failure of another rank does not end the wait.
    #[inline(always)]
    #[track_caller]
    pub fn receive_from(&self, peer: Peer, index: usize) -> Result<T> {
        self.check(index)?;
        let mut value = T::zeroed();
        let outcome = wait::leader_until(
            self.gin.comm,
            Thread::new(),
            Watch::peer(peer),
            #[inline(always)]
            || {
                let arrived;
                (value, arrived) = self.peek(index);
                arrived
            },
        );
        match outcome {
            Ok(()) => Ok(value),
            Err(why) => Err(why.raise("waiting for a value from rank {}", [peer.0.encode()])),
        }
    }

    /// Receives as many values as the team has members, from places `first`, `first + stride` and so on, and
    /// returns their reduction in that order. Like NCCL's `ncclLLA2ASession::recvReduce`.
    ///
    /// # Errors
    /// The same as for [`receive`](Self::receive), for each of those places.
    #[inline(always)]
    #[track_caller]
    #[allow(
        clippy::needless_range_loop,
        reason = "an iterator would put the array in local memory"
    )]
    pub fn receive_reduced(&self, reduction: Reduction, first: usize, stride: usize) -> Result<T>
    where
        T: Reducible,
    {
        let members = self.team.size();
        self.check(stride.saturating_mul(members - 1).saturating_add(first))?;
        let (mut total, mut done) = (T::zeroed().widen(), 0);
        while done < members {
            let values = self.gin.comm.wait_until(
                WAITING,
                #[inline(always)]
                || {
                    let (mut values, mut all) = ([T::zeroed(); IN_FLIGHT], true);
                    for i in 0..IN_FLIGHT {
                        // Polling the last one again is cheaper than a branch between the loads.
                        let (value, arrived) =
                            self.peek(first + (done + i).min(members - 1) * stride);
                        (values[i], all) = (value, all & arrived);
                    }
                    all.then_some(values)
                },
            )?;
            for i in 0..IN_FLIGHT {
                if done + i == 0 {
                    total = values[i].widen();
                } else if done + i < members {
                    total = T::combine(reduction, total, values[i].widen());
                }
            }
            done += IN_FLIGHT;
        }
        Ok(T::narrow(total))
    }

    /// Ends the epoch and begins the next, like NCCL's `ncclLLA2ASession::endEpoch`. It waits for no peer.
    ///
    /// The whole group calls it, once it has received all that it was sent. A kernel must end its last epoch
    /// too.
    ///
    /// # Errors
    /// Fails if a thread of the block has faulted.
    #[inline(always)]
    #[track_caller]
    pub fn end_epoch(&mut self) -> Result<()> {
        self.coop.sync();
        if self.epoch >= EPOCHS - 2 {
            // Flags are about to repeat, and a place that has gone unused may still hold an old one.
            // No peer writes to this bank before it has had a value of our next epoch.
            let _quiet = check::quiet();
            for offset in self.coop.each(self.bank_len()) {
                thread::keep_rolled();
                self.word(self.bank_start() + offset).store(0, Ordering::Relaxed);
            }
            fence(Ordering::SeqCst, Scope::System);
        }
        self.enter(if self.epoch >= EPOCHS - 1 { 0 } else { self.epoch + 1 });
        outcome_of(self.coop.all(!block_faulted()))
    }

    #[inline(always)]
    #[track_caller]
    fn enter(&mut self, epoch: u32) {
        self.epoch = epoch;
        if self.coop.is_leader() {
            self.slots.local().store(0, epoch.into());
        }
    }
}

/// Jumps ahead to `pairs` pairs of epochs before the wrap, on the same bank, so that tests can see it.
#[inline(always)]
#[track_caller]
pub fn skip_to_wrap<C: Coop, T: Pod>(exchange: &mut LowLatency<C, T>, pairs: u16) {
    exchange.coop.sync();
    exchange.enter(EPOCHS - 2 * u32::from(pairs.max(1)) + exchange.epoch % 2);
}
