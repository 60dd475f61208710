//! The sizes and buffers of an exchange. The host allocates by the same [`Shape`] that the kernels
//! index by.

use core::ops::Range;

use warpwire_device::prelude::*;
use warpwire_device::{Gin, Pod, Zeroable};

/// The fixed sizes of an exchange. All are at least one.
///
/// `hidden` and `topk` are whole words because the compiler reads them as such. A read that straddles
/// two words of a parameter sends it to local memory.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// Ranks in the world.
    pub ranks: u32,
    /// Blocks in each kernel, on every rank.
    pub blocks: u32,
    /// Experts in all.
    pub experts: u32,
    /// Experts on each rank, but for the last ones.
    pub experts_per_rank: u32,
    /// Elements in a row.
    pub hidden: u64,
    /// Selections in a token.
    pub topk: u64,
    /// The most tokens of one rank in one call.
    pub max_tokens: u32,
    /// The most tokens of one block.
    pub block_tokens: u32,
}

/// Where a received token came from.
#[repr(C, align(16))]
#[derive(Clone, Copy)]
pub struct Origin {
    pub(super) rank: u32,
    /// Its position among the tokens of its block.
    pub(super) token: u32,
    /// Which of its return slots this rank fills.
    pub(super) slot: u32,
    _unused: u32,
}

/// One row of a weighted sum.
#[repr(C, align(8))]
#[derive(Clone, Copy)]
pub struct Term {
    /// The row, or [`Term::NO_ROW`].
    pub(super) row: u32,
    pub(super) weight: f32,
}

// SAFETY: these three hold numbers only, with no padding.
unsafe impl Zeroable for Shape {}
// SAFETY: as above.
unsafe impl Pod for Shape {}
// SAFETY: as above.
unsafe impl Zeroable for Origin {}
// SAFETY: as above.
unsafe impl Pod for Origin {}
// SAFETY: as above.
unsafe impl Zeroable for Term {}
// SAFETY: as above.
unsafe impl Pod for Term {}

impl Origin {
    #[inline(always)]
    pub(super) fn new(rank: usize, token: usize, slot: u32) -> Self {
        Self { rank: rank as u32, token: token as u32, slot, _unused: 0 }
    }
}

impl Term {
    pub(super) const NO_ROW: u32 = u32::MAX;
    pub(super) const NONE: Self = Self { row: Self::NO_ROW, weight: 0.0 };

    /// Lane `k` gets term `k` of list `index`.
    #[inline(always)]
    #[track_caller]
    pub(super) fn of_lane(warp: Warp, lists: Span<Term>, index: usize, shape: Shape) -> Self {
        let (lane, topk) = (warp.thread_rank(), shape.topk as usize);
        if lane < topk { lists.load(index * topk + lane) } else { Self::NONE }
    }
}

/// The memory that lasts from call to call. Each window holds two banks.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Exchange {
    /// The sizes.
    pub shape: Shape,
    /// For each [`Shape::mailboxes`]: how many tokens the sender's block has.
    pub counts: View<u32>,
    /// For each [`Shape::inbox_tokens`]: its selections.
    pub ids: View<i64>,
    /// For each [`Shape::inbox_tokens`]: their weights.
    pub weights: View<f32>,
    /// For each [`Shape::inbox_tokens`]: its row, if it selects an expert here.
    pub rows: View<Bf16>,
    /// For each [`Shape::return_rows`]: one rank's sum for one token.
    pub sums: View<Bf16>,
    /// For each [`Shape::received_tokens`]: its sum, on the way to a rank that is not mapped. It has
    /// one bank, and is empty if there is no such rank.
    pub outbox: View<Bf16>,
    /// For each [`Shape::signals`] of one sender: the calls made so far. It lives on the device so
    /// that a graph can be replayed.
    pub calls: Span<u64>,
    /// Rows given out for each local expert, then blocks that have taken theirs. Zero between calls.
    pub taken: Span<u32>,
}

/// One rank's input to a dispatch.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Tokens {
    /// `[tokens, hidden]`
    pub x: Span<Bf16>,
    /// `[tokens, topk]`; -1 selects nothing.
    pub ids: Span<i64>,
    /// `[tokens, topk]`
    pub weights: Span<f32>,
}

/// What a dispatch leaves for its combine.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Routing {
    /// For each block: how many tokens it received.
    pub received: Span<u32>,
    /// For each [`Shape::received_tokens`]: where it came from.
    pub origins: Span<Origin>,
    /// For each [`Shape::received_tokens`], `topk` terms: its rows among the experts' outputs.
    pub expert_terms: Span<Term>,
    /// For each of this rank's tokens, `topk` terms: the return slots that peers will fill.
    pub return_terms: Span<Term>,
}

#[derive(Clone, Copy)]
pub(super) enum Phase {
    Dispatch,
    Combine,
}

