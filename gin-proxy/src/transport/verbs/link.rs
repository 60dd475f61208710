//! One queue pair: the requests that it owes its peer, and its recovery.

use std::collections::VecDeque;
use std::time::Duration;

use warpwire_rdma::sys;
use warpwire_task::clock::Instant;

use super::batches::Batches;
use super::control::Step;
use super::queue::{CHAIN, QueuePair};
use super::request::{self, Keyed, Request, Verb, WINDOW};

/// The longest pause between attempts to connect again.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Link {
    pub(super) peer: u32,
    pub(super) queue: QueuePair,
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

#[derive(Default)]
struct Recovery {
    /// Whether we have sent [`Step::Settled`].
    settled: bool,
    /// The peer's first PSN, once it has.
    their_first: Option<u32>,
    next_attempt: Option<Instant>,
    connected: bool,
    they_are_ready: bool,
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

/// Whether a completion with this status can be the work of a port or a path that is down.
fn is_transient(status: u32) -> bool {
    matches!(
        status,
        sys::IBV_WC_RETRY_EXC_ERR
            | sys::IBV_WC_RESP_TIMEOUT_ERR
            | sys::IBV_WC_WR_FLUSH_ERR
            | sys::IBV_WC_LOC_QP_OP_ERR
    )
}

impl Link {
    /// The first PSN of every link. It is near the end, so that every job sees the numbers wrap.
    pub(super) const FIRST_PSN: u32 = 0xff_ff00;

    pub(super) fn new(peer: u32, queue: QueuePair) -> Self {
        Self {
            peer,
            queue,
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
        self.requests.push_back(request);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.requests.is_empty() && !matches!(self.state, State::Down(_))
    }

    pub(super) fn is_gone(&self) -> bool {
        matches!(self.state, State::Gone)
    }

    /// Posts what fits, in chains. Only the last request of each asks for a completion, which
    /// carries `id` above its serial number. An error is the status to [`fail`](Self::fail) with.
    #[inline]
    pub(super) fn post(&mut self, id: u32, sink: Keyed, batches: &mut Batches) -> Result<(), u32> {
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
            while self.posted < most && request::between(self.first_psn, self.next_psn) < WINDOW / 2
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
            request.ticket.into_iter().for_each(|ticket| batches.release(ticket));
        }
        (self.posted, self.serial) = (self.posted - count, serial.wrapping_add(1));
        (self.repeats, self.trouble) = (self.repeats.saturating_sub(count), None);
    }

    /// A request has failed. Unless that is final, it begins recovery.
    pub(super) fn fail(&mut self, status: u32, tell: &mut dyn FnMut(Step)) -> Result<(), Failure> {
        match self.state {
            State::Up if is_transient(status) => self.halt(status, tell),
            State::Up => return Err(Failure::Refused(status)),
            // All that follows the first error is flushed.
            State::Down(_) | State::Gone => {}
        }
        Ok(())
    }

    fn halt(&mut self, status: u32, tell: &mut dyn FnMut(Step)) {
        self.queue.halt();
        self.trouble.get_or_insert((Instant::now(), status));
        self.state = State::Down(Recovery::default());
        tell(Step::Halted);
    }

    /// Takes the peer's step. `counts` says whether this NIC reports its PSNs.
    pub(super) fn hear(
        &mut self,
        step: Step,
        counts: bool,
        batches: &mut Batches,
        tell: &mut dyn FnMut(Step),
    ) -> Result<(), Failure> {
        // Packets from before the halt then look like old duplicates, which nobody executes.
        let first = self.next_psn;
        let recovery = match &mut self.state {
            State::Down(recovery) => recovery,
            State::Up => {
                self.halt(sys::IBV_WC_RETRY_EXC_ERR, tell);
                return Ok(());
            }
            State::Gone => return Ok(()),
        };
        // Both ends have stopped by now, so the count is final.
        if !std::mem::replace(&mut recovery.settled, true) {
            tell(Step::Settled {
                expected: self.queue.expected_psn().ok().filter(|_| counts),
                first,
            });
        }
        match step {
            Step::Halted => {}
            Step::Ready => recovery.they_are_ready = true,
            Step::Settled { expected, first } => {
                recovery.their_first = Some(first);
                self.settle(expected, batches)?;
            }
        }
        self.resume();
        Ok(())
    }

