//! A group at work: posting, completions, and the steps of recovery.

use warpwire_rdma::sys;

use super::Group;
use crate::transport::verbs::Shared;
use crate::transport::verbs::batches::Batches;
use crate::transport::verbs::control::{Message, Step};
use crate::transport::verbs::in_place::Translator;
use crate::transport::verbs::link::{Failure, Link};
use crate::transport::verbs::mailbox::{Mailbox, Receiving};
use crate::transport::{Token, Work};

impl Group {
    /// The link to `rank` of the engine's `nth`th context.
    #[inline]
    fn link_to(&self, rank: u32, nth: u32) -> Option<u32> {
        let links = self.by_rank.get(rank as usize)?;
        Some(links.start + nth.checked_rem(links.end - links.start)?)
    }

    #[inline]
    fn activate(&mut self, index: u32) {
        if !std::mem::replace(&mut self.is_busy[index as usize], true) {
            self.busy.push(index);
        }
    }

    /// Calls `action` with a link, and the means to tell its other end of a step.
    fn with_link(
        &mut self,
        index: u32,
        shared: &mut Shared,
        action: impl FnOnce(&mut Link, &mut Batches, &mut dyn FnMut(Step)) -> Result<(), Failure>,
    ) {
        let (link, devcomm) = (&mut self.links[index as usize], self.devcomm);
        let (peer, queue) = (link.peer, index - self.by_rank[link.peer as usize].start);
        let mut tell = |step| shared.control.send(peer, Message::Recovery { devcomm, queue, step });
        if let Err(failure) = action(link, &mut self.batches, &mut tell) {
            link.abandon(&mut self.batches);
            shared.failures.push((peer, failure));
        }
    }

    /// Starts a batch of the engine's `nth`th context.
    pub(in crate::transport::verbs) fn post(
        &mut self,
        nth: u32,
        token: Token,
        batch: &[Work],
        shared: &mut Shared,
    ) {
        let (ticket, staging) = (self.batches.begin(token), self.staging.clone());
        let mut translator = Translator {
            me: shared.me,
            windows: &shared.windows,
            staging: &staging,
            longest: shared.longest,
            sink: shared.sink,
            ticket,
            known: &mut shared.known,
        };
        for work in batch {
            let ordered = self.link_to(work.peer, nth).and_then(|index| {
                self.activate(index);
                match self.mailboxes.get_mut(index as usize) {
                    Some(mailbox) => mailbox.order(work, &staging, ticket, &mut self.batches),
                    None => translator.order(
                        work,
                        &mut self.links[index as usize],
                        &mut self.batches,
                    )?,
                }
                Some(())
            });
            // As on TCP, what is for a window that is gone is dropped.
            if ordered.is_none() && work.opcode.fetches() {
                self.batches.hold(ticket);
                self.batches.fail(ticket, work.peer);
            }
        }
        shared.known.clear();
        self.batches.release(ticket);
        self.pump(shared);
    }

    /// Takes completions, and posts what then fits. Says whether there were any.
    pub(in crate::transport::verbs) fn poll(&mut self, shared: &mut Shared) -> bool {
        if self.busy.is_empty() && self.batches.flushes.is_empty() {
            return false;
        }
        let (mut progress, mut failed) = (false, Vec::new());
        let polled = self.completions.poll(|id, status| {
            let (index, serial) = ((id >> 32) as u32, id as u32);
            let link = &mut self.links[index as usize];
            if !link.awaits(serial) {
                return;
            }
            progress = true;
            match status {
                sys::IBV_WC_SUCCESS => link.complete(serial, &mut self.batches),
                _ => failed.push((index, status)),
            }
        });
        if polled.is_err() {
            failed.extend(self.busy.iter().map(|&index| (index, sys::IBV_WC_FATAL_ERR)));
        }
        for (index, status) in failed {
            self.with_link(index, shared, |link, _, tell| link.fail(status, tell));
        }
        self.pump(shared);
        progress
    }

