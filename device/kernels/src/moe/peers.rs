//! Telling the peers that a call is sent, and awaiting theirs.
//!
//! A *near* peer is mapped, and every block adds to its signal, so no block waits for another. A
//! *far* one gets a single signal, from a warp that has waited for all of this rank's blocks.

use core::time::Duration;

use warpwire_device::prelude::*;
use warpwire_device::{Signal, allow_races};

use super::BANKS;
use super::round::{Kind, MASKED, Round, aligned, is_set};
use super::stripes::Worker;

/// For this rank's own blocks, which a short deadline that is meant for peers must not cut off.
const OWN_DEADLINE: Duration = Duration::from_secs(60);

/// In a notice: the bits of the sender's tokens. Above them, a combine has its batch's dispatch.
const TOKEN_BITS: u32 = 25;
/// In a notice: the call is a combine.
const COMBINE: u64 = 1 << 62;
/// In a notice: it differs from that of the bank's last call, and at first from zeroed memory.
const LAP: u64 = 1 << 63;

impl Round {
    /// What a rank tells its peers of this call.
    #[inline(always)]
    fn notice(self, tokens: usize) -> u64 {
        let lap = self.number.div_ceil(BANKS as u64) % 2 * LAP;
        let batch = (self.dispatch << TOKEN_BITS) % COMBINE;
        lap | tokens as u64 | if self.kind == Kind::Dispatch { 0 } else { COMBINE | batch }
    }

    /// The signal that `sender` adds to. Far peers share one for each bank, so that a block has a
    /// single wait for them all, unless it must tell them apart to mask one.
    #[inline(always)]
    fn signal(self, sender: usize, far: bool) -> Result<Signal> {
        let shared = self.layout.ranks + self.number as usize % BANKS;
        self.comm.signal(if far && !self.masking() { shared } else { sender })
    }

    /// Tells the peers that this block has sent its part of a call with `tokens`, of which the calling
    /// warp sent `bytes`. `finish` sends a far peer what needs all blocks to be done, and returns its bytes.
    #[inline(always)]
    pub(super) fn announce(
        self,
        tokens: usize,
        mut bytes: usize,
        finish: impl Fn(Peer) -> Result<usize>,
    ) -> Result<()> {
        let Self { block, gin, exchange, layout, .. } = self;
        let (world, near, me) = (self.comm.world(), self.comm.direct(), self.me());
        let notice = self.notice(tokens);
        let mailbox = exchange.notices.at(self.slot(me));
        block.sync();
        // The last threads wait out the fence, since the first have the most other work.
        let mut index = block.size() - 1 - block.thread_rank();
        while index < near.size() {
            let peer = near.peer(index)?;
            let own = peer.rank() == me;
            // A thread that is already waiting can mask the peer meanwhile, which then needs no signal.
            if (own && self.far_peers() > 0)
                || (!own
                    && !allow_races(
                        true,
                        #[inline(always)]
                        || self.is_masked(peer.rank()),
                    ))
            {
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
            if !self.is_far(peer) || self.next_hop(peer.rank()) != peer.rank() {
                continue;
            }
            self.await_own_blocks(self.signal(me, false)?, self.number)?;
            // Another block may have seen a newer mask than ours, and sent nothing.
            if warp.any(self.masking() && is_set(exchange.mask, peer.rank())) {
                continue;
            }
            bytes += finish(peer)?;
            gin.put_value(warp, peer, mailbox, notice, self.signal(me, true)?.add(1))?;
        }
        self.count_sent(bytes);
        Ok(())
    }

    /// Adds the `bytes` that the calling warp has sent to its total.
    #[inline(always)]
    pub(super) fn count_sent(self, bytes: usize) {
        if self.block.warp().is_leader() && bytes > 0 {
            let total = self.exchange.traffic.atomic(Worker::of_grid(self.block).index, Scope::Gpu);
            total.add(bytes as u64, Ordering::Relaxed);
        }
    }

    /// Makes the calling warp wait until each block of this rank has added to `signal` in `calls` calls.
    #[inline(always)]
    pub(super) fn await_own_blocks(self, signal: Signal, calls: u64) -> Result<()> {
        let (patient, me) = (self.comm.with_timeout(OWN_DEADLINE).gin(0)?, self.comm.world().me());
        if !patient.try_wait_for(
            self.block.warp(),
            me,
            signal,
            calls * self.block.count() as u64,
        )? {
            return Err(fault!("this rank's blocks did not all send their parts in time"));
        }
        Ok(())
    }

    /// Waits for all that the peers have sent straight to this rank. This rank's part was `tokens`.
    #[inline(always)]
    #[track_caller]
    pub(super) fn await_peers(self, tokens: usize) -> Result<()> {
        let Self { block, gin, layout, number, .. } = self;
        let world = self.comm.world();
        // A group delivers what arrives from the network while it waits, so all threads join in.
        if self.far_peers() > 0 && !self.masking() {
            let clients = self.exchange.relay.clients.len();
            let senders = if self.is_hierarchical { clients } else { self.far_peers() };
            let all = number.div_ceil(BANKS as u64) * senders as u64;
            gin.wait_among(block, self.signal(0, true)?, all, |peer| self.lacks(peer))?;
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
                // An agent sums rows that its other blocks have put.
                if self.is_hierarchical && self.kind == Kind::Combine {
                    gin.wait_for(block.thread(), peer, self.signal(rank, false)?, all_blocks)?;
                }
                continue;
            }
            if !self.is_far(peer) && !self.masking() {
                gin.wait_for(block.thread(), peer, self.signal(rank, false)?, all_blocks)?;
            } else if !self.is_far(peer) && !self.is_masked(rank) {
                self.await_or_mask(block.thread(), peer, all_blocks)?;
            }
            if !self.is_masked(rank) && self.hears(rank) {
                self.sent.store(rank, self.admit(rank)?);
            }
        }
        // This frees the block's sources, and ends all its threads if one has faulted.
        gin.flush(block)
    }

    /// Whether `peer` has yet to send its part of this call.
    #[inline(always)]
    fn lacks(self, peer: Peer) -> bool {
        let rank = peer.rank();
        if self.is_far(peer) {
            let notice = self.exchange.notices.local().atomic(self.slot(rank), Scope::System);
            return self.hears(rank)
                && (notice.load(Ordering::Relaxed) ^ self.notice(0)) & LAP != 0;
        }
        let all_blocks = self.number * self.block.count() as u64;
        rank != self.me()
            && self.signal(rank, false).is_ok_and(|signal| self.gin.peek(signal) < all_blocks)
    }

    #[inline(always)]
    #[track_caller]
    fn await_or_mask(self, coop: impl Coop, peer: Peer, least: u64) -> Result<()> {
        let rank = peer.rank();
        if !self.gin.try_wait_for(coop, peer, self.signal(rank, false)?, least)? && coop.is_leader()
        {
            self.sent.store(rank, MASKED);
            self.exchange.mask.atomic(rank, Scope::Gpu).store(1, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Checks that `rank` made the same call as this one, and gives its tokens.
    #[inline(always)]
    pub(super) fn admit(self, rank: usize) -> Result<u32> {
        let notice = self.exchange.notices.local().load(self.slot(rank));
        let mut head = self.layout.head();
        if self.kind == Kind::Dispatch {
            head = aligned(self.manifest(rank)?.local().cast::<[Vec16; 2]>())?.load(0);
        }
        let tokens = notice as u32 % (1 << TOKEN_BITS);
        if notice != self.notice(tokens as usize) {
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
        Ok(tokens)
    }
}