    /// Keeps only what the peer has not executed.
    fn settle(&mut self, expected: Option<u32>, batches: &mut Batches) -> Result<(), Failure> {
        let (mtu, sent) = (self.queue.mtu, request::between(self.first_psn, self.next_psn));
        let mut landed = expected
            .map(|expected| request::between(self.first_psn, expected))
            .filter(|landed| *landed <= sent)
            .ok_or(Failure::Unsettled)?;
        // It also stops the NIC's use of the memory that is about to be released.
        self.queue.reset();
        let (mut progress, before, peer) = (false, self.requests.len(), self.peer);
        self.requests.retain_mut(|request| {
            let remainder = request.remainder(landed, mtu);
            landed = landed.saturating_sub(request.packets(mtu));
            progress |= remainder != Some(*request);
            match remainder {
                Some(remainder) => *request = remainder,
                None => end(request, peer, batches),
            }
            remainder.is_some()
        });
        if progress && let Some((since, _)) = &mut self.trouble {
            *since = Instant::now();
        }
        self.repeats = self.repeats.max(self.posted) - (before - self.requests.len());
        self.serial = self.serial.wrapping_add(self.posted as u32);
        (self.posted, self.first_psn) = (0, self.next_psn);
        Ok(())
    }

    /// Goes on with a recovery as far as the port allows, for at most `limit`.
    pub(super) fn recover(
        &mut self,
        limit: Duration,
        tell: &mut dyn FnMut(Step),
    ) -> Result<(), Failure> {
        let (State::Down(recovery), Some((since, status))) = (&mut self.state, self.trouble) else {
            return Ok(());
        };
        let now = Instant::now();
        if now - since >= limit {
            return Err(Failure::TimedOut(limit, status));
        }
        let pause = ((now - since) / 4).min(LONGEST_PAUSE);
        if let (Some(theirs), false) = (recovery.their_first, recovery.connected)
            && now >= *recovery.next_attempt.get_or_insert(now + pause)
        {
            recovery.next_attempt = None;
            match self.queue.reconnect(self.first_psn, theirs) {
                Ok(()) => {
                    recovery.connected = true;
                    tell(Step::Ready);
                    self.resume();
                }
                Err(cause) => tracing::trace!("cannot yet connect to rank {}: {cause}", self.peer),
            }
        }
        Ok(())
    }

    fn resume(&mut self) {
        if let State::Down(Recovery { connected: true, they_are_ready: true, .. }) = self.state {
            self.state = State::Up;
            self.trouble = self.trouble.filter(|_| !self.requests.is_empty());
            tracing::info!("a queue pair to rank {} has recovered", self.peer);
        }
    }

    /// The peer is gone. Writes to it count as done, and reads fail.
    pub(super) fn abandon(&mut self, batches: &mut Batches) {
        if !self.is_gone() {
            self.queue.reset();
        }
        (self.state, self.posted) = (State::Gone, 0);
        self.discard(batches);
    }

    fn discard(&mut self, batches: &mut Batches) {
        self.requests.drain(..).for_each(|request| end(&request, self.peer, batches));
    }
}

/// Ends a request that has had no answer, and is not posted again. An atomic that was executed has lost its old value.
fn end(request: &Request, peer: u32, batches: &mut Batches) {
    match (request.verb, request.ticket) {
        (Verb::Read(_) | Verb::Atomic(_), Some(ticket)) => batches.fail(ticket, peer),
        (_, Some(ticket)) => batches.release(ticket),
        (_, None) => {}
    }
}
