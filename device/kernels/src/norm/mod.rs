//! All-reduce, residual and RMSNorm in one kernel.
//!
//! Each row has a block. That pushes the row to the same block of every rank, adds up what arrives in rank order, and
//! normalises the result. So there is one hop, and no barrier: a block's launches use two banks of slots in turn. A peer
//! writes to a bank again only when it has the label of this rank's next launch, which follows the end of this one.
#![expect(clippy::needless_range_loop, reason = "iterating would put the arrays in local memory")]

mod columns;
mod inbox;
mod rows;

use warpwire_device::LowLatencySlot;
use warpwire_device::prelude::*;

use self::columns::{BATCH, Columns};
use self::inbox::{Inbox, send};
pub use self::rows::*;
use crate::collectives::vectors::clip;

/// The shared memory of a launch: a sum for each warp.
pub const SHARED_BYTES: usize = 32 * size_of::<f32>();
/// The most threads in a block. More would have too few registers.
pub const THREADS: usize = 256;
/// The banks of slots that each block has.
pub const BANKS: usize = 2;
/// How the message of ranks that disagree begins. Its numbers are a peer, its label and this rank's.
pub const DISAGREEMENT: &str = "ranks disagree on a norm";

/// The vectors in a slot, for rows of `bytes`.
pub const fn slot_vectors(bytes: usize) -> usize {
    bytes.div_ceil(128) * 8
}

/// The slots in which each block's labels travel.
pub const fn label_slots(ranks: usize) -> usize {
    LowLatencySlot::needed::<u32>(ranks)
}

/// Sums direct ranks' rows through `staging`, which has a slot for each block, bank and rank.
#[kernel(max_threads = 256, signals_per_block = 1)]
pub fn all_reduce_norm(
    block: Block,
    comm: DevComm,
    rows: Rows,
    staging: View<Vec16>,
    labels: View<LowLatencySlot>,
) -> Result<()> {
    let (world, gin, sums) = (comm.world(), comm.gin(0)?, block.shared_memory().take::<f32>(32));
    let (me, ranks, width) = (world.me(), world.size(), slot_vectors(rows.weight.len()));
    // The row's loads start first, since they need nothing that has to be loaded.
    let (row, input) = (block.index(), rows.of(rows.input, block.index()));
    let mut batch = Columns::first(block).load(input);
    // The signal's shadow counts the block's launches.
    let rounds = comm.signal(block.index())?;
    let (round, label) = (gin.shadow(rounds) as usize, (rows.count as u32) << 1 | rows.is_f16);
    let mut exchange =
        gin.low_latency(block, world, labels.row(block.index(), label_slots(ranks)))?;

    let slots = staging.row(BANKS * block.index() + round % BANKS, ranks * width);
    // Even with no rows, the ranks compare their calls.
    let vectors = if input.is_empty() { 0 } else { rows.vectors() };
    for columns in Columns::of(block, vectors) {
        let mine = slots.row(me.rank(), width);
        for to in (1..ranks).filter_map(|steps| mine.on(world.neighbour(steps as i32))) {
            send(columns, clip(to, 0..vectors), batch);
        }
        if columns.at(BATCH) < vectors {
            batch = columns.after().load(input);
        }
    }

    // It is this wait that names a late rank. A label promises no data, but that is usually there too.
    for peer in block.each(ranks) {
        exchange.send(world.peer(peer)?, me.rank(), label)?;
    }
    for peer in block.each(ranks) {
        let theirs = exchange.receive_from(world.peer(peer)?, peer)?;
        if theirs != label {
            return Err(fault!(
                "ranks disagree on a norm: rank {} has {}, and this rank {}",
                peer,
                theirs,
                label
            ));
        }
    }
    exchange.end_epoch()?;
    if block.is_leader() {
        gin.expect(rounds, 1);
    }
    if vectors > 0 {
        let inbox = Inbox { comm, slots: slots.local(), width, vectors };
        rows.normalise(
            block,
            row,
            sums,
            #[inline(always)]
            |rows, columns| inbox.sum(rows, columns, columns.load(input)),
        )?;
    }
    Ok(())
}

/// Does the rest, for an `input` that has been summed already. That can be `new_residual`.
#[kernel(max_threads = 256, never_waits)]
pub fn add_norm(block: Block, _: DevComm, rows: Rows) -> Result<()> {
    let sums = block.shared_memory().take::<f32>(32);
    for row in block.deal(rows.count) {
        let input = rows.of(rows.input, row);
        rows.normalise(
            block,
            row,
            sums,
            #[inline(always)]
            |_, columns| Ok(columns.load(input)),
        )?;
    }
    Ok(())
}
