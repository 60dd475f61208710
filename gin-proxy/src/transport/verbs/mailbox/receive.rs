//! Checks the frames in this rank's mailbox, and hands them to the GPU.

use std::io;
use std::sync::Arc;

use warpwire_abi::{AtomicUpdate, Delivery, Place};

use super::{MAX_READS, Mailbox};
use crate::transport::tcp::frame::{Frame, HEADER_BYTES, Kind, violation};
use crate::transport::tcp::landing::{Staged, locate, locate_frame};
use crate::transport::tcp::staging::Lease;
use crate::transport::verbs::batches::{Batches, Ticket};
use crate::transport::verbs::pinned::Pinned;
use crate::{Region, Windows};

/// A frame that has been taken.
pub(super) struct Applying {
    /// The receive ring's position after it, if the GPU has a part in it.
    position: Option<u32>,
    owed: u64,
    /// The read that it answers.
    ticket: Option<Ticket>,
}

pub(super) struct Question {
    bytes: u32,
    update: Option<AtomicUpdate>,
    /// How the target is aligned.
    like: u64,
    /// Where the bytes are, unless the window is gone.
    source: Option<(u64, Arc<Region>)>,
    /// Where the GPU is copying them, and the receive ring's position after that.
    staged: Option<(Arc<Lease>, u32)>,
}

impl Question {
    /// Once it is ready: the frame, the target's alignment, and the payload.
    pub(super) fn answer(&self, landing: &Staged) -> Option<(Frame, u64, Option<Arc<Lease>>)> {
        if self.source.is_none() {
            return Some((Frame::bare(Kind::NoAnswer), 0, None));
        }
        let (lease, _) = self.staged.as_ref().filter(|(_, at)| landing.has_applied(*at))?;
        Some((
            Frame::transfer(Kind::Answer, Place::default(), self.bytes),
            self.like,
            Some(lease.clone()),
        ))
    }
}

/// The state that a mailbox borrows in order to receive.
pub(in crate::transport::verbs) struct Receiving<'a> {
    pub(in crate::transport::verbs) peer: u32,
    /// The memory that the mailbox lies in.
    pub(in crate::transport::verbs) memory: &'a Pinned,
    pub(in crate::transport::verbs) landing: &'a mut Staged,
    pub(in crate::transport::verbs) windows: &'a Windows,
    pub(in crate::transport::verbs) batches: &'a mut Batches,
}

impl Mailbox {
    /// Whether some of the frames that [`look`](Self::look) saw have yet to be taken.
    pub(in crate::transport::verbs) fn is_behind(&self) -> bool {
        self.taken != self.arrived
    }

    /// Takes frames while the receive ring has room, and says whether there were any.
    pub(in crate::transport::verbs) fn take(
        &mut self,
        with: &mut Receiving<'_>,
    ) -> io::Result<bool> {
        let before = self.taken;
        if self.arrived.wrapping_sub(self.taken) > self.shape.frames {
            return Err(violation("it sent more frames than it had credit for"));
        }
        while self.is_behind() {
            let at = (self.own.address + self.shape.frame(self.taken)) as *const [u8; HEADER_BYTES];
            // SAFETY: it lies in the mailbox. Only this copy is checked and used.
            let frame = Frame::decode(&unsafe { at.read_volatile() })?;
            let Some(applying) = self.carry_out(frame, with)? else { break };
            self.applying.push_back(applying);
            self.taken += 1;
        }
        Ok(self.taken != before)
    }

    /// Stops taking frames for good, after one that was wrong.
    pub(in crate::transport::verbs) fn seal(&mut self) {
        self.arrived = self.taken;
        self.sealed = true;
    }

    /// Gives `None` if the frame has to wait.
    fn carry_out(
        &mut self,
        frame: Frame,
        with: &mut Receiving<'_>,
    ) -> io::Result<Option<Applying>> {
        let Frame { kind, bytes, value, add, update, .. } = frame;
        let payload = match frame.payload() as u64 {
            0 => 0,
            bytes
                if value <= self.shape.payloads.saturating_sub(bytes)
                    && bytes <= self.shape.piece() =>
            {
                self.own.address + self.shape.payload(value)
            }
            _ => return Err(violation("it sent a payload that lies outside its mailbox")),
        };
        let place = locate_frame(with.windows, frame)?;
        let mut applying = Applying { position: None, owed: frame.payload() as u64, ticket: None };
        match kind {
            Kind::Value | Kind::Write => {
                let word = add.map(|(at, _)| {
                    locate(with.windows, at, |region| region.locate_word(at.offset))
                });
                let word = word.transpose()?.flatten();
                let (to, bytes) = place.as_ref().map_or((0, 0), |(to, _)| (*to, bytes));
                let immediate = kind == Kind::Value || bytes == 0;
                let delivery = Delivery {
                    to,
                    from: if immediate { value } else { payload },
                    bytes,
                    immediate,
                    inlined: false,
                    add_at: word.as_ref().map_or(0, |(at, _)| *at),
                    add: add.unwrap_or_default().1,
                };
                applying.position = with.landing.push(delivery, (place, word, with.memory.owner()));
                return Ok(applying.position.map(|_| applying));
            }
            Kind::Read | Kind::Atomic
                if self.questions.len() < MAX_READS && u64::from(bytes) <= self.shape.piece() =>
            {
                self.questions.push_back(Question {
                    bytes,
                    update,
                    like: value,
                    source: place,
                    staged: None,
                });
            }
            Kind::Answer
                if let Some(&read) = self.reads.front().filter(|read| read.bytes == bytes) =>
            {
                if read.in_window {
                    let delivery =
                        Delivery { to: read.to, from: payload, bytes, ..Delivery::default() };
                    applying.position = with.landing.push(delivery, with.memory.owner());
                    if applying.position.is_none() {
                        return Ok(None);
                    }
                } else {
                    // SAFETY: the payload was checked above, and the read's batch keeps its target.
                    unsafe {
                        warpwire_simt::racy::copy(read.to as *mut u8, payload as _, bytes as usize)
                    };
                }
                self.reads.pop_front();
                // The peer's staging for answers is shared, so it must not stay taken.
                (applying.ticket, applying.owed) = (Some(read.ticket), self.shape.payloads);
            }
            Kind::NoAnswer if let Some(read) = self.reads.pop_front() => {
                with.batches.fail(read.ticket, with.peer);
            }
            _ => return Err(violation(format!("it sent a {kind:?} frame that was not due"))),
        }
        Ok(Some(applying))
    }

    /// Notes what the GPU has carried out, and asks it for the bytes that the peer wants. Says
    /// whether there was any of either.
    pub(in crate::transport::verbs) fn follow(
        &mut self,
        landing: &mut Staged,
        batches: &mut Batches,
    ) -> bool {
        let before = self.applied;
        while let Some(done) = self
            .applying
            .pop_front_if(|first| first.position.is_none_or(|at| landing.has_applied(at)))
        {
            (self.applied, self.owed) = (self.applied + 1, self.owed + done.owed);
            done.ticket.into_iter().for_each(|ticket| batches.release(ticket));
        }
        let mut progress = self.applied != before;
        for Question { bytes, update, source, staged, .. } in &mut self.questions {
            if let (Some(source), None) = (source, &staged) {
                *staged = landing.fetch(source.clone(), *bytes, *update);
                if staged.is_none() {
                    break;
                }
                progress = true;
            }
        }
        progress
    }
}
