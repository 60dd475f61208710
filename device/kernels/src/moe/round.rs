//! What dispatch and combine share: numbering calls, and telling and awaiting the peers.
//!
//! A *near* peer is mapped, and every block adds to its signal, so no block waits for another. A
//! *far* one gets a single signal, from a warp that has waited for all of this rank's blocks.

use warpwire_device::prelude::*;
use warpwire_device::{Gin, SharedMemory, Signal};

use super::layout::HEAD;
use super::stripes::Worker;
use super::{BANKS, Exchange, Layout, Phases, Routing};

/// In [`Round::sent`], a rank that is left out.
const MASKED: u32 = u32::MAX;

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
    kind: Kind,
    /// Which call this is, from one.
    number: u64,
    /// The batch's dispatch.
    dispatch: u64,
    /// In shared memory, for each rank: [`MASKED`], or after the wait how many tokens it sent.
    sent: Span<u32>,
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
        Ok(Self { block, comm, gin, exchange, layout, kind, number, dispatch, sent })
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

    /// After the wait: how many tokens `rank` dispatched.
    #[inline(always)]
    pub(super) fn tokens_from(self, rank: usize) -> usize {
        self.sent.load(rank).cast_signed().max(0) as usize
    }

    #[inline(always)]
    fn far_peers(self) -> usize {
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
    fn slot(self, sender: usize) -> usize {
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

    /// The high half of a notice: the kind of call, and for a combine its batch.
    #[inline(always)]
    fn tag(self) -> u32 {
        if self.kind == Kind::Dispatch { 0 } else { (2 * self.dispatch + 1) as u32 }
    }

    /// The signal that `sender` adds to. Far peers share one for each bank, so that a block has a
    /// single wait for them all, unless it must tell them apart to mask one.
    #[inline(always)]
    fn signal(self, sender: usize, far: bool) -> Result<Signal> {
        let shared = self.layout.ranks + self.number as usize % BANKS;
        self.comm.signal(if far && !self.masking() { shared } else { sender })
    }

    /// Tells the peers that this block has sent its part of a call with `tokens`, of which the calling
    /// warp sent `bytes`.
    #[inline(always)]
    pub(super) fn announce(self, tokens: usize, mut bytes: usize) -> Result<()> {
        let Self { block, gin, exchange, layout, .. } = self;
        let (world, near, me) = (self.comm.world(), self.comm.direct(), self.me());
        let notice = u64::from(self.tag()) << 32 | tokens as u64;
        let mailbox = exchange.notices.at(self.slot(me));
        block.sync();
        // The last threads wait out the fence, since the first have the most other work.
        let mut index = block.size() - 1 - block.thread_rank();
        while index < near.size() {
            let peer = near.peer(index)?;
            let own = peer.rank() == me;
            if (own && self.far_peers() > 0) || (!own && !self.is_masked(peer.rank())) {
                if let (0, Some(mailbox)) = (block.index(), mailbox.on(peer)) {
                    mailbox.store(0, notice);
                }
                gin.signal(block.thread(), peer, self.signal(me, false)?.add(1))?;
            }
            index += block.size();
        }

        let (warp, Worker { mut index, count }) = (block.warp(), Worker::of_grid(block));
        while self.far_peers() > 0 && index < layout.ranks {
            let peer = world.peer(index)?;
            index += count;
            if !self.is_far(peer) {
                continue;
            }
            let all_blocks = self.number * block.count() as u64;
            if !gin.wait_from(warp, world.me(), self.signal(me, false)?, all_blocks)? {
                return Err(fault!("this rank's blocks did not all send their parts in time"));
            }
            // Another block may have seen a newer mask than ours, and sent nothing.
            if warp.any(self.masking() && is_set(exchange.mask, peer.rank())) {
                continue;
            }
            if self.kind == Kind::Dispatch {
                let manifest = self.manifest(me)?.slice(..HEAD + tokens * layout.topk);
                gin.put(warp, peer, manifest, manifest, ())?;
                bytes += manifest.len() * size_of::<u32>();
            }
            gin.put_value(warp, peer, mailbox, notice, self.signal(me, true)?.add(1))?;
        }
        if warp.is_leader() && bytes > 0 {
            let total = exchange.traffic.atomic(Worker::of_grid(block).index, Scope::Gpu);
            total.add(bytes as u64, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Waits for all that the peers have sent. This rank's part was `tokens`.
    #[inline(always)]
    #[track_caller]
    pub(super) fn await_peers(self, tokens: usize) -> Result<()> {
        let Self { block, gin, layout, number, .. } = self;
        let world = self.comm.world();
        // A group delivers what arrives from the network while it waits, so all threads join in.
        if self.far_peers() > 0 && !self.masking() {
            let all = number.div_ceil(BANKS as u64) * self.far_peers() as u64;
            gin.wait(block, self.signal(0, true)?, all)?;
        } else if self.far_peers() > 0 {
            for peer in world.peers() {
                if self.is_far(peer) && !self.is_masked(peer.rank()) {
                    self.await_or_mask(block, peer, number)?;
                }
            }
            block.sync();
        }
        for rank in block.each(layout.ranks) {
            let (peer, all_blocks) = (world.peer(rank)?, number * block.count() as u64);
            if rank == self.me() {
                self.sent.store(rank, tokens as u32);
                continue;
            }
            if !self.is_far(peer) && !self.masking() {
                gin.wait(block.thread(), self.signal(rank, false)?, all_blocks)?;
            } else if !self.is_far(peer) && !self.is_masked(rank) {
                self.await_or_mask(block.thread(), peer, all_blocks)?;
            }
            if !self.is_masked(rank) {
                self.sent.store(rank, self.admit(rank)?);
            }
        }
        // This frees the block's sources, and ends all its threads if one has faulted.
        gin.flush(block)
    }

    #[inline(always)]
    #[track_caller]
    fn await_or_mask(self, coop: impl Coop, peer: Peer, least: u64) -> Result<()> {
        let rank = peer.rank();
        if !self.gin.wait_from(coop, peer, self.signal(rank, false)?, least)? && coop.is_leader() {
            self.sent.store(rank, MASKED);
            self.exchange.mask.atomic(rank, Scope::Gpu).store(1, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Checks that `rank` made the same call as this one, and gives its tokens.
    #[inline(always)]
    fn admit(self, rank: usize) -> Result<u32> {
        let notice = self.exchange.notices.local().load(self.slot(rank));
        let mut head = self.layout.head();
        if self.kind == Kind::Dispatch {
            head = aligned(self.manifest(rank)?.local().cast::<[Vec16; 2]>())?.load(0);
        }
        if (notice >> 32) as u32 != self.tag() {
            return Err(fault!("rank {} made another call, or combined another batch", rank));
        }
        let ([Vec16(theirs), format], [Vec16(ours), own_format]) = (head, self.layout.head());
        macro_rules! agree {
            ($($index:literal $message:literal)*) => {$(
                if theirs[$index] != ours[$index] {
                    return Err(fault!($message, rank, theirs[$index], ours[$index]));
                }
            )*};
        }
        agree! {
            0 "rank {} dispatched to {} experts, and this rank to {}"
            1 "rank {} dispatched with hidden {}, and this rank with {}"
            2 "rank {} dispatched with topk {}, and this rank with {}"
            3 "rank {} dispatched with max_tokens {}, and this rank with {}"
        }
        if format.0[0] != own_format.0[0] {
            return Err(fault!("rank {} dispatched in another format than this rank", rank));
        }
        Ok(notice as u32)
    }
}

#[inline(always)]
fn is_set(mask: Span<u32>, rank: usize) -> bool {
    mask.atomic(rank, Scope::Gpu).load(Ordering::Relaxed) != 0
}
