//! Kernels for the flag-in-data exchange.

use warpwire_device::prelude::*;
use warpwire_device::{LowLatencySlot, Reduction};

use crate::support::dawdle;

/// Two whole words and half of one.
pub type Value = [u16; 5];

/// Sends `width` values to each rank in every epoch, until `outgoing` is used up. One rank is late
/// in each. Unless `skip` is zero, it first jumps to that many pairs of epochs before the wrap.
#[kernel(max_threads = 128)]
pub fn all_to_all(
    block: Block,
    comm: DevComm,
    [width, skip]: [usize; 2],
    slots: View<LowLatencySlot>,
    outgoing: Span<Value>,
    incoming: Span<Value>,
) -> Result<()> {
    let world = comm.world();
    let mut exchange = comm.gin(0)?.low_latency(block, world, slots)?;
    if skip > 0 {
        warpwire_device::__private::skip_to_wrap(&mut exchange, skip as u16);
    }
    let (me, places) = (world.me().rank(), width * world.size());
    for epoch in 0..outgoing.len() / places.max(1) {
        if epoch % world.size().max(1) == me {
            dawdle(comm)?;
        }
        for peer in world.peers() {
            for i in block.each(width) {
                let value = outgoing.load(epoch * places + peer.rank() * width + i);
                exchange.send(peer, me * width + i, value)?;
            }
        }
        for place in block.each(places) {
            incoming.store(epoch * places + place, exchange.receive(place)?);
        }
        exchange.end_epoch()?;
    }
    Ok(())
}

/// Sums `data` over every `stride`th rank, an element for each thread at a time. Each warp has its
/// own exchange, and opens it anew for every epoch.
#[kernel(max_threads = 128)]
pub fn all_reduce(
    block: Block,
    comm: DevComm,
    [stride, members]: [usize; 2],
    slots: View<LowLatencySlot>,
    data: Span<Bf16>,
) -> Result<()> {
    let (team, warp) = (comm.world().strided(0, stride, members)?, block.warp());
    let slots = slots.row(warp.index(), LowLatencySlot::needed::<Bf16>(members * 32));
    let (me, lane) = (team.index_of(team.me()).unwrap_or(0), warp.thread_rank());
    for i in block.each(data.len()) {
        let mut exchange = comm.gin(0)?.low_latency(warp, team, slots)?;
        exchange.broadcast(me * 32 + lane, data.load(i))?;
        data.store(i, exchange.receive_reduced(Reduction::Sum, lane, 32)?);
        exchange.end_epoch()?;
    }
    Ok(())
}
