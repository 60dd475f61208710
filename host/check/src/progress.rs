//! How far the threads of one stream are known to have come.

use std::cmp::Reverse;

use warpwire_simt::WARP_SIZE;
use warpwire_simt::event::Group;

/// A stream, or with the number zero its host's own calls. A host's streams sort together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct StreamId {
    pub(crate) host: u32,
    pub(crate) number: u32,
}

/// When some lanes of one warp did something. A block's ticks count from one, and advance whenever any of its threads
/// tell others what they have done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) stream: StreamId,
    pub(crate) launch: u32,
    pub(crate) block: u32,
    pub(crate) warp: u32,
    pub(crate) lanes: u32,
    pub(crate) tick: u32,
}

impl Stamp {
    pub(crate) fn thread(&self) -> u32 {
        self.warp * WARP_SIZE + self.lanes.trailing_zeros()
    }

    pub(crate) fn same_launch(&self, other: &Self) -> bool {
        (self.stream, self.launch) == (other.stream, other.launch)
    }

    pub(crate) fn same_block(&self, other: &Self) -> bool {
        self.block == other.block && self.same_launch(other)
    }
}

/// Lanes `first..end`, as far as there are such.
pub(crate) fn lanes_between(first: i32, end: i32) -> u32 {
    let below = |lane: i32| ((1_u64 << lane.clamp(0, 32)) - 1) as u32;
    below(end) & !below(first)
}

/// Some consecutive threads of a block have passed `tick`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Step {
    block: u32,
    first: u16,
    end: u16,
    tick: u32,
}

impl Step {
    fn lanes_of(self, warp: u32) -> u32 {
        let lane = |thread: u16| i32::from(thread) - (warp * WARP_SIZE) as i32;
        lanes_between(lane(self.first), lane(self.end))
    }

    /// A range comes before those that it contains.
    fn order(&self) -> impl Ord + use<> {
        (self.block, self.first, Reverse(self.end), Reverse(self.tick))
    }
}

/// All launches before `launch` are over, and that one has made `steps`. Threads mostly move in groups, so there are
/// few.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Progress {
    pub(crate) launch: u32,
    steps: Vec<Step>,
}

impl Progress {
    pub(crate) fn before(launch: u32) -> Self {
        Self { launch, steps: Vec::new() }
    }

    pub(crate) fn of(launch: u32, block: u32, Group { leader, size }: Group, tick: u32) -> Self {
        Self {
            launch,
            steps: vec![Step { block, first: leader as u16, end: (leader + size) as u16, tick }],
        }
    }

    /// Returns the lanes of `stamp`, which is of this stream, that are not known to have passed it.
    pub(crate) fn missing(&self, stamp: &Stamp) -> u32 {
        if stamp.launch != self.launch {
            return if stamp.launch < self.launch { 0 } else { stamp.lanes };
        }
        let first = self.steps.partition_point(|step| step.block < stamp.block);
        let mut lanes = stamp.lanes;
        for step in &self.steps[first..] {
            if lanes == 0
                || step.block != stamp.block
                || u32::from(step.first) >= (stamp.warp + 1) * WARP_SIZE
            {
                break;
            }
            if step.tick >= stamp.tick {
                lanes &= !step.lanes_of(stamp.warp);
            }
        }
        lanes
    }

    /// Returns what either knows, for two of the same launch.
    pub(crate) fn merged(&self, other: &Self) -> Self {
        let mut steps = [&self.steps[..], &other.steps[..]].concat();
        // The stable sort merges two sorted runs in one pass.
        steps.sort_by_key(Step::order);
        let mut around = Vec::<Step>::new();
        steps.retain(|step| {
            while around.pop_if(|outer| outer.block != step.block || outer.end < step.end).is_some()
            {
            }
            let is_new = around.last().is_none_or(|outer| outer.tick < step.tick);
            if is_new {
                around.push(*step);
            }
            is_new
        });
        Self { launch: self.launch, steps }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_knows_exactly_what_either_side_did() {
        let stream = StreamId { host: 0, number: 1 };
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut halves, mut ticks) =
                ([Progress::before(1), Progress::before(1)], [[0; 96]; 2]);
            for _ in 0..random.usize(..24) {
                let (block, leader, tick) = (random.usize(..2), random.u32(..96), random.u32(1..9));
                let group = Group { leader, size: random.u32(1..=96 - leader) };
                let half = &mut halves[random.usize(..2)];
                *half = half.merged(&Progress::of(1, block as u32, group, tick));
                for known in &mut ticks[block][leader as usize..][..group.size as usize] {
                    *known = tick.max(*known);
                }
            }
            let both = halves[0].merged(&halves[1]);
            for (block, warp, tick) in
                (0..6).flat_map(|at| (1..10).map(move |tick| (at / 3, at % 3, tick)))
            {
                let lags = |lane: &u32| ticks[block as usize][(32 * warp + lane) as usize] < tick;
                let expected = (0..32).filter(lags).fold(0, |lanes, lane| lanes | 1 << lane);
                let stamp = Stamp { stream, launch: 1, block, warp, lanes: u32::MAX, tick };
                assert_eq!(both.missing(&stamp), expected, "seed {seed}, {stamp:?}");
            }
        }
    }
}
