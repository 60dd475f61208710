//! Counts one peer's writes, and carries out each of its frames when all that came before it has landed.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use warpwire_abi::{AtomicUpdate, Delivery};
use warpwire_simt::racy;

use super::Shared;
use super::send::Sender;
use super::wire::{Head, INLINE_BYTES, Notice};
use crate::Region;
use crate::transport::batches::Ticket;
use crate::transport::tcp::frame::{Frame, Kind, violation};
use crate::transport::tcp::landing::{Hold, Landing, locate, locate_frame};
use crate::transport::tcp::staging::Lease;

/// The most reads and atomics that a rank has asked one peer's proxy for.
pub(super) const MAX_QUESTIONS: usize = 64;

pub(super) enum Answer {
    /// The window is.
    Gone,
    /// An atomic's old value.
    Word(u64),
    /// The GPU has filled the staging once it has got to the position. The target is aligned like the offset `like`.
    Staged { lease: Arc<Lease>, position: u32, bytes: u32, like: u64 },
}

/// A read or an atomic that waits for staging. Later frames pass it, so that two ranks cannot wait for each other's.
struct Question {
    source: Option<(u64, Arc<Region>)>,
    bytes: u32,
    like: u64,
    update: Option<AtomicUpdate>,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    /// The writes for its frame that have landed.
    writes: u32,
    head: Option<Head>,
}

/// A frame that has been taken.
struct Applying {
    /// The receive ring's position after it, if the GPU has yet to get there.
    position: Option<u32>,
    asks: bool,
    /// The read that it answers.
    ticket: Option<Ticket>,
}

#[derive(Default)]
pub(super) struct Receiver {
    /// Empty until the first notice.
    slots: Vec<Slot>,
    taken: u64,
    applying: VecDeque<Applying>,
    questions: VecDeque<Question>,
    answers: VecDeque<Answer>,
}

impl Receiver {
    /// Takes the notice of a write or a frame.
    #[inline]
    pub(super) fn note(
        &mut self,
        notice: Notice,
        sender: &mut Sender,
        shared: &mut Shared,
    ) -> io::Result<()> {
        let (Notice::Data(index) | Notice::Frame(index)) = notice else { return Ok(()) };
        self.slots.resize(shared.shape.slots as usize, Slot::default());
        let slot = self
            .slots
            .get_mut(index as usize)
            .ok_or_else(|| violation("it named a slot that does not exist"))?;
        if notice == Notice::Data(index) {
            slot.writes += 1;
            return Ok(());
        }
        let at = shared.own(shared.shape.incoming(sender.peer, index.into())).address;
        // SAFETY: the slot lies in the mailbox. Only this copy is checked and used.
        let head = unsafe { (at as *const Head).read_volatile() };
        // Its credit cannot wait for its turn, which may depend on that.
        match slot.head.replace(head).is_none() && sender.credit(head.credit, shared) {
            true => Ok(()),
            false => Err(violation("it did not keep to its credit")),
        }
    }

    /// Whether the GPU, the receive ring or the peer's credit holds something up.
    pub(super) fn is_busy(&self) -> bool {
        self.is_delivering() || !self.questions.is_empty() || !self.answers.is_empty()
    }

    pub(super) fn is_delivering(&self) -> bool {
        !self.applying.is_empty() || self.due().is_some()
    }

    /// The next frame, if it has landed with all its writes.
    #[inline]
    fn due(&self) -> Option<Head> {
        let slot = self.slots.get(self.taken as usize % self.slots.len().max(1))?;
        slot.head.filter(|head| slot.writes >= head.writes)
    }

    /// Carries out the frames that are due. Says whether there was any progress, and whether the peer has asked for credit.
    #[inline]
    pub(super) fn take(
        &mut self,
        sender: &mut Sender,
        shared: &mut Shared,
    ) -> io::Result<(bool, bool)> {
        let (mut progress, mut asks) = (false, false);
        while let Some(head) = self.due() {
            let index = self.taken as usize % self.slots.len();
            if self.slots[index].writes > head.writes {
                return Err(violation("it sent more writes than its frame counts"));
            }
            let Some(ticket) = self.carry_out(head, sender, shared)? else { break };
            self.applying.push_back(Applying {
                position: shared.landing.mark(),
                asks: head.asks != 0,
                ticket,
            });
            (self.slots[index], self.taken, progress) = (Slot::default(), self.taken + 1, true);
        }
        while let Some(done) = self
            .applying
            .pop_front_if(|first| first.position.is_none_or(|at| shared.has_applied(at)))
        {
            done.ticket.into_iter().for_each(|ticket| shared.batches.release(ticket));
            (sender.owed, asks, progress) = (sender.owed + 1, asks || done.asks, true);
        }
        Ok((progress, asks))
    }

