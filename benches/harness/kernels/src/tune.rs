//! What `warpwire tune` times.

use warpwire_device::prelude::*;

/// Each block puts its share of `from` into `to` on rank `next`, and receives as much, with a signal of its own. It
/// makes `pieces` puts, going round its share, and at most `ahead` more than it has received.
#[kernel(max_threads = 512)]
pub fn relay(
    block: Block,
    comm: DevComm,
    to: View<u8>,
    from: View<u8>,
    next: usize,
    piece_bytes: usize,
    pieces: usize,
    ahead: usize,
) -> Result<()> {
    let (gin, signal) = (comm.gin(0)?, comm.signal(block.index())?);
    let (to, from, next) = (to.share_of(block), from.share_of(block), comm.world().peer(next)?);
    let (before, mut at) = (gin.shadow(signal), 0);
    for piece in 1..pieces + 1 {
        let end = from.len().min(at + piece_bytes);
        gin.put(block, next, to.slice(at..end), from.slice(at..end), signal.add(1))?;
        if piece > ahead {
            gin.wait(block, signal, before + (piece - ahead) as u64)?;
        }
        at = if end < from.len() { end } else { 0 };
    }
    gin.wait(block, signal, before + pieces as u64)?;
    if block.is_leader() {
        gin.expect(signal, pieces as u64);
    }
    gin.flush(block)
}

/// The ranks of each host pass `rounds` barriers.
#[kernel(max_threads = 32, barriers_per_block = 1)]
pub fn host_barriers(block: Block, comm: DevComm, rounds: usize) -> Result<()> {
    let barrier = comm.barrier(block, comm.direct(), 0)?;
    (0..rounds).try_for_each(|_| barrier.sync())
}
