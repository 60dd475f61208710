//! How the two ends of a link agree on what has landed, and connect again, at other ports if they must.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use warpwire_rdma::sys;
use warpwire_task::clock::Instant;

use super::{Failure, Link, State, end};
use crate::transport::verbs::batches::Batches;
use crate::transport::verbs::control::Step;
use crate::transport::verbs::ports::{Ports, Role};
use crate::transport::verbs::queue::Completions;
use crate::transport::verbs::request;

/// The longest pause between attempts to connect again.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Recovery {
    /// Whether we have sent [`Step::Settled`].
    settled: bool,
    /// The peer's first PSN, once it has.
    their_first: Option<u32>,
    next_attempt: Option<Instant>,
    /// Whether this end is connected to where the peer's is now, and the reverse. An end moves only while it is not.
    connected: bool,
    they_are_ready: bool,
}

/// What a link needs of its group while it recovers.
pub(in crate::transport::verbs) struct Recovering<'a> {
    pub(in crate::transport::verbs) ports: &'a Arc<Ports>,
    /// By port.
    pub(in crate::transport::verbs) completions: &'a [Arc<Completions>],
    pub(in crate::transport::verbs) batches: &'a mut Batches,
    /// Tells the other end of a step.
    pub(in crate::transport::verbs) tell: &'a mut dyn FnMut(Step),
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
    /// A request has failed. Unless that is final, it begins recovery.
    pub(in crate::transport::verbs) fn fail(
        &mut self,
        status: u32,
        tell: &mut dyn FnMut(Step),
    ) -> Result<(), Failure> {
        match self.state {
            State::Up if is_transient(status) => self.halt(status, tell),
            State::Up => return Err(Failure::Refused(status)),
            // All that follows the first error is flushed.
            State::Down(_) | State::Gone => {}
        }
        Ok(())
    }

    /// Begins recovery of a link that has never been connected, and so has sent and executed nothing.
    pub(in crate::transport::verbs) fn begin_down(&mut self, tell: &mut dyn FnMut(Step)) {
        self.halt(sys::IBV_WC_RETRY_EXC_ERR, tell);
        self.state = State::Down(Recovery { settled: true, ..Recovery::default() });
        tell(Step::Settled { expected: Some(Self::FIRST_PSN), first: Self::FIRST_PSN });
    }

    fn halt(&mut self, status: u32, tell: &mut dyn FnMut(Step)) {
        self.queue.halt();
        self.lease = None;
        self.trouble.get_or_insert((Instant::now(), status));
        self.state = State::Down(Recovery::default());
        tell(Step::Halted);
    }

    /// Takes the peer's step. `counts` says whether this NIC reports its PSNs.
    pub(in crate::transport::verbs) fn hear(
        &mut self,
        step: Step,
        counts: bool,
        Recovering { ports, batches, tell, .. }: Recovering<'_>,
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
            Step::Ready(ours) => recovery.they_are_ready = ours == self.queue.end(),
            Step::Moved(end) => {
                let address = ports.addresses[self.peer as usize].get(usize::from(end.port));
                let unknown = || io::Error::other(format!("it has no port {}", end.port));
                let address = *address.ok_or_else(|| Failure::Violation(unknown()))?;
                self.queue.reset();
                self.queue.follow(address, end);
                (self.lease, recovery.connected, recovery.they_are_ready) = (None, false, false);
            }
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

    /// Goes on with a recovery as far as the ports allow, for at most `limit`. It begins one if the rank has moved home.
    #[inline]
    pub(in crate::transport::verbs) fn recover(
        &mut self,
        limit: Duration,
        group: &mut Recovering<'_>,
    ) -> Result<(), Failure> {
        // A link that is waiting for its peer lets go too, since the peer may be waiting for one that needs the new home. It
        // begins its own move once that round of recovery is over.
        if self.lease.as_ref().is_some_and(|lease| lease.is_stale()) {
            self.queue.halt();
            self.lease = None;
        }
        if matches!(self.state, State::Up) && self.role == Role::Home && self.lease.is_none() {
            self.halt(sys::IBV_WC_WR_FLUSH_ERR, group.tell);
        }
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
            match self.reconnect(theirs, group) {
                Ok(()) => self.resume(),
                Err(cause) => tracing::trace!("cannot yet connect to rank {}: {cause}", self.peer),
            }
        }
        Ok(())
    }

    #[cold]
    fn reconnect(&mut self, theirs: u32, group: &mut Recovering<'_>) -> io::Result<()> {
        let State::Down(recovery) = &mut self.state else { return Ok(()) };
        let (port, lease) = match self.role {
            Role::Fixed => (self.queue.port(), None),
            Role::Side => (group.ports.in_place_of(self.queue.port()), None),
            Role::Home => {
                let lease = group.ports.lease();
                let lease =
                    lease.ok_or_else(|| io::Error::other("the old port is still in use"))?;
                (lease.port, Some(lease))
            }
        };
        if port != self.queue.port() {
            self.queue.move_to(&group.completions[port])?;
            recovery.they_are_ready = false;
            (group.tell)(Step::Moved(self.queue.end()));
        }
        self.queue.reconnect(self.first_psn, theirs)?;
        (self.lease, recovery.connected) = (lease, true);
        self.queue.other_end().into_iter().for_each(|theirs| (group.tell)(Step::Ready(theirs)));
        Ok(())
    }

    fn resume(&mut self) {
        if let State::Down(Recovery { connected: true, they_are_ready: true, .. }) = self.state {
            self.state = State::Up;
            self.trouble = self.trouble.filter(|_| !self.requests.is_empty());
            tracing::info!("a queue pair to rank {} has recovered", self.peer);
        }
    }
}