impl Shape {
    /// Signals in the devcomm: one for each kernel, block and sender.
    pub fn signals(self) -> usize {
        self.mailboxes()
    }

    /// Entries in [`Exchange::calls`].
    pub fn call_counts(self) -> usize {
        2 * self.blocks as usize
    }

    /// Mailboxes in the inbox: one for each bank, block and sender.
    pub fn mailboxes(self) -> usize {
        self.call_counts() * self.ranks as usize
    }

    /// Tokens in the inbox.
    pub fn inbox_tokens(self) -> usize {
        2 * self.received_tokens()
    }

    /// Tokens that one dispatch can receive.
    pub fn received_tokens(self) -> usize {
        self.blocks as usize * self.block_received()
    }

    /// Rows in [`Exchange::sums`].
    pub fn return_rows(self) -> usize {
        self.call_counts() * self.block_tokens as usize * self.return_slots()
    }

    /// Rows that each expert has room for.
    #[inline(always)]
    pub fn expert_rows(self) -> usize {
        self.ranks as usize * self.max_tokens as usize
    }

    #[inline(always)]
    pub(super) fn block_received(self) -> usize {
        self.ranks as usize * self.block_tokens as usize
    }

    /// The most ranks that one token can go to.
    #[inline(always)]
    fn return_slots(self) -> usize {
        self.ranks.min(self.topk as u32) as usize
    }

    /// The tokens of `block`, when its rank has `tokens`.
    #[inline(always)]
    pub(super) fn tokens_of(block: Block, tokens: usize) -> Range<usize> {
        let share = (tokens as u32).div_ceil((block.count() as u32).max(1)) as usize;
        (block.index() * share).min(tokens)..((block.index() + 1) * share).min(tokens)
    }

    /// The rank of expert `id`, or `u32::MAX` if that selects nothing.
    #[inline(always)]
    pub(super) fn rank_of(self, id: i64) -> u32 {
        if id < 0 { u32::MAX } else { id as u32 / self.experts_per_rank.max(1) }
    }
}

/// One block's part in one call.
#[derive(Clone, Copy)]
pub(super) struct Round {
    pub(super) block: Block,
    pub(super) comm: DevComm,
    pub(super) gin: Gin,
    pub(super) shape: Shape,
    /// This block and kernel's entry in `Exchange::calls`, and its row of signals.
    channel: usize,
    /// How many calls there have been, with this one.
    number: u64,
}

impl Round {
    #[inline(always)]
    pub(super) fn begin(
        block: Block,
        comm: DevComm,
        gin: Gin,
        exchange: Exchange,
        phase: Phase,
    ) -> Self {
        let channel = 2 * block.index() + phase as usize;
        let number = exchange.calls.load(channel).wrapping_add(1);
        Self { block, comm, gin, shape: exchange.shape, channel, number }
    }

    #[inline(always)]
    fn bank(self) -> usize {
        (self.number % 2) as usize * self.block.count() + self.block.index()
    }

    #[inline(always)]
    pub(super) fn all_mapped(self) -> bool {
        self.comm.direct().size() == self.comm.world().size()
    }

    /// The mailbox that `sender` fills.
    #[inline(always)]
    pub(super) fn mailbox(self, sender: usize) -> usize {
        self.bank() * self.shape.ranks as usize + sender
    }

    /// Where a token of `sender`'s block lies in the inbox.
    #[inline(always)]
    pub(super) fn inbox_token(self, sender: usize, token: usize) -> usize {
        self.mailbox(sender) * self.shape.block_tokens as usize + token
    }

    /// The first return row of a token of this block.
    #[inline(always)]
    pub(super) fn return_row(self, token: usize) -> usize {
        (self.bank() * self.shape.block_tokens as usize + token) * self.shape.return_slots()
    }

    /// Tells every rank that this block has sent its part, and waits for theirs.
    #[inline(always)]
    #[track_caller]
    pub(super) fn swap_signals(self, exchange: Exchange) -> Result<()> {
        let (block, world) = (self.block, self.comm.world());
        let signals = self.channel * world.size();
        block.sync();
        for rank in block.each(world.size()) {
            let mine = self.comm.signal(signals + world.me().rank())?;
            self.gin.signal(block.thread(), world.peer(rank)?, mine.add(1))?;
        }
        if self.all_mapped() {
            for rank in block.each(world.size()) {
                self.gin.wait(block.thread(), self.comm.signal(signals + rank)?, self.number)?;
            }
        } else {
            // A group delivers what arrives from the network while it waits, so all threads join in.
            for peer in world.peers() {
                self.gin.wait(block, self.comm.signal(signals + peer.rank())?, self.number)?;
            }
        }
        if block.is_leader() {
            exchange.calls.store(self.channel, self.number);
        }
        // This frees the block's sources, and ends all its threads if one has faulted.
        self.gin.flush(block)
    }
}
