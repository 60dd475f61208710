//! The ring from a context's kernels to the proxy: many producers, one consumer, no lock.
//!
//! The protocol is written against [`Memory`], so that the GPU, the proxy and the model checker all
//! run this same code.
//!
//! A producer *reserves* slots, and staging if it needs any, with one atomic add in GPU memory. It
//! waits for *credit*, which says that the proxy has read what was there a lap ago, and then
//! *publishes* its slots in host memory. The proxy gives credit as soon as it has read a slot, and
//! says apart from that how far operations are *complete*.

use core::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};

use crate::Slot;

/// Staging is reserved in units of this many bytes.
pub const STAGING_UNIT: u32 = 128;

/// The words of one context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// In GPU memory: the [`Position`] up to which producers have reserved.
    Reserved,
    /// In GPU memory: a recent copy of `Credit`, which saves a trip across PCIe.
    CachedCredit,
    /// In host memory: the [`Position`] up to which slots and staging are free again.
    Credit,
    /// In host memory: the slot before which all operations are complete.
    Completed,
}

/// The atomic accesses that the protocol needs.
pub trait Memory {
    /// Reads a word.
    fn load(&self, word: Word, order: Ordering) -> u64;
    /// Writes a word.
    fn store(&self, word: Word, value: u64, order: Ordering);
    /// A fence that reaches the other side.
    fn fence(&self, order: Ordering);
}

/// The producers' own accesses.
pub trait ProducerMemory: Memory {
    /// Adds to [`Word::Reserved`], relaxed, and returns what it held.
    fn reserve(&self, amount: u64) -> u64;
    /// Writes the four words of a slot, each relaxed.
    fn store_slot(&self, index: u32, words: [u64; 4]);
}

/// The consumer's own accesses.
pub trait ConsumerMemory: Memory {
    /// Reads the four words of a slot, each relaxed.
    fn load_slot(&self, index: u32) -> [u64; 4];
}

/// A count of slots and one of staging units, both wrapping around. They share a word so that one
/// add reserves both, in the same order. A carry out of the slots only skips one unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// Slots.
    pub slot: u32,
    /// Units of staging.
    pub unit: u32,
}

impl Position {
    /// Packs it into a word.
    #[inline(always)]
    pub fn pack(self) -> u64 {
        u64::from(self.unit) << 32 | u64::from(self.slot)
    }

    /// Unpacks a word that [`pack`](Self::pack) made.
    #[inline(always)]
    pub fn unpack(word: u64) -> Self {
        Self { slot: word as u32, unit: (word >> 32) as u32 }
    }
}

/// Whether a count that wraps around has reached `goal`.
#[inline(always)]
pub fn reached(count: u32, goal: u32) -> bool {
    count.wrapping_sub(goal).cast_signed() >= 0
}

/// The sizes of a context, and where its parts lie in host memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Geometry {
    /// Slots in the ring: a power of two, at least two.
    pub slots: u32,
    /// Units of staging: a power of two, at least four.
    pub units: u32,
}

impl Geometry {
    /// The offset of [`Word::Credit`].
    pub const CREDIT: usize = 0;
    /// The offset of [`Word::Completed`].
    pub const COMPLETED: usize = 128;
    /// The offset of the slots.
    pub const SLOTS: usize = 256;

    /// The most bytes of staging in one reservation. Larger transfers go in pieces.
    #[inline(always)]
    pub fn piece_bytes(self) -> usize {
        ((self.units / 4).min(2048) * STAGING_UNIT) as usize
    }

    /// The most bytes of a put that the ring's slots carry inline.
    #[inline(always)]
    pub fn inline_bytes(self) -> usize {
        (self.slots as usize / 4 * Slot::PAYLOAD_BYTES).min(2048).min(self.piece_bytes())
    }

    /// The offset of the staging at position `unit`. A piece that starts near the end runs on into
    /// spare room there, instead of wrapping around.
    #[inline(always)]
    pub fn staging(self, unit: u32) -> usize {
        Self::SLOTS + 32 * self.slots as usize + ((unit & (self.units - 1)) * STAGING_UNIT) as usize
    }

    /// The host memory of one context.
    #[inline(always)]
    pub fn bytes(self) -> usize {
        (self.staging(0) + (self.units * STAGING_UNIT) as usize + self.piece_bytes())
            .next_multiple_of(256)
    }
}

/// Slots and staging that one producer owns.
#[derive(Clone, Copy, Debug)]
pub struct Reservation {
    /// Where they start.
    pub start: Position,
    /// How many there are.
    pub size: Position,
}

/// The kernels' side.
#[derive(Clone, Copy)]
pub struct Producer<M> {
    /// The context's words.
    pub memory: M,
    /// Its sizes.
    pub geometry: Geometry,
}

