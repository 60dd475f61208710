//! Dispatch: tokens go to the ranks of their experts, and there to each expert's rows.

use warpwire_device::prelude::*;

use super::layout::{Phase, Round};
use super::rows::{self, Columns};
use super::{Exchange, Origin, Routing, Shape, Term, Tokens};

/// Sends `count` tokens, and fills `rows` and `counts` with what this rank's experts receive.
#[kernel(max_threads = 512)]
pub fn dispatch(
    block: Block,
    comm: DevComm,
    exchange: Exchange,
    tokens: Tokens,
    count: usize,
    routing: Routing,
    rows: Span<Bf16>,
    counts: Span<i32>,
) -> Result<()> {
    let round = Round::begin(block, comm, comm.gin(0)?, exchange, Phase::Dispatch);
    let received = block.shared_memory().take::<u32>(1);
    if block.is_leader() {
        received.store(0, 0);
    }
    send(round, exchange, tokens, count, routing)?;
    round.swap_signals(exchange)?;

    assign_rows(round, exchange, routing, received);
    block.sync();
    let received = received.load(0);
    if block.is_leader() {
        routing.received.store(block.index(), received);
    }
    if block.warp().index() + 1 == block.warp().count() {
        publish_counts(block, exchange.taken, counts);
    }
    deliver(round, exchange, routing, received as usize, rows);
    Ok(())
}

/// A token's selections, one to a lane.
struct Selections {
    id: i64,
    rank: u32,
    /// The lanes that are the first to name their rank. A rank's return slot is its position here.
    firsts: u32,
}

impl Selections {
    #[inline(always)]
    fn load_id(warp: Warp, ids: Span<i64>, token: usize, shape: Shape) -> i64 {
        let (lane, topk) = (warp.thread_rank(), shape.topk as usize);
        if lane < topk { ids.load(token * topk + lane) } else { -1 }
    }

    #[inline(always)]
    fn new(warp: Warp, id: i64, shape: Shape) -> Self {
        let rank = shape.rank_of(id);
        let first = warp.matching(rank).trailing_zeros() as usize == warp.thread_rank();
        Self { id, rank, firsts: warp.ballot(first && id >= 0) }
    }

    #[inline(always)]
    fn slot_of(&self, lane: usize) -> u32 {
        (self.firsts & ((1 << (lane % 32)) - 1)).count_ones()
    }
}

#[inline(always)]
fn send(
    round: Round,
    exchange: Exchange,
    tokens: Tokens,
    count: usize,
    routing: Routing,
) -> Result<()> {
    let Round { block, gin, shape, .. } = round;
    let (warp, world) = (block.warp(), round.comm.world());
    let (me, lane) = (world.me().rank(), warp.thread_rank());
    let (hidden, topk) = (shape.hidden as usize, shape.topk as usize);
    let mine = Shape::tokens_of(block, count);

    // The last warps send the selections, since with few tokens only the first have pieces.
    let selections = mine.start * topk..mine.end * topk;
    let inbox = round.inbox_token(me, 0) * topk;
    let inbox = inbox..inbox + selections.len();
    let mut job = warp.count() - 1 - warp.index();
    while job < 2 * world.size() {
        let peer = world.peer(job / 2)?;
        if job.is_multiple_of(2) {
            gin.put(
                warp,
                peer,
                exchange.ids.slice(inbox.clone()),
                tokens.ids.slice(selections.clone()),
                (),
            )?;
        } else {
            let weights = tokens.weights.slice(selections.clone());
            gin.put(warp, peer, exchange.weights.slice(inbox.clone()), weights, ())?;
            gin.put_value(
                warp,
                peer,
                exchange.counts.at(round.mailbox(me)),
                mine.len() as u32,
                (),
            )?;
        }
        job += warp.count();
    }

    for (position, columns) in rows::pieces(warp, mine.len(), shape) {
        let token = mine.start + position;
        let id = Selections::load_id(warp, tokens.ids, token, shape);
        if id < -1 || id >= shape.experts.into() {
            return Err(fault!(
                "token {} selects expert {}, which is out of range: there are {} experts",
                token,
                id,
                shape.experts
            ));
        }
        let selections = Selections::new(warp, id, shape);
        if columns.start == 0 && lane < topk {
            let returns = selections.firsts >> lane & 1 == 1;
            let term = if returns {
                Term { row: selections.slot_of(lane), weight: 1.0 }
            } else {
                Term::NONE
            };
            routing.return_terms.store(token * topk + lane, term);
        }
        let from = tokens.x.row(token, hidden).slice(columns.clone());
        let to = exchange.rows.row(round.inbox_token(me, position), hidden).slice(columns);
        for first in rows::lanes(selections.firsts) {
            gin.put(
                warp,
                world.peer(warp.shuffle(selections.rank, first) as usize)?,
                to,
                from,
                (),
            )?;
        }
    }
    Ok(())
}

