//! Reading, awaiting and resetting this rank's signals and counters.

use warpwire_abi::{FaultKind, OpKind, RankList};
use warpwire_simt::thread::{POLLS_PER_CHECK, QUICK_POLLERS, keep_rolled};

use crate::fault::{Number, outcome_of};
use crate::inspect::TraceSpan;
use crate::route::{gdaki, receive_ring};
use crate::wait::{self, Interrupt, Watch};
use crate::{Coop, Gin, Ordering, Peer, Result, Signal, Thread, Waitable, check};

impl Gin {
    /// Returns the value of a signal or counter on this rank, with acquire ordering: the calling thread sees
    /// the puts that the value covers. It does not wait, but it does make progress on transfers.
    ///
    /// Like NCCL's `ncclGin::readSignal` and `readCounter`, and NVSHMEM's `nvshmem_signal_fetch`.
    #[inline(always)]
    #[track_caller]
    pub fn read(self, what: impl Waitable) -> u64 {
        gdaki::release(self.comm);
        receive_ring::serve(self.comm, Thread::new());
        check::read(what.words(), self.acquire(what))
    }

    /// Returns a signal's value as [`read`](Self::read) does, but makes no progress on transfers. Use it in a
    /// closure that a wait calls.
    #[inline(always)]
    #[track_caller]
    pub fn peek(self, signal: Signal) -> u64 {
        check::read(signal.words(), self.acquire(signal))
    }

    #[inline(always)]
    fn acquire<W: Waitable>(self, what: W) -> u64 {
        if self.comm.gdaki && !W::REMOTE {
            gdaki::collect_ticks(self.comm, what.words());
        }
        what.words().acquire(self.comm)
    }

    /// Sets a signal or counter on this rank, and its shadow, to zero, like NCCL's `ncclGin::resetSignal` and
    /// `resetCounter`.
    ///
    /// No add may be in flight meanwhile, so put a barrier between the reset and the next add.
    #[inline(always)]
    #[track_caller]
    pub fn reset(self, what: impl Waitable) {
        check::reset(what.words());
        what.words().reset(self.comm);
    }

    /// Waits until a signal or counter on this rank has reached `least`, compared with wrap-around. The whole
    /// group then sees the puts that the signal covers, or can reuse the sources that the counter covers.
    ///
    /// Like NCCL's `ncclGin::waitSignal` and `waitCounter`, and NVSHMEM's `nvshmem_signal_wait_until` with
    /// `NVSHMEM_CMP_GE`.
    ///
    /// # Errors
    /// A [wait fault](crate::Fault#wait-faults). The failure of any peer ends a wait for a signal.
    #[inline(always)]
    #[track_caller]
    pub fn wait(self, coop: impl Coop, what: impl Waitable, least: u64) -> Result<()> {
        check::wait(coop, what.words(), least);
        coop.sync();
        self.reach(coop, what, least, None).map(drop)
    }

    /// Waits as [`wait`](Self::wait) does, for a signal that only `peer` adds to. NCCL's `ncclGin::waitSignal`
    /// is the nearest equivalent, but names no peer.
    ///
    /// # Errors
    /// A [wait fault](crate::Fault#wait-faults) that names `peer`. The failure of another rank does not end the
    /// wait.
    #[inline(always)]
    #[track_caller]
    pub fn wait_for(self, coop: impl Coop, peer: Peer, signal: Signal, least: u64) -> Result<()> {
        check::wait(coop, signal.words(), least);
        coop.sync();
        self.reach(coop, signal, least, Some(peer)).map(drop)
    }