    /// Gives the read that the frame answers, or `None` if it has to wait.
    #[inline]
    fn carry_out(
        &mut self,
        head: Head,
        sender: &mut Sender,
        shared: &mut Shared,
    ) -> io::Result<Option<Option<Ticket>>> {
        let frame @ Frame { kind, bytes, value, add, update, .. } = Frame::decode(&head.frame)?;
        let (shape, peer) = (shared.shape, sender.peer);
        let payload = shared.own(match (frame.payload() as u64, head.is_inline != 0) {
            (0, _) => 0,
            (..=INLINE_BYTES, true) => shape.incoming(peer, self.taken) + size_of::<Head>() as u64,
            (bytes, false) if value.checked_add(bytes).is_some_and(|end| end <= shape.payloads) => {
                shape.payloads_of(peer) + value
            }
            _ => return Err(violation("it sent a payload that lies outside its mailbox")),
        });
        let (from, place) = (payload.address, locate_frame(&shared.windows, frame)?);
        let is_staged = matches!(shared.landing, Landing::Staged(_));
        Ok(match kind {
            Kind::Value | Kind::Write => {
                let word = add.map(|(at, _)| {
                    locate(&shared.windows, at, |region| region.locate_word(at.offset))
                });
                let word = word.transpose()?.flatten();
                let (to, bytes) = place.as_ref().map_or((0, 0), |(to, _)| (*to, bytes));
                let (add_at, add) =
                    (word.as_ref().map_or(0, |(at, _)| *at), add.unwrap_or_default().1);
                let immediate = kind == Kind::Value || bytes == 0;
                let from = if immediate { value } else { from };
                let delivery = Delivery { to, from, bytes, immediate, inlined: false, add_at, add };
                // SAFETY: both places and the payload have been checked, and these keep the places.
                unsafe { deliver(delivery, (place, word), shared) }.then_some(None)
            }
            Kind::Read | Kind::Atomic
                if self.questions.len() + self.answers.len() < MAX_QUESTIONS
                    && u64::from(bytes) <= shape.piece()
                    && (is_staged || update.is_some()) =>
            {
                let question = Question { source: place, bytes, like: value, update };
                self.questions.push_back(question);
                self.fetch(shared);
                Some(None)
            }
            Kind::Answer
                if let Some(&asked) = sender.asked.front().filter(|asked| asked.bytes == bytes) =>
            {
                // SAFETY: the payload has been checked, and the read's batch keeps its target.
                unsafe {
                    if !asked.in_window {
                        racy::copy(asked.to as *mut u8, from as *const u8, bytes as usize);
                    } else if !deliver(
                        Delivery { to: asked.to, from, bytes, ..Delivery::default() },
                        (),
                        shared,
                    ) {
                        return Ok(None);
                    }
                }
                sender.asked.pop_front();
                Some(Some(asked.ticket))
            }
            Kind::NoAnswer if let Some(asked) = sender.asked.pop_front() => {
                shared.batches.fail(asked.ticket, peer);
                Some(None)
            }
            _ => return Err(violation(format!("it sent a {kind:?} frame that was not due"))),
        })
    }

    /// Turns questions into answers, as far as there is staging for them.
    fn fetch(&mut self, shared: &mut Shared) {
        while let Some(&Question { ref source, bytes, like, update }) = self.questions.front() {
            let answer = match (source, &mut shared.landing) {
                (None, _) => Some(Answer::Gone),
                (Some(source), Landing::Staged(staged)) => {
                    (staged.fetch(source.clone(), bytes, update))
                        .map(|(lease, position)| Answer::Staged { lease, position, bytes, like })
                }
                // SAFETY: the word has been checked, and the question keeps its region.
                (Some((word, _)), landing) => update
                    .and_then(|update| unsafe { landing.update(*word, update) })
                    .map(Answer::Word),
            };
            let Some(answer) = answer else { return };
            self.questions.pop_front();
            self.answers.push_back(answer);
        }
    }

    /// Sends the next answer. Gives `None` if that is not ready, or has to wait for credit.
    pub(super) fn answer(&mut self, sender: &mut Sender, shared: &mut Shared) -> Option<()> {
        self.fetch(shared);
        let first = self.answers.front()?;
        if matches!(first, &Answer::Staged { position, .. } if !shared.has_applied(position)) {
            return None;
        }
        sender.answer(first, shared)?;
        self.answers.pop_front().map(drop)
    }

    /// The peer is gone, so nothing is answered. With `all`, its frames are not trusted either.
    pub(super) fn abandon(&mut self, all: bool) {
        self.questions.clear();
        self.answers.clear();
        if all {
            self.slots.clear();
        }
    }
}

/// Makes a delivery, or gives it to the GPU. Returns false if the receive ring is full.
///
/// # Safety
/// Its source is immediate or in the mailbox, and its other addresses are valid while `hold` lives.
#[inline]
unsafe fn deliver(mut delivery: Delivery, hold: impl Send + 'static, shared: &mut Shared) -> bool {
    let mut kept = None;
    if matches!(shared.landing, Landing::Staged(_)) {
        kept = Some(Box::new((hold, shared.mailbox[0].owner())) as Hold);
    } else if !delivery.immediate {
        // SAFETY: the caller guarantees both ranges, which in place are the CPU's.
        unsafe {
            racy::copy(delivery.to as *mut u8, delivery.from as *const u8, delivery.bytes as usize)
        };
        delivery.bytes = 0;
    }
    // SAFETY: the caller guarantees the addresses.
    unsafe { shared.landing.deliver(delivery, &mut kept) }
}
