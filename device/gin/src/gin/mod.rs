//! A context: put, get, signal and flush.

mod signals;

use bytemuck::Pod;
use warpwire_abi::Act;
use warpwire_simt::thread::block_faulted;

use crate::fault::{Number, verdict};
use crate::inspect::Sighting;
use crate::route::{direct, gdaki, inbox, proxy, ring};
use crate::wait::{self, Watch};
use crate::{Coop, DevComm, LocalMemory, Notify, Peer, RemoteMemory, Result, SignalAdd, fault};

/// One of a devcomm's contexts. Ordering holds within a context, from one sender to one peer.
///
/// Puts and gets are unordered among themselves. A visible signal implies that its own put is
/// visible, and so is every earlier put and signal of that sender on that context to that peer.
#[derive(Clone, Copy)]
pub struct Gin {
    pub(crate) comm: DevComm,
    pub(crate) context: u32,
    pub(crate) sharing: Sharing,
    /// Not `bool`s: a `Result` would keep its tag in one, and the compiler would lose sight of its value.
    options: u32,
}

pub(crate) const DEFERRED: u32 = 1;
pub(crate) const RELEASED: u32 = 2;

/// Who uses a context at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharing {
    /// Any threads of the rank. The default.
    Gpu,
    /// The threads of one block.
    Block,
    /// One thread, or the leader of one group.
    Thread,
}

/// Stands for the operations that a group had begun when it called [`Gin::flush_async`].
#[derive(Clone, Copy, Debug)]
#[must_use = "test the ticket, or wait for it"]
pub struct Ticket {
    context: u32,
    /// A slot of the proxy's ring, where only the leader's counts; or the number of a GDAKI flush.
    mark: u64,
}

impl Gin {
    #[inline(always)]
    pub(crate) fn new(comm: DevComm, context: u32) -> Self {
        Self { comm, context, sharing: Sharing::Gpu, options: 0 }
    }

    #[inline(always)]
    pub(crate) fn has(self, option: u32) -> bool {
        self.options & option != 0
    }

    /// Promises that only these threads use the context until they next synchronise with others,
    /// which makes its queue cheaper. A broken promise loses operations.
    #[inline(always)]
    #[must_use]
    pub fn shared_by(self, sharing: Sharing) -> Self {
        Self { sharing, ..self }
    }

    /// Holds the doorbell back: more operations follow soon, and the route may send them together.
    /// The next operation that is not deferred rings it. If none comes, the proxy's short timer does;
    /// with GDAKI, the block's next wait or its end.
    #[inline(always)]
    #[must_use]
    pub fn deferred(self) -> Self {
        Self { options: self.options | DEFERRED, ..self }
    }

    /// Promises that each calling group's leader has made a release [`fence`](crate::fence) at
    /// system scope since the stores that its operations send or vouch for. One fence can then serve
    /// many operations.
    #[inline(always)]
    #[must_use]
    pub fn released(self) -> Self {
        Self { options: self.options | RELEASED, ..self }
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
        to: impl RemoteMemory<T>,
        from: impl LocalMemory<T>,
        then: impl Notify,
    ) -> Result<()> {
        let (to, source) = (to.reach(peer).0, from.span());
        if to.len() != source.len() {
            return Err(fault!(
                "a put's source has {} elements and its target {}",
                source.len(),
                to.len()
            ));
        }
        let sighting =
            Sighting::transfer(self, Act::Put, peer, source.len() * size_of::<T>(), then);
        let outcome = match to.direct(self.comm, peer) {
            Some(to) => direct::send(
                self.comm,
                coop,
                peer,
                then,
                #[inline(always)]
                || to.copy_share(coop, source),
            ),
            None if self.comm.gdaki => gdaki::put(self, coop, peer, to, from, then),
            None => proxy::put(self, coop, peer, to, from, then),
        };
        sighting.end(coop, outcome)
    }

    /// Stores the leader's `value`, of up to 8 bytes, in the one element of `to` on `peer`, and then
    /// does what `then` asks. A `u32` or `u64` arrives in one atomic store.
    #[inline(always)]
    #[track_caller]
    pub fn put_value<T: Pod>(
        self,
        coop: impl Coop,
        peer: Peer,
        to: impl RemoteMemory<T>,
        value: T,
        then: impl Notify,
    ) -> Result<()> {
        const { assert!(size_of::<T>() <= 8, "put_value takes up to 8 bytes; use put") };
        let to = to.reach(peer).0;
        if to.len() != 1 {
            return Err(fault!("put_value needs a target of one element, not {}", to.len()));
        }
        let sighting = Sighting::transfer(self, Act::Put, peer, size_of::<T>(), then);
        let outcome = match to.direct(self.comm, peer) {
            Some(to) => direct::send(
                self.comm,
                coop,
                peer,
                then,
                #[inline(always)]
                || direct::store_value(coop, to, value),
            ),
            None if self.comm.gdaki => gdaki::put_value(self, coop, peer, to, value, then),
            None => proxy::put_value(self, coop, peer, to, value, then),
        };
        sighting.end(coop, outcome)
    }