    fn pump(&mut self, shared: &mut Shared) {
        if !self.batches.flushes.is_empty()
            && let Some(own) = self.link_to(shared.me, 0)
        {
            self.activate(own);
            self.batches.flushes.drain(..).for_each(|flush| self.links[own as usize].push(flush));
        }
        let (mut busy, sink, limit) = (std::mem::take(&mut self.busy), shared.sink, self.recovery);
        busy.retain(|&index| {
            let link = &mut self.links[index as usize];
            if let (Some(mailbox), Some((landing, replies))) =
                (self.mailboxes.get_mut(index as usize), &shared.landing)
            {
                mailbox.send(link, (landing, replies), &mut self.batches);
            }
            self.with_link(index, shared, |link, batches, tell| {
                link.recover(limit, tell)?;
                link.post(index, sink, batches).or_else(|status| link.fail(status, tell))
            });
            self.is_busy[index as usize] = !self.links[index as usize].is_idle();
            self.is_busy[index as usize]
        });
        self.busy = busy;
    }

    /// Takes a step of `peer` in the recovery of its `queue`th link.
    pub(in crate::transport::verbs) fn hear(
        &mut self,
        peer: u32,
        queue: u32,
        step: Step,
        shared: &mut Shared,
    ) {
        let (Some(index), counts) = (self.link_to(peer, queue), shared.reports_psns) else {
            return;
        };
        self.activate(index);
        self.with_link(index, shared, |link, batches, tell| link.hear(step, counts, batches, tell));
    }

    /// Stops the links to `peer`, or to all. What has reached a mailbox is still delivered.
    pub(in crate::transport::verbs) fn abandon(&mut self, peer: Option<u32>) {
        let links = self.links.iter_mut().filter(|link| peer.is_none_or(|peer| peer == link.peer));
        links.for_each(|link| link.abandon(&mut self.batches));
    }

    /// Notes what has come to the mailboxes.
    pub(in crate::transport::verbs) fn look(&mut self) {
        self.mailboxes.iter_mut().for_each(Mailbox::look);
    }

    pub(in crate::transport::verbs) fn is_behind(&self) -> bool {
        self.mailboxes.iter().any(Mailbox::is_behind)
    }

    /// Does the mailboxes' work, and says whether there was any. Frames are taken only if `taking`.
    pub(in crate::transport::verbs) fn deliver(
        &mut self,
        taking: bool,
        shared: &mut Shared,
    ) -> bool {
        let mut progress = false;
        for index in 0..self.mailboxes.len() {
            let (Some((_, memory)), Some((landing, replies))) = (&self.mail, &mut shared.landing)
            else {
                break;
            };
            let (mailbox, link, batches) =
                (&mut self.mailboxes[index], &mut self.links[index], &mut self.batches);
            let (peer, windows) = (link.peer, &*shared.windows);
            if taking {
                match mailbox.take(&mut Receiving { peer, memory, landing, windows, batches }) {
                    Ok(any) => progress |= any,
                    Err(cause) => {
                        mailbox.seal();
                        shared.failures.push((peer, Failure::Violation(cause)));
                    }
                }
            }
            progress |= mailbox.follow(landing, batches);
            if link.is_gone() && mailbox.is_drained() {
                mailbox.abandon(peer, batches);
            } else if mailbox.send(link, (landing, replies), batches) {
                progress = true;
                self.activate(index as u32);
            }
        }
        progress
    }

    pub(in crate::transport::verbs) fn is_drained(&self) -> bool {
        self.mailboxes.iter().all(Mailbox::is_drained)
    }

    /// Whether it is busy, or a peer has written to a mailbox.
    pub(in crate::transport::verbs) fn has_work(&self) -> bool {
        self.is_busy() || self.mailboxes.iter().any(Mailbox::has_work)
    }

    /// Whether a NIC has requests of it, or a link is recovering.
    pub(in crate::transport::verbs) fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }
}
