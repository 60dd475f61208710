//! One queue pair, and the requests that it owes its peer.

mod recovery;

use std::collections::VecDeque;
use std::time::Duration;

use warpwire_rdma::sys;
use warpwire_task::clock::Instant;

pub(super) use self::recovery::Recovering;
use self::recovery::Recovery;
use super::batches::Batches;
use super::ports::{Lease, Role};
use super::queue::{CHAIN, QueuePair};
use super::request::{self, Keyed, Request, Verb, WINDOW};

pub(super) struct Link {
    pub(super) peer: u32,
    pub(super) queue: QueuePair,
    pub(super) role: Role,
    /// A link between homes has one while it is connected. It is dropped after the queue pair.
    lease: Option<Lease>,
    /// The indices of the links that each take a share of its large writes. They follow it.
    pub(super) sides: std::ops::Range<u32>,
    /// How many [`Verb::Confirm`]s it has been given, and how many of them are complete.
    pub(super) confirms: u64,
    pub(super) confirmed: u64,
    /// Oldest first. The first `posted` are with the NIC.
    requests: VecDeque<Request>,
    posted: usize,
    /// The first so many may have been posted before a recovery. With adaptive routing such a write
    /// may have landed already, and a newer one over it, so they go again one at a time.
    repeats: usize,
    /// The PSNs of the first request, and of the next to be posted.
    first_psn: u32,
    next_psn: u32,
    /// The first request's serial number. Completions name these.
    serial: u32,
    state: State,
    /// Since when nothing has landed, and the status that began it.
    trouble: Option<(Instant, u32)>,
}

enum State {
    Up,
    Down(Recovery),
    Gone,
}

/// Why a link cannot go on.
pub(super) enum Failure {
    /// A completion had this status, which no second attempt would change.
    Refused(u32),
    /// Nothing has landed for this long, since a completion with this status.
    TimedOut(Duration, u32),
    /// The peer's NIC does not say how far it got, or says what cannot be.
    Unsettled,
    /// The peer broke the rules of its mailbox.
    Violation(std::io::Error),
}

impl Link {
    /// The first PSN of every link. It is near the end, so that every job sees the numbers wrap.
    pub(super) const FIRST_PSN: u32 = 0xff_ff00;

    pub(super) fn new(peer: u32, queue: QueuePair, role: Role, lease: Option<Lease>) -> Self {
        Self {
            peer,
            queue,
            role,
            lease,
            sides: 0..0,
            confirms: 0,
            confirmed: 0,
            requests: VecDeque::new(),
            posted: 0,
            repeats: 0,
            first_psn: Self::FIRST_PSN,
            next_psn: Self::FIRST_PSN,
            serial: 0,
            state: State::Up,
            trouble: None,
        }
    }

    #[inline]
    pub(super) fn push(&mut self, request: Request) {
        self.confirms += u64::from(matches!(request.verb, Verb::Confirm));
        self.requests.push_back(request);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.requests.is_empty() && !matches!(self.state, State::Down(_))
    }

    pub(super) fn is_gone(&self) -> bool {
        matches!(self.state, State::Gone)
    }

    /// Posts what fits, in chains. Only the last request of each asks for a completion, which
    /// carries `id` above its serial number. Each side link has `confirmed` so many writes. An error is the status
    /// to [`fail`](Self::fail) with.
    #[inline]
    pub(super) fn post(
        &mut self,
        id: u32,
        sink: Keyed,
        confirmed: u64,
        batches: &mut Batches,
    ) -> Result<(), u32> {
        match self.state {
            State::Up => {}
            State::Down(_) => return Ok(()),
            State::Gone => self.discard(batches),
        }
        let mtu = self.queue.mtu;
        loop {
            let first = self.posted;
            let depth = if self.repeats > 0 { 1 } else { self.queue.depth };
            let most = self.requests.len().min(depth).min(first + CHAIN);
            while self.posted < most
                && self.requests[self.posted].after <= confirmed
                && request::between(self.first_psn, self.next_psn) < WINDOW / 2
            {
                self.next_psn =
                    request::after(self.next_psn, self.requests[self.posted].packets(mtu));
                self.posted += 1;
            }
            if self.posted == first {
                return Ok(());
            }
            let last = self.serial.wrapping_add(self.posted as u32 - 1);
            let chain = self.requests.range(first..self.posted);
            // SAFETY: a request's memory stays valid until it leaves `requests`.
            unsafe { self.queue.post(chain, u64::from(id) << 32 | u64::from(last), sink) }
                .map_err(|_| sys::IBV_WC_LOC_QP_OP_ERR)?;
        }
    }

    /// Whether a completion of request `serial` is news. Those from before a halt are not.
    #[inline]
    pub(super) fn awaits(&self, serial: u32) -> bool {
        matches!(self.state, State::Up) && (serial.wrapping_sub(self.serial) as usize) < self.posted
    }

    /// Request `serial`, which it [`awaits`](Self::awaits), has completed, and so have all before it.
    #[inline]
    pub(super) fn complete(&mut self, serial: u32, batches: &mut Batches) {
        let (count, mtu) = (serial.wrapping_sub(self.serial) as usize + 1, self.queue.mtu);
        for request in self.requests.drain(..count) {
            self.first_psn = request::after(self.first_psn, request.packets(mtu));
            self.confirmed += u64::from(matches!(request.verb, Verb::Confirm));
            request.ticket.into_iter().for_each(|ticket| batches.release(ticket));
        }
        (self.posted, self.serial) = (self.posted - count, serial.wrapping_add(1));
        (self.repeats, self.trouble) = (self.repeats.saturating_sub(count), None);
    }

    /// The peer is gone. Writes to it count as done, and reads fail.
    pub(super) fn abandon(&mut self, batches: &mut Batches) {
        if !self.is_gone() {
            self.queue.reset();
        }
        (self.state, self.posted, self.lease) = (State::Gone, 0, None);
        self.discard(batches);
    }

    fn discard(&mut self, batches: &mut Batches) {
        self.requests.drain(..).for_each(|request| end(&request, self.peer, batches));
    }
}

/// Ends a request that has had no answer, and is not posted again. An atomic that was executed has lost its old value.
fn end(request: &Request, peer: u32, batches: &mut Batches) {
    match (request.verb, request.ticket) {
        (Verb::Read(_) | Verb::Atomic(_) | Verb::Load(_), Some(ticket)) => {
            batches.fail(ticket, peer)
        }
        (_, Some(ticket)) => batches.release(ticket),
        (_, None) => {}
    }
}