    /// Copies `from`, on `peer`, into `to` on this rank. The two have the same length. The data can
    /// be read after a [`flush`](Self::flush).
    ///
    /// Across a network, gets into a [`View`](crate::View) overlap; a get into a
    /// [`Span`](crate::Span) waits for its data, and holds up the context meanwhile.
    #[inline(always)]
    #[track_caller]
    pub fn get<T: Pod>(
        self,
        coop: impl Coop,
        peer: Peer,
        to: impl LocalMemory<T>,
        from: impl RemoteMemory<T>,
    ) -> Result<()> {
        let (target, from) = (to.span(), from.reach(peer).0);
        if target.len() != from.len() {
            return Err(fault!(
                "a get's source has {} elements and its target {}",
                from.len(),
                target.len()
            ));
        }
        let sighting = Sighting::transfer(self, Act::Get, peer, target.len() * size_of::<T>(), ());
        let outcome = match from.direct(self.comm, peer) {
            Some(from) => direct::send(
                self.comm,
                coop,
                peer,
                (),
                #[inline(always)]
                || target.copy_share(coop, from),
            ),
            None if self.comm.gdaki => gdaki::get(self, coop, peer, to, from),
            None => proxy::get(self, coop, peer, to, from),
        };
        sighting.end(coop, outcome)
    }

    /// Adds to a signal on `peer`, once for the group, after its earlier puts to that peer.
    #[inline(always)]
    #[track_caller]
    pub fn signal(self, coop: impl Coop, peer: Peer, add: SignalAdd) -> Result<()> {
        let sighting = Sighting::transfer(self, Act::Signal, peer, 0, ());
        let outcome = match add.direct(self.comm, peer) {
            Some(_) => direct::send(self.comm, coop, peer, add, || ()),
            None if self.comm.gdaki => gdaki::signal(self, coop, peer, add),
            None => proxy::signal(self, coop, peer, add),
        };
        sighting.end(coop, outcome)
    }

    /// Waits until the group's earlier sources can be reused and its gets can be read. It promises
    /// nothing about what peers see.
    #[inline(always)]
    #[track_caller]
    pub fn flush(self, coop: impl Coop) -> Result<()> {
        if self.comm.gdaki {
            coop.sync();
            let mark = gdaki::flush::begin(self, coop);
            return self.wait_flushed(coop, Ticket { context: self.context, mark });
        }
        let ticket = self.flush_async(coop);
        if self.comm.network && coop.is_leader() {
            ring::let_proxy_look();
        }
        self.wait_flushed(coop, ticket)
    }

    /// Begins a [`flush`](Self::flush) without waiting. The same group tests or awaits the ticket.
    #[inline(always)]
    #[track_caller]
    pub fn flush_async(self, coop: impl Coop) -> Ticket {
        coop.sync();
        let mut mark = 0;
        if self.comm.gdaki {
            mark = gdaki::flush::begin(self, coop);
            gdaki::flush::test(self, coop, mark);
        } else if self.comm.network && coop.is_leader() {
            mark = ring::producer(self).ticket().into();
        }
        Ticket { context: self.context, mark }
    }

    /// Whether the flush of `ticket` is over. It never waits, but it does help transfers along.
    #[inline(always)]
    #[track_caller]
    pub fn is_flushed(self, coop: impl Coop, ticket: Ticket) -> Result<bool> {
        inbox::serve(self.comm, coop);
        let over = coop.all(match self.comm.gdaki {
            true => gdaki::flush::test(Self { context: ticket.context, ..self }, coop, ticket.mark),
            false => !coop.is_leader() || self.completed(ticket),
        });
        verdict(coop.all(!block_faulted())).map(|()| over)
    }

    /// Waits until the flush of `ticket` is over.
    #[inline(always)]
    #[track_caller]
    pub fn wait_flushed(self, coop: impl Coop, ticket: Ticket) -> Result<()> {
        if self.comm.network {
            let gin = Self { context: ticket.context, ..self };
            let sighting = Sighting::begin(gin, Act::Flush, 0);
            if self.comm.gdaki {
                gdaki::flush::wait(gin, coop, ticket.mark);
            } else if let Err(why) =
                wait::leader_until(self.comm, coop, Watch::NO_PEER, || self.completed(ticket))
            {
                why.raise(
                    "waiting for the puts and gets of context {} to complete",
                    [ticket.context.encode()],
                );
            }
            sighting.end(coop, ());
        }
        verdict(coop.all(!block_faulted()))
    }

    #[inline(always)]
    fn completed(self, Ticket { context, mark }: Ticket) -> bool {
        !self.comm.network || ring::producer(Self { context, ..self }).completed(mark as u32)
    }
}
