//! Dispatch, and its send phase: each token becomes a message, which goes once to each rank that
//! wants it. Block `b` has tokens `b`, `b + blocks` and so on.

use warpwire_device::SharedMemory;
use warpwire_device::prelude::*;

use super::deliver::{self, Delivery};
use super::layout::{HEAD, Selection};
use super::quantise::{self, PIECE};
use super::round::{Kind, Round, aligned};
use super::stripes::Worker;
use super::{Exchange, Format, Layout, Phases, Routing, relay};

/// Bytes of a message that are worth a warp of their own.
const GRAIN: usize = 2048;

/// Sends the `tokens` rows of `x` to the experts in `ids`, and fills `delivery` with what this rank's
/// experts receive.
#[kernel(max_threads = 512)]
pub fn dispatch(
    block: Block,
    comm: DevComm,
    exchange: Exchange,
    layout: Layout,
    routing: Routing,
    phases: Phases,
    tokens: usize,
    x: Span<Bf16>,
    ids: Span<i64>,
    delivery: Delivery,
) -> Result<()> {
    let mut shared = block.shared_memory();
    let context = (block, comm, &mut shared);
    let round = Round::begin(context, (exchange, layout, routing), Kind::Dispatch, phases)?;
    run(round, &mut shared, (routing, phases), (tokens, x, ids), delivery)
}

#[inline(always)]
pub(super) fn run(
    round: Round,
    shared: &mut SharedMemory,
    (routing, phases): (Routing, Phases),
    (tokens, x, ids): (usize, Span<Bf16>, Span<i64>),
    delivery: Delivery,
) -> Result<()> {
    let Round { block, layout, .. } = round;
    if phases.has(Phases::SEND) {
        let mine = layout.by_blocks.divide(tokens + block.count() - 1 - block.index()).0;
        let (mut bytes, leaving) = list_selections(round, routing, ids, mine)?;
        write_messages(round, x, mine)?;
        if block.any(leaving) {
            bytes += send_messages(round, mine)?;
        }
        round.announce(
            tokens,
            bytes,
            #[inline(always)]
            |peer| send_manifest(round, peer, tokens),
        )?;
    }
    if phases.has(Phases::RECEIVE) {
        round.await_peers(tokens)?;
        if round.is_hierarchical {
            relay::spread(round)?;
        }
        deliver::all(round, shared, routing, delivery)?;
    }
    Ok(())
}

#[inline(always)]
fn token_at(block: Block, position: usize) -> usize {
    position * block.count() + block.index()
}

/// Writes this block's part of the manifest, here and on the near peers. The last warps do it, since
/// with few tokens only the first have messages to write. Gives the bytes that the warp sent, and
/// whether the thread saw a selection on another rank.
#[inline(always)]
fn list_selections(
    round: Round,
    routing: Routing,
    ids: Span<i64>,
    mine: usize,
) -> Result<(usize, bool)> {
    let Round { block, layout, .. } = round;
    let (warp, lane, topk) = (block.warp(), block.warp().thread_rank(), layout.topk);
    let (mut position, mut sent, mut leaving) = (warp.count() - 1 - warp.index(), 0, false);
    // Block 0 has the head too, as if it were one more token.
    while position < mine + usize::from(block.index() == 0) {
        let (start, len, word) = if position < mine {
            let token = token_at(block, position);
            let id = if lane < topk { ids.load(token * topk + lane) } else { -1 };
            let (selection, first) = select(round, token, id)?;
            leaving |= selection.leads() && selection.rank(layout) != round.me();
            if lane < topk {
                let word = (first as u64) << 32 | u64::from(selection.0);
                routing.selections.store(token * topk + lane, word);
            }
            // An expert that is named twice gets one row.
            let listed = if first == lane { selection } else { Selection::NONE };
            (HEAD + token * topk, topk, listed.0)
        } else {
            let [Vec16([a, b, c, d]), Vec16([format, ..])] = layout.head();
            let pick = |index, word| if lane == index { word } else { 0 };
            (0, HEAD, pick(0, a) | pick(1, b) | pick(2, c) | pick(3, d) | pick(4, format))
        };
        let part = round.manifest(round.me())?.slice(start..start + len);
        if lane < len {
            part.local().store(lane, word);
        }
        for index in 0..round.comm.direct().size() {
            let peer = round.comm.direct().peer(index)?;
            if peer.rank() != round.me() && !round.is_masked(peer.rank()) {
                sent += len * size_of::<u32>();
                if let (true, Some(theirs)) = (lane < len, part.on(peer)) {
                    theirs.store(lane, word);
                }
            }
        }
        position += warp.count();
    }
    Ok((sent, leaving))
}

