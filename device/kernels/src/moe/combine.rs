//! Combine: each expert's output goes back to its token's rank, which weights and sums them.

use warpwire_device::prelude::*;

use super::layout::Selection;
use super::round::{Kind, Round, aligned};
use super::stripes::Worker;
use super::sum::{self, Term};
use super::{Exchange, Layout, Phases, Routing, relay};

/// Elements of a row that are worth a warp of their own.
const GRAIN: usize = 1024;

/// `[local experts, expert rows, hidden]`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Outputs {
    /// The rows.
    pub rows: Span<Bf16>,
    /// The same rows if they lie in a window, from which a network can read them. Otherwise empty.
    pub window: View<Bf16>,
}

/// Fills the `tokens` rows of `y` from the `outputs` of every rank's experts.
#[kernel(max_threads = 512)]
pub fn combine(
    block: Block,
    comm: DevComm,
    exchange: Exchange,
    layout: Layout,
    routing: Routing,
    phases: Phases,
    tokens: usize,
    outputs: Outputs,
    weights: Span<f32>,
    y: Span<Bf16>,
) -> Result<()> {
    let returned = routing.returned.load(0) as usize;
    let context = (block, comm, &mut block.shared_memory());
    let round = Round::begin(context, (exchange, layout, routing), Kind::Combine, phases)?;
    run(round, (routing, phases), (returned, outputs), (tokens, weights, y))
}

#[inline(always)]
pub(super) fn run(
    round: Round,
    (routing, phases): (Routing, Phases),
    (returned, outputs): (usize, Outputs),
    (tokens, weights, y): (usize, Span<f32>, Span<Bf16>),
) -> Result<()> {
    let Round { block, layout, .. } = round;
    if phases.has(Phases::SEND) {
        round.announce(
            tokens,
            send(round, routing.returns.slice(..returned), outputs)?,
            #[inline(always)]
            |peer| match round.is_hierarchical {
                true => relay::send_weights(round, peer, routing, weights),
                false => Ok(0),
            },
        )?;
    }
    if phases.has(Phases::RECEIVE) {
        round.await_peers(tokens)?;
        if round.is_hierarchical {
            relay::sum_by_host(round, receive_buffer(round)?)?;
        }
        let (warp, hidden) = (block.warp(), layout.hidden);
        for (token, columns) in Worker::of_grid(block).stripes(tokens, hidden, sum::GRAIN) {
            let term = term_of_lane(round, routing, outputs.rows, weights, token, columns.start)?;
            let to = y.slice(token * hidden + columns.start..token * hidden + columns.end);
            sum::weighted(warp, to, term);
        }
    }
    Ok(())
}

#[inline(always)]
fn receive_buffer(round: Round) -> Result<View<Bf16>> {
    aligned(round.regions(0, round.layout.ranks).cast())
}

/// Returns where the row that `sender` returns to `place` starts in the receive buffer.
#[inline(always)]
fn returned_row(round: Round, sender: usize, place: usize) -> usize {
    let region = if round.masking() { round.exchange.region_bytes / size_of::<Bf16>() } else { 0 };
    sender * region + place * round.layout.hidden
}

/// Sends the experts' outputs back to their tokens' ranks or to their agents, and returns the bytes that the warp sent.
#[inline(always)]
fn send(round: Round, returns: Span<Vec16>, outputs: Outputs) -> Result<usize> {
    let (warp, mut sent) = (round.block.warp(), 0);
    let (worker, hidden) = (Worker::of_grid(round.block), round.layout.hidden);
    let grain = if round.is_hierarchical { GRAIN } else { round.grain(hidden, GRAIN) };
    for (index, columns) in worker.stripes(returns.len(), hidden, grain) {
        let Vec16([row, rank, place, _]) = returns.load(index);
        let (mut peer, mut rows) =
            (round.comm.world().peer(rank as usize)?, receive_buffer(round)?);
        if round.is_masked(peer.rank()) {
            continue;
        }
        if round.is_hierarchical && round.is_far(peer) {
            (peer, rows) = round.rows_for(peer.rank())?;
        }
        let part = |start: usize| start + columns.start..start + columns.end;
        let to = rows.slice(part(returned_row(round, round.me(), place as usize)));
        let from = part(row as usize * hidden);
        if round.is_far(peer) && !outputs.window.is_empty() {
            round.gin.put(warp, peer, to, outputs.window.slice(from), ())?;
        } else {
            round.gin.put(warp, peer, to, outputs.rows.slice(from), ())?;
        }
        if !round.is_hierarchical || peer.rank() != round.me() {
            sent += to.len() * size_of::<Bf16>();
        }
    }
    Ok(sent)
}

/// Lane `k` gets the weight of the token's selection `k`, and its row from `column` on. The sum from
/// another host stands in for the first selection there.
#[inline(always)]
fn term_of_lane(
    round: Round,
    routing: Routing,
    outputs: Span<Bf16>,
    weights: Span<f32>,
    token: usize,
    column: usize,
) -> Result<Option<Term>> {
    let (warp, layout) = (round.block.warp(), round.layout);
    let (mut word, mut own_row, mut weight) = (u64::MAX, 0, 0.0);
    if warp.thread_rank() < layout.topk {
        let at = token * layout.topk + warp.thread_rank();
        (word, own_row) = (routing.selections.load(at), routing.own_rows.load(at));
        weight = weights.load(at);
    }
    let selection = Selection(word as u32);
    let (rank, own_row) = (selection.rank(layout), warp.shuffle(own_row, (word >> 32) as usize));
    if selection == Selection::NONE || round.is_masked(rank) {
        return Ok(None);
    }
    if round.is_hierarchical && round.is_far(round.comm.world().peer(rank)?) {
        if !selection.crosses() || selection.place() != warp.thread_rank() {
            return Ok(None);
        }
        weight = 1.0;
    }
    // A local expert's row has not moved.
    let (rows, start) = if rank == round.me() {
        (outputs, own_row as usize * layout.hidden)
    } else {
        (
            receive_buffer(round)?.local(),
            returned_row(round, rank, token * layout.places + selection.place()),
        )
    };
    Ok(Some(Term { row: rows.slice(start + column..), weight }))
}
