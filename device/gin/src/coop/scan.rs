//! Reductions and scans among the threads of a group: by shuffles within each warp, and then among the warps' results.

use bytemuck::Pod;
use warpwire_simt::{WARP_SIZE, mem, thread};

use super::Coop;
use super::tile::shuffle;

/// The threads of a group that are in the calling thread's warp.
#[derive(Clone, Copy)]
struct Lanes {
    rank: u32,
    size: u32,
}

impl Lanes {
    #[inline(always)]
    fn of(coop: impl Coop) -> Self {
        Self {
            rank: coop.thread_rank() as u32 % WARP_SIZE,
            size: (coop.size() as u32).min(WARP_SIZE),
        }
    }

    #[inline(always)]
    #[track_caller]
    fn shuffle<T: Pod>(self, value: T, source: u32) -> T {
        let first = thread::thread_idx() % WARP_SIZE - self.rank;
        if self.size == 1 {
            value
        } else {
            shuffle(u32::MAX >> (WARP_SIZE - self.size) << first, value, first + source)
        }
    }

    /// Combines the values of the first `count` lanes. The others' results mean nothing.
    #[inline(always)]
    #[track_caller]
    fn reduce<T: Pod>(self, mut value: T, count: u32, combine: impl Fn(T, T) -> T) -> T {
        for step in 0..WARP_SIZE.ilog2() {
            if 1 << step < count {
                let partner = self.rank ^ 1 << step;
                let other = self.shuffle(value, partner);
                let (first, second) =
                    if partner < self.rank { (other, value) } else { (value, other) };
                if partner.max(self.rank) < count {
                    value = combine(first, second);
                }
            }
        }
        value
    }

    /// The inclusive scan of the first `count` lanes.
    #[inline(always)]
    #[track_caller]
    fn scan<T: Pod>(self, mut value: T, count: u32, combine: impl Fn(T, T) -> T) -> T {
        for step in 0..WARP_SIZE.ilog2() {
            if 1 << step < count {
                let earlier = self.shuffle(value, self.rank.saturating_sub(1 << step));
                if (1 << step..count).contains(&self.rank) {
                    value = combine(earlier, value);
                }
            }
        }
        value
    }
}

#[inline(always)]
fn warps(coop: impl Coop) -> u32 {
    coop.size() as u32 / WARP_SIZE
}

/// Gives lane `i` of each warp the `total` that the last lane of the group's warp `i` has.
#[inline(always)]
#[track_caller]
fn exchange<T: Pod>(coop: impl Coop, lanes: Lanes, total: T) -> T {
    const { assert!(size_of::<T>() <= 8, "reductions and scans take up to 8 bytes") };
    let first = (thread::thread_idx() - coop.thread_rank() as u32) / WARP_SIZE;
    // The last user of a warp's word has synchronised its own group since.
    if lanes.rank == WARP_SIZE - 1 {
        // SAFETY: the word is aligned and large enough.
        unsafe { mem::store(thread::warp_word(thread::thread_idx() / WARP_SIZE).cast(), total) };
    }
    coop.sync();
    // SAFETY: as above.
    let total =
        unsafe { mem::load(thread::warp_word(first + lanes.rank.min(warps(coop) - 1)).cast()) };
    coop.sync();
    total
}

#[inline(always)]
#[track_caller]
pub(super) fn reduce<T: Pod>(coop: impl Coop, value: T, combine: impl Fn(T, T) -> T) -> T {
    let lanes = Lanes::of(coop);
    let total = lanes.reduce(value, lanes.size, &combine);
    if warps(coop) <= 1 {
        return total;
    }
    lanes.shuffle(lanes.reduce(exchange(coop, lanes, total), warps(coop), combine), 0)
}

/// Returns the inclusive scan within the calling thread's warp, and the total of the group's earlier warps.
#[inline(always)]
#[track_caller]
pub(super) fn scan<T: Pod>(
    coop: impl Coop,
    value: T,
    combine: impl Fn(T, T) -> T,
) -> (T, Option<T>) {
    let lanes = Lanes::of(coop);
    let within = lanes.scan(value, lanes.size, &combine);
    if warps(coop) <= 1 {
        return (within, None);
    }
    let (totals, warp) = (exchange(coop, lanes, within), coop.thread_rank() as u32 / WARP_SIZE);
    let before = lanes.shuffle(lanes.scan(totals, warps(coop), combine), warp.saturating_sub(1));
    (within, (warp > 0).then_some(before))
}

/// The `value` of the group's thread before the calling one, if that is in the same warp.
#[inline(always)]
#[track_caller]
pub(super) fn previous<T: Pod>(coop: impl Coop, value: T) -> Option<T> {
    let lanes = Lanes::of(coop);
    let previous = lanes.shuffle(value, lanes.rank.saturating_sub(1));
    (lanes.rank > 0).then_some(previous)
}
