//! Counting where this rank's tokens are wanted, without asking anybody.

use warpwire_device::prelude::*;

use super::Exchange;
use super::neighbours::await_other_blocks;
use super::tables::tokens_of;

/// How many of this rank's tokens each destination gets.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Demand {
    /// `[ranks]`
    pub per_rank: Span<i32>,
    /// `[hosts]`
    pub per_host: Span<i32>,
    /// `[experts]`
    pub per_expert: Span<i32>,
    /// `[tokens, ranks]`: 1 if the token goes there, else 0.
    pub in_rank: Span<u8>,
}

/// Fills `demand` for the tokens of `ids`.
#[kernel(max_threads = 512)]
pub fn layout(
    block: Block,
    comm: DevComm,
    exchange: Exchange,
    ids: Span<i64>,
    demand: Demand,
) -> Result<()> {
    let (warp, shape) = (block.warp(), exchange.shape);
    let (ranks, topk) = (shape.ranks as usize, shape.topk.max(1) as usize);
    let count = |total: Span<i32>, more: u32| {
        if let Some(total) = total.cast::<u32>().filter(|_| more > 0) {
            total.atomic(0, Scope::Gpu).add(more, Ordering::Relaxed);
        }
    };
    let clear = |totals: Span<i32>| {
        let share = totals.share_of(block);
        block.each(share.len()).for_each(|index| share.store(index, 0));
    };
    clear(demand.per_rank);
    clear(demand.per_host);
    clear(demand.per_expert);
    await_other_blocks(block, comm, exchange)?;

    let mine = tokens_of(block, ids.len() as u32 / topk as u32);
    for at in block.each(mine.len() * topk).map(|index| mine.start * topk + index) {
        let expert = shape.expert_at(ids, at)?;
        if expert < shape.experts && shape.twins(ids, at).next() == Some(at) {
            count(demand.per_expert.at(expert as usize), 1);
        }
    }
    // A warp takes 32 tokens and one place: a rank or, past those, a host.
    let places = shape.ranks + shape.hosts;
    for item in warp.deal(mine.len().div_ceil(32) * places as usize) {
        let (group, place) = (item / places as usize, item % places as usize);
        let (token, host) =
            (mine.start + 32 * group + warp.thread_rank(), place.checked_sub(ranks));
        let mut goes = false;
        if token < mine.end {
            for at in token * topk..(token + 1) * topk {
                let expert = ids.load(at) as u32;
                goes |= match host {
                    None => shape.rank_of(expert) as usize == place,
                    Some(host) => shape.host_of(exchange.host_of, expert) as usize == host,
                };
            }
            if host.is_none() {
                demand.in_rank.store(token * ranks + place, goes.into());
            }
        }
        let going = warp.ballot(goes).count_ones();
        if warp.is_leader() {
            count(
                host.map_or_else(|| demand.per_rank.at(place), |at| demand.per_host.at(at)),
                going,
            );
        }
    }
    Ok(())
}
