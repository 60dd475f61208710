//! The receive phase of a dispatch: each message is copied to a row of each local expert that wants it.
//!
//! A block goes through its share of the manifests in batches. In each, every thread takes one selection and
//! finds it a row, and then the warps share the copying evenly.

use warpwire_device::SharedMemory;
use warpwire_device::prelude::*;

use super::layout::{HEAD, Selection};
use super::quantise::{GROUP, PIECE};
use super::round::{Round, aligned};
use super::stripes::Worker;
use super::{Format, MAX_EXPERTS, Routing};

/// Bytes of a row that are worth a warp of their own.
const GRAIN: usize = PIECE;
/// Words of `Exchange::taken`, after the experts'.
const RETURNS: usize = MAX_EXPERTS;
const FINISHED: usize = MAX_EXPERTS + 1;

/// What a dispatch gives this rank's experts.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Delivery {
    /// `[local experts, expert rows, row bytes]`
    pub rows: Span<u8>,
    /// `[local experts, scale words, expert rows]`
    pub scales: Span<u32>,
    /// `[local experts]`
    pub counts: Span<i32>,
    /// `[local experts]`, to which the counts are added; or empty.
    pub statistics: Span<i32>,
}

/// The copies of one batch, in shared memory.
#[derive(Clone, Copy)]
struct Copies {
    /// The sender, its token, the local expert and its row.
    list: Span<Vec16>,
    /// How many there have been, in all batches.
    total: Span<u32>,
}

#[inline(always)]
pub(super) fn all(
    round: Round,
    shared: &mut SharedMemory,
    routing: Routing,
    delivery: Delivery,
) -> Result<()> {
    let Round { block, layout, .. } = round;
    let copies = Copies { list: shared.take(block.size()), total: shared.take(1) };
    let tokens = layout.by_blocks.divide(layout.max_tokens + block.count() - 1).0;
    let selections = tokens * layout.ranks * layout.topk;
    let (mut start, mut done) = (0, 0);
    if block.is_leader() {
        copies.total.store(0, 0);
    }
    while start < selections {
        block.sync();
        if start + 32 * block.warp().index() < selections {
            assign_row(round, routing, copies, done, start + block.thread_rank())?;
        }
        start += block.size();
        block.sync();

        let total = copies.total.load(0) as usize;
        let Worker { index, count } = Worker::of_block(block);
        if index + 1 < count {
            let worker = Worker { index, count: count - 1 };
            copy(round, worker, copies.list.slice(..total - done), delivery)?;
        } else if start >= selections {
            publish_counts(round, routing, delivery);
        }
        done = total;
    }
    Ok(())
}

/// Gives the block's selection `index` a row, if it names an expert here.
#[inline(always)]
fn assign_row(
    round: Round,
    routing: Routing,
    copies: Copies,
    done: usize,
    index: usize,
) -> Result<()> {
    let Round { block, layout, exchange, .. } = round;
    let (warp, me, blocks) = (block.warp(), round.me(), block.count());
    let (entry, k) = layout.by_topk.divide(index);
    let (position, steps) = layout.by_ranks.divide(entry);
    // Senders' first tokens go to different blocks, so that few tokens still spread over the grid.
    // A block gets this rank's tokens that it wrote itself, which needs no signal.
    let apart = layout.by_ranks.divide(blocks).0.max(1);
    let first = layout.by_blocks.divide(block.index() + steps * apart).1;
    let token = position * blocks + first;
    let sender = me + steps - if me + steps < layout.ranks { 0 } else { layout.ranks };

    let mut selection = Selection::NONE;
    if token < round.tokens_from(sender) {
        selection = Selection(round.manifest(sender)?.local().load(HEAD + token * layout.topk + k));
    }
    let expert = selection.expert().wrapping_sub(me * layout.experts_per_rank);
    let wanted = selection != Selection::NONE && expert < layout.experts_per_rank;
    let (here, returning) = (warp.ballot(wanted), warp.ballot(wanted && sender != me));
    if here == 0 {
        return Ok(());
    }

    // The warp's first lane takes the entries of all, while each takes its own row.
    let take =
        |word, count| exchange.taken.atomic(word, Scope::Gpu).fetch_add(count, Ordering::Relaxed);
    let row = if wanted { take(expert * layout.taken_stride, 1) } else { 0 };
    let mut firsts = [0; 2];
    if warp.is_leader() {
        if returning != 0 {
            firsts[1] = take(RETURNS, returning.count_ones());
        }
        let total = copies.total.atomic(0, Scope::Block);
        firsts[0] = total.fetch_add(here.count_ones(), Ordering::Relaxed);
    }
    let [first_copy, first_return] = warp.shuffle(firsts, 0);
    let mine = |first: u32, lanes: u32| {
        (first + (lanes & ((1 << warp.thread_rank()) - 1)).count_ones()) as usize
    };
    if wanted {
        let copy = Vec16([sender as u32, token as u32, expert as u32, row]);
        copies.list.store(mine(first_copy, here) - done, copy);
        let row = (expert * layout.expert_rows()) as u32 + row;
        if sender == me {
            routing.own_rows.store(token * layout.topk + k, row);
        } else {
            let place = (token * layout.places + selection.place()) as u32;
            let entry = Vec16([row, sender as u32, place, 0]);
            routing.returns.store(mine(first_return, returning), entry);
        }
    }
    Ok(())
}