/// Turns each lane's `id` into a selection, and says which lane first names the same expert.
#[inline(always)]
fn select(round: Round, token: usize, id: i64) -> Result<(Selection, usize)> {
    let (warp, layout) = (round.block.warp(), round.layout);
    if id < -1 || id >= layout.experts as i64 {
        return Err(fault!(
            "token {} selects expert {}, which is out of range: there are {} experts",
            token,
            id,
            layout.experts
        ));
    }
    let lane = warp.thread_rank();
    let first = warp.matching(id as u32).trailing_zeros() as usize;
    let distinct = warp.ballot(first == lane && id >= 0);
    let rank = layout.by_experts_per_rank.divide(id as u32 as usize).0;
    let earlier = distinct & ((1 << (first % 32)) - 1);
    let before = warp.matching(rank as u32) & earlier;
    let crosses = !round.is_hierarchical || {
        let hop = round.next_hop(if id < 0 { 0 } else { rank });
        warp.matching(hop as u32) & earlier == 0
    };
    let place = if round.masking() { before.count_ones() } else { first as u32 };
    let selection = Selection::new(id as u32, place, before == 0, crosses);
    Ok((if id < 0 { Selection::NONE } else { selection }, first))
}

#[inline(always)]
fn write_messages(round: Round, x: Span<Bf16>, mine: usize) -> Result<()> {
    let Round { block, layout, .. } = round;
    let (warp, hidden) = (block.warp(), layout.hidden);
    let region = round.regions(round.me(), 1).local();
    let stripes =
        Worker::of_block(block).stripes(mine, hidden, PIECE).map(|(position, columns)| {
            let token = token_at(block, position);
            (
                x.slice(token * hidden..(token + 1) * hidden),
                columns,
                region.slice(layout.message(token)),
            )
        });
    if layout.is(Format::Bf16) {
        for (row, columns, message) in stripes {
            aligned(message.cast())?.slice(columns.clone()).copy_from(warp, row.slice(columns));
        }
        return Ok(());
    }
    for (row, mut columns, message) in stripes {
        while !columns.is_empty() {
            quantise::piece(warp, layout, row, columns.start, message)?;
            columns.start += PIECE;
        }
    }
    Ok(())
}

/// Sends the block's messages to the ranks that want them, and returns the bytes that the warp sent.
#[inline(always)]
fn send_messages(round: Round, mine: usize) -> Result<usize> {
    let Round { block, layout, .. } = round;
    let (me, bytes) = (round.me(), layout.message_bytes());
    let (grain, mut sent) = (round.grain(bytes, GRAIN), 0);
    for (index, part) in Worker::of_block(block).stripes(mine * layout.topk, bytes, grain) {
        let (position, k) = layout.by_topk.divide(index);
        let token = token_at(block, position);
        let listed = round.manifest(me)?.local().load(HEAD + token * layout.topk + k);
        let rank = Selection(listed).rank(layout);
        if Selection(listed).crosses() && rank != me && !round.is_masked(rank) {
            let peer = round.comm.world().peer(round.next_hop(rank))?;
            let part = round.regions(me, 1).slice(layout.message(token)).slice(part);
            round.gin.put(block.warp(), peer, part, part, ())?;
            sent += part.len();
        }
    }
    Ok(sent)
}

/// Sends the whole manifest to a far `peer`, and returns its bytes.
#[inline(always)]
fn send_manifest(round: Round, peer: Peer, tokens: usize) -> Result<usize> {
    let manifest = round.manifest(round.me())?.slice(..HEAD + tokens * round.layout.topk);
    round.gin.put(round.block.warp(), peer, manifest, manifest, ())?;
    Ok(manifest.len() * size_of::<u32>())
}
