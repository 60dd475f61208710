//! What dispatch and combine share: numbering calls, and finding their memory.

use warpwire_device::prelude::*;
use warpwire_device::{Gin, SharedMemory};

use super::{BANKS, Exchange, Layout, Phases, Routing};

/// In [`Round::sent`], a rank that is left out.
pub(super) const MASKED: u32 = u32::MAX;

/// The result of a cast that the layout guarantees.
#[inline(always)]
#[track_caller]
pub(super) fn aligned<T>(cast: Option<T>) -> Result<T> {
    match cast {
        Some(cast) => Ok(cast),
        None => Err(fault!("part of the MoE window is misaligned")),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Dispatch,
    Combine,
}

/// One block's part in one call.
#[derive(Clone, Copy)]
pub(super) struct Round {
    pub(super) block: Block,
    pub(super) comm: DevComm,
    pub(super) gin: Gin,
    pub(super) exchange: Exchange,
    pub(super) layout: Layout,
    pub(super) kind: Kind,
    /// It is a constant in each kernel.
    pub(super) is_hierarchical: bool,
    /// Which call this is, from one.
    pub(super) number: u64,
    /// The batch's dispatch.
    pub(super) dispatch: u64,
    /// In shared memory, for each rank: [`MASKED`], or after the wait how many tokens it sent.
    pub(super) sent: Span<u32>,
}

impl Round {
    #[inline(always)]
    pub(super) fn begin(
        (block, comm, shared): (Block, DevComm, &mut SharedMemory),
        (exchange, layout, routing): (Exchange, Layout, Routing),
        kind: Kind,
        phases: Phases,
    ) -> Result<Self> {
        let (gin, sent) = (comm.gin(0)?, shared.take(layout.ranks));
        let mut calls = exchange.calls.load(block.index());
        let [pending, mut dispatch] = routing.calls.load(block.index());
        let mut number = pending / 2;
        if phases.has(Phases::SEND) {
            number = calls / 4 + 1;
            if calls >> (number % 2) & 1 == 1 {
                return Err(fault!(
                    "a call was sent while the one before the last was not received"
                ));
            }
            calls += 4 + (1 << (number % 2));
            match kind {
                Kind::Dispatch => dispatch = number,
                Kind::Combine if pending == 0 => {}
                Kind::Combine => return Err(fault!("the batch's last call was not received")),
            }
        } else if pending == 0 || pending % 2 != kind as u64 {
            return Err(fault!("the batch has no such call to receive"));
        }
        if phases.has(Phases::RECEIVE) {
            calls &= !(1 << (number % 2));
        }
        for rank in block.each(exchange.mask.len()) {
            sent.store(rank, if is_set(exchange.mask, rank) { MASKED } else { 0 });
        }
        block.sync();
        if block.is_leader() {
            let pending = if phases.has(Phases::RECEIVE) { 0 } else { 2 * number + kind as u64 };
            exchange.calls.store(block.index(), calls);
            routing.calls.store(block.index(), [pending, dispatch]);
        }
        Ok(Self {
            block,
            comm,
            gin,
            exchange,
            layout,
            kind,
            is_hierarchical: false,
            number,
            dispatch,
            sent,
        })
    }

    #[inline(always)]
    pub(super) fn me(self) -> usize {
        self.comm.world().me().rank()
    }

    #[inline(always)]
    pub(super) fn masking(self) -> bool {
        !self.exchange.mask.is_empty()
    }

    #[inline(always)]
    pub(super) fn is_masked(self, rank: usize) -> bool {
        self.masking() && self.sent.load(rank) == MASKED
    }

    /// After the wait: how many tokens `rank` has in this call.
    #[inline(always)]
    pub(super) fn tokens_from(self, rank: usize) -> usize {
        self.sent.load(rank).cast_signed().max(0) as usize
    }

    #[inline(always)]
    pub(super) fn far_peers(self) -> usize {
        self.comm.world().size() - self.comm.direct().size()
    }

    #[inline(always)]
    pub(super) fn is_far(self, peer: Peer) -> bool {
        self.far_peers() > 0 && self.exchange.notices.on(peer).is_none()
    }

    /// The least that a warp puts of a row of `len`. Across a network, a row is one message.
    #[inline(always)]
    pub(super) fn grain(self, len: usize, near: usize) -> usize {
        if self.far_peers() > 0 { len } else { near }
    }

    #[inline(always)]
    pub(super) fn slot(self, sender: usize) -> usize {
        self.number as usize % BANKS * self.layout.ranks + sender
    }

    /// `count` regions of this call's bank, from that of `sender`.
    #[inline(always)]
    pub(super) fn regions(self, sender: usize, count: usize) -> View<u8> {
        let (start, bytes) = (self.slot(sender), self.exchange.region_bytes);
        self.exchange.regions.slice(start * bytes..(start + count) * bytes)
    }

    #[inline(always)]
    pub(super) fn manifest(self, sender: usize) -> Result<View<u32>> {
        aligned(self.regions(sender, 1).slice(..self.layout.manifest_bytes).cast())
    }
}

#[inline(always)]
pub(super) fn is_set(mask: Span<u32>, rank: usize) -> bool {
    mask.atomic(rank, Scope::Gpu).load(Ordering::Relaxed) != 0
}
