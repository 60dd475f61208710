//! Transfers between ranks whose windows no NIC can reach.
//!
//! Each end of a link has a *mailbox* in pinned memory. The sender's NIC writes payloads and the TCP route's
//! frames into it, and then adds to the count of frames. The receiver checks each frame, lists it in the
//! receive ring, and returns credit for those that the GPU has carried out. All of this is RDMA writes and
//! adds, so such a link recovers like any other.

mod receive;
mod send;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub(super) use self::receive::Receiving;
use self::receive::{Applying, Question};
use self::send::{Order, Read};
use super::batches::{Batches, Ticket};
use super::request::{Keyed, Request, Verb};
use crate::transport::tcp::frame::{HEADER_BYTES, MAX_PAYLOAD};
use crate::transport::tcp::staging::Lease;

/// The offsets of the two counts that the peer adds to, and of the first frame.
const SENT: u64 = 0;
const CREDIT: u64 = 64;
const FRAMES: u64 = 128;
/// The most reads that a link has outstanding.
const MAX_READS: usize = 64;

/// The sizes of a mailbox, which are the same on all ranks. After its counts come the frames that
/// arrive, a copy of those that leave, and the payloads that arrive.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    frames: u64,
    payloads: u64,
}

impl Shape {
    /// With about `bytes` for payloads.
    pub(super) fn new(bytes: usize) -> Self {
        let payloads = 1 << bytes.clamp(16 << 10, 4 << 20).ilog2();
        Self { frames: (payloads / 1024).min(1024), payloads }
    }

    fn frame(self, number: u64) -> u64 {
        FRAMES + number % self.frames * HEADER_BYTES as u64
    }

    fn copy(self, number: u64) -> u64 {
        self.frame(number) + self.frames * HEADER_BYTES as u64
    }

    fn payload(self, position: u64) -> u64 {
        FRAMES + 2 * self.frames * HEADER_BYTES as u64 + position % self.payloads
    }

    fn piece(self) -> u64 {
        (self.payloads / 4).min(MAX_PAYLOAD as u64)
    }

    pub(super) fn bytes(self) -> u64 {
        self.payload(0) + self.payloads
    }
}

pub(super) struct Mailbox {
    shape: Shape,
    /// Ours, which the NIC knows by the CPU's address, and the peer's.
    own: Keyed,
    theirs: Keyed,

    orders: VecDeque<Order>,
    /// Frames written to our copy, and how many of them the link has been given.
    sent: u64,
    published: u64,
    /// The position after the last payload sent, and after the last that the peer is done with.
    filled: u64,
    freed: u64,
    /// For each frame that has not been credited: `filled` after it, and an answer's staging.
    unpaid: VecDeque<(u64, Option<Arc<Lease>>)>,
    /// Our reads that have been asked for, oldest first.
    reads: VecDeque<Read>,

    /// Frames known to have come, taken, carried out, and credited.
    arrived: u64,
    taken: u64,
    applied: u64,
    credited: u64,
    /// How much the peer needs the next credit, in bytes of payload.
    owed: u64,
    applying: VecDeque<Applying>,
    /// The peer's reads that have not been answered, oldest first.
    questions: VecDeque<Question>,
    /// It has sent a frame that was wrong.
    sealed: bool,
}

impl Mailbox {
    /// # Safety
    /// `own` is a zeroed mailbox of this shape, which outlives the result.
    pub(super) unsafe fn new(shape: Shape, own: Keyed, theirs: Keyed) -> Self {
        let (orders, unpaid, reads, applying, questions) = Default::default();
        Self {
            shape,
            own,
            theirs,
            orders,
            sent: 0,
            published: 0,
            filled: 0,
            freed: 0,
            unpaid,
            reads,
            arrived: 0,
            taken: 0,
            applied: 0,
            credited: 0,
            owed: 0,
            applying,
            questions,
            sealed: false,
        }
    }

    /// This acquires the NIC's earlier writes: a mailbox's key is strictly ordered.
    fn count(&self, offset: u64) -> u64 {
        // SAFETY: both counts lie in the mailbox.
        unsafe { AtomicU64::from_ptr((self.own.address + offset) as *mut u64) }
            .load(Ordering::Acquire)
    }

    /// With adaptive routing a write could pass the frames that it counts, or an earlier count. An
    /// add waits for all that was posted before it.
    fn add_to_their_count(&self, offset: u64, more: u64, ticket: Option<Ticket>) -> Request {
        Request::new(Verb::Add(more), self.theirs.plus(offset), 8, ticket)
    }

    fn arrivals(&self) -> u64 {
        if self.sealed { self.taken } else { self.count(SENT) }
    }

    /// Notes how many frames have come.
    pub(super) fn look(&mut self) {
        self.arrived = self.arrivals();
    }

    /// Whether the GPU has carried out all that has come.
    pub(super) fn is_drained(&self) -> bool {
        self.applied == self.arrivals()
    }

    /// Whether frames or credit have come, or the peer waits for an answer.
    pub(super) fn has_work(&self) -> bool {
        !self.is_drained() || !self.questions.is_empty() || self.unpaid.len() as u64 > self.owing()
    }

    /// How many of our frames the peer has yet to credit.
    fn owing(&self) -> u64 {
        self.sent.saturating_sub(self.count(CREDIT))
    }

    /// The peer is gone, and its last frames have been taken.
    pub(super) fn abandon(&mut self, peer: u32, batches: &mut Batches) {
        for Order { read, ticket, .. } in self.orders.drain(..) {
            match read {
                Some(_) => batches.fail(ticket, peer),
                None => batches.release(ticket),
            }
        }
        self.reads.drain(..).for_each(|read| batches.fail(read.ticket, peer));
        self.questions.clear();
        self.unpaid.clear();
    }
}
