//! What kernels need in order to drive a NIC's queues themselves.

use crate::mlx5::Syndrome;

/// One registered part of a rank's window or resource block.
///
/// A table of keys has every rank's first segment, then every rank's second, and so on. A rank's own
/// entries hold its local keys, and one more entry after each row its remote ones. Its last segment ends at `u64::MAX`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// The offset at which it ends.
    pub end: u64,
    /// What to add to an offset in the whole, to get the address that the NIC knows. It is zero for
    /// memory that starts on a page.
    pub base: u64,
    /// For data, which PCIe may reorder.
    pub key: u32,
    /// For signals, which it may not.
    pub strict_key: u32,
}

impl Segment {
    /// Whether it is a GPU rank's host memory, which alone has no key for relaxed ordering.
    #[inline(always)]
    pub fn is_in_host(self) -> bool {
        self.key == self.strict_key
    }
}

/// The queue pair of one context and peer. Positions count requests from zero.
///
/// Each group of words that is written together has a cache line of its own.
#[repr(C, align(128))]
#[derive(Clone, Copy, Debug, Default)]
pub struct Queue {
    /// What never changes.
    pub fixed: Fixed,
    /// The position after the last slot that a producer has taken.
    pub reserved: Line<u64>,
    /// A [`ReadyIndex`].
    pub ready_index: Line<u64>,
    /// The position before which all has completed.
    pub completed: Line<u64>,
    /// What only gets, counters, flushes and errors touch.
    pub cold: ColdFields,
}

/// A word alone in its cache line.
#[repr(C, align(128))]
#[derive(Clone, Copy, Debug, Default)]
pub struct Line<T>(pub T);

/// Where a queue's parts are. All are `u64`s, so that kernels read them as constants.
#[repr(C, align(128))]
#[derive(Clone, Copy, Debug, Default)]
pub struct Fixed {
    /// The ring of requests.
    pub requests: u64,
    /// The ring of completions.
    pub completions: u64,
    /// For each slot, a [`Tick`].
    pub ticks: u64,
    /// The doorbell record. It is zero if the CPU keeps that.
    pub record: u64,
    /// The UAR's register. If the CPU rings, a `u64` in its memory: how many requests are submitted.
    pub doorbell: u64,
    /// A `u32` in host memory, for the [`Syndrome`] of a peer that does not answer.
    pub silence: u64,
    /// Slots in each ring: a power of two.
    pub depth: u64,
    /// The queue pair's number.
    pub pair: u64,
    /// The local key of the devcomm's staging, which starts with a word that adds may overwrite.
    pub staging_key: u64,
    /// The peer's rank.
    pub peer: u64,
    /// The context.
    pub context: u64,
    /// Ranks in the world.
    pub ranks: u64,
}

impl Fixed {
    /// Its fields, without the padding.
    pub fn words(&self) -> &[u64] {
        let count = core::mem::offset_of!(Self, ranks) / 8 + 1;
        // SAFETY: they are all `u64`s, and that is the last.
        unsafe { core::slice::from_raw_parts(core::ptr::from_ref(self).cast(), count) }
    }
}

/// The words of a queue that plain puts never touch, kept off their cache lines.
#[repr(C, align(128))]
#[derive(Clone, Copy, Debug, Default)]
pub struct ColdFields {
    /// The position after the last request that ticks a counter.
    pub ticking: u64,
    /// The position after the last read.
    pub read: u64,
    /// The position after the last mlx5 DUMP request, which makes the data of earlier reads visible.
    pub dumped: u64,
    /// A [`Failure`], or zero.
    pub failure: u64,
    /// Once this position has completed, so have the flushes up to `marked_flush`.
    pub mark: u64,
    /// See `mark`.
    pub marked_flush: u64,
    /// The last of the context's flushes that is known to be over here.
    pub flushed: u64,
}

/// A queue's ready index: the position at which the next producer may submit, and the doorbell that earlier
/// producers have left unrung.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadyIndex {
    /// The low bits of the position before which all requests are written.
    pub ready: u32,
    /// How many of those the NIC has not been told of.
    pub unrung: u32,
    /// One of them must not wait, and its producer left the doorbell to the next in line.
    pub owed: bool,
}

impl ReadyIndex {
    /// Packs it into a word.
    #[inline(always)]
    pub fn pack(self) -> u64 {
        u64::from(self.ready) | u64::from(self.unrung) << 33 | u64::from(self.owed) << 32
    }

    /// Unpacks a word that [`pack`](Self::pack) made.
    #[inline(always)]
    pub fn unpack(word: u64) -> Self {
        Self { ready: word as u32, unrung: (word >> 33) as u32, owed: word >> 32 & 1 != 0 }
    }
}

/// The counter that a request ticks. It names its position, so an old one needs no clearing.
pub struct Tick;

impl Tick {
    const COUNTER_BITS: u32 = 20;

    /// Packs a request's position and its counter into a word.
    #[inline(always)]
    pub fn pack(position: u64, counter: u32) -> u64 {
        (position + 1) << Self::COUNTER_BITS | u64::from(counter)
    }

    /// The counter, if `word` is for `position`.
    #[inline(always)]
    pub fn unpack(word: u64, position: u64) -> Option<u32> {
        let counter = word ^ Self::pack(position, 0);
        (counter >> Self::COUNTER_BITS == 0).then_some(counter as u32)
    }
}

/// A queue's first failed request. All later ones fail too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// Its position, which is below 2^47.
    pub position: u64,
    /// Why.
    pub syndrome: Syndrome,
}

impl Failure {
    /// Packs it into a word that is not zero.
    #[inline(always)]
    pub fn pack(self) -> u64 {
        (self.position + 1) << 16 | u64::from(self.syndrome.0)
    }

    /// Unpacks a word that [`pack`](Self::pack) made, or returns `None` for zero.
    #[inline(always)]
    pub fn unpack(word: u64) -> Option<Self> {
        Some(Self { position: (word >> 16).checked_sub(1)?, syndrome: Syndrome(word as u16) })
    }
}

/// Registered memory through which kernels send and fetch what lies outside windows. This stands in
/// the line before the first queue.
#[repr(C, align(128))]
#[derive(Clone, Copy, Debug, Default)]
pub struct Staging {
    /// Its address. The first [`Self::FIRST_CHUNK`] bytes take the unused results of RDMA fetch-and-adds.
    pub address: u64,
    /// The address of a [`Chunk`] for each chunk.
    pub states: u64,
    /// How many chunks there are: a power of two.
    pub chunks: u64,
    /// The size of each.
    pub chunk_bytes: u64,
    /// How many uses of a chunk have begun. Use `n` has chunk `n` modulo their number.
    pub uses: u64,
}

impl Staging {
    /// The offset of the first chunk.
    pub const FIRST_CHUNK: u64 = 256;
}

/// Who may use a chunk of staging next, and after what.
#[repr(C, align(32))]
#[derive(Clone, Copy, Debug, Default)]
pub struct Chunk {
    /// How many uses have been posted.
    pub posted: u64,
    /// The address of the last one's [`Queue`], or zero if the NIC is done with it.
    pub queue: u64,
    /// The position after its request.
    pub position: u64,
}
