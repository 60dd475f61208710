//! Making and connecting the links to one rank.
//!
//! On first use, an end offers its links over the socket, and the other answers with its own. Each says when it has connected
//! them. Work waits here until both have.

use std::io;

use warpwire_rdma::explained;
use warpwire_task::clock::Instant;

use super::{Group, LinkOffer};
use crate::transport::Work;
use crate::transport::batches::Ticket;
use crate::transport::verbs::Shared;
use crate::transport::verbs::control::{Message, Step};
use crate::transport::verbs::link::{Failure, Link};
use crate::transport::verbs::mailbox::Mailbox;
use crate::transport::verbs::ports::{Lease, Role};
use crate::transport::verbs::queue::{End, Path, QueuePair};
use crate::transport::verbs::request::Keyed;

#[derive(Default)]
pub(super) struct Meeting {
    /// Until they are connected, each with the address of its mailbox.
    made: Vec<(QueuePair, Role, u64)>,
    pub(super) theirs: Vec<LinkOffer>,
    they_are_ready: bool,
    /// When this end made its offer.
    offered: Option<Instant>,
    /// Steps of recovery from an end that was connected first, each with its link.
    pub(super) steps: Vec<(u32, Step)>,
    /// Each with the engine's context.
    held: Vec<(u32, Work, Ticket)>,
}

impl Group {
    /// Makes the queue pairs to `rank`, at the port `home` unless they have another.
    pub(super) fn make(&mut self, rank: u32, meeting: &mut Meeting, home: usize) -> io::Result<()> {
        for &(role, port) in self.by_rank[rank as usize].plan.iter().flat_map(|plan| &plan.links) {
            let queue = QueuePair::new(
                &self.completions[port.map_or(home, |port| self.ports.in_place_of(port))],
                self.depth,
            )?;
            let mailbox = self.mail.as_ref().map(|(shape, memory)| {
                memory.range.start + u64::from(self.mail_taken) * shape.bytes()
            });
            self.mail_taken += 1;
            meeting.made.push((queue, role, mailbox.unwrap_or(0)));
        }
        Ok(())
    }

    pub(super) fn offers_of(&self, meeting: &Meeting) -> Vec<LinkOffer> {
        let offer = |(queue, _, mailbox): &(QueuePair, Role, u64)| {
            let (End { port, number }, mailbox) =
                (queue.end(), self.mail.as_ref().map(|(_, memory)| memory.remote(*mailbox)));
            (port, number, mailbox.map(|Keyed { address, keys }| (address, keys)))
        };
        meeting.made.iter().map(offer).collect()
    }

    /// Connects the queue pairs to the peer's, and makes links of them. One that gets no `lease` at its port will move home.
    /// Returns those that could not be connected, each with the cause.
    pub(super) fn join(
        &mut self,
        rank: u32,
        meeting: &mut Meeting,
        lease: Option<&Lease>,
    ) -> io::Result<Vec<(u32, io::Error)>> {
        let (ours, theirs) = (meeting.made.len(), meeting.theirs.len());
        if ours != theirs {
            return Err(io::Error::other(format!(
                "rank {rank} made {theirs} queue pairs for this rank's {ours}"
            )));
        }
        let (first, mut failed) = (self.links.len() as u32, Vec::new());
        for (index, ((queue, ..), &(port, number, _))) in
            (first..).zip(meeting.made.iter_mut().zip(&meeting.theirs))
        {
            let address = self.ports.addresses[rank as usize].get(usize::from(port));
            let address = *address
                .ok_or_else(|| io::Error::other(format!("rank {rank} has no port {port}")))?;
            let path = Path {
                address,
                end: End { port, number },
                class: self.traffic_class,
                patience: None,
            };
            let connected = queue.connect(path, Link::FIRST_PSN, Link::FIRST_PSN);
            failed.extend(
                connected
                    .err()
                    .map(|cause| (index, explained(format!("to rank {rank}: {cause}"), cause))),
            );
        }
        for ((queue, role, own), &(.., theirs)) in meeting.made.drain(..).zip(&meeting.theirs) {
            let (index, main) = (
                self.links.len() as u32,
                self.links.iter_mut().rfind(|link| link.role != Role::Side),
            );
            if let (Role::Side, Some(main)) = (role, main) {
                main.sides =
                    if main.sides.is_empty() { index } else { main.sides.start }..index + 1;
            }
            if let Some((shape, memory)) = &self.mail {
                let (address, keys) = theirs.unwrap_or_default();
                // SAFETY: `new` was promised the memory, and the group keeps it.
                self.mailboxes.push(unsafe {
                    Mailbox::new(*shape, memory.local(own), Keyed { address, keys })
                });
            }
            let lease = lease.filter(|lease| role == Role::Home && lease.port == queue.port());
            self.links.push(Link::new(rank, queue, role, lease.cloned()));
        }
        self.is_busy.resize(self.links.len(), false);
        self.by_rank[rank as usize].all = first..self.links.len() as u32;
        Ok(failed)
    }

