//! What the host and the kernels share, and where things lie in it.

use core::ops::Range;

use warpwire_device::prelude::*;
use warpwire_device::{Pod, Zeroable};

/// A direct slot is filled in one phase and emptied in the next.
const DIRECT_BANKS: usize = 2;
/// A network slot spends a further phase in flight.
const NETWORK_BANKS: usize = 3;

/// In place of an offset in a pool: the rank's rows are elsewhere, and reach it through its slots.
pub const STAGED: u64 = u64::MAX;

/// The words of a row of [`Routes::origins`] before its places.
pub(super) const ORIGIN_WORDS: usize = 2;

/// How a routing lays out a rank's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// One for each token, with no [`Index`](super::Index).
    Plain,
    /// One for each token.
    Compact,
    /// One for each token and local expert, grouped by expert.
    Expanded,
}

/// The sizes of an exchange. All but `local_experts`, `neighbours` and `sources` are the same on every rank.
///
/// Those that are read together share a word, since a read that straddles two sends them to local memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Shape {
    /// The room of a flow for the rows of one step: a multiple of 128.
    pub slot_bytes: u64,
    /// Ranks in the world.
    pub ranks: u32,
    /// Hosts in the world.
    pub hosts: u32,
    /// Blocks in a launch.
    pub blocks: u32,
    /// Experts on all ranks together.
    pub experts: u32,
    /// Experts on each rank but the last ones.
    pub experts_per_rank: u32,
    /// This rank's experts.
    pub local_experts: u32,
    /// Experts that a token selects.
    pub topk: u32,
    /// The most tokens that a block owns.
    pub block_tokens: u32,
    /// The most direct flows that start at any rank, or end there.
    pub direct_slots: u32,
    /// The most network flows that start or end at any rank.
    pub network_slots: u32,
    /// Ranks on this rank's host, itself included.
    pub neighbours: u32,
    /// The sources whose gateway this rank is, itself first.
    pub sources: u32,
}

/// One end of a flow.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Flow {
    /// The rank whose tokens it carries.
    pub source: u32,
    /// The rank at the other end.
    pub peer: u32,
    /// Its slot on this rank, among the direct or the network ones.
    pub here: u32,
    /// Its slot on the peer.
    pub there: u32,
}

/// An expert that a token selects.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Choice {
    pub(super) expert: u32,
    pub(super) weight: f32,
}

/// What one dispatch or combine moves.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Transfer {
    /// Tells this call from any other. Neighbours compare it.
    pub tag: u64,
    /// The size of a row.
    pub row_bytes: u32,
    /// A block moves this many tokens of each source before it meets its neighbours.
    pub step_tokens: u32,
    /// This rank's tokens.
    pub tokens: u32,
    /// Not zero if the rows are weights, each of which has its own place in [`Routes::origins`].
    pub scattered: u32,
}

/// What lasts as long as the exchange.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Exchange {
    /// Its sizes.
    pub shape: Shape,
    /// This rank's flows, in the order of [`Shape::exits`] and the ranges after it.
    pub flows: Span<Flow>,
    /// `[ranks]`
    pub host_of: Span<u32>,
    /// `[blocks, direct_slots + network_slots]`: which call each neighbour is in.
    pub tags: View<u64>,
    /// `[blocks, ranks, mailbox]`: a count of tokens with the bits of the first one's number, and then their
    /// choices.
    pub choices: View<Choice>,
    /// `[blocks, direct_slots]`: the first rows of a gateway's flows, as their ends report them.
    pub first_rows: View<u32>,
    /// `[blocks, direct_slots, block_tokens]`: [`Routes::leads`], reported likewise.
    pub leads: View<u32>,
    /// `[blocks, direct_slots]`: where the rows of this dispatch start in each end's pool, or [`STAGED`].
    pub landings: View<u64>,
    /// `[blocks, banks and slots, slot_bytes]`
    pub staging: View<u8>,
    /// `[ranks, blocks]`: the rows that each block has counted for a source.
    pub block_counts: Span<u32>,
    /// `[blocks, tally_words]`: each block's counts for the local experts.
    pub tallies: Span<u32>,
    /// How many blocks have ever reached this rank's own barrier.
    pub arrived: Span<u64>,
    /// The bytes of rows ever sent to other ranks: directly, and across the network.
    pub traffic: Span<u64>,
}