    /// Waits as [`wait`](Self::wait) does, for a signal that several ranks add to. NCCL's `ncclGin::waitSignal`
    /// is the nearest equivalent, but names no peers.
    ///
    /// `lacks(peer)` returns whether that rank's add has yet to arrive. Only the leader calls it, and only when
    /// the wait is long.
    ///
    /// # Errors
    /// A [wait fault](crate::Fault#wait-faults) that names the ranks for which `lacks` is true. The failure of
    /// another rank does not end the wait.
    #[inline(always)]
    #[track_caller]
    pub fn wait_among(
        self,
        coop: impl Coop,
        signal: Signal,
        least: u64,
        lacks: impl Fn(Peer) -> bool,
    ) -> Result<()> {
        check::wait(coop, signal.words(), least);
        coop.sync();
        let (ranks, mut watch, mut polls) = (self.comm.header.size, Watch::ANY_PEER, 0_u32);
        let trace = TraceSpan::begin(self, OpKind::WaitSignal, signal.waiting().1).towards(watch.0);
        let mut retries = ranks;
        let outcome = loop {
            let outcome = wait::until(self.comm, coop, || {
                if !coop.is_leader() || wait::reached(self.acquire(signal), least) {
                    return None;
                }
                polls = polls.wrapping_add(1);
                if polls.is_multiple_of(POLLS_PER_CHECK) {
                    watch = next_lacking(watch, ranks, &lacks);
                }
                Some(watch)
            });
            // The rank may have done its part, and gone, since it was chosen.
            let excused = matches!(outcome, Err(Interrupt { kind: FaultKind::PeerFailed, cause, .. })
                if retries > 0 && !lacks(Peer::new(cause)));
            if !coop.any(excused) {
                break outcome;
            }
            retries -= 1;
        };
        if let Err(why) = outcome {
            let lacking = (0..ranks).fold(RankList::default(), |list, rank| {
                keep_rolled();
                if lacks(Peer::new(rank)) { list.and(rank) } else { list }
            });
            why.raise("waiting for a signal from {ranks}", [lacking.0.encode()]);
        }
        check::reached(coop, signal.words(), least);
        trace.end(coop, outcome_of(coop.all(!self.comm.faulted())))
    }

    /// Waits as [`wait_for`](Self::wait_for) does, and returns whether the signal reached `least`. If `peer`
    /// fails or the deadline passes, it returns `Ok(false)` and poisons nothing, so the kernel can go on
    /// without that peer.
    ///
    /// The nearest equivalent is NCCL's `ncclGin::waitSignal` with `timeoutCycles`, from NCCL 2.31 on.
    ///
    /// # Errors
    /// Fails if the host has aborted, the devcomm is poisoned, or a thread of the block has faulted.
    #[inline(always)]
    #[track_caller]
    pub fn try_wait_for(
        self,
        coop: impl Coop,
        peer: Peer,
        signal: Signal,
        least: u64,
    ) -> Result<bool> {
        check::wait(coop, signal.words(), least);
        coop.sync();
        let (outcome, seen) = self.poll(coop, signal, least, Watch::peer(peer));
        match outcome {
            Ok(()) => check::reached(coop, signal.words(), least),
            Err(why) if why.kind == FaultKind::Aborted => self.report(why, signal, least, seen),
            Err(_) => Watch::peer(peer).note_given_up(self.comm, false),
        }
        let reached = coop.all(outcome.is_ok());
        outcome_of(coop.all(!self.comm.faulted())).map(|()| reached)
    }

    /// Returns a signal's *shadow*, like reading through NCCL's `ncclGin::getSignalShadowPtr`.
    ///
    /// The shadow is a count beside the signal that only this rank changes, and that lasts from kernel to
    /// kernel. Keep the expected value there instead of passing round numbers to kernels, which a replayed
    /// graph cannot do.
    #[inline(always)]
    pub fn shadow(self, signal: Signal) -> u64 {
        signal.words().shadow().load(Ordering::Relaxed)
    }

    /// Adds `more` to a signal's shadow, like NCCL's `ncclGin::increaseSignalShadow`. It is not collective:
    /// each thread that calls it adds.
    #[inline(always)]
    pub fn expect(self, signal: Signal, more: u64) {
        signal.words().shadow().add(more, Ordering::Relaxed);
    }

    /// Waits until a signal has reached its shadow, like NCCL's `ncclGin::waitSignalMeetShadow`.
    ///
    /// # Errors
    /// The same as for [`wait`](Self::wait).
    #[inline(always)]
    #[track_caller]
    pub fn wait_shadow(self, coop: impl Coop, signal: Signal) -> Result<()> {
        coop.sync();
        self.reach(coop, signal, self.shadow(signal), None).map(drop)
    }

    /// Waits until a signal is at least `ahead` past its shadow, and sets the shadow to the signal's value.
    /// Returns the range from the old shadow to the new. Like NCCL's `ncclGin::waitSignalFollowShadow`.
    ///
    /// # Errors
    /// The same as for [`wait`](Self::wait).
    #[inline(always)]
    #[track_caller]
    pub fn follow(
        self,
        coop: impl Coop,
        signal: Signal,
        ahead: u64,
    ) -> Result<core::ops::Range<u64>> {
        coop.sync();
        let before = self.shadow(signal);
        let seen = self.reach(coop, signal, before.wrapping_add(ahead), None)?;
        if coop.is_leader() {
            check::read(signal.words(), seen);
            signal.words().shadow().store(seen, Ordering::Relaxed);
        }
        Ok(before..coop.broadcast(seen))
    }

