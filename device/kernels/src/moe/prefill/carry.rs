//! The work of one phase at the ends of flows: moving rows between their places and a slot.

use warpwire_device::prelude::*;

use super::neighbours::Neighbours;
use super::pass::Direction;
use super::phase::{Pass, Worker};
use super::scatter_list::ScatterList;
use super::tables::mapped;
use super::{Form, PIECE_BYTES, STAGED};
use crate::moe::round::aligned;

/// The rows of one arrival in one step.
#[derive(Clone, Copy)]
struct Leg {
    first: u32,
    count: u32,
    /// This rank's slot, or on the way back the gateway's.
    slot: Span<u8>,
    /// Whether the gateway has written each token to its first place, and not to the slot.
    landed: bool,
}

impl Pass {
    /// Moves the rows of each arrival out of this rank's slot, or back into the gateway's.
    #[inline(always)]
    pub(super) fn carry<D: Direction>(
        self,
        worker: &mut Worker,
        phase: u32,
        direction: D,
    ) -> Result<()> {
        let Neighbours { block, comm, exchange, .. } = self.near;
        let (warp, ranks) = (worker.warp, exchange.shape.ranks as usize);
        let expanded = self.routes.is(Form::Expanded);
        let in_place =
            |peer| self.ends.landing != STAGED || (self.is_me(peer) && !self.stages_own::<D>());
        for group in 0..ranks.div_ceil(32) {
            // A lane looks each arrival up. Ranks start at different ones.
            let (turn, mut leg) = (32 * group + warp.thread_rank(), [0; 5]);
            if turn < ranks {
                let source = turn + comm.world().me().rank();
                let source = if source < ranks { source } else { source - ranks };
                let index = exchange.shape.arrivals().start + source;
                let (flow, first_row) = (exchange.flows.load(index), self.first_row(index));
                let delay = if flow.peer == flow.source { 1 } else { self.lag + 1 };
                let step = self.step::<D>(phase, delay);
                let (before, after) =
                    (self.before(index, step.start), self.before(index, step.end));
                let count = if in_place(flow.peer) && !expanded { 0 } else { after - before };
                let slot = if D::OUTWARD { flow.here } else { flow.there };
                leg = [count, first_row + before, flow.peer, slot, step.index];
            }
            let mut legs = warp.ballot(leg[0] > 0);
            while legs != 0 {
                let of_leg = |field| warp.shuffle(field, legs.trailing_zeros() as usize);
                let (count, first, peer) = (of_leg(leg[0]), of_leg(leg[1]), of_leg(leg[2]));
                let slot = exchange.direct_slot(block, of_leg(leg[3]), of_leg(leg[4]));
                let slot = slot.slice(self.bytes_of(0, count));
                let slot = if D::OUTWARD { slot.local() } else { mapped(comm, slot, peer)? };
                let leg = Leg { first, count, slot, landed: D::OUTWARD && in_place(peer) };
                if self.transfer.scattered != 0 {
                    self.carry_weights::<D>(leg)?;
                } else if expanded {
                    self.carry_expanded(worker, leg, direction);
                } else if D::OUTWARD {
                    worker.copy(self.ends.rows.slice(self.bytes_of(first, count)), slot);
                } else {
                    worker.copy(slot, self.ends.rows.slice(self.bytes_of(first, count)));
                }
                if !D::OUTWARD && block.is_leader() && !self.is_me(peer) {
                    worker.sent_bytes += slot.len() as u64;
                }
                legs &= legs - 1;
            }
        }
        Ok(())
    }

    /// Copies each token to its expanded rows, or sums those. A warp takes a token, with a lane for each selection.
    #[inline(always)]
    fn carry_expanded<D: Direction>(self, worker: &mut Worker, leg: Leg, direction: D) {
        let (warp, row_bytes) = (worker.warp, self.transfer.row_bytes as usize);
        let (lane, pieces) = (warp.thread_rank(), row_bytes.div_ceil(PIECE_BYTES) as u32);
        while worker.next_carry < leg.count * pieces {
            let (row, piece) =
                (worker.next_carry / pieces.max(1), worker.next_carry % pieces.max(1));
            worker.next_carry += warp.count() as u32;
            let start = piece as usize * PIECE_BYTES;
            let columns = start..row_bytes.min(start + PIECE_BYTES);
            let of_place =
                |place: i32| self.ends.rows.slice(self.bytes_of(place.cast_unsigned(), 1));

            let places = self.routes.places(self.near.exchange.shape, (leg.first + row) as usize);
            let mut place = if lane < places.len() { places.load(lane) } else { -1 };
            let mut trunk = leg.slot.slice(self.bytes_of(row, 1));
            if leg.landed {
                let lead = warp.ballot(place >= 0).trailing_zeros() as usize % 32;
                trunk = of_place(warp.shuffle(place, lead));
                place = if lane == lead { -1 } else { place };
            }
            let mut scatter_list = ScatterList::none(worker.list, columns.len());
            let own =
                if place < 0 { trunk.slice(..0) } else { of_place(place).slice(columns.clone()) };
            scatter_list.extend(warp, own);
            direction.fan(warp, &mut worker.buffer, trunk.slice(columns), scatter_list);
        }
        worker.next_carry -= leg.count * pieces;
    }

    /// Moves each weight to or from its place. One that has none here goes back as zero.
    #[inline(always)]
    fn carry_weights<D: Direction>(self, leg: Leg) -> Result<()> {
        let (shape, topk) = (self.near.exchange.shape, self.near.exchange.shape.topk.max(1));
        let (slot, weights) =
            (aligned(leg.slot.cast::<f32>())?, aligned(self.ends.rows.cast::<f32>())?);
        for at in self.near.block.each(slot.len()) {
            let places = self.routes.places(shape, (leg.first + at as u32 / topk) as usize);
            let place = places.load((at as u32 % topk) as usize);
            if !D::OUTWARD {
                slot.store(at, if place < 0 { 0.0 } else { weights.load(place as usize) });
            } else if place >= 0 {
                weights.store(place as usize, slot.load(at));
            }
        }
        Ok(())
    }
}

impl Worker {
    /// Does this warp's pieces of a copy.
    #[inline(always)]
    fn copy(&mut self, to: Span<u8>, from: Span<u8>) {
        let pieces = (from.len() as u32).div_ceil(PIECE_BYTES as u32);
        while self.next_carry < pieces {
            let start = self.next_carry as usize * PIECE_BYTES;
            let piece = start..from.len().min(start + PIECE_BYTES);
            self.buffer.load(from.slice(piece.clone()));
            self.buffer.store(to.slice(piece));
            self.next_carry += self.warp.count() as u32;
        }
        self.next_carry -= pieces;
    }
}
