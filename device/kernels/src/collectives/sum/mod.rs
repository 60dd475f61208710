//! A warp's task in a staged collective: reduce some terms, or take one, and write the result to several ranks.
//!
//! The task lies in shared memory, so that it takes no registers from its loops.

mod floats;
mod runs;

use core::ops::{Deref, Range};

use warpwire_device::ON_GPU;
use warpwire_device::prelude::*;

use super::fold::{Fold, Term};
use super::hosts::{ENDS_HOST, entry};
use super::job::Job;
use super::plan::count_sent;
use super::vectors::{clip, clip_view};
use super::{Ranks, VECTOR_BYTES};

/// Warps take multiples of this, so that their shares stay aligned and are whole tiles.
pub(super) const GRAIN: usize = 1024;

const LANES: u32 = 32;

/// Where the terms are.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// Term `i` has the tag `tags[i]`. If there are none, it is of rank `first + i`, and all are of one host.
    pub(super) tags: Span<u32>,
    pub(super) first: u32,
    /// The terms lie `stride` bytes apart: by their ranks if `by_rank`, and else one after another.
    pub(super) rows: Span<u8>,
    pub(super) stride: u32,
    pub(super) by_rank: bool,
    /// Unless it is empty, the terms lie here on their ranks instead.
    pub(super) pulled: View<u8>,
    /// The term of `own_rank` lies here in any case.
    pub(super) own: Span<u8>,
    pub(super) own_rank: u32,
}

/// Where the result goes. Each of the three can be empty.
#[derive(Clone, Copy)]
pub(super) struct Targets {
    /// In this rank's output.
    pub(super) kept: Span<u8>,
    /// In staging.
    pub(super) staged: Span<u8>,
    /// On each of `receivers` that is another member of the direct team.
    pub(super) landing: View<u8>,
    pub(super) receivers: Ranks,
}

pub(super) struct Sum {
    pub(super) fold: Fold,
    pub(super) terms: Terms,
    pub(super) targets: Targets,
    /// The bytes of elements that fall to this warp. They start at a multiple of [`GRAIN`].
    pub(super) share: Range<usize>,
    /// There is one term, whose bytes are the result.
    pub(super) copies: bool,
}

/// A sum that a warp is carrying out.
#[derive(Clone, Copy)]
struct Task<'a> {
    sum: &'a Sum,
    job: &'a Job,
    block: Block,
}

impl Deref for Task<'_> {
    type Target = Sum;

    #[inline(always)]
    fn deref(&self) -> &Sum {
        self.sum
    }
}

/// The bytes that fall to share `index` of `shares`, of a piece of `bytes`.
#[inline(always)]
pub(super) fn share_of(bytes: usize, index: u32, shares: u32) -> Range<usize> {
    let each = ((bytes as u32).div_ceil(shares.max(1)) as usize).next_multiple_of(GRAIN);
    (index as usize * each).min(bytes)..((index as usize + 1) * each).min(bytes)
}

impl Sum {
    /// Has the warp carry out the task that its leader makes, in its room behind the block's [`Job`].
    #[inline(always)]
    pub(super) fn run(block: Block, job: &Job, make: impl FnOnce() -> Self) {
        let (warp, (room, list)) = (block.warp(), job.task(block));
        // SAFETY: the room has that byte, which stands for the task with the race checker.
        let first = unsafe { Span::from_raw_parts(room.cast::<u8>(), 1) };
        warp.sync();
        if warp.is_leader() {
            // SAFETY: the room is this warp's, whose lanes have finished with its last task.
            unsafe { room.write(make()) };
            first.note_stores();
        }
        warp.sync();
        first.note_loads();
        // SAFETY: it stays as the leader wrote it until the next call.
        let sent = Task { sum: unsafe { &*room }, job, block }.carry_out(list);
        first.note_loads();
        if warp.is_leader() {
            count_sent(job.states, block, sent);
        }
    }
}

