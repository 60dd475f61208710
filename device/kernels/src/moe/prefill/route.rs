//! Routing: every rank learns every token's choices, and counts the tokens of its flows.
//!
//! Choices are some 200 times smaller than rows, so they simply go everywhere, by way of the gateways.

use warpwire_device::prelude::*;

use super::neighbours::{Neighbours, await_other_blocks};
use super::tables::{mapped, tokens_of};
use super::{Choice, Exchange, Routes, TopK};

/// Fills `routes` for the tokens of `sent`, and `received` with the selections of the rows that
/// will come. Expert counts are rounded up to `alignment`.
#[kernel(max_threads = 512, barriers_per_block = 1)]
pub fn route(
    block: Block,
    comm: DevComm,
    exchange: Exchange,
    routes: Routes,
    sent: TopK,
    received: TopK,
    alignment: u32,
    tag: u64,
) -> Result<()> {
    let exchange = exchange.specialised(comm);
    let near = Neighbours::greet(block, comm, exchange, tag)?;
    for expert in block.each(exchange.shape.local_experts as usize) {
        totals(near, exchange.shape.ranks as usize + expert).store(0, 0);
    }
    post_choices(near, sent)?;
    share_choices(near)?;
    let longest = count_flows(near, routes);
    await_other_blocks(block, comm, exchange)?;
    let rows = place_arrivals(near, routes)?;
    let room = received.ids.len() / exchange.shape.topk.max(1) as usize;
    if rows as usize > room {
        return Err(fault!("this rank receives {} rows, and has room to list {}", rows, room));
    }
    near.meet_host()?;

    let shape = exchange.shape;
    let reported = exchange.first_rows.local().row(block.index(), shape.direct_slots as usize);
    for slot in block.each(shape.branches().len()) {
        routes.first_row(block, shape, shape.branches().start + slot).store(0, reported.load(slot));
    }
    if block.is_leader() {
        routes.longest.store(block.index(), longest);
    }
    publish_counts(near, routes, rows, alignment);
    list_rows(near, routes, received, longest, rows);
    near.gin.flush(block)
}

/// This block's count for a source or, past those, for an expert.
#[inline(always)]
fn totals(Neighbours { block, exchange, .. }: Neighbours, index: usize) -> Span<u32> {
    exchange.block_counts.at(index * block.count() + block.index())
}

/// A mailbox's tokens.
#[inline(always)]
fn tokens_in(mailbox: Span<Choice>) -> u32 {
    mailbox.load(0).expert
}

/// Fills this rank's own mailbox. The first of a token's equal ids gets all their weights.
#[inline(always)]
fn post_choices(Neighbours { block, comm, exchange, .. }: Neighbours, sent: TopK) -> Result<()> {
    let (shape, topk) = (exchange.shape, exchange.shape.topk.max(1));
    let mailbox = exchange.mailbox(block, comm.world().me().rank() as u32).local();
    let mine = tokens_of(block, sent.ids.len() as u32 / topk);
    if block.is_leader() {
        mailbox.store(0, Choice { expert: mine.len() as u32, weight: 0.0 });
    }
    for index in block.each(mine.len() * topk as usize) {
        let at = mine.start * topk as usize + index;
        let mut choice = Choice { expert: shape.expert_at(sent.ids, at)?, weight: -0.0 };
        for twin in shape.twins(sent.ids, at) {
            choice.weight += sent.weights.load(twin);
            if twin < at {
                choice = Choice::NONE;
            }
        }
        mailbox.store(1 + index, choice);
    }
    Ok(())
}

/// Fills the mailboxes of all other sources.
#[inline(always)]
fn share_choices(near: Neighbours) -> Result<()> {
    let Neighbours { block, comm, gin, exchange } = near;
    let (shape, warp) = (exchange.shape, block.warp());
    let filled = |source| {
        let mailbox = exchange.mailbox(block, source);
        mailbox.slice(..(tokens_in(mailbox.local()) * shape.topk + 2) as usize & !1)
    };
    block.sync();
    for index in shape.network_flows() {
        let flow = exchange.flows.load(index);
        let mailbox = exchange.mailbox(block, flow.source);
        let part = if index < shape.exits().end { filled(flow.source) } else { mailbox.slice(..0) };
        gin.put(block, near.peer(flow)?, part, part, near.news(flow)?)?;
    }
    near.await_network()?;
    for slot in warp.deal(shape.branches().len()) {
        let flow = exchange.flows.load(shape.branches().start + slot);
        if flow.peer as usize != comm.world().me().rank() {
            let part = filled(flow.source);
            mapped(comm, part, flow.peer)?.copy_from(warp, part.local());
        }
    }
    near.meet_host()
}