/// What [`route`](super::route()) finds.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Routes {
    /// `[blocks, block_tokens + 1, flows]`: how many of a block's earlier tokens take the flow.
    pub running: Span<u32>,
    /// `[blocks, flows]`: the row that the first of them gets at the end of a direct flow.
    pub first_rows: Span<u32>,
    /// `[blocks]`: the most tokens that this block of any rank owns.
    pub longest: Span<u32>,
    /// The rows that this rank receives, and then the aligned count of each of its experts.
    pub counts: Span<i32>,
    /// A [`Form`].
    pub form: usize,
    /// `[rows, 2 + topk]`, unless the form is plain: each row's token and source rank, and for each selection its
    /// *place* among the received weights, or -1. In the expanded form that is also its expanded row.
    pub origins: Span<i32>,
    /// `[blocks, block_tokens, topk]`: the flow that a selection of this rank takes, if it is its token's last to
    /// take it. Unless the form is plain, a token's sum follows this order.
    pub order: Span<u32>,
    /// `[blocks, branches, block_tokens]`: a token's first expanded row at the end of a flow.
    pub leads: Span<u32>,
    /// `[local_experts + 1]`: each expert's first expanded row, and the end of its rows before any padding.
    pub extents: Span<[u32; 2]>,
}

/// The selections of some tokens, each `[tokens, topk]`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct TopK {
    /// Experts, or -1.
    pub ids: Span<i64>,
    /// Their weights.
    pub weights: Span<f32>,
}

impl Shape {
    /// The flows that take this rank's tokens to the other hosts.
    #[inline(always)]
    pub fn exits(self) -> Range<usize> {
        0..self.hosts as usize - 1
    }

    /// The flows from this rank to those of its host, source by source.
    #[inline(always)]
    pub fn branches(self) -> Range<usize> {
        self.exits().end..self.exits().end + (self.sources * self.neighbours) as usize
    }

    /// The flows that end at this rank: one for each source in the world.
    #[inline(always)]
    pub fn arrivals(self) -> Range<usize> {
        self.branches().end..self.branches().end + self.ranks as usize
    }

    /// The flows that bring other hosts' tokens to this gateway. They are the last.
    #[inline(always)]
    pub fn entries(self) -> Range<usize> {
        self.arrivals().end..self.arrivals().end + self.sources as usize - 1
    }

    /// How many flows this rank has.
    #[inline(always)]
    pub fn flows(self) -> usize {
        self.entries().end
    }

    /// The flows into which this gateway's `source`-th source fans out.
    #[inline(always)]
    pub(super) fn fan_of(self, source: usize) -> Range<usize> {
        let end = self.exits().end + (source + 1) * self.neighbours as usize;
        if source == 0 { 0..end } else { end - self.neighbours as usize..end }
    }

    /// The exits, and then the entries.
    #[inline(always)]
    pub(super) fn network_flows(self) -> impl Iterator<Item = usize> {
        let (exits, entries) = (self.exits().end, self.entries());
        (0..exits + entries.len())
            .map(move |index| if index < exits { index } else { entries.start + index - exits })
    }

    /// The choices in a mailbox, its count included. It is even, which keeps mailboxes aligned.
    #[inline(always)]
    pub fn mailbox(self) -> usize {
        (self.block_tokens as usize * self.topk as usize + 2) & !1
    }

    /// A block's tags.
    #[inline(always)]
    pub fn block_tags(self) -> usize {
        (self.direct_slots + self.network_slots) as usize
    }

    /// A block's slots, over all banks.
    #[inline(always)]
    pub fn block_slots(self) -> usize {
        DIRECT_BANKS * self.direct_slots as usize + NETWORK_BANKS * self.network_slots as usize
    }

    /// The pairs of a local expert and a source.
    #[inline(always)]
    pub(super) fn pairs(self) -> usize {
        self.local_experts as usize * self.ranks as usize
    }

    /// The words of a block's tally.
    #[inline(always)]
    pub fn tally_words(self) -> usize {
        3 * self.pairs() + 2 * self.local_experts as usize + 1
    }

    /// A block's running counts.
    #[inline(always)]
    pub fn block_counts(self) -> usize {
        (self.block_tokens as usize + 1) * self.flows()
    }
}