impl Task<'_> {
    /// Returns, on the warp's leader, how many bytes it moved between this rank and others.
    #[inline(always)]
    fn carry_out(self, list: Span<u64>) -> usize {
        let Range { start, end } = self.share;
        if start >= end {
            return 0;
        }
        if self.copies {
            let from = clip(self.term(0).bytes, start..end);
            let on_peers = self.each_target(
                #[inline(always)]
                |to| {
                    let to = clip(to, self.share.start..self.share.start + from.len());
                    if to.as_ptr() != from.as_ptr() {
                        self.job.copy(self.block, to, clip(from, 0..to.len()));
                    }
                },
            );
            return on_peers * self.share.len();
        }
        // The emulator leaves only the first tiles to the GPU's loops.
        let middle = || if ON_GPU { self.share.end } else { self.share.end.min(start + 2 * GRAIN) };
        let whole = (start / VECTOR_BYTES) as u32..(middle() / VECTOR_BYTES) as u32;
        let (done, listed) =
            floats::reduce(self, list, whole).unwrap_or(((start / VECTOR_BYTES) as u32, 0));
        let (units, lane) = (
            |bytes| Fold::units_in(self.fold.arithmetic, bytes),
            self.block.warp().thread_rank() as u32,
        );
        let on_peers = listed
            .max(self.reduce_any(units(done as usize * VECTOR_BYTES) + lane, units(middle())));
        if !ON_GPU {
            runs::reduce(self, units(middle())..units(end));
        }
        let pulled = if self.terms.pulled.is_empty() { 0 } else { self.fold.terms as usize - 1 };
        (pulled + on_peers) * self.share.len()
    }

    /// Reduces a lane's units, from `unit` on. If it has any, it returns how many targets are on a peer.
    #[inline(always)]
    fn reduce_any(&self, mut unit: u32, end: u32) -> usize {
        let mut on_peers = 0;
        while unit < end {
            let result = self.fold.encode(self.fold.unit(
                unit,
                #[inline(always)]
                |index| self.term(index),
            ));
            on_peers = self.each_target(
                #[inline(always)]
                |to| self.fold.store(to, unit, result),
            );
            unit += LANES;
        }
        on_peers
    }

    #[inline(always)]
    fn tag(&self, index: u32) -> u32 {
        let Terms { tags, first, .. } = self.terms;
        if tags.is_empty() { first + index } else { entry(tags, index) }
    }

    #[inline(always)]
    fn term(&self, index: u32) -> Term {
        let (terms, tag) = (&self.terms, self.tag(index));
        let rank = tag & !ENDS_HOST;
        let start = if terms.by_rank { rank } else { index } as usize * terms.stride as usize;
        let mut bytes = clip(terms.rows, start..start + terms.stride as usize);
        if rank == terms.own_rank {
            bytes = terms.own;
        } else if !terms.pulled.is_empty() {
            bytes = on(self.job.world, terms.pulled, rank).unwrap_or(bytes);
        }
        Term { bytes, tag }
    }

    /// How many places there are for targets: the output, staging, and each other member of the direct team.
    #[inline(always)]
    fn places(&self) -> u32 {
        if self.targets.landing.is_empty() { 2 } else { 1 + self.job.direct.size() as u32 }
    }

    /// The target in a place, which is empty if there is none.
    #[inline(always)]
    fn target(&self, place: u32) -> Span<u8> {
        let Targets { kept, staged, landing, receivers } = &self.targets;
        match place {
            0 => *kept,
            1 => *staged,
            _ if place >= self.places() => clip(*kept, 0..0),
            _ => {
                // Each rank starts with the next, so that not all write to one at once.
                let index = self.job.direct.index_of(self.job.direct.me()).unwrap_or(0)
                    + place as usize
                    - 1;
                let index = index.min(index.wrapping_sub(self.job.direct.size()));
                let peer = if index < self.job.direct.size() {
                    self.job.direct.peer(index).ok()
                } else {
                    None
                };
                let peer = peer.filter(|peer| receivers.contains(*peer, self.job.world));
                peer.and_then(|peer| landing.on(peer)).unwrap_or(clip(*kept, 0..0))
            }
        }
    }

    /// Calls `write` with each target, and returns how many of them are on a peer.
    #[inline(always)]
    fn each_target(&self, mut write: impl FnMut(Span<u8>)) -> usize {
        let (mut place, mut on_peers) = (0, 0);
        while place < self.places() {
            let to = self.target(place);
            if !to.is_empty() {
                on_peers += usize::from(place > 1);
                write(to);
            }
            place += 1;
        }
        on_peers
    }
}

impl Terms {
    /// Just `own`. The view is any.
    #[inline(always)]
    pub(super) fn one(own: Span<u8>, tags: Span<u32>, view: View<u8>) -> Self {
        let (tags, pulled) = (clip(tags, 0..0), clip_view(view, 0..0));
        Self { tags, first: 0, rows: own, stride: 0, by_rank: false, pulled, own, own_rank: 0 }
    }
}

/// `view` on `rank`, if that is a direct peer.
#[inline(always)]
pub(super) fn on(world: Team, view: View<u8>, rank: u32) -> Option<Span<u8>> {
    if (rank as usize) < world.size() { view.on(world.peer(rank as usize).ok()?) } else { None }
}