/// Fills the running counts and the counts. Gives the most tokens in any mailbox.
#[inline(always)]
fn count_flows(near: Neighbours, routes: Routes) -> u32 {
    let Neighbours { block, comm, exchange, .. } = near;
    let (shape, warp, me) = (exchange.shape, block.warp(), comm.world().me().rank() as u32);
    let (lane, topk) = (warp.thread_rank() as u32, shape.topk as usize);
    let longest = (0..shape.ranks)
        .fold(0, |most, source| most.max(tokens_in(exchange.mailbox(block, source).local())));

    for index in warp.deal(shape.flows()) {
        let flow = exchange.flows.load(index);
        let end = if index < shape.branches().end { flow.peer } else { me };
        let arrives = shape.arrivals().contains(&index);
        let direct = arrives || shape.branches().contains(&index);
        let host = exchange.host_of.load(end as usize);
        let mailbox = exchange.mailbox(block, flow.source).local();
        let (tokens, mut total) = (tokens_in(mailbox), 0);
        for group in 0..longest / 32 + 1 {
            let (token, mut goes) = (32 * group + lane, false);
            for k in 0..if token < tokens { topk } else { 0 } {
                let expert = mailbox.load(1 + token as usize * topk + k).expert;
                let local = expert.wrapping_sub(end * shape.experts_per_rank);
                let wanted = match direct {
                    true => expert < shape.experts && local < shape.experts_per_rank,
                    false => shape.host_of(exchange.host_of, expert) == host,
                };
                if wanted && arrives {
                    let count = totals(near, (shape.ranks + local) as usize);
                    count.atomic(0, Scope::Block).add(1, Ordering::Relaxed);
                }
                goes |= wanted;
            }
            let going = warp.ballot(goes);
            if token <= longest {
                let before = total + (going & ((1 << lane) - 1)).count_ones();
                routes.before(block, shape, index, token).store(0, before);
            }
            total += going.count_ones();
        }
        if arrives && warp.is_leader() {
            totals(near, flow.source as usize).store(0, total);
        }
    }
    longest
}

/// Gives each arrival its first row, by source and then by block, and tells its gateway. Returns
/// the number of all rows.
#[inline(always)]
fn place_arrivals(near: Neighbours, routes: Routes) -> Result<u32> {
    let Neighbours { block, comm, exchange, .. } = near;
    let (shape, warp) = (exchange.shape, block.warp());
    let reports = exchange.first_rows.row(block.index(), shape.direct_slots as usize);
    let (mut summed, mut row) = (0, 0);
    for source in warp.deal(shape.ranks as usize) {
        let (index, until) =
            (shape.arrivals().start + source, source * block.count() + block.index());
        row += sum(warp, exchange.block_counts.slice(summed..until));
        summed = until;
        if warp.is_leader() {
            let flow = exchange.flows.load(index);
            routes.first_row(block, shape, index).store(0, row);
            mapped(comm, reports, flow.peer)?.store(flow.there as usize, row);
        }
    }
    Ok(row + sum(warp, exchange.block_counts.slice(summed..shape.ranks as usize * block.count())))
}

#[inline(always)]
fn sum(warp: Warp, counts: Span<u32>) -> u32 {
    let mut sum = warp.each(counts.len()).fold(0, |sum, at| sum + counts.load(at));
    for bit in 0..5 {
        sum += warp.shuffle(sum, warp.thread_rank() ^ 1 << bit);
    }
    sum
}

#[inline(always)]
fn publish_counts(near: Neighbours, routes: Routes, rows: u32, alignment: u32) {
    let Neighbours { block, exchange, .. } = near;
    let (shape, warp, alignment) = (exchange.shape, block.warp(), alignment.max(1));
    if block.index() != 0 {
        return;
    }
    if block.is_leader() {
        routes.counts.store(0, rows.cast_signed());
    }
    for expert in warp.deal(shape.local_experts as usize) {
        let count =
            sum(warp, exchange.block_counts.row(shape.ranks as usize + expert, block.count()));
        if warp.is_leader() {
            routes.counts.store(1 + expert, (count.div_ceil(alignment) * alignment).cast_signed());
        }
    }
}

/// Writes each row's local experts and their weights, and pads the rest of `received`.
#[inline(always)]
fn list_rows(near: Neighbours, routes: Routes, received: TopK, longest: u32, rows: u32) {
    let Neighbours { block, comm, exchange, .. } = near;
    let (shape, topk) = (exchange.shape, exchange.shape.topk as usize);
    let first_expert = comm.world().me().rank() as u32 * shape.experts_per_rank;
    let write = |at: usize, Choice { expert, weight }: Choice| {
        let local = expert.wrapping_sub(first_expert);
        let here = expert < shape.experts && local < shape.local_experts;
        received.ids.store(at, if here { local.into() } else { -1 });
        received.weights.store(at, if here { weight } else { 0.0 });
    };
    for item in block.each(shape.ranks as usize * longest as usize) {
        let (source, token) = (item as u32 / longest.max(1), item as u32 % longest.max(1));
        let flow = shape.arrivals().start + source as usize;
        let before = routes.before(block, shape, flow, token).load(0);
        let row = (routes.first_row(block, shape, flow).load(0) + before) as usize;
        if routes.before(block, shape, flow, token + 1).load(0) != before {
            let mailbox = exchange.mailbox(block, source).local();
            for k in 0..topk {
                write(row * topk + k, mailbox.load(1 + token as usize * topk + k));
            }
        }
    }
    let mut at = rows as usize * topk + block.index() * block.size() + block.thread_rank();
    while at < received.ids.len() {
        write(at, Choice::NONE);
        at += block.count() * block.size();
    }
}
