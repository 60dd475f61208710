//! Routing: every rank learns every token's choices, and counts the tokens of its flows.
//!
//! Choices are some 200 times smaller than rows, so they simply go everywhere, by way of the gateways.

use warpwire_device::prelude::*;

use super::experts::{Tally, sum};
use super::listing::Listing;
use super::neighbours::{Neighbours, await_other_blocks};
use super::tables::{mapped, tokens_in, tokens_of};
use super::{Choice, Exchange, Form, Index, Routes, TopK};

/// Fills `routes` and `index` for the tokens of `sent`, and `received` with the selections of the rows that
/// will come. Expert counts are rounded up to `alignment`.
#[kernel(max_threads = 512, barriers_per_block = 1)]
pub fn route(
    block: Block,
    comm: DevComm,
    exchange: Exchange,
    routes: Routes,
    index: Index,
    sent: TopK,
    received: TopK,
    alignment: u32,
    tag: u64,
) -> Result<()> {
    let exchange = exchange.specialised(comm);
    let (near, shape) = (Neighbours::greet(block, comm, exchange, tag)?, exchange.shape);
    let tally = Tally::of(block, exchange);
    tally.clear();
    post_choices(near, routes, sent)?;
    share_choices(near)?;
    let longest = count_flows(near, routes, tally);
    await_other_blocks(block, comm, exchange)?;
    let rows = place_arrivals(near, routes)?;
    if block.is_leader() {
        routes.longest.store(block.index(), longest);
    }
    if block.index() == 0 || routes.is(Form::Expanded) {
        tally.add_up(alignment.max(1));
    }
    if block.index() == 0 {
        tally.publish(routes, index, rows);
    }
    block.sync();
    Listing { near, routes, received, longest, rows }.write(index, tally)?;
    near.meet_host()?;

    let reported = exchange.first_rows.local().row(block.index(), shape.direct_slots as usize);
    for slot in block.each(shape.branches().len()) {
        routes.first_row(block, shape, shape.branches().start + slot).store(0, reported.load(slot));
    }
    let leads = if routes.is(Form::Expanded) { longest as usize } else { 0 };
    for item in block.each(shape.branches().len() * leads) {
        let (slot, token) = (item as u32 / longest.max(1), item as u32 % longest.max(1));
        let lead = exchange.lead(block, slot, token).local().load(0);
        routes.lead(block, shape, slot, token).store(0, lead);
    }
    near.gin.flush(block)
}

/// Fills this rank's own mailbox. The first of a token's equal ids gets all their weights.
#[inline(always)]
fn post_choices(near: Neighbours, routes: Routes, sent: TopK) -> Result<()> {
    let Neighbours { block, comm, exchange, .. } = near;
    let (shape, topk) = (exchange.shape, exchange.shape.topk.max(1));
    let mailbox = exchange.mailbox(block, comm.world().me().rank() as u32).local();
    let mine = tokens_of(block, sent.ids.len() as u32 / topk);
    if block.is_leader() {
        let first = f32::from_bits(mine.start as u32);
        mailbox.store(0, Choice { expert: mine.len() as u32, weight: first });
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
        let order = routes.order_of(block, shape, index as u32 / topk);
        order.store((index as u32 % topk) as usize, u32::MAX);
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

/// Fills the running counts, the order of sums and the block's counts. Gives the most tokens in any mailbox.
#[inline(always)]
fn count_flows(near: Neighbours, routes: Routes, tally: Tally) -> u32 {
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
            let (token, mut last) = (32 * group + lane, topk);
            for k in 0..if token < tokens { topk } else { 0 } {
                let expert = mailbox.load(1 + token as usize * topk + k).expert;
                let local = expert.wrapping_sub(end * shape.experts_per_rank);
                let wanted = match direct {
                    true => expert < shape.experts && local < shape.experts_per_rank,
                    false => shape.host_of(exchange.host_of, expert) == host,
                };
                if wanted && arrives {
                    tally.count(local, flow.source);
                }
                last = if wanted { k } else { last };
            }
            let goes = last < topk;
            if goes && index < shape.fan_of(0).end {
                routes.order_of(block, shape, token).store(last, index as u32);
            }
            let going = warp.ballot(goes);
            if token <= longest {
                let before = total + (going & ((1 << lane) - 1)).count_ones();
                routes.before(block, shape, index, token).store(0, before);
            }
            total += going.count_ones();
        }
        if arrives && warp.is_leader() {
            let at = flow.source as usize * block.count() + block.index();
            exchange.block_counts.store(at, total);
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
    Ok(row + sum(warp, exchange.block_counts.slice(summed..)))
}
