//! A context: put, get, signal, and the waits that go with them.

use bytemuck::Pod;
use warpwire_abi::FaultKind;
use warpwire_simt::thread::block_faulted;

use crate::fault::{Number, verdict};
use crate::route::direct;
use crate::wait::{self, Interrupt, Watch};
use crate::{
    Coop, DevComm, LocalMemory, Notify, Peer, Result, Signal, SignalAdd, View, Waitable, fault,
};

/// One of a devcomm's contexts. Ordering holds within a context, from one sender to one peer.
///
/// Puts and gets are unordered among themselves. A visible signal implies that its own put is
/// visible, and so is every earlier put and signal of that sender on that context to that peer.
#[derive(Clone, Copy)]
pub struct Gin {
    comm: DevComm,
    context: u32,
}

impl Gin {
    #[inline(always)]
    pub(crate) fn new(comm: DevComm, context: u32) -> Self {
        Self { comm, context }
    }

    /// Copies `from`, on this rank, into `to` on `peer`, and then does what `then` asks. The two
    /// have the same length, which may be zero.
    ///
    /// It sends what the group stored before the call. `from` must stay unchanged until a
    /// [`flush`](Self::flush) or this put's counter tick.
    #[inline(always)]
    #[track_caller]
    pub fn put<T: Pod>(
        self,
        coop: impl Coop,
        peer: Peer,
        to: View<T>,
        from: impl LocalMemory<T>,
        then: impl Notify,
    ) -> Result<()> {
        let from = from.span();
        if to.len() != from.len() {
            return Err(fault!(
                "a put's source has {} elements and its target {}",
                from.len(),
                to.len()
            ));
        }
        direct::put(self.comm, coop, peer, to, from, then)
    }

    /// Stores the leader's `value`, of up to 8 bytes, in the one element of `to` on `peer`, and then
    /// does what `then` asks.
    #[inline(always)]
    #[track_caller]
    pub fn put_value<T: Pod>(
        self,
        coop: impl Coop,
        peer: Peer,
        to: View<T>,
        value: T,
        then: impl Notify,
    ) -> Result<()> {
        const { assert!(size_of::<T>() <= 8, "put_value takes up to 8 bytes; use put") };
        if to.len() != 1 {
            return Err(fault!("put_value needs a target of one element, not {}", to.len()));
        }
        direct::put_value(self.comm, coop, peer, to, value, then)
    }

    /// Copies `from`, on `peer`, into `to` on this rank. The two have the same length. The data can
    /// be read after a [`flush`](Self::flush).
    #[inline(always)]
    #[track_caller]
    pub fn get<T: Pod>(
        self,
        coop: impl Coop,
        peer: Peer,
        to: impl LocalMemory<T>,
        from: View<T>,
    ) -> Result<()> {
        let to = to.span();
        if to.len() != from.len() {
            return Err(fault!(
                "a get's source has {} elements and its target {}",
                from.len(),
                to.len()
            ));
        }
        direct::get(coop, peer, to, from)
    }

    /// Adds to a signal on `peer`, once for the group, after its earlier puts to that peer.
    #[inline(always)]
    #[track_caller]
    pub fn signal(self, coop: impl Coop, peer: Peer, add: SignalAdd) -> Result<()> {
        direct::signal(self.comm, coop, peer, add)
    }

    /// Waits until the group's earlier sources can be reused and its gets can be read. It promises
    /// nothing about what peers see.
    #[inline(always)]
    #[track_caller]
    pub fn flush(self, coop: impl Coop) -> Result<()> {
        coop.sync();
        verdict(coop.all(!block_faulted()))
    }

    /// The value of a signal or counter on this rank. The calling thread sees all that it implies.
    #[inline(always)]
    pub fn read(self, what: impl Waitable) -> u64 {
        what.acquire(self.comm)
    }

    /// Waits until a signal or counter on this rank has reached `least`, compared with wrap-around.
    /// The whole group then sees all that it implies.
    #[inline(always)]
    #[track_caller]
    pub fn wait<W: Waitable>(self, coop: impl Coop, what: W, least: u64) -> Result<()> {
        let watch = if W::REMOTE { Watch::ANY_PEER } else { Watch::NO_PEER };
        coop.sync();
        if coop.is_leader()
            && let Err((why, seen)) = self.poll(what, least, watch)
        {
            self.report(why, what, least, seen);
        }
        verdict(coop.all(!block_faulted()))
    }

    /// Like [`wait`](Self::wait), for a signal that only `peer` adds to, in a kernel that can go on
    /// without it. If `peer` fails or the deadline passes, this gives `Ok(false)` and poisons
    /// nothing. The failure of other peers does not disturb it.
    #[inline(always)]
    #[track_caller]
    pub fn wait_from(
        self,
        coop: impl Coop,
        peer: Peer,
        signal: Signal,
        least: u64,
    ) -> Result<bool> {
        coop.sync();
        let mut reached = true;
        if coop.is_leader()
            && let Err((why, seen)) = self.poll(signal, least, Watch::peer(peer))
        {
            reached = false;
            if why.kind == FaultKind::Aborted {
                self.report(why, signal, least, seen);
            }
        }
        let reached = coop.all(reached);
        verdict(coop.all(!block_faulted())).map(|()| reached)
    }

    #[inline(always)]
    #[track_caller]
    fn report<W: Waitable>(self, why: Interrupt, what: W, least: u64, seen: u64) {
        why.raise(
            W::WAITING,
            [what.id().encode(), self.context.encode(), least.encode(), seen.encode()],
        );
    }

    #[inline(always)]
    fn poll(
        self,
        what: impl Waitable,
        least: u64,
        watch: Watch,
    ) -> core::result::Result<(), (Interrupt, u64)> {
        let mut seen = 0;
        let outcome = wait::poll(watch, || {
            seen = what.acquire(self.comm);
            wait::reached(seen, least).then_some(())
        });
        outcome.map_err(|why| (why, seen))
    }
}
