//! The low-latency algorithm: one hop, in which each word carries its own flag.

use warpwire_device::allow_races;
use warpwire_device::prelude::*;

use super::plan::count_sent;
use super::vectors::{self, clip};
use super::{Plan, VECTOR_BYTES, Workspace};

/// One unit of a thread's work: the label or one vector, to and from one peer.
struct Item {
    peer: Peer,
    vector: Option<usize>,
}

/// Carries out a plan of one hop and one piece, whose size is a power of two. A plan that reduces
/// needs a piece of shared memory for each rank, and arithmetic that is not rare.
#[kernel(max_threads = 512)]
pub fn flagged(
    block: Block,
    comm: DevComm,
    workspace: Workspace,
    plan: Plan,
    output: Span<u8>,
    input: Span<u8>,
) -> Result<()> {
    let world = comm.world();
    let (me, ranks, width) = (world.me(), world.size(), plan.piece_bytes / VECTOR_BYTES);
    let mut exchange = comm.gin(0)?.low_latency(block, world, workspace.slots(block))?;
    let rows = block.shared_memory().take::<Vec16>(if plan.reduces { ranks * width } else { 0 });
    let (sends, owns) = (plan.senders.contains(me, world), plan.owners.contains(me, world));
    let start = block.index() * plan.piece_bytes;
    let bytes = plan.part_bytes.saturating_sub(start).min(plan.piece_bytes);
    let used = bytes.div_ceil(VECTOR_BYTES);

    // Labels come first and have warps of their own, so that none is checked only after a wait for
    // data that a disagreeing peer never sends.
    let labels = ranks.next_multiple_of(32);
    let items = labels + ranks * width;
    let item = |index: usize| {
        let (rank, vector) = match index.checked_sub(labels) {
            None => (index, None),
            Some(at) => (at >> (width.trailing_zeros() % 64), Some(at & width.wrapping_sub(1))),
        };
        let peer = (rank < ranks).then(|| world.peer(rank).ok()).flatten()?;
        vector.is_none_or(|vector| vector < used).then_some(Item { peer, vector })
    };
    let place = |from: Peer, vector: Option<usize>| match vector {
        None => from.rank(),
        Some(vector) => ranks + from.rank() * width + vector,
    };

    for index in block.each(items) {
        let Some(Item { peer, vector }) = item(index) else { continue };
        let wanted = sends && plan.owners.contains(peer, world);
        let value = match vector {
            None => plan.label.encode(false),
            Some(vector) if wanted => {
                let piece = plan.piece(block, 0, plan.input_part(peer, world));
                vectors::load(clip(input, piece), vector)
            }
            Some(_) => continue,
        };
        exchange.send(peer, place(me, vector), value)?;
        if vector == Some(0) && peer != me {
            count_sent(workspace.states, block, bytes);
        }
    }

    let piece_of = |peer| clip(output, plan.piece(block, 0, plan.output_part(peer, world)));
    let (to, from) = (output.as_ptr().addr(), input.as_ptr().addr());
    let is_in_place = to < from + input.len() && from < to + output.len();
    for index in block.each(items) {
        let Some(Item { peer, vector }) = item(index) else { continue };
        if vector.is_some() && !(owns && plan.senders.contains(peer, world)) {
            continue;
        }
        let value = exchange.receive_from(peer, place(peer, vector))?;
        match vector {
            None => drop(plan.label.check(peer, value, false)?),
            Some(vector) if plan.reduces => rows.store(peer.rank() * width + vector, value),
            // In place, it was this thread that sent what is here. A rank's own piece gets the bytes that it had.
            Some(vector) => allow_races(
                peer == me && is_in_place,
                #[inline(always)]
                || vectors::store(piece_of(peer), vector, value),
            ),
        }
    }
    exchange.end_epoch()?;

    if plan.reduces && owns {
        for vector in block.each(used) {
            let result = vectors::reduce(&plan, rows, (vector as u32, width as u32), None);
            vectors::store(piece_of(me), vector, result);
        }
    }
    Ok(())
}