    /// Lets the contexts send to `rank`.
    pub(super) fn open(&mut self, rank: u32) {
        let links = &mut self.by_rank[rank as usize];
        if let Some(plan) = links.plan.take() {
            links.sending = links.all.start + plan.sending.start as u32
                ..links.all.start + plan.sending.end as u32;
        }
    }

    /// The meeting with `rank`, which this begins, unless its links are ready or never will be.
    fn meeting(&mut self, rank: u32) -> Option<&mut Meeting> {
        self.by_rank.get(rank as usize)?.plan.as_ref()?;
        Some(self.meetings.entry(rank).or_default())
    }

    /// Keeps work of the engine's `nth`th context until the links to its peer are ready. Says whether those are to come.
    #[cold]
    pub(super) fn hold_back(&mut self, nth: u32, work: &Work, ticket: Ticket) -> bool {
        let is_held = self
            .meeting(work.peer)
            .map(|meeting| meeting.held.push((nth, *work, ticket)))
            .is_some();
        is_held.then(|| self.batches.hold(ticket)).is_some()
    }

    pub(in crate::transport::verbs) fn hear_offer(&mut self, rank: u32, offer: LinkOffer) {
        self.meeting(rank).into_iter().for_each(|meeting| meeting.theirs.push(offer));
    }

    pub(in crate::transport::verbs) fn hear_connected(&mut self, rank: u32) {
        self.meetings.entry(rank).and_modify(|meeting| meeting.they_are_ready = true);
    }

    /// Takes each meeting as far as it can go.
    #[cold]
    pub(super) fn meet(&mut self, shared: &mut Shared) {
        for (rank, mut meeting) in std::mem::take(&mut self.meetings) {
            // The peer may have gone before this group was made.
            let is_gone = shared.control.has_parted(rank);
            let outcome = if is_gone { Ok(()) } else { self.advance(rank, &mut meeting, shared) };
            if outcome.is_ok()
                && meeting.they_are_ready
                && !self.by_rank[rank as usize].all.is_empty()
            {
                self.open(rank);
                for (nth, work, ticket) in meeting.held {
                    self.order(nth, &[work], ticket, shared);
                }
                continue;
            }
            self.meetings.insert(rank, meeting);
            if is_gone || outcome.is_err() {
                self.abandon(Some(rank));
            }
            if let Err(cause) = outcome {
                let nic = &self.ports.nics[self.home];
                let cause = explained(
                    format!("cannot connect port {nic} of rank {} ({cause})", shared.me),
                    cause,
                );
                shared.failures.push((rank, self.home, Failure::Violation(cause)));
            }
        }
    }

    fn advance(&mut self, rank: u32, meeting: &mut Meeting, shared: &mut Shared) -> io::Result<()> {
        if meeting.offered.is_some_and(|then| then.elapsed() > self.patience) {
            return Err(io::Error::other(format!(
                "rank {rank} has not answered for {:?}",
                self.patience
            )));
        }
        if meeting.theirs.len() < meeting.made.len() || !self.by_rank[rank as usize].all.is_empty()
        {
            return Ok(());
        }
        // None is kept meanwhile, or a slow peer would hold up a move to another port.
        let Some(lease) = self.ports.lease() else { return Ok(()) };
        if meeting.made.is_empty() {
            self.make(rank, meeting, lease.port)?;
            meeting.offered = Some(Instant::now());
            self.offers_of(meeting)
                .into_iter()
                .for_each(|offer| shared.control.send(rank, Message::Offer(self.devcomm, offer)));
            return Ok(());
        }
        // RoCE cannot connect while either port is down. Recovery waits for that, or moves to another.
        for (index, cause) in self.join(rank, meeting, Some(&lease))? {
            tracing::warn!("rank {} cannot yet connect {cause}", shared.me);
            self.with_link(index, shared, |link, group| {
                link.begin_down(group.tell);
                Ok(())
            });
        }
        drop(lease);
        // A link at a port that is no longer home halts before the peer can send on it.
        self.by_rank[rank as usize].all.clone().for_each(|index| self.activate(index));
        self.pump(shared);
        shared.control.send(rank, Message::Connected(self.devcomm));
        for (queue, step) in std::mem::take(&mut meeting.steps) {
            self.hear(rank, queue, step, shared);
        }
        Ok(())
    }

    /// Ends the meetings with `peer`, or with all, and begins no more. Writes count as done, and reads fail.
    pub(super) fn call_off(&mut self, peer: Option<u32>) {
        let concerns = |rank: u32| peer.is_none_or(|peer| peer == rank);
        (0..)
            .zip(&mut self.by_rank)
            .filter(|(rank, _)| concerns(*rank))
            .for_each(|(_, links)| links.plan = None);
        for (rank, meeting) in self.meetings.extract_if(.., |rank, _| concerns(*rank)) {
            for (_, work, ticket) in meeting.held {
                match work.opcode.fetches() {
                    true => self.batches.fail(ticket, rank),
                    false => self.batches.release(ticket),
                }
            }
        }
    }
}
