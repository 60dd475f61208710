//! Keeping a block in step with those that it shares flows with.
//!
//! The ranks of a host meet at a barrier. The two ends of a network flow signal each other equally
//! often: one way that says that data has come, and the other that there is room for more.

use warpwire_device::prelude::*;
use warpwire_device::{Gin, SignalAdd};

use super::tables::mapped;
use super::{Exchange, Flow};

#[derive(Clone, Copy)]
pub(super) struct Neighbours {
    pub(super) block: Block,
    pub(super) comm: DevComm,
    pub(super) gin: Gin,
    pub(super) exchange: Exchange,
}

impl Neighbours {
    /// Waits until all neighbours have begun this call, so that their memory is free for it. The call
    /// must meet them all once more, since its successor overwrites the tags.
    #[inline(always)]
    pub(super) fn greet(block: Block, comm: DevComm, exchange: Exchange, tag: u64) -> Result<Self> {
        let this = Self { block, comm, gin: comm.gin(0)?, exchange };
        let (shape, me) = (exchange.shape, comm.world().me().rank());
        let tags = exchange.tags.row(block.index(), shape.block_tags());
        let (on_host, across) = (shape.branches().start, shape.direct_slots as usize);

        let position = exchange.flows.load(shape.arrivals().start + me).there as usize;
        for neighbour in block.each(shape.neighbours as usize) {
            mapped(comm, tags, exchange.flows.load(on_host + neighbour).peer)?.store(position, tag);
        }
        for flow in shape.network_flows() {
            let flow = exchange.flows.load(flow);
            let to = tags.at(across + flow.there as usize);
            this.gin.put_value(block, this.peer(flow)?, to, tag, this.news(flow)?)?;
        }
        this.meet_host()?;
        this.await_network()?;

        // Every thread compares them all, so that all agree.
        let mut stranger = None;
        for neighbour in 0..shape.neighbours as usize {
            if tags.local().load(neighbour) != tag {
                stranger = Some(on_host + neighbour);
            }
        }
        for (slot, flow) in shape.network_flows().enumerate() {
            if tags.local().load(across + slot) != tag {
                stranger = Some(flow);
            }
        }
        match stranger {
            None => Ok(this),
            Some(flow) => Err(fault!(
                "rank {} is in a different prefill call, or has another routing, width, element type or target",
                exchange.flows.load(flow).peer
            )),
        }
    }

    #[inline(always)]
    pub(super) fn peer(self, flow: Flow) -> Result<Peer> {
        self.comm.world().peer(flow.peer as usize)
    }

    /// The signal to the other end of a network flow.
    #[inline(always)]
    pub(super) fn news(self, flow: Flow) -> Result<SignalAdd> {
        Ok(self.comm.signal(self.signal_of(flow.there))?.add(1))
    }

    /// Waits for one more signal on each network flow.
    #[inline(always)]
    #[track_caller]
    pub(super) fn await_network(self) -> Result<()> {
        let Self { block, gin, comm, exchange } = self;
        let flows = exchange.shape.exits().len() + exchange.shape.entries().len();
        let lacks = |peer: Peer| {
            exchange.shape.network_flows().enumerate().any(|(slot, flow)| {
                exchange.flows.load(flow).peer as usize == peer.rank()
                    && (comm.signal(self.signal_of(slot as u32)))
                        .is_ok_and(|signal| gin.peek(signal) < gin.shadow(signal))
            })
        };
        if flows == 0 {
            return Ok(());
        }
        for slot in block.each(flows) {
            gin.expect(comm.signal(self.signal_of(slot as u32))?, 1);
        }
        block.sync();
        for slot in 0..flows {
            let signal = comm.signal(self.signal_of(slot as u32))?;
            gin.wait_among(block, signal, gin.shadow(signal), lacks)?;
        }
        Ok(())
    }

    #[inline(always)]
    #[track_caller]
    pub(super) fn meet_host(self) -> Result<()> {
        self.comm.barrier(self.block, self.comm.direct(), self.block.index())?.contexts(0..0).sync()
    }

    #[inline(always)]
    fn signal_of(self, slot: u32) -> usize {
        self.block.index() * self.exchange.shape.network_slots as usize + slot as usize
    }
}

/// A barrier among this rank's blocks.
#[inline(always)]
pub(super) fn await_other_blocks(block: Block, comm: DevComm, exchange: Exchange) -> Result<()> {
    block.sync();
    if block.is_leader() {
        let (arrived, blocks) = (exchange.arrived.atomic(0, Scope::Gpu), block.count().max(1));
        // Each block's add releases its stores, and the loads acquire them all.
        let before = arrived.fetch_add(1, Ordering::Release);
        let all = (before / blocks as u64 + 1) * blocks as u64;
        comm.wait_until("waiting for this rank's other blocks", || {
            (arrived.load(Ordering::Acquire) >= all).then_some(())
        })?;
    }
    block.sync();
    Ok(())
}
