//! Counting the rows of this rank's experts. Expanded rows are ordered by expert, source and token.

use warpwire_device::prelude::*;

use super::{Exchange, Form, Index, Routes, Shape};

/// One block's counts. Those of pairs are `[local experts, ranks]`.
#[derive(Clone, Copy)]
pub(super) struct Tally {
    block: Block,
    exchange: Exchange,
}

impl Tally {
    #[inline(always)]
    pub(super) fn of(block: Block, exchange: Exchange) -> Self {
        Self { block, exchange }
    }

    #[inline(always)]
    fn shape(self) -> Shape {
        self.exchange.shape
    }

    #[inline(always)]
    fn words(self, block: usize) -> Span<u32> {
        self.exchange.tallies.row(block, self.shape().tally_words())
    }

    /// For each pair: the rows that `block` has.
    #[inline(always)]
    fn counts(self, block: usize) -> Span<u32> {
        self.words(block).slice(..self.shape().pairs())
    }

    /// For each pair: the rows of all blocks.
    #[inline(always)]
    fn totals(self) -> Span<u32> {
        self.words(self.block.index()).row(1, self.shape().pairs())
    }

    /// For each pair: this block's next row among the expert's.
    #[inline(always)]
    pub(super) fn cursors(self) -> Span<u32> {
        self.words(self.block.index()).row(2, self.shape().pairs())
    }

    /// For each expert: its rows.
    #[inline(always)]
    pub(super) fn sizes(self) -> Span<u32> {
        let start = 3 * self.shape().pairs();
        self.words(self.block.index()).slice(start..start + self.shape().local_experts as usize)
    }

    /// For each expert, and for one more: its first expanded row.
    #[inline(always)]
    pub(super) fn starts(self) -> Span<u32> {
        let start = 3 * self.shape().pairs() + self.shape().local_experts as usize;
        self.words(self.block.index()).slice(start..)
    }

    #[inline(always)]
    pub(super) fn clear(self) {
        let counts = self.counts(self.block.index());
        self.block.each(counts.len()).for_each(|pair| counts.store(pair, 0));
    }

    #[inline(always)]
    pub(super) fn count(self, expert: u32, source: u32) {
        let pair = expert as usize * self.shape().ranks as usize + source as usize;
        self.counts(self.block.index()).atomic(pair, Scope::Block).add(1, Ordering::Relaxed);
    }

    /// Works out the cursors, sizes and starts, once all blocks have counted.
    #[inline(always)]
    pub(super) fn add_up(self, alignment: u32) {
        let (block, warp, ranks) = (self.block, self.block.warp(), self.shape().ranks as usize);
        for pair in block.each(self.shape().pairs()) {
            let (mut before, mut all) = (0, 0);
            for other in 0..block.count() {
                before = if other == block.index() { all } else { before };
                all += self.counts(other).load(pair);
            }
            self.cursors().store(pair, before);
            self.totals().store(pair, all);
        }
        block.sync();
        let experts = self.sizes().len();
        for expert in block.each(experts) {
            let mut rows = 0;
            for pair in expert * ranks..(expert + 1) * ranks {
                self.cursors().store(pair, self.cursors().load(pair) + rows);
                rows += self.totals().load(pair);
            }
            self.sizes().store(expert, rows);
        }
        block.sync();
        // Only a plain routing's starts can overflow, and they are not used.
        let (lane, mut base) = (warp.thread_rank(), 0_u32);
        for group in 0..if warp.index() == 0 { experts / 32 + 1 } else { 0 } {
            let expert = 32 * group + lane;
            let rows = if expert < experts { self.sizes().load(expert) } else { 0 };
            let padded = rows.div_ceil(alignment) * alignment;
            let mut end = padded;
            for bit in 0..5 {
                let earlier = warp.shuffle(end, lane.saturating_sub(1 << bit));
                end = end.wrapping_add(if lane >= 1 << bit { earlier } else { 0 });
            }
            if expert <= experts {
                self.starts().store(expert, base.wrapping_add(end).wrapping_sub(padded));
            }
            base = base.wrapping_add(warp.shuffle(end, 31));
        }
        block.sync();
    }

    /// Writes the counts that the host and the experts read. One block does, after [`add_up`](Self::add_up).
    #[inline(always)]
    pub(super) fn publish(self, routes: Routes, index: Index, rows: u32) {
        let (block, warp, experts) = (self.block, self.block.warp(), self.sizes().len());
        if block.is_leader() {
            routes.counts.store(0, rows.cast_signed());
            routes.extents.store(experts, [self.starts().load(experts); 2]);
        }
        for expert in block.each(experts) {
            let (start, next) = (self.starts().load(expert), self.starts().load(expert + 1));
            let count = self.sizes().load(expert);
            routes.counts.store(1 + expert, next.wrapping_sub(start).cast_signed());
            if !routes.is(Form::Plain) {
                let end = if routes.is(Form::Expanded) { start + count } else { next };
                routes.extents.store(expert, [start, start + count]);
                index.expert_ends.store(expert, end.cast_signed());
                index.expert_rows.store(expert, count.cast_signed());
            }
            if expert < index.statistics.len() {
                let total = index.statistics.load(expert).wrapping_add_unsigned(count);
                index.statistics.store(expert, total);
            }
        }
        let (groups, blocks) = (index.source_ends.len(), block.count());
        for group in warp.deal(groups) {
            let (mut first, mut end) = (0, 0);
            while first < self.shape().ranks as usize {
                let sources = first * blocks..(first + group + 1) * blocks;
                end += sum(warp, self.exchange.block_counts.slice(sources));
                first += groups;
            }
            if warp.is_leader() {
                index.source_ends.store(group, end.cast_signed());
            }
        }
    }
}

#[inline(always)]
pub(super) fn sum(warp: Warp, counts: Span<u32>) -> u32 {
    let mut sum = warp.each(counts.len()).fold(0, |sum, at| sum + counts.load(at));
    for bit in 0..5 {
        sum += warp.shuffle(sum, warp.thread_rank() ^ 1 << bit);
    }
    sum
}
