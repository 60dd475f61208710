//! Kernels that need their peers' memory mapped.

use warpwire_device::prelude::*;

use crate::support::{dawdle, fill, observe};

#[inline(always)]
fn on<T: warpwire_device::Pod>(view: View<T>, peer: Peer) -> Result<Span<T>> {
    view.on(peer).ok_or_else(|| fault!("rank {} is not mapped", peer.rank()))
}

/// Stores into this rank's chunk on every member of the direct team, the first member being late.
/// After a barrier, or else signals, it copies its own `inbox` to `seen`.
#[kernel]
pub fn store_to_peers(
    block: Block,
    comm: DevComm,
    [by_barrier, round]: [usize; 2],
    inbox: View<u32>,
    seen: Span<u32>,
) -> Result<()> {
    let (team, gin, arrived) = (comm.direct(), comm.gin(0)?, comm.signal(0)?);
    if team.peer(0)? == team.me() {
        dawdle(comm)?;
    }
    for peer in team.peers() {
        fill(block, comm, on(inbox.chunk(team.me(), comm.world()), peer)?, round, 0);
    }
    if by_barrier == 1 {
        comm.barrier(block, team, 0)?.sync()?;
    } else {
        for peer in team.peers() {
            gin.signal(block, peer, arrived.add(1))?;
        }
        gin.wait(block, arrived, team.size() as u64)?;
    }
    observe(block, seen, inbox.local());
    Ok(())
}

/// Copies each mapped rank's `window` to its chunk of `seen`.
#[kernel]
pub fn load_from_peers(
    block: Block,
    comm: DevComm,
    window: View<u32>,
    seen: Span<u32>,
) -> Result<()> {
    for peer in comm.world().peers() {
        if let Some(theirs) = window.on(peer) {
            seen.chunk(peer, comm.world()).copy_from(block, theirs);
        }
    }
    Ok(())
}

/// Every thread of every rank draws a ticket from rank 0's `next`.
#[kernel]
pub fn draw_tickets(
    block: Block,
    comm: DevComm,
    next: View<u64>,
    tickets: Span<u64>,
) -> Result<()> {
    let next = on(next, comm.world().peer(0)?)?.atomic(0, Scope::System);
    tickets.store(block.thread_rank(), next.fetch_add(1, Ordering::Relaxed));
    Ok(())
}

/// Stores just past the end of the next rank's `window`.
#[kernel]
pub fn store_past_the_end(_: Block, comm: DevComm, window: View<u32>) -> Result<()> {
    on(window, comm.world().neighbour(1))?.store(window.len(), 1);
    Ok(())
}
