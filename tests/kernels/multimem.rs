//! Kernels that use multimem.

use warpwire_device::prelude::*;
use warpwire_device::{F16, SignalCell, Summable};

/// An all-reduce within the direct team, in place: each rank sums its chunk, and stores that on all.
#[kernel(max_threads = 128, instances(<f32>, <F16>, <Bf16>))]
pub fn all_reduce<T: Summable>(
    block: Block,
    comm: DevComm,
    data: View<T>,
    cells: View<SignalCell>,
) -> Result<()> {
    let (team, gin, barrier) = (comm.direct(), comm.gin(0)?, cells.signal(block.index()));
    let mine = data.chunk(team.me(), team).share_of(block);
    gin.multimem_barrier(block, barrier)?;
    comm.multimem_sum(block, mine, mine)?;
    comm.multimem_store(block, mine, mine)?;
    gin.multimem_barrier(block, barrier)
}

/// The first rank of the direct team stores `from` on all, and says whether it had a multicast address. With `forget`, the
/// others read `to` without waiting for its signal.
#[kernel(max_threads = 128)]
pub fn broadcast(
    block: Block,
    comm: DevComm,
    to: View<u8>,
    from: Span<u8>,
    cells: View<SignalCell>,
    forget: u32,
    seen: Span<u8>,
) -> Result<()> {
    let (team, gin, signal) = (comm.direct(), comm.gin(0)?, cells.signal(0));
    if team.me() == team.peer(0)? {
        comm.multimem_store(block, to, from)?;
        gin.multimem_signal(block, signal.add(1))?;
    }
    if forget == 0 {
        gin.follow(block, signal, 1)?;
    }
    if block.is_leader() {
        seen.store(0, to.local().load(0));
        seen.store(1, to.has_multimem().into());
    }
    Ok(())
}