impl<M: ProducerMemory> Producer<M> {
    /// Takes the next slots and staging.
    #[inline(always)]
    pub fn reserve(&self, size: Position) -> Reservation {
        Reservation { start: Position::unpack(self.memory.reserve(size.pack())), size }
    }

    /// The credit that some producer last saw. This acquires the proxy's reads of the old slots.
    #[inline(always)]
    pub fn cached_credit(&self) -> Position {
        Position::unpack(self.memory.load(Word::CachedCredit, Acquire))
    }

    /// [`cached_credit`](Self::cached_credit) and [`release`](Self::release), with one fence.
    #[inline(always)]
    pub fn cached_credit_and_release(&self) -> Position {
        let credit = self.memory.load(Word::CachedCredit, Relaxed);
        self.memory.fence(AcqRel);
        Position::unpack(credit)
    }

    /// Whether `credit` lets the owner of `mine` write.
    #[inline(always)]
    pub fn covers(&self, credit: Position, mine: Reservation) -> bool {
        let slots = reached(
            credit.slot.wrapping_add(self.geometry.slots),
            mine.start.slot.wrapping_add(mine.size.slot),
        );
        let units = reached(
            credit.unit.wrapping_add(self.geometry.units),
            mine.start.unit.wrapping_add(mine.size.unit),
        );
        slots && (mine.size.unit == 0 || units)
    }

    /// One poll for credit. Only the first producer in line asks the host; thousands asking at once
    /// would choke PCIe. Two that refresh together can leave the older credit behind, with nobody
    /// first in line, so callers pass `insist` now and then.
    #[inline(always)]
    pub fn poll_credit(&self, mine: Reservation, insist: bool) -> bool {
        let cached = self.cached_credit();
        if self.covers(cached, mine) {
            return true;
        }
        let slots_before = reached(cached.slot.wrapping_add(self.geometry.slots), mine.start.slot);
        let units_before = reached(cached.unit.wrapping_add(self.geometry.units), mine.start.unit);
        if !(insist || slots_before && (mine.size.unit == 0 || units_before)) {
            return false;
        }
        let fresh = self.memory.load(Word::Credit, Acquire);
        if fresh != cached.pack() {
            self.memory.store(Word::CachedCredit, fresh, Release);
        }
        self.covers(Position::unpack(fresh), mine)
    }

    /// Makes the caller's earlier stores, and those that it has synchronised with, part of what it
    /// publishes next. This is released to [`Consumer::consume`].
    #[inline(always)]
    pub fn release(&self) {
        self.memory.fence(Release);
    }

    /// Fills a slot that the caller has reserved and has credit for.
    #[inline(always)]
    pub fn publish(&self, index: u32, slot: Slot) {
        self.memory.store_slot(index, slot.tagged(index, self.geometry.slots));
    }

    /// The slot after all reservations that happened before this call.
    #[inline(always)]
    pub fn ticket(&self) -> u32 {
        Position::unpack(self.memory.load(Word::Reserved, Relaxed)).slot
    }

    /// Whether all operations before `ticket` are complete. This acquires [`Consumer::complete`].
    #[inline(always)]
    pub fn completed(&self, ticket: u32) -> bool {
        reached(self.memory.load(Word::Completed, Acquire) as u32, ticket)
    }
}

/// The proxy's side.
#[derive(Clone, Copy)]
pub struct Consumer<M> {
    memory: M,
    slots: u32,
    credit: Position,
}

impl<M: ConsumerMemory> Consumer<M> {
    /// For a ring that is empty at `start`.
    pub fn new(memory: M, slots: u32, start: Position) -> Self {
        Self { memory, slots, credit: start }
    }

    /// The first slot that has not been consumed.
    #[inline(always)]
    pub fn next(&self) -> u32 {
        self.credit.slot
    }

    /// The slot `ahead` places after [`next`](Self::next), if it has been published.
    #[inline(always)]
    pub fn peek(&self, ahead: u32) -> Option<Slot> {
        let index = self.credit.slot.wrapping_add(ahead);
        Slot::untagged(self.memory.load_slot(index), index, self.slots)
    }

    /// Gives back `count` slots that were peeked at, and acquires what their producers released.
    #[inline(always)]
    pub fn consume(&mut self, count: u32) {
        self.memory.fence(Acquire);
        self.credit.slot = self.credit.slot.wrapping_add(count);
        self.memory.store(Word::Credit, self.credit.pack(), Release);
    }

    /// Says that the operations before `slot` are complete, and the staging before `unit` free.
    #[inline(always)]
    pub fn complete(&mut self, slot: u32, unit: Option<u32>) {
        self.memory.store(Word::Completed, slot.into(), Release);
        if let Some(unit) = unit {
            self.credit.unit = unit;
            self.memory.store(Word::Credit, self.credit.pack(), Release);
        }
    }
}