#[inline(always)]
fn copy(round: Round, worker: Worker, list: Span<Vec16>, delivery: Delivery) -> Result<()> {
    let (warp, layout) = (round.block.warp(), round.layout);
    let (bytes, words) = (layout.row_bytes, layout.scale_words);
    for (index, part) in worker.stripes(list.len(), bytes, GRAIN) {
        let Vec16([sender, token, expert, row]) = list.load(index);
        let (expert, row) = (expert as usize, row as usize);
        let message =
            round.regions(sender as usize, 1).local().slice(layout.message(token as usize));

        // A stripe brings the scales of its own columns, and their load overlaps the copy's.
        let scales = aligned(message.slice(layout.scales_at..).cast::<u32>())?;
        let shift = if layout.is(Format::Fp8Ue8m0) { PIECE.ilog2() } else { GROUP.ilog2() };
        let end = words.min((part.end + (1 << shift) - 1) >> shift);
        let mut word = (part.start >> shift) + warp.thread_rank();
        let mut scale = if word < end { scales.load(word) } else { 0 };

        let start = (expert * layout.expert_rows() + row) * bytes;
        let to = delivery.rows.slice(start + part.start..start + part.end);
        to.copy_from(warp, message.slice(part));
        while word < end {
            delivery.scales.store((expert * words + word) * layout.expert_rows() + row, scale);
            word += 32;
            scale = if word < end { scales.load(word) } else { 0 };
        }
    }
    Ok(())
}

/// The last block to have taken its rows writes the totals, and clears them for the next call.
#[inline(always)]
fn publish_counts(round: Round, routing: Routing, Delivery { counts, statistics, .. }: Delivery) {
    let (block, warp) = (round.block, round.block.warp());
    let taken = |word| round.exchange.taken.atomic(word, Scope::Gpu);
    // Each block's add releases the rows that it took, and the last one acquires them all.
    let last = warp.is_leader()
        && taken(FINISHED).fetch_add(1, Ordering::AcqRel) as usize + 1 == block.count();
    if !warp.any(last) {
        return;
    }
    let returned = taken(RETURNS).load(Ordering::Relaxed);
    for expert in warp.each(counts.len()) {
        let count = taken(expert * round.layout.taken_stride).swap(0, Ordering::Relaxed);
        counts.store(expert, count.cast_signed());
        if expert < statistics.len() {
            statistics.store(expert, statistics.load(expert).wrapping_add_unsigned(count));
        }
    }
    if last {
        routing.returned.store(0, returned);
        taken(RETURNS).store(0, Ordering::Relaxed);
        taken(FINISHED).store(0, Ordering::Relaxed);
    }
}