impl Exchange {
    /// The same exchange. In the kernels for jobs without a network, the compiler then knows that
    /// there is one host, and drops all that concerns others.
    #[inline(always)]
    pub(super) fn specialised(mut self, comm: DevComm) -> Self {
        if comm.direct().size() == comm.world().size() {
            (self.shape.hosts, self.shape.sources) = (1, 1);
        }
        self
    }

    #[inline(always)]
    pub(super) fn mailbox(self, block: Block, source: u32) -> View<Choice> {
        let index = block.index() * self.shape.ranks as usize + source as usize;
        self.choices.row(index, self.shape.mailbox())
    }

    #[inline(always)]
    pub(super) fn lead(self, block: Block, slot: u32, token: u32) -> View<u32> {
        let row = block.index() * self.shape.direct_slots as usize + slot as usize;
        self.leads.at(row * self.shape.block_tokens as usize + token as usize)
    }

    #[inline(always)]
    pub(super) fn landing(self, block: Block, slot: u32) -> View<u64> {
        self.landings.at(block.index() * self.shape.direct_slots as usize + slot as usize)
    }

    #[inline(always)]
    pub(super) fn direct_slot(self, block: Block, slot: u32, step: u32) -> View<u8> {
        self.slot(block, slot as usize * DIRECT_BANKS + step as usize % DIRECT_BANKS)
    }

    #[inline(always)]
    pub(super) fn network_slot(self, block: Block, slot: u32, step: u32) -> View<u8> {
        let first = DIRECT_BANKS * self.shape.direct_slots as usize + slot as usize * NETWORK_BANKS;
        self.slot(block, first + (step % NETWORK_BANKS as u32) as usize)
    }

    #[inline(always)]
    fn slot(self, block: Block, index: usize) -> View<u8> {
        let bytes = self.shape.slot_bytes as usize;
        let start = (block.index() * self.shape.block_slots() + index) * bytes;
        self.staging.slice(start..start + bytes)
    }
}

impl Routes {
    #[inline(always)]
    pub(super) fn is(self, form: Form) -> bool {
        self.form == form as usize
    }

    /// The places of the selections of `row`.
    #[inline(always)]
    pub(super) fn places(self, shape: Shape, row: usize) -> Span<i32> {
        self.origins.row(row, ORIGIN_WORDS + shape.topk as usize).slice(ORIGIN_WORDS..)
    }

    #[inline(always)]
    pub(super) fn order_of(self, block: Block, shape: Shape, token: u32) -> Span<u32> {
        let row = block.index() * shape.block_tokens as usize + token as usize;
        self.order.row(row, shape.topk as usize)
    }

    #[inline(always)]
    pub(super) fn lead(self, block: Block, shape: Shape, branch: u32, token: u32) -> Span<u32> {
        let row = block.index() * shape.branches().len() + branch as usize;
        self.leads.at(row * shape.block_tokens as usize + token as usize)
    }

    /// The place in `running` of the count before this block's `token`-th token.
    #[inline(always)]
    pub(super) fn before(self, block: Block, shape: Shape, flow: usize, token: u32) -> Span<u32> {
        let row = block.index() * (shape.block_tokens as usize + 1) + token as usize;
        self.running.at(row * shape.flows() + flow)
    }

    #[inline(always)]
    pub(super) fn first_row(self, block: Block, shape: Shape, flow: usize) -> Span<u32> {
        self.first_rows.at(block.index() * shape.flows() + flow)
    }
}

/// A mailbox's tokens.
#[inline(always)]
pub(super) fn tokens_in(mailbox: Span<Choice>) -> u32 {
    mailbox.load(0).expert
}

/// The tokens that `block` owns, of a rank's `count`.
#[inline(always)]
pub(super) fn tokens_of(block: Block, count: u32) -> Range<usize> {
    let each = count.div_ceil(block.count().max(1) as u32) as usize;
    let first = |index: usize| (index * each).min(count as usize);
    first(block.index())..first(block.index() + 1)
}

/// `view` on `rank`, which is on this host.
#[inline(always)]
#[track_caller]
pub(super) fn mapped<T: Pod>(comm: DevComm, view: View<T>, rank: u32) -> Result<Span<T>> {
    match view.on(comm.world().peer(rank as usize)?) {
        Some(span) => Ok(span),
        None => Err(fault!("rank {} is on this host, but its window is not mapped", rank)),
    }
}
