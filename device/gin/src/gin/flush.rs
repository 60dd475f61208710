//! Waiting for a context's operations to complete on this rank.

use core::marker::PhantomData;

use warpwire_abi::OpKind;
use warpwire_simt::thread;

use crate::fault::{Number, outcome_of};
use crate::inspect::TraceSpan;
use crate::route::{gdaki, receive_ring, ring};
use crate::wait::{self, Watch};
use crate::{Coop, Gin, NotSend, Result, check};

/// The proxy completes a put within a few reads of host memory. A flush makes this many before it also starts to read
/// the receive ring, which would double the time between them.
const EAGER_POLLS: u32 = 3;

/// A flush in progress, like NCCL's `ncclGinRequest_t`. It covers the operations that a group had begun when it
/// called [`Gin::flush_async`].
#[derive(Clone, Copy, Debug)]
#[must_use = "test the ticket, or wait for it"]
pub struct Ticket {
    context: u32,
    /// On the proxy route, a slot of the ring, which only the leader's ticket has. With GDAKI, the flush's
    /// number.
    mark: u64,
    checked: check::Ticket,
    _here: NotSend,
}

impl Gin {
    /// Waits until the sources of the group's earlier puts on this context can be reused, and the results of
    /// its gets can be read.
    ///
    /// Like NCCL's `ncclGin::flush`. Unlike `nvshmem_quiet`, it does not mean that a peer can see the data: use
    /// a signal or a barrier for that.
    ///
    /// # Errors
    /// A [wait fault](crate::Fault#wait-faults) if the operations do not complete, or if a peer fails to answer
    /// a get.
    #[inline(always)]
    #[track_caller]
    pub fn flush(self, coop: impl Coop) -> Result<()> {
        if self.comm.gdaki {
            let checked = self.gather(coop);
            let mark = gdaki::flush::begin(self, coop);
            let ticket = Ticket { context: self.context, mark, checked, _here: PhantomData };
            return self.wait_flushed(coop, ticket);
        }
        self.wait_flushed(coop, self.flush_async(coop))
    }

    /// Begins a [`flush`](Self::flush) without waiting for it, and returns a ticket that the same group passes
    /// to [`is_flushed`](Self::is_flushed) or [`wait_flushed`](Self::wait_flushed).
    ///
    /// Like NCCL's `ncclGin::flushAsync`, but it covers every peer.
    #[inline(always)]
    #[track_caller]
    pub fn flush_async(self, coop: impl Coop) -> Ticket {
        let (checked, mut mark) = (self.gather(coop), 0);
        if self.comm.gdaki {
            mark = gdaki::flush::begin(self, coop);
            gdaki::flush::test(self, coop, mark);
        } else if self.comm.network && coop.is_leader() {
            mark = ring::producer(self).ticket().into();
        }
        Ticket { context: self.context, mark, checked, _here: PhantomData }
    }

    /// Synchronises the group at the start of a flush.
    #[inline(always)]
    #[track_caller]
    fn gather(self, coop: impl Coop) -> check::Ticket {
        check::flush(self, coop);
        coop.sync();
        check::begin_flush(self, coop)
    }

    /// Returns whether the flush of `ticket` has completed. It does not wait for that, but it does make
    /// progress on transfers. NCCL has no equivalent.
    ///
    /// # Errors
    /// Fails if a thread of the block has faulted. With GDAKI, it also faults if the NIC has failed a request
    /// or a peer has not answered a get.
    #[inline(always)]
    #[track_caller]
    pub fn is_flushed(self, coop: impl Coop, ticket: Ticket) -> Result<bool> {
        receive_ring::serve(self.comm, coop);
        let over = coop.all(match self.comm.gdaki {
            true => gdaki::flush::test(Self { context: ticket.context, ..self }, coop, ticket.mark),
            false => !coop.is_leader() || self.completed(ticket),
        });
        if over {
            check::flushed(coop, ticket.checked);
        }
        outcome_of(coop.all(!self.comm.faulted())).map(|()| over)
    }

    /// Waits until the flush of `ticket` has completed, like NCCL's `ncclGin::wait`.
    ///
    /// # Errors
    /// The same as for [`flush`](Self::flush).
    #[inline(always)]
    #[track_caller]
    pub fn wait_flushed(self, coop: impl Coop, ticket: Ticket) -> Result<()> {
        if self.comm.network {
            let gin = Self { context: ticket.context, ..self };
            let trace = TraceSpan::begin(gin, OpKind::Flush, 0);
            let mut eager = EAGER_POLLS;
            let completed = || loop {
                thread::keep_rolled();
                let done = self.completed(ticket);
                if done || eager == 0 {
                    break done;
                }
                eager -= 1;
            };
            if self.comm.gdaki {
                gdaki::flush::wait(gin, coop, ticket.mark);
            } else if let Err(why) = wait::leader_until(self.comm, coop, Watch::NO_PEER, completed)
            {
                why.raise(
                    "waiting for the puts and gets of context {} to complete",
                    [ticket.context.encode()],
                );
            }
            trace.end(coop, ());
        }
        check::flushed(coop, ticket.checked);
        outcome_of(coop.all(!self.comm.faulted()))
    }

    #[inline(always)]
    fn completed(self, Ticket { context, mark, .. }: Ticket) -> bool {
        !self.comm.network || ring::producer(Self { context, ..self }).completed(mark as u32)
    }
}
