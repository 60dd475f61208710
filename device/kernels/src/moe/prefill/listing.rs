//! Listing the rows that this rank will receive: their selections, where they come from, and their places.

use core::ops::Range;

use warpwire_device::prelude::*;

use super::experts::Tally;
use super::neighbours::Neighbours;
use super::tables::{ORIGIN_WORDS, mapped, tokens_in};
use super::{Choice, Form, Routes, TopK};

/// What a routing tells the experts besides its rows' selections. A plain one's spans are empty.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Index {
    /// Token `t` of rank `r` has the number `r * token_stride + t`.
    pub token_stride: usize,
    /// `[groups]`, which divide the ranks: the running total of the rows from the ranks `r` with `r % groups` equal.
    pub source_ends: Span<i32>,
    /// `[local experts]`: the running total of their aligned rows. If expanded, an end excludes its own padding.
    pub expert_ends: Span<i32>,
    /// `[local experts]`: their rows.
    pub expert_rows: Span<i32>,
    /// `[local experts]`, to which the rows are added; or empty.
    pub statistics: Span<i32>,
}

/// One block's part of the list.
#[derive(Clone, Copy)]
pub(super) struct Listing {
    pub(super) near: Neighbours,
    pub(super) routes: Routes,
    pub(super) received: TopK,
    /// The most tokens in any mailbox.
    pub(super) longest: u32,
    /// The tokens that this rank receives.
    pub(super) rows: u32,
}

impl Listing {
    #[inline(always)]
    pub(super) fn write(self, index: Index, tally: Tally) -> Result<()> {
        let Self { near, routes, received, rows, .. } = self;
        let (block, topk) = (near.block, near.exchange.shape.topk.max(1) as usize);
        let room = match routes.is(Form::Plain) {
            true => received.ids.len() / topk,
            false => routes.origins.len() / (ORIGIN_WORDS + topk),
        };
        if rows as usize > room {
            return Err(fault!("this rank receives {} rows, and has room to list {}", rows, room));
        }
        self.list_tokens(index.token_stride);
        if !routes.is(Form::Expanded) {
            self.blank(rows as usize * topk..received.ids.len());
            return Ok(());
        }

        let (experts, room) = (tally.sizes().len(), received.weights.len());
        let expanded = tally.starts().load(experts) as usize;
        if expanded > room {
            return Err(fault!(
                "this rank's experts take {} rows, and it has room to list {}",
                expanded,
                room
            ));
        }
        for expert in block.deal(experts) {
            let end = tally.starts().load(expert) + tally.sizes().load(expert);
            let gap =
                received.weights.slice(end as usize..tally.starts().load(expert + 1) as usize);
            block.each(gap.len()).for_each(|at| gap.store(at, 0.0));
        }
        self.blank(expanded..room);
        block.sync();
        self.expand(tally);
        block.sync();
        self.report_leads()
    }

    #[inline(always)]
    fn me(self) -> u32 {
        self.near.comm.world().me().rank() as u32
    }

    /// The row of the block's `token` of `source`, if it comes here.
    #[inline(always)]
    fn row_of(self, source: u32, token: u32) -> Option<usize> {
        let (block, shape, routes) = (self.near.block, self.near.exchange.shape, self.routes);
        let flow = shape.arrivals().start + source as usize;
        let before = routes.before(block, shape, flow, token).load(0);
        let row = routes.first_row(block, shape, flow).load(0) + before;
        (routes.before(block, shape, flow, token + 1).load(0) != before).then_some(row as usize)
    }

