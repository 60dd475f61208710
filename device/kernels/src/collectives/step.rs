//! What a block of a flat call does between two barriers, among direct peers.

use core::ops::Range;

use warpwire_device::prelude::*;

use super::job::Job;
use super::plan::count_sent;
use super::sum::{self, Sum, Targets, Terms};
use super::vectors::{self, clip, clip_view};
use super::{Label, Plan, VECTOR_BYTES};

/// Warps copy multiples of this, so that their shares stay aligned.
const GRAIN: usize = 512;

/// A job, and what of its devcomm the compiler should know.
#[derive(Clone, Copy)]
pub(super) struct Steps<'a> {
    pub(super) job: &'a Job,
    pub(super) block: Block,
    pub(super) world: Team,
}

/// A piece, and the bank that it is written to or read from.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub(super) piece: u32,
    pub(super) bank: u32,
}

impl Steps<'_> {
    /// If `collects`, moves what the last hop has delivered from staging to the output. Otherwise makes
    /// the first hop. The peers are dealt out to the warps.
    #[inline(always)]
    pub(super) fn copy<const SMALL: bool>(&self, collects: bool, turn: Turn) {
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
        let pulls = !SMALL && collects && plan.pulls_results();
        for task in warp.deal((peers * shares) as usize) {
            let peer = world.neighbour((skipped + task as u32 / shares).cast_signed());
            let in_output = self.output_piece(if collects { peer } else { me }, turn);
            let (to, from) = if collects {
                let banks = if pulls { self.job.banks.on(peer) } else { None };
                let (banks, slot) = (
                    banks.unwrap_or(self.job.banks.local()),
                    self.slot(turn, plan.has_two_hops(), peer),
                );
                (Some(clip(self.job.output, in_output)), clip(banks, slot))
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
                match (to.slice(start..end), from.slice(start..end)) {
                    (to, from) if SMALL => to.copy_from(warp, from),
                    (to, from) => self.job.copy(self.block, to, from),
                }
                if (pulls || !collects) && peer != me && warp.is_leader() {
                    count_sent(self.job.states, self.block, end - start);
                }
            }
        }
    }

    /// Reduces a piece of this rank's part, from the other bank or if it `pulls` from the peers' inputs, and makes the
    /// second hop if there is one. For far peers, and for those that pull it, it leaves the result in this rank's own slot.
    #[inline(always)]
    pub(super) fn reduce(&self, turn: Turn, pulls: bool) {
        let (job, plan, world, me) = (self.job, &self.job.plan, self.world, self.world.me());
        if !plan.owners.contains(me, world) {
            return;
        }
        Sum::run(
            self.block,
            job,
            #[inline(always)]
            || {
                let (in_input, in_output) =
                    (self.input_piece(me, turn), self.output_piece(me, turn));
                let (own, warp) = (clip(job.input, in_input.clone()), self.block.warp());
                let far = job.direct.size() < world.size();
                let mut fold = plan.fold(own.len(), job.splits);
                fold.terms = plan.senders.count;
                let rows = (turn.bank ^ 1) as usize * plan.bank.bytes;
                let terms = Terms {
                    tags: clip(
                        job.hosts.order,
                        0..if far && fold.terms > 1 { world.size() } else { 0 },
                    ),
                    first: plan.senders.first,
                    rows: clip(job.banks.local(), rows..job.banks.len()),
                    stride: plan.piece_bytes as u32,
                    by_rank: true,
                    pulled: clip_view(job.input_window, if pulls { in_input } else { 0..0 }),
                    own,
                    own_rank: me.rank() as u32,
                };
                let only_if = |wanted: bool, range: Range<usize>| if wanted { range } else { 0..0 };
                let (keeps, hops_on) = (plan.last_hop().1.contains(me, world), plan.has_two_hops());
                let targets = Targets {
                    kept: clip(job.output, only_if(keeps, in_output.clone())),
                    staged: clip(
                        job.banks.local(),
                        only_if(
                            (far && hops_on) || plan.pulls_results(),
                            self.slot(turn, true, me),
                        ),
                    ),
                    landing: clip_view(
                        self.landing(true, turn, in_output),
                        only_if(hops_on && !plan.pulls_results(), 0..usize::MAX),
                    ),
                    receivers: plan.receivers,
                };
                let share = sum::share_of(own.len(), warp.index() as u32, warp.count() as u32);
                // A broadcast's root is its only sender.
                let copies = fold.terms < world.size() as u32;
                Sum { fold, terms, targets, share, copies }
            },
        );
    }

    /// Does the same for a small piece among direct peers, a vector to a thread, with nothing to set up.
    #[inline(always)]
    pub(super) fn reduce_small(&self, turn: Turn) {
        let (plan, world, me) = (&self.job.plan, self.world, self.world.me());
        let own = clip(self.job.input, self.input_piece(me, turn));
        let bank = (turn.bank ^ 1) as usize * plan.bank.bytes;
        let rows = clip(self.job.banks.local(), bank..self.job.banks.len()).cast::<Vec16>();
        let Some(rows) = rows.filter(|_| plan.owners.contains(me, world)) else { return };
        let in_output = self.output_piece(me, turn);
        let keeps = plan.last_hop().1.contains(me, world);
        let kept = clip(self.job.output, if keeps { in_output.clone() } else { 0..0 });
        let landing = self.landing(true, turn, in_output);
        let targets = if plan.has_two_hops() { world.size() } else { 1 };

        // Narrow numbers save registers.
        let (mut next, count) =
            (self.block.thread_rank() as u32, own.len().div_ceil(VECTOR_BYTES) as u32);
        while next < count {
            let vector = next as usize;
            next += self.block.size() as u32;
            let at = (vector as u32, (plan.piece_bytes / VECTOR_BYTES) as u32);
            let result = vectors::reduce(
                plan,
                rows,
                at,
                Some((me.rank() as u32, vectors::load(own, vector))),
            );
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

    /// Where in the banks what `sender` sends in one of the hops lands. A result that is pulled takes its owner's slot
    /// of the first hop, which has no other use.
    #[inline(always)]
    pub(super) fn slot(&self, turn: Turn, second: bool, sender: Peer) -> Range<usize> {
        let row = usize::from(second && !self.job.plan.pulls_results()) * self.world.size()
            + sender.rank();
        let start = turn.bank as usize * self.job.plan.bank.bytes + row * self.job.plan.piece_bytes;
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

    /// The part of `peer` in a row of the splits, or `even` if the parts are.
    #[inline(always)]
    fn split(&self, row: usize, peer: Peer, even: Range<usize>) -> Range<usize> {
        let at = row * (self.world.size() + 1) + peer.rank();
        match clip(self.job.splits, at..at + 2) {
            ends if self.job.plan.uneven && ends.len() == 2 => {
                ends.load(0) as usize..ends.load(1) as usize
            }
            _ => even,
        }
    }
}
