//! Combine: each rank sums its experts' outputs for a token, and the token's rank sums those sums.

use warpwire_device::prelude::*;

use super::layout::{Phase, Round};
use super::rows::{self, Columns};
use super::{Exchange, Routing, Shape, Term};

/// Fills the `count` rows of `y` from the `outputs` of every rank's experts.
#[kernel(max_threads = 512)]
pub fn combine(
    block: Block,
    comm: DevComm,
    exchange: Exchange,
    routing: Routing,
    outputs: Span<Bf16>,
    y: Span<Bf16>,
    count: usize,
) -> Result<()> {
    let received = routing.received.load(block.index()) as usize;
    let round = Round::begin(block, comm, comm.gin(0)?, exchange, Phase::Combine);
    let (warp, shape) = (block.warp(), exchange.shape);
    let hidden = shape.hidden as usize;

    for (entry, columns) in rows::pieces(warp, received, shape) {
        let entry = block.index() * shape.block_received() + entry;
        let origin = routing.origins.load(entry);
        let term = Term::of_lane(warp, routing.expert_terms, entry, shape);
        let from = Columns::new(outputs, columns.start, shape);
        let row = round.return_row(origin.token as usize) + origin.slot as usize;
        let peer = comm.world().peer(origin.rank as usize)?;
        let to = exchange.sums.row(row, hidden).slice(columns.clone());
        let outbox = || exchange.outbox.row(entry, hidden).slice(columns.clone());
        let theirs = to.on(peer);
        rows::gather(warp, theirs.unwrap_or_else(|| outbox().local()), from, term);
        if !round.all_mapped() && theirs.is_none() {
            round.gin.put(warp, peer, to, outbox(), ())?;
        }
    }
    round.swap_signals(exchange)?;

    let mine = Shape::tokens_of(block, count);
    for (position, columns) in rows::pieces(warp, mine.len(), shape) {
        let token = mine.start + position;
        let term = Term::of_lane(warp, routing.return_terms, token, shape);
        let slots = exchange.sums.local().slice(round.return_row(position) * hidden..);
        let from = Columns::new(slots, columns.start, shape);
        rows::gather(warp, y.row(token, hidden).slice(columns), from, term);
    }
    Ok(())
}