    /// Writes all that needs no expanded row, with a thread for each selection.
    #[inline(always)]
    fn list_tokens(self, token_stride: usize) {
        let Self { near: Neighbours { block, exchange, .. }, routes, received, .. } = self;
        let (shape, topk) = (exchange.shape, exchange.shape.topk.max(1));
        let selections = (self.longest * topk).max(1);
        for item in block.each(shape.ranks as usize * (self.longest * topk) as usize) {
            let (source, at) = (item / selections as usize, (item % selections as usize) as u32);
            let (token, k) = (at / topk, (at % topk) as usize);
            let Some(row) = self.row_of(source as u32, token) else { continue };
            let mailbox = exchange.mailbox(block, source as u32).local();
            let Choice { expert, weight } = mailbox.load(1 + at as usize);
            let (local, place) = (shape.local(self.me(), expert), row * topk as usize + k);
            let listed = local != u32::MAX && !routes.is(Form::Expanded);
            if !routes.is(Form::Expanded) {
                received.ids.store(place, if listed { local.into() } else { -1 });
                received.weights.store(place, if listed { weight } else { 0.0 });
            }
            if !routes.is(Form::Plain) {
                let origin = routes.origins.row(row, ORIGIN_WORDS + topk as usize);
                origin.store(ORIGIN_WORDS + k, if listed { place as i32 } else { -1 });
                if k == 0 {
                    let token = mailbox.load(0).weight.to_bits() + token;
                    origin.store(0, (source * token_stride + token as usize) as i32);
                    origin.store(1, source as i32);
                }
            }
        }
    }

    /// Fills a range of `received` with selections of nothing. All blocks share it.
    #[inline(always)]
    fn blank(self, range: Range<usize>) {
        let (block, TopK { ids, weights }) = (self.near.block, self.received);
        let mut at = range.start + block.index() * block.size() + block.thread_rank();
        while at < range.end {
            if at < ids.len() {
                ids.store(at, -1);
            }
            weights.store(at, 0.0);
            at += block.count() * block.size();
        }
    }

    /// Gives each selection its expanded row. A warp takes a source's selections in order.
    #[inline(always)]
    fn expand(self, tally: Tally) {
        let Neighbours { block, exchange, .. } = self.near;
        let (shape, warp, topk) = (exchange.shape, block.warp(), exchange.shape.topk.max(1));
        let lane = warp.thread_rank() as u32;
        for source in warp.deal(shape.ranks as usize) {
            let mailbox = exchange.mailbox(block, source as u32).local();
            let selections = tokens_in(mailbox) * topk;
            for group in 0..selections.div_ceil(32) {
                let at = 32 * group + lane;
                let choice =
                    if at < selections { mailbox.load(1 + at as usize) } else { Choice::NONE };
                let local = shape.local(self.me(), choice.expert);
                let (twins, here) = (warp.matching(local), local != u32::MAX);
                let pair = local as usize * shape.ranks as usize + source;
                let cursor = if here { tally.cursors().load(pair) } else { 0 };
                warp.sync();
                if here && let Some(row) = self.row_of(source as u32, at / topk) {
                    let earlier = (twins & ((1 << lane) - 1)).count_ones();
                    if earlier == 0 {
                        tally.cursors().store(pair, cursor + twins.count_ones());
                    }
                    let place = tally.starts().load(local as usize) + cursor + earlier;
                    self.routes.places(shape, row).store((at % topk) as usize, place.cast_signed());
                    self.received.weights.store(place as usize, choice.weight);
                }
                warp.sync();
            }
        }
    }

    /// Tells each token's gateway the expanded row of its first selection here.
    #[inline(always)]
    fn report_leads(self) -> Result<()> {
        let Neighbours { block, comm, exchange, .. } = self.near;
        let (shape, longest) = (exchange.shape, self.longest.max(1));
        for item in block.each(shape.ranks as usize * self.longest as usize) {
            let (source, token) = (item as u32 / longest, item as u32 % longest);
            let Some(row) = self.row_of(source, token) else { continue };
            let (places, mut lead) = (self.routes.places(shape, row), -1);
            for k in 0..places.len() {
                let place = places.load(k);
                lead = if lead < 0 { place } else { lead };
            }
            let flow = exchange.flows.load(shape.arrivals().start + source as usize);
            let report = mapped(comm, exchange.lead(block, flow.there, token), flow.peer)?;
            report.store(0, lead.cast_unsigned());
        }
        Ok(())
    }
}
