//! What a block does between two barriers, among direct peers.
//!
//! The steps read the call from shared memory. From the parameters, the compiler would work out all
//! their addresses ahead of the kernel's loop, and run out of registers.

use core::ops::Range;

use warpwire_device::prelude::*;
use warpwire_device::{LowLatencySlot, ON_GPU};

use super::plan::count_sent;
use super::vectors::{self, clip};
use super::{Label, Plan, VECTOR_BYTES};

/// Warps copy multiples of this, so that their shares stay aligned.
const GRAIN: usize = 512;

/// One block's view of a call.
pub(super) struct Job {
    pub(super) plan: Plan,
    pub(super) output: Span<u8>,
    pub(super) input: Span<u8>,
    pub(super) output_window: View<u8>,
    pub(super) input_window: View<u8>,
    pub(super) slots: View<LowLatencySlot>,
    /// The block's two banks. Each has a slot for each sender of each hop.
    pub(super) banks: View<u8>,
    /// Empty, unless the parts are uneven.
    pub(super) splits: Span<u64>,
    pub(super) states: Span<u64>,
}

/// A job, and what of its devcomm the compiler should know.
#[derive(Clone, Copy)]
pub(super) struct Steps<'a> {
    pub(super) job: &'a Job,
    pub(super) block: Block,
    pub(super) world: Team,
    /// Some peers' memory cannot be addressed.
    pub(super) far: bool,
}

/// A piece, and the bank that it is written to or read from.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub(super) piece: u32,
    pub(super) bank: u32,
}

impl Job {
    /// Moves it to the block's shared memory.
    #[inline(always)]
    pub(super) fn share<'a>(self, block: Block) -> &'a Self {
        let room = block.shared_memory().take::<Vec16>(size_of::<Self>().div_ceil(VECTOR_BYTES));
        let shared = room.as_ptr().cast::<Self>();
        if block.is_leader() {
            // SAFETY: the room is aligned and large enough.
            unsafe { shared.write(self) };
        }
        block.sync();
        // SAFETY: the kernel has no other use for shared memory, so this stays as the leader wrote it.
        unsafe { &*shared }
    }
}

