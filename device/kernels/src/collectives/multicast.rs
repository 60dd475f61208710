//! Collectives on windows that have a multicast address: the switch sums, and spreads the results.

use warpwire_device::prelude::*;
use warpwire_device::{F16, Summable};

use super::plan::count_sent;
use super::vectors::{clip, clip_view};
use super::{DType, Plan, VECTOR_BYTES, Workspace};

/// The shared memory of a block of [`multicast()`], through which sums pass if their target is not aligned.
pub const MULTICAST_SHARED_BYTES: usize = 4 << 10;

/// Sums `terms` over all ranks into `sums`, and then stores `own` into `spread` on all ranks. Either pair can be empty, and
/// `own` can be `sums`.
#[kernel(max_threads = 256, barriers_per_block = 1)]
pub fn multicast(
    block: Block,
    comm: DevComm,
    workspace: Workspace,
    plan: Plan,
    sums: Span<u8>,
    terms: View<u8>,
    spread: View<u8>,
    own: Span<u8>,
) -> Result<()> {
    if comm.has_network() {
        return Err(fault!("this kernel is for direct peers"));
    }
    // No operand of a peer is touched before that is known to be in this call, and to agree on it.
    let world = comm.world();
    let mut exchange = comm.gin(0)?.low_latency(block, world, workspace.slots(block))?;
    for rank in block.each(world.size()) {
        exchange.send(world.peer(rank)?, world.me().rank(), plan.label.encode(false))?;
    }
    for rank in block.each(world.size()) {
        let peer = world.peer(rank)?;
        plan.label.check(peer, exchange.receive_from(peer, rank)?, false)?;
    }
    exchange.end_epoch()?;

    let (sums, terms, own) = (sums.share_of(block), terms.share_of(block), own.share_of(block));
    let scratch = block.shared_memory().take::<u8>(MULTICAST_SHARED_BYTES);
    let is_aligned = (sums.as_ptr() as usize).is_multiple_of(VECTOR_BYTES);
    let (mut start, step) = (0, if is_aligned { sums.len() } else { scratch.len() });
    while start < sums.len() {
        let (to, from) = (clip(sums, start..start + step), clip_view(terms, start..start + step));
        let into = if is_aligned { to } else { clip(scratch, 0..to.len()) };
        match plan.arithmetic.summed() {
            Some(DType::F16) => sum::<F16>(block, comm, into, from),
            Some(DType::Bf16) => sum::<Bf16>(block, comm, into, from),
            _ => sum::<f32>(block, comm, into, from),
        }?;
        if !is_aligned {
            to.copy_from(block, into);
        }
        start += step;
    }
    comm.multimem_store(block, spread.share_of(block), own)?;
    if block.is_leader() {
        count_sent(workspace.states, block, sums.len() + own.len());
    }
    comm.barrier(block, world, block.index())?.sync()
}

#[inline(always)]
fn sum<T: Summable>(block: Block, comm: DevComm, to: Span<u8>, from: View<u8>) -> Result<()> {
    match to.cast::<T>().zip(from.cast()) {
        Some((to, from)) => comm.multimem_sum(block, to, from),
        None => Err(fault!("a sum's operands are not whole elements")),
    }
}
