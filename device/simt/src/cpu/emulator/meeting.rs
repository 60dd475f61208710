//! Barriers and warp operations: who takes part, whether they agree, and what each gets back.

use std::ops::Range;
use std::panic::Location;

use super::lane::{self, Request};
use crate::{WARP_SIZE, event};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Barrier {
    Warp,
    Block,
    Named(u8),
}

/// The lanes of `mask` in each of some consecutive warps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Group {
    barrier: Barrier,
    first: u8,
    warps: u8,
    pub(super) mask: u32,
}

impl Group {
    pub(crate) fn block() -> Self {
        let warps = lane::with(|lane| lane.block.threads / WARP_SIZE) as u8;
        Self { barrier: Barrier::Block, first: 0, warps, mask: u32::MAX }
    }

    pub(crate) fn named(id: u32, first: u32, warps: u32) -> Self {
        let barrier = Barrier::Named(id as u8);
        Self { barrier, first: first as u8, warps: warps as u8, mask: u32::MAX }
    }

    pub(crate) fn lanes(mask: u32) -> Self {
        let first = lane::with(|lane| lane.index / WARP_SIZE) as u8;
        Self { barrier: Barrier::Warp, first, warps: 1, mask }
    }

    pub(super) fn warps(self) -> Range<usize> {
        self.first.into()..usize::from(self.first + self.warps)
    }

    pub(super) fn size(self) -> usize {
        self.warps().len() * self.mask.count_ones() as usize
    }

    pub(super) fn threads(self) -> impl Iterator<Item = u32> {
        let all = self.warps().start as u32 * WARP_SIZE..self.warps().end as u32 * WARP_SIZE;
        all.filter(move |thread| self.mask >> (thread % WARP_SIZE) & 1 == 1)
    }

    /// Whether two different groups are using one named barrier.
    pub(super) fn clashes_with(self, other: Self) -> bool {
        self != other && self.barrier == other.barrier && matches!(self.barrier, Barrier::Named(_))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Op {
    Sync,
    All,
    Count,
    Ballot,
    Shuffle,
    Match,
    Multiply,
}

/// One lane's call.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(super) group: Group,
    op: Op,
    value: u32,
    source: u32,
    pub(super) at: &'static Location<'static>,
}

impl Arrival {
    pub(super) fn describe(&self) -> String {
        let what = match (self.group.barrier, self.op) {
            (Barrier::Block, _) => "block barrier".into(),
            (Barrier::Named(id), _) => format!("named barrier {id}"),
            (Barrier::Warp, Op::Shuffle) => "shuffle".into(),
            (Barrier::Warp, Op::Multiply) => "matrix multiply".into(),
            (Barrier::Warp, Op::Sync) => "warp barrier".into(),
            (Barrier::Warp, _) => "warp vote".into(),
        };
        format!("the {what} at {}:{}", self.at.file(), self.at.line())
    }

    /// The threads whose accesses it orders, as a shuffle or a warp's vote does not. Only routes, which the checker does
    /// not look into, have groups with gaps.
    pub(super) fn ordered_threads(&self) -> Option<event::Group> {
        let leader = u32::from(self.group.first) * WARP_SIZE + self.group.mask.trailing_zeros();
        matches!(self.op, Op::Sync | Op::All | Op::Count)
            .then(|| event::Group { leader, size: self.group.size() as u32 })
    }

    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        self.op == other.op && (std::ptr::eq(self.at, other.at) || self.at == other.at)
    }
}

/// Waits for the rest of `group`, and returns this lane's result.
#[track_caller]
#[inline]
pub(crate) fn meet(group: Group, op: Op, value: u32, source: u32) -> u32 {
    lane::request(Request::Meet(Arrival { group, op, value, source, at: Location::caller() }))
}

/// The lanes of one group that have arrived so far, by thread index. There is at least one.
pub(super) struct Meeting {
    pub(super) group: Group,
    pub(super) present: Vec<(u32, Arrival)>,
}

impl Meeting {
    /// Calls `answer` with each thread that is present and its result.
    pub(super) fn conclude(&self, mut answer: impl FnMut(u32, u32)) {
        let mut values = [u32::MAX; WARP_SIZE as usize];
        let (mut votes, mut count) = (0, 0);
        for (thread, arrival) in &self.present {
            values[(thread % WARP_SIZE) as usize] = arrival.value;
            votes |= u32::from(arrival.value != 0) << (thread % WARP_SIZE);
            count += u32::from(arrival.value != 0);
        }
        for (thread, arrival) in &self.present {
            let result = match arrival.op {
                Op::Sync | Op::Multiply => 0,
                Op::All => (count as usize == self.present.len()).into(),
                Op::Count => count,
                Op::Ballot => votes,
                Op::Shuffle => values[(arrival.source % WARP_SIZE) as usize],
                Op::Match => (self.present.iter())
                    .filter(|(_, other)| other.value == arrival.value)
                    .fold(0, |lanes, (other, _)| lanes | 1 << (other % WARP_SIZE)),
            };
            answer(*thread, result);
        }
    }
}
