//! The work of one phase of a pass, at a gateway and on the network.

use core::ops::Range;

use warpwire_device::BulkBuffer;
use warpwire_device::prelude::*;

use super::neighbours::Neighbours;
use super::pass::{Direction, Ends};
use super::scatter_list::ScatterList;
use super::tables::{mapped, tokens_of};
use super::{Form, PIECE_BYTES, Routes, STAGED, Shape, Transfer};

/// Warps divide rows at multiples of this.
const GRAIN_BYTES: u32 = 2048;

#[derive(Clone, Copy)]
pub(super) struct Pass {
    pub(super) near: Neighbours,
    pub(super) routes: Routes,
    pub(super) transfer: Transfer,
    pub(super) ends: Ends,
    /// A copy of the exchange's shape, in shared memory.
    pub(super) sizes: Span<Shape>,
    pub(super) longest: u32,
    /// The phases between a step's start at its source, and at other hosts' gateways.
    pub(super) lag: u32,
}

/// A warp's own things.
pub(super) struct Worker {
    pub(super) warp: Warp,
    pub(super) buffer: BulkBuffer<Warp>,
    pub(super) list: Span<u64>,
    /// Its next piece to carry. Pieces are dealt in turn, from one copy into the next.
    pub(super) next_carry: u32,
    /// What the calling thread has sent to other ranks of the host.
    pub(super) sent_bytes: u64,
}

/// Some of a block's tokens of one source.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub(super) index: u32,
    pub(super) start: u32,
    pub(super) end: u32,
}

impl Pass {
    /// The same pass, with its shape read anew. Otherwise the compiler works out every offset before
    /// the first phase, and holds them in the registers that the rows need.
    #[inline(always)]
    pub(super) fn afresh(mut self) -> Self {
        self.near.exchange.shape = self.sizes.load(0);
        self.near.exchange = self.near.exchange.specialised(self.near.comm);
        self
    }

    /// The step of `phase` for work that a dispatch does `delay` phases after the source's.
    #[inline(always)]
    pub(super) fn step<D: Direction>(self, phase: u32, delay: u32) -> Step {
        let delay = if D::OUTWARD { delay } else { self.lag + 1 - delay };
        let Some(index) = phase.checked_sub(delay) else {
            return Step { index: 0, start: 0, end: 0 };
        };
        let start = (index * self.transfer.step_tokens).min(self.longest);
        Step { index, start, end: (start + self.transfer.step_tokens).min(self.longest) }
    }

    #[inline(always)]
    pub(super) fn before(self, flow: usize, token: u32) -> u32 {
        self.routes.before(self.near.block, self.near.exchange.shape, flow, token).load(0)
    }

    #[inline(always)]
    pub(super) fn first_row(self, flow: usize) -> u32 {
        self.routes.first_row(self.near.block, self.near.exchange.shape, flow).load(0)
    }

    /// Where `count` rows are, from `first` on.
    #[inline(always)]
    pub(super) fn bytes_of(self, first: u32, count: u32) -> Range<usize> {
        let size = self.transfer.row_bytes as usize;
        first as usize * size..(first as usize + count as usize) * size
    }

    #[inline(always)]
    pub(super) fn is_me(self, rank: u32) -> bool {
        rank as usize == self.near.comm.world().me().rank()
    }

    /// Whether this rank's rows of its own flows pass through slots too, because the gateway cannot use them where
    /// they lie.
    #[inline(always)]
    pub(super) fn stages_own<D: Direction>(self) -> bool {
        self.transfer.scattered != 0 || (!D::OUTWARD && self.routes.is(Form::Expanded))
    }

    /// The row of `token` in a flow that starts here or crosses the network, and whether that is on
    /// another rank. It is empty unless the token takes that flow.
    #[inline(always)]
    fn row<D: Direction>(self, index: usize, step: Step, token: u32) -> Result<(Span<u8>, bool)> {
        let Neighbours { block, comm, exchange, .. } = self.near;
        let (flow, first_row) = (exchange.flows.load(index), self.first_row(index));
        let (skipped, before) = (self.before(index, step.start), self.before(index, token));
        let count = self.before(index, token + 1) - before;
        let (mut row, mut away) = (before - skipped, false);
        if !exchange.shape.branches().contains(&index) {
            let slot = exchange.network_slot(block, flow.here, step.index).local();
            return Ok((slot.slice(self.bytes_of(row, count)), false));
        }
        let (own, mut place) = (self.is_me(flow.peer), first_row + before);
        if D::OUTWARD && self.routes.is(Form::Expanded) {
            let lead = self.routes.lead(block, exchange.shape, flow.here, token);
            place = if count > 0 { lead.load(0) } else { 0 };
        }
        let landing =
            if D::OUTWARD { exchange.landing(block, flow.here).local().load(0) } else { STAGED };
        let rows = if own && !self.stages_own::<D>() {
            row = place;
            self.ends.rows
        } else if landing != STAGED {
            (row, away) = (place, true);
            mapped(comm, self.ends.pool, flow.peer)?.slice(landing as usize..)
        } else if D::OUTWARD {
            away = !own;
            mapped(comm, exchange.direct_slot(block, flow.there, step.index), flow.peer)?
        } else {
            exchange.direct_slot(block, flow.here, step.index).local()
        };
        Ok((rows.slice(self.bytes_of(row, count)), away))
    }

