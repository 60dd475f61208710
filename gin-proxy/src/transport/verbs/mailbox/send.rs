//! Writes frames and their payloads into the peer's mailbox, as far as its credit goes.

use std::sync::Arc;

use warpwire_abi::Place;

use super::{CREDIT, MAX_READS, Mailbox, SENT};
use crate::transport::tcp::frame::{Frame, HEADER_BYTES, Kind};
use crate::transport::tcp::landing::Staged;
use crate::transport::tcp::staging::Lease;
use crate::transport::verbs::batches::{Batches, Ticket};
use crate::transport::verbs::link::Link;
use crate::transport::verbs::pinned::Pinned;
use crate::transport::verbs::request::{Keyed, Request, Verb};
use crate::transport::{Opcode, Work, atomic_at};

/// A frame that waits for credit.
#[derive(Clone, Copy)]
pub(super) struct Order {
    frame: Frame,
    payload: Keyed,
    pub(super) read: Option<Read>,
    pub(super) ticket: Ticket,
}

#[derive(Clone, Copy)]
pub(super) struct Read {
    pub(super) to: u64,
    pub(super) bytes: u32,
    pub(super) in_window: bool,
    pub(super) ticket: Ticket,
}

impl Mailbox {
    /// Cuts `work` into frames. Its source, if it has one, is in `staging`.
    pub(in crate::transport::verbs) fn order(
        &mut self,
        work: &Work,
        staging: &Pinned,
        ticket: Ticket,
        batches: &mut Batches,
    ) {
        let piece = self.shape.piece();
        for start in (0..work.bytes.max(1)).step_by(piece as usize) {
            let bytes = (work.bytes - start).min(piece) as u32;
            let at = Place { offset: work.remote.offset + start, ..work.remote };
            let frame = |kind, value| Frame { value, ..Frame::transfer(kind, at, bytes) };
            let read = |to: u64, in_window| {
                let read = Read { to: to + start, bytes, in_window, ticket };
                (frame(Kind::Read, read.to % 16), Keyed::default(), Some(read))
            };
            let (mut frame, payload, read) = match work.opcode {
                _ if bytes == 0 => (Frame::bare(Kind::Value), Keyed::default(), None),
                Opcode::None => unreachable!("work that moves nothing has no bytes"),
                Opcode::Value(value) => (frame(Kind::Value, value), Keyed::default(), None),
                Opcode::Write(from) => (frame(Kind::Write, 0), staging.local(from + start), None),
                Opcode::ReadToStaging(to) => read(to, false),
                Opcode::ReadToWindow(to) => read(to, true),
                Opcode::Atomic(to) => {
                    // SAFETY: the batch is being posted.
                    (
                        Frame::atomic(at, unsafe { atomic_at(to) }),
                        Keyed::default(),
                        read(to, false).2,
                    )
                }
            };
            let add = work.add.filter(|_| start + u64::from(bytes) == work.bytes);
            frame.add = add.map(|add| (add.at, add.value));
            self.orders.push_back(Order { frame, payload, read, ticket: batches.hold(ticket) });
        }
    }

    /// Gives `link` the credit, answers and orders that can go now, and says whether there were any.
    /// Neither credit nor answers wait behind orders, or two ranks could wait for each other.
    pub(in crate::transport::verbs) fn send(
        &mut self,
        link: &mut Link,
        (landing, replies): (&Staged, &Pinned),
        batches: &mut Batches,
    ) -> bool {
        let before = (self.sent, self.credited);
        // A sender that is out of room has more than this outstanding.
        if self.owed >= self.shape.payloads / 8
            || self.applied - self.credited >= self.shape.frames / 4
        {
            link.push(self.add_to_their_count(CREDIT, self.applied - self.credited, None));
            (self.credited, self.owed) = (self.applied, 0);
        }
        let unpaid = self.owing();
        while self.unpaid.len() as u64 > unpaid
            && let Some((end, _)) = self.unpaid.pop_front()
        {
            self.freed = end;
        }

        while let Some((frame, like, lease)) =
            self.questions.front().and_then(|first| first.answer(landing))
        {
            let payload = lease.as_ref().map(|lease| replies.local(lease.address));
            if !self.write(link, frame, (payload.unwrap_or_default(), like), lease) {
                break;
            }
            self.questions.pop_front();
        }
        self.publish(link, None);

        let mut last = None;
        while let Some(&Order { frame, payload, read, ticket }) = self.orders.front() {
            if last.is_some_and(|last| last != ticket) {
                self.publish(link, last.take());
            }
            let crowded = read.is_some() && self.reads.len() == MAX_READS;
            if crowded || !self.write(link, frame, (payload, frame.at.offset), None) {
                break;
            }
            self.orders.pop_front();
            // A batch's sources are free once the count that follows them has landed.
            last.get_or_insert_with(|| batches.hold(ticket));
            match read {
                Some(read) => self.reads.push_back(read),
                None => batches.release(ticket),
            }
        }
        self.publish(link, last);
        before != (self.sent, self.credited)
    }

    /// If there is room, sends the payload and copies the frame. The payload lands aligned like the
    /// offset `like`, so that the GPU can copy 16 bytes at a time, and the frame's value says where.
    fn write(
        &mut self,
        link: &mut Link,
        mut frame: Frame,
        (payload, like): (Keyed, u64),
        lease: Option<Arc<Lease>>,
    ) -> bool {
        let (bytes, room) = (frame.payload() as u64, self.shape.payloads);
        if self.unpaid.len() as u64 == self.shape.frames {
            return false;
        }
        if bytes > 0 {
            let mut start = self.filled.next_multiple_of(16);
            if start % room + 16 + bytes > room {
                start = start.next_multiple_of(room);
            }
            start += like % 16;
            if start + bytes - self.freed > room {
                return false;
            }
            (self.filled, frame.value) = (start + bytes, start % room);
            let remote = self.theirs.plus(self.shape.payload(start));
            link.push(Request::new(Verb::Write(payload), remote, bytes as u32, None));
        }
        let copy = (self.own.address + self.shape.copy(self.sent)) as *mut [u8; HEADER_BYTES];
        // SAFETY: it lies in the mailbox, and the frame that was there has landed: it was credited.
        unsafe { copy.write(frame.encode()) };
        self.unpaid.push_back((self.filled, lease));
        self.sent += 1;
        true
    }

    /// Sends the frames that have been copied, and then their count.
    fn publish(&mut self, link: &mut Link, ticket: Option<Ticket>) {
        let frames = self.sent - self.published;
        if frames == 0 {
            return;
        }
        while self.published < self.sent {
            let first = self.published;
            self.published = self.sent.min((first + 1).next_multiple_of(self.shape.frames));
            link.push(Request::new(
                Verb::Write(self.own.plus(self.shape.copy(first))),
                self.theirs.plus(self.shape.frame(first)),
                (self.published - first) as u32 * HEADER_BYTES as u32,
                None,
            ));
        }
        link.push(self.add_to_their_count(SENT, frames, ticket));
    }
}
