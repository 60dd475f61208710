//! What the test kernels share with each other and with their hosts.

use core::time::Duration;

use warpwire_device::now_ns;
use warpwire_device::prelude::*;

/// The block size of kernels that take a group's `width`.
pub const THREADS: usize = 128;

/// A width for each kind of group: thread, tile, warp, warp group and block.
pub const WIDTHS: [usize; 5] = [1, 4, 32, 64, THREADS];

/// Evaluates `$body` with the caller's group of `$width` threads, and that group's index.
macro_rules! in_groups {
    ($block:ident, $width:expr, |$coop:ident, $index:ident| $body:expr) => {{
        let $index = $block.thread_rank() / $width.max(1);
        match $width {
            1 => $crate::support::with($block.thread(), |$coop| $body),
            4 => $crate::support::with($block.tile::<4>(), |$coop| $body),
            32 => $crate::support::with($block.warp(), |$coop| $body),
            64 => match $block.warp_group($index, 2 * $index..2 * $index + 2) {
                Some($coop) => $body,
                None => Err(fault!("a thread is not in its own warp group")),
            },
            _ => $crate::support::with($block, |$coop| $body),
        }
    }};
}
pub(crate) use in_groups;

#[inline(always)]
pub(crate) fn with<C>(coop: C, body: impl FnOnce(C) -> Result<()>) -> Result<()> {
    body(coop)
}

/// Test data. It is never zero and depends on every argument, so stale or misplaced data shows.
#[inline(always)]
pub fn pattern(rank: usize, round: usize, index: usize) -> u32 {
    let key = (rank as u64) << 56 ^ (round as u64) << 40 ^ index as u64;
    let key = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((key ^ key >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as u32 | 1 << 31
}

/// Holds the calling thread back, so that a peer that does not really wait for it runs ahead.
#[inline(always)]
pub(crate) fn dawdle(comm: DevComm) -> Result<()> {
    let until = now_ns() + 500_000;
    comm.wait_until("waiting for time to pass", || (now_ns() >= until).then_some(()))
}

/// For the waits that must succeed, where the devcomm's own deadline is meant to pass.
#[inline(always)]
pub(crate) fn patiently(comm: DevComm) -> DevComm {
    comm.with_timeout(Duration::from_secs(30))
}

/// Stores the [`pattern`] of this rank in `to`, which starts at element `first` of it.
#[inline(always)]
pub(crate) fn fill(coop: impl Coop, comm: DevComm, to: Span<u32>, round: usize, first: usize) {
    for i in coop.each(to.len()) {
        to.store(i, pattern(comm.world().me().rank(), round, first + i));
    }
}

/// Copies what the group sees now, with no barrier first. It goes backwards, so that threads read
/// what others wrote, starting with what was written last.
#[inline(always)]
pub(crate) fn observe(coop: impl Coop, seen: Span<u32>, from: Span<u32>) {
    for i in coop.each(from.len()) {
        let i = from.len() - 1 - i;
        seen.store(i, from.load(i));
    }
}