impl Steps<'_> {
    /// If `collects`, moves what the last hop has delivered from staging to the output. Otherwise makes
    /// the first hop. The peers are dealt out to the warps.
    #[inline(always)]
    pub(super) fn copy(&self, collects: bool, turn: Turn) {
        let (plan, world, warp) = (&self.job.plan, self.world, self.block.warp());
        let (me, (givers, takers)) = (world.me(), plan.last_hop());
        let (movers, others) =
            if collects { (takers, givers) } else { (plan.senders, plan.owners) };
        if !movers.contains(me, world) {
            return;
        }
        // What this rank has for itself goes straight to the output, or into the reduction.
        let skipped = u32::from(collects || plan.reduces);
        let peers = world.size() as u32 - skipped;
        let shares = (warp.count() as u32 / peers.max(1)).max(1);
        let share_bytes = (plan.piece_bytes as u32).div_ceil(shares) as usize;
        let share_bytes = share_bytes.next_multiple_of(GRAIN);
        for task in warp.deal((peers * shares) as usize) {
            let peer = world.neighbour((skipped + task as u32 / shares).cast_signed());
            let in_output = self.output_piece(if collects { peer } else { me }, turn);
            let (to, from) = if collects {
                let slot = self.slot(turn, plan.has_two_hops(), peer);
                (Some(clip(self.job.output, in_output)), clip(self.job.banks.local(), slot))
            } else {
                let to = match self.landing(false, turn, in_output.clone()) {
                    _ if peer == me => Some(clip(self.job.output, in_output)),
                    landing => landing.on(peer),
                };
                (to, clip(self.job.input, self.input_piece(peer, turn)))
            };
            let Some(to) = to.filter(|_| others.contains(peer, world)) else { continue };
            let start = (task as u32 % shares) as usize * share_bytes;
            let end = (start + share_bytes).min(to.len().min(from.len()));
            if start < end && to.as_ptr() != from.as_ptr() {
                to.slice(start..end).copy_from(warp, from.slice(start..end));
                if !collects && peer != me && warp.is_leader() {
                    count_sent(self.job.states, self.block, end - start);
                }
            }
        }
    }

    /// Reduces a piece of this rank's part from the other bank, and makes the second hop if there is
    /// one. For far peers it leaves the result in this rank's own slot. `rare` has the factors, in the kernel
    /// for rare arithmetic.
    #[inline(always)]
    pub(super) fn reduce(&self, turn: Turn, rare: Option<Span<u64>>) {
        let (plan, world, me) = (&self.job.plan, self.world, self.world.me());
        let own = clip(self.job.input, self.input_piece(me, turn));
        let bank = self.slot(Turn { bank: turn.bank ^ 1, ..turn }, false, me).start
            - me.rank() * plan.piece_bytes;
        let rows = clip(self.job.banks.local(), bank..self.job.banks.len()).cast::<Vec16>();
        let Some(rows) = rows.filter(|_| plan.owners.contains(me, world)) else { return };
        let in_output = self.output_piece(me, turn);
        let keeps = plan.last_hop().1.contains(me, world);
        let kept = clip(self.job.output, if keeps { in_output.clone() } else { 0..0 });
        let landing = self.landing(true, turn, in_output);
        let targets = if plan.has_two_hops() { world.size() } else { 1 };

        // Narrow numbers save registers, and a piece is under 4 GiB.
        let (mut next, count) =
            (self.block.thread_rank() as u32, own.len().div_ceil(VECTOR_BYTES) as u32);
        // The emulator leaves only the first two rounds to the GPU's loop.
        let count = if !ON_GPU && rare.is_none() {
            let first = count.min(2 * self.block.size() as u32);
            let for_far = clip(self.job.banks.local(), self.slot(turn, true, me));
            let for_far = (self.far && plan.has_two_hops()).then_some(for_far);
            let near = world.peers().take(targets).filter_map(|peer| match landing.on(peer) {
                _ if peer == me => Some(kept),
                to => to.filter(|_| plan.receivers.contains(peer, world)),
            });
            let (own, targets) = ((me.rank() as u32, own), near.chain(for_far));
            super::runs::reduce(self.block, plan, (rows, first as usize), own, targets);
            first
        } else {
            count
        };
        while next < count {
            let vector = next as usize;
            next += self.block.size() as u32;
            let own_vector = (me.rank() as u32, vectors::load(own, vector));
            let at = (vector as u32, (plan.piece_bytes / VECTOR_BYTES) as u32);
            let result = match rare {
                Some(factors) => vectors::reduce_rare(plan, rows, at, own_vector, factors),
                None => vectors::reduce(plan, rows, at, Some(own_vector)),
            };
            if self.far && plan.has_two_hops() {
                vectors::store(
                    clip(self.job.banks.local(), self.slot(turn, true, me)),
                    vector,
                    result,
                );
            }
            let mut sent = 0;
            for peer in world.peers().take(targets) {
                let to = match landing.on(peer) {
                    _ if peer == me => kept,
                    Some(to) if plan.receivers.contains(peer, world) => to,
                    _ => continue,
                };
                sent += u32::from(peer != me);
                vectors::store(to, vector, result);
            }
            if vector == 0 {
                count_sent(self.job.states, self.block, sent as usize * own.len());
            }
        }
    }

    /// Where this rank's piece lands on a peer in one of the hops, given its place in the output.
    #[inline(always)]
    pub(super) fn landing(&self, second: bool, turn: Turn, in_output: Range<usize>) -> View<u8> {
        let (view, range) = match self.job.plan.zero_copy && second == self.job.plan.has_two_hops()
        {
            true => (self.job.output_window, in_output),
            false => (self.job.banks, self.slot(turn, second, self.world.me())),
        };
        clip_view(view, range)
    }

    /// Where in the banks what `sender` sends in one of the hops lands.
    #[inline(always)]
    pub(super) fn slot(&self, turn: Turn, second: bool, sender: Peer) -> Range<usize> {
        let row = usize::from(second) * self.world.size() + sender.rank();
        let start =
            turn.bank as usize * (self.job.banks.len() / 2) + row * self.job.plan.piece_bytes;
        start..start + self.job.plan.piece_bytes
    }

    #[inline(always)]
    pub(super) fn input_piece(&self, owner: Peer, turn: Turn) -> Range<usize> {
        let part = self.split(0, owner, self.job.plan.input_part(owner, self.world));
        self.job.plan.piece(self.block, turn.piece, part)
    }

    #[inline(always)]
    pub(super) fn output_piece(&self, giver: Peer, turn: Turn) -> Range<usize> {
        let part = self.split(1, giver, self.job.plan.output_part(giver, self.world));
        self.job.plan.piece(self.block, turn.piece, part)
    }

    #[inline(always)]
    pub(super) fn label(&self, peer: Peer) -> Label {
        let Plan { label, element_shift, .. } = self.job.plan;
        let count = |row| {
            let part = self.split(row, peer, 0..(label.sends << (element_shift % 64)) as usize);
            part.end.wrapping_sub(part.start) as u64 >> (element_shift % 64)
        };
        Label { sends: count(0), expects: count(1), ..label }
    }

    /// The part of `peer` in a row of the splits, or `even` if there are none.
    #[inline(always)]
    fn split(&self, row: usize, peer: Peer, even: Range<usize>) -> Range<usize> {
        let at = row * (self.world.size() + 1) + peer.rank();
        match clip(self.job.splits, at..at + 2) {
            ends if ends.len() == 2 => ends.load(0) as usize..ends.load(1) as usize,
            _ => even,
        }
    }
}

/// Like [`clip`].
#[inline(always)]
pub(super) fn clip_view(view: View<u8>, range: Range<usize>) -> View<u8> {
    let end = range.end.min(view.len());
    view.slice(range.start.min(end)..end)
}
