//! Operations among the lanes of a warp. Each lane of `mask` makes the same call.

use super::emulator::lane::{self, Request};
use super::emulator::meeting::{Group, Op, meet};

/// Waits for the lanes, and orders their memory accesses.
#[track_caller]
pub fn sync_warp(mask: u32) {
    meet(Group::lanes(mask), Op::Sync, 0, 0);
}

/// The lanes that voted true.
#[track_caller]
pub fn ballot(mask: u32, vote: bool) -> u32 {
    meet(Group::lanes(mask), Op::Ballot, vote.into(), 0)
}

/// The `value` of `lane`.
#[track_caller]
pub fn shuffle(mask: u32, value: u32, lane: u32) -> u32 {
    meet(Group::lanes(mask), Op::Shuffle, value, lane)
}

/// The lanes whose `value` equals the caller's.
#[track_caller]
pub fn match_any(mask: u32, value: u32) -> u32 {
    meet(Group::lanes(mask), Op::Match, value, 0)
}

/// The lanes that happen to be running this instruction together, the caller among them: here,
/// those that reach it in the same round.
#[track_caller]
pub fn active_mask() -> u32 {
    lane::request(Request::Converge(std::panic::Location::caller()))
}
