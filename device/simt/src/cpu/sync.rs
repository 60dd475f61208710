//! Block barriers and named barriers.

use super::emulator::meeting::{Group, Op, meet};

/// Waits for every thread of the block.
#[track_caller]
pub fn sync_threads() {
    meet(Group::block(), Op::Sync, 0, 0);
}

/// Waits for every thread of the block, and says whether all voted true.
#[track_caller]
pub fn sync_threads_and(vote: bool) -> bool {
    meet(Group::block(), Op::All, vote.into(), 0) != 0
}

/// Waits for every thread of the block, and counts those that voted true.
#[track_caller]
pub fn sync_threads_count(vote: bool) -> u32 {
    meet(Group::block(), Op::Count, vote.into(), 0)
}

/// Waits at barrier `id` for `warps` warps from `first` on, and says whether all voted true. The
/// emulator sees a missing warp at once, so it has no use for `give_up`.
#[track_caller]
pub fn sync_named(
    id: u32,
    first: u32,
    warps: u32,
    vote: bool,
    _: impl FnMut() -> bool,
) -> Option<bool> {
    Some(meet(Group::named(id, first, warps), Op::All, vote.into(), 0) != 0)
}