/// Gives each received token a row in each of its experts here, and lists it in `routing`.
#[inline(always)]
fn assign_rows(round: Round, exchange: Exchange, routing: Routing, received: Span<u32>) {
    let Round { block, shape, .. } = round;
    let (warp, me) = (block.warp(), round.comm.world().me().rank() as u32);
    let (lane, topk, ranks) = (warp.thread_rank(), shape.topk as usize, shape.ranks.max(1));

    for item in warp.deal(shape.block_received()) {
        let (sender, position) = ((item as u32 % ranks) as usize, (item as u32 / ranks) as usize);
        let token = round.inbox_token(sender, position);
        // All three loads go out together, although a short mailbox makes two of them stale.
        let sent = exchange.counts.local().load(round.mailbox(sender));
        let id = Selections::load_id(warp, exchange.ids.local(), token, shape);
        let own_weight =
            if lane < topk { exchange.weights.local().load(token * topk + lane) } else { 0.0 };
        if position >= sent as usize {
            continue;
        }
        let selections = Selections::new(warp, id, shape);
        let here = warp.ballot(selections.rank == me);
        if here == 0 {
            continue;
        }

        // An expert that is named twice gets one row, with the sum of its weights.
        let twins = warp.matching(selections.id as u32);
        let wanted = selections.rank == me && twins.trailing_zeros() as usize == lane;
        let mut term = Term { row: Term::NO_ROW, weight: own_weight };
        if wanted {
            let expert = (id as u32 - me * shape.experts_per_rank) as usize;
            let row = exchange.taken.atomic(expert, Scope::Gpu).fetch_add(1, Ordering::Relaxed);
            term.row = (expert * shape.expert_rows()) as u32 + row;
        }
        for repeat in rows::lanes(here & !warp.ballot(wanted)) {
            let weight = warp.shuffle(own_weight, repeat);
            if twins >> repeat & 1 == 1 {
                term.weight += weight;
            }
        }

        let mut entry = 0;
        if warp.is_leader() {
            entry = received.atomic(0, Scope::Block).fetch_add(1, Ordering::Relaxed);
        }
        let entry = block.index() * shape.block_received() + warp.shuffle(entry, 0) as usize;
        if lane < topk {
            routing.expert_terms.store(entry * topk + lane, term);
        }
        if warp.is_leader() {
            let slot = selections.slot_of(here.trailing_zeros() as usize);
            routing.origins.store(entry, Origin::new(sender, position, slot));
        }
    }
}

/// The last block to have taken its rows writes the totals, and clears them for the next call.
#[inline(always)]
fn publish_counts(block: Block, taken: Span<u32>, counts: Span<i32>) {
    let warp = block.warp();
    let finished = taken.atomic(counts.len(), Scope::Gpu);
    // Each block's add releases the rows that it took, and the last one acquires them all.
    let last =
        warp.is_leader() && finished.fetch_add(1, Ordering::AcqRel) as usize + 1 == block.count();
    if warp.any(last) {
        for expert in warp.each(counts.len()) {
            counts.store(
                expert,
                taken.atomic(expert, Scope::Gpu).swap(0, Ordering::Relaxed).cast_signed(),
            );
        }
        if last {
            finished.store(0, Ordering::Relaxed);
        }
    }
}

#[inline(always)]
fn deliver(round: Round, exchange: Exchange, routing: Routing, received: usize, out: Span<Bf16>) {
    let Round { block, shape, .. } = round;
    let warp = block.warp();
    for (entry, columns) in rows::pieces(warp, received, shape) {
        let entry = block.index() * shape.block_received() + entry;
        let origin = routing.origins.load(entry);
        let term = Term::of_lane(warp, routing.expert_terms, entry, shape);
        let token = round.inbox_token(origin.rank as usize, origin.token as usize);
        let to = Columns::new(out, columns.start, shape);
        rows::scatter(
            warp,
            exchange.rows.local().row(token, shape.hidden as usize).slice(columns),
            to,
            term,
        );
    }
}
