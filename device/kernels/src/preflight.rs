//! Tests a route, or multimem, before a communicator adopts it.

use warpwire_device::SignalCell;
use warpwire_device::prelude::*;

/// Threads in its one block.
pub const THREADS: usize = 32;

/// Its sums carry from byte to byte, so a NIC that adds in the wrong byte order gets them wrong.
const ADDEND: u64 = 0x01_8000_81ff;

/// Fills the first half of `arrived` by a put from each of `partners`, and the second by a get from each.
#[kernel(max_threads = 32)]
pub fn preflight(
    block: Block,
    comm: DevComm,
    partners: Span<u32>,
    offered: View<u64>,
    arrived: View<u64>,
) -> Result<()> {
    let (world, gin, signal) = (comm.world(), comm.gin(0)?, comm.signal(0)?);
    let (received, fetched) =
        (arrived.slice(..arrived.len() / 2), arrived.slice(arrived.len() / 2..));
    for index in 0..partners.len() {
        let peer = world.peer(partners.load(index) as usize)?;
        gin.put(block, peer, received.chunk(world.me(), world), offered, signal.add(ADDEND))?;
        gin.get(block, peer, fetched.chunk(peer, world), offered)?;
    }
    gin.flush(block)?;
    let due = ADDEND * partners.len() as u64;
    gin.wait(block, signal, due)?;
    match gin.read(signal) {
        sum if sum == due => Ok(()),
        sum => Err(fault!("the peers' signals add up to {}, not {}", sum, due)),
    }
}

/// Each rank of the direct team stores its vector of `mine` in `rows` on all, and then sums all their `rows` into `sums`.
#[kernel(max_threads = 32)]
pub fn multimem(
    block: Block,
    comm: DevComm,
    mine: Span<f32>,
    rows: View<f32>,
    cell: View<SignalCell>,
    sums: Span<f32>,
) -> Result<()> {
    let (team, gin) = (comm.direct(), comm.gin(0)?);
    comm.multimem_store(block, rows.chunk(team.me(), team), mine)?;
    gin.multimem_barrier(block, cell.signal(0))?;
    comm.multimem_sum(block, sums, rows)?;
    gin.multimem_barrier(block, cell.signal(0))
}