    /// Adds `count` to the shadow of a signal that only `peer` adds to, and waits until the signal reaches the
    /// new shadow. A fault's message calls it signal `shown`. Not part of the API.
    #[doc(hidden)]
    #[inline(always)]
    #[track_caller]
    pub fn __take(
        self,
        coop: impl Coop,
        peer: Peer,
        signal: Signal,
        count: u64,
        shown: usize,
    ) -> Result<()> {
        let shadow = signal.words().shadow();
        let before = if coop.is_leader() { shadow.fetch_add(count, Ordering::Relaxed) } else { 0 };
        let (outcome, seen) =
            self.poll(coop, signal, before.wrapping_add(count), Watch::peer(peer));
        if let Err(why) = outcome {
            let come = seen.wrapping_sub(before).cast_signed().max(0);
            why.raise(
                "waiting for signal {} from rank {}: {} of {} came",
                [shown.encode(), peer.0.encode(), come.encode(), count.encode()],
            );
        }
        check::reached(coop, signal.words(), before.wrapping_add(count));
        outcome_of(coop.all(!self.comm.faulted()))
    }

    /// The rest of a wait, after the group has synchronised. The leader gets the value that it saw.
    #[inline(always)]
    #[track_caller]
    fn reach<W: Waitable>(
        self,
        coop: impl Coop,
        what: W,
        least: u64,
        from: Option<Peer>,
    ) -> Result<u64> {
        let sound = !self.comm.faulted();
        // Faults and the inspector take the slow path, so that no test follows the fast one's last poll.
        let quick = match coop.thread_rank() < QUICK_POLLERS {
            _ if self.comm.network || self.comm.is_inspected() || !sound => None,
            true => what.words().spin(least),
            false => Some(least),
        };
        let (sound, seen) = match quick {
            Some(seen) => (true, seen),
            None => {
                core::hint::cold_path();
                let watch = if W::REMOTE { Watch::ANY_PEER } else { Watch::NO_PEER };
                let (outcome, seen) = self.poll(coop, what, least, from.map_or(watch, Watch::peer));
                match (outcome, from) {
                    (Ok(()), _) => {}
                    (Err(why), None) => self.report(why, what, least, seen),
                    (Err(why), Some(peer)) => {
                        why.raise(
                            "waiting for rank {} to bring a signal to {}; it is {}",
                            [peer.0.encode(), least.encode(), seen.encode()],
                        );
                    }
                }
                (sound && outcome.is_ok(), seen)
            }
        };
        check::reached(coop, what.words(), least);
        outcome_of(coop.all(sound)).map(|()| seen)
    }

    #[inline(always)]
    #[track_caller]
    fn poll<W: Waitable>(
        self,
        coop: impl Coop,
        what: W,
        least: u64,
        watch: Watch,
    ) -> (core::result::Result<(), Interrupt>, u64) {
        let (kind_of_op, mut seen) =
            (if W::REMOTE { OpKind::WaitSignal } else { OpKind::WaitCounter }, 0);
        let trace = TraceSpan::begin(self, kind_of_op, what.waiting().1).towards(watch.0);
        let outcome = wait::leader_until(self.comm, coop, watch, || {
            seen = self.acquire(what);
            wait::reached(seen, least)
        });
        trace.failed(outcome.is_err()).end(coop, (outcome, seen))
    }

    #[inline(always)]
    #[track_caller]
    fn report(self, why: Interrupt, what: impl Waitable, least: u64, seen: u64) {
        let (message, name) = what.waiting();
        why.raise(message, [name.encode(), self.context.encode(), least.encode(), seen.encode()]);
    }
}

/// The first rank after the one in `watch` that `lacks`, so that a wait watches each of them in turn.
#[inline(always)]
fn next_lacking(Watch(mut rank): Watch, ranks: u32, lacks: impl Fn(Peer) -> bool) -> Watch {
    for _ in 0..ranks {
        keep_rolled();
        rank = if rank < ranks - 1 { rank + 1 } else { 0 };
        if lacks(Peer::new(rank)) {
            return Watch(rank);
        }
    }
    Watch::ANY_PEER
}