    /// Lists `columns` of a token's row in each flow of the gateway's `source`, with a lane for each. Its biases
    /// come first.
    #[inline(always)]
    fn scatter_list<D: Direction>(
        self,
        worker: &mut Worker,
        source: usize,
        (step, token): (Step, u32),
        columns: Range<usize>,
    ) -> Result<ScatterList<u8>> {
        let (warp, mut scatter_list) = (worker.warp, ScatterList::none(worker.list, columns.len()));
        let (block, shape, lane) = (self.near.block, self.near.exchange.shape, warp.thread_rank());
        let (mut flows, last_sum) = (shape.fan_of(source), !D::OUTWARD && source == 0);
        if last_sum && !self.ends.first_bias.is_empty() {
            let bias = if lane == 0 { self.ends.first_bias } else { self.ends.second_bias };
            let row = tokens_of(block, self.transfer.tokens).start as u32 + token;
            let piece = match lane < 2 && !bias.is_empty() {
                true => bias.slice(self.bytes_of(row, 1)).slice(columns.clone()),
                false => bias.slice(..0),
            };
            scatter_list.extend(warp, piece);
        }
        let ordered = last_sum && !self.routes.is(Form::Plain);
        while !flows.is_empty() {
            let (mut index, mut piece) = (flows.start + lane, self.ends.rows.slice(..0));
            if ordered {
                let order = self.routes.order_of(block, shape, token);
                index = if lane < order.len() { order.load(lane) as usize } else { flows.end };
            }
            if index < flows.end
                && let (row, away) = self.row::<D>(index, step, token)?
                && !row.is_empty()
            {
                piece = row.slice(columns.clone());
                worker.sent_bytes += if away { piece.len() as u64 } else { 0 };
            }
            scatter_list.extend(warp, piece);
            flows.start = if ordered { flows.end } else { flows.start + 32 };
        }
        Ok(scatter_list)
    }

    /// The gateway's work, for each of its sources. Each warp takes an equal run of a step's grains.
    #[inline(always)]
    pub(super) fn fan<D: Direction>(
        self,
        worker: &mut Worker,
        phase: u32,
        direction: D,
    ) -> Result<()> {
        let (Transfer { row_bytes, tokens, .. }, warp) = (self.transfer, worker.warp);
        let (shape, mine) = (self.near.exchange.shape, tokens_of(self.near.block, tokens));
        let grains = row_bytes.div_ceil(GRAIN_BYTES).max(1);
        for source in 0..shape.sources as usize {
            let step = self.step::<D>(phase, if source == 0 { 0 } else { self.lag });
            let end = if source == 0 { step.end.min(mine.len() as u32) } else { step.end };
            let all = end.saturating_sub(step.start) * grains;
            let each = all.div_ceil(warp.count().max(1) as u32);
            let mut next = warp.index() as u32 * each;
            let end = all.min(next + each);
            while next < end {
                let (token, first) = (step.start + next / grains, next % grains);
                let count = (end - next).min(grains - first).min(PIECE_BYTES as u32 / GRAIN_BYTES);
                next += count;
                let pass = self.afresh();
                let entry = pass.near.exchange.shape.entries().start + source - 1;
                let trunk = match source {
                    0 => self.ends.tokens.slice(self.bytes_of(mine.start as u32 + token, 1)),
                    _ => pass.row::<D>(entry, step, token)?.0,
                };
                if trunk.is_empty() {
                    continue;
                }
                let byte = |grain: u32| row_bytes.min(grain * GRAIN_BYTES) as usize;
                let columns = byte(first)..byte(first + count);
                let scatter_list =
                    pass.scatter_list::<D>(worker, source, (step, token), columns.clone())?;
                direction.fan(warp, &mut worker.buffer, trunk.slice(columns), scatter_list);
            }
        }
        Ok(())
    }

    /// Sends the step that has just been put together in the network slots, and signals on all flows.
    #[inline(always)]
    pub(super) fn cross<D: Direction>(self, phase: u32) -> Result<()> {
        let Neighbours { block, gin, exchange, .. } = self.near;
        let step = self.step::<D>(phase, if D::OUTWARD { 0 } else { self.lag });
        for index in exchange.shape.network_flows() {
            let flow = exchange.flows.load(index);
            let sends = (index < exchange.shape.exits().end) == D::OUTWARD;
            let count = self.before(index, step.end) - self.before(index, step.start);
            let bytes = self.bytes_of(0, if sends { count } else { 0 });
            let slot = |slot| exchange.network_slot(block, slot, step.index).slice(bytes.clone());
            let (peer, news) = (self.near.peer(flow)?, self.near.news(flow)?);
            gin.put(block, peer, slot(flow.there), slot(flow.here), news)?;
            if block.is_leader() {
                exchange.traffic.atomic(1, Scope::Gpu).add(bytes.len() as u64, Ordering::Relaxed);
            }
        }
        Ok(())
    }
}
