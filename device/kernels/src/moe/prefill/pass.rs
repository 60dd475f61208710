//! What dispatch and combine have in common: one is the other run backwards.
//!
//! A block takes its tokens a *step* at a time, so that staging need not grow with them. Steps
//! overlap in *phases*: while a gateway fans one out, the ranks of its host take the previous one from
//! their slots, and a later one crosses the network. Neighbours meet after each phase.

use warpwire_device::BulkBuffer;
use warpwire_device::prelude::*;

use super::neighbours::Neighbours;
use super::phase::{Pass, Worker};
use super::scatter_list::{CAPACITY, ScatterList};
use super::tables::mapped;
use super::{Exchange, Form, PIECE_BYTES, Routes, STAGED, Transfer};

/// The phases that a step spends on the network.
const NETWORK_PHASES: u32 = 2;

/// The direction of a pass, and its work where a source's flows meet.
pub(super) trait Direction: Copy {
    /// Whether rows move away from their tokens.
    const OUTWARD: bool;

    /// Copies `trunk` to each span of `scatter_list`, or fills it with their sum.
    fn fan(
        self,
        warp: Warp,
        buffer: &mut BulkBuffer<Warp>,
        trunk: Span<u8>,
        scatter_list: ScatterList<u8>,
    );
}

/// The rows at the two ends of a pass.
#[derive(Clone, Copy)]
pub(super) struct Ends {
    /// One for each of this rank's tokens.
    pub(super) tokens: Span<u8>,
    /// Those of this rank's experts.
    pub(super) rows: Span<u8>,
    /// Where gateways write the rows of each rank that has them there.
    pub(super) pool: View<u8>,
    /// Where `rows` start in the pool, or [`STAGED`].
    pub(super) landing: u64,
    /// Shaped like `tokens`, whose sums they start; or empty.
    pub(super) first_bias: Span<u8>,
    pub(super) second_bias: Span<u8>,
}

#[inline(always)]
pub(super) fn run<D: Direction>(
    (block, comm): (Block, DevComm),
    (exchange, routes): (Exchange, Routes),
    mut transfer: Transfer,
    ends: Ends,
    direction: D,
) -> Result<()> {
    let (mut rows, mut row_bytes) = (routes.counts.load(0) as usize, transfer.row_bytes as usize);
    if routes.is(Form::Expanded) {
        rows = routes.extents.load(exchange.shape.local_experts as usize)[0] as usize;
        row_bytes = if transfer.scattered != 0 { size_of::<f32>() } else { row_bytes };
    }
    if rows * row_bytes > ends.rows.len() {
        let room = ends.rows.len() / row_bytes.max(1);
        return Err(fault!("this rank receives {} rows, and its buffer has {}", rows, room));
    }
    let (warp, longest) = (block.warp(), routes.longest.load(block.index()));
    let mut shared = block.shared_memory();
    let buffer = shared.take(warp.count() * PIECE_BYTES).row(warp.index(), PIECE_BYTES);
    let sizes = shared.take(warp.count()).at(warp.index());
    if warp.is_leader() {
        sizes.store(0, exchange.shape);
    }
    let exchange = exchange.specialised(comm);
    let shape = exchange.shape;
    // The gateways have read the last dispatch's landings before its last meeting.
    for source in block.each(if D::OUTWARD { shape.ranks as usize } else { 0 }) {
        let flow = exchange.flows.load(shape.arrivals().start + source);
        mapped(comm, exchange.landing(block, flow.there), flow.peer)?.store(0, ends.landing);
    }
    let near = Neighbours::greet(block, comm, exchange, transfer.tag)?;
    let lag = if shape.hosts > 1 { NETWORK_PHASES } else { 0 };
    // If no rank needs its slots, and none has copies to make meanwhile, one step does.
    if D::OUTWARD
        && lag == 0
        && !routes.is(Form::Expanded)
        && (0..shape.neighbours).all(|slot| exchange.landing(block, slot).local().load(0) != STAGED)
    {
        transfer.step_tokens = shape.block_tokens;
    }
    let pass = Pass { near, routes, transfer, ends, sizes, longest, lag };

    let mut worker = Worker {
        warp,
        buffer: BulkBuffer::new(warp, buffer),
        list: shared.take(warp.count() * CAPACITY).row(warp.index(), CAPACITY),
        next_carry: warp.index() as u32,
        sent_bytes: 0,
    };
    let last = longest.div_ceil(transfer.step_tokens.max(1)).max(1) + lag;
    let mut posted = near.gin.flush_async(block);
    for phase in 0..last + 1 {
        // Half of the warps begin with each kind of work, so that the links are never idle.
        for turn in 0..2 {
            if (warp.index() + turn).is_multiple_of(2) {
                pass.fan(&mut worker, phase, direction)?;
            } else {
                pass.afresh().carry(&mut worker, phase, direction)?;
            }
        }
        worker.buffer.flush();
        if phase == last {
            break;
        }
        if lag > 0 && phase > 0 {
            near.gin.wait_flushed(block, posted)?;
            pass.afresh().near.await_network()?;
        }
        if lag > 0 && phase + 1 < last {
            pass.afresh().cross::<D>(phase)?;
            posted = near.gin.flush_async(block);
        }
        near.meet_host()?;
    }
    if worker.sent_bytes > 0 {
        exchange.traffic.atomic(0, Scope::Gpu).add(worker.sent_bytes, Ordering::Relaxed);
    }
    Ok(())
}
