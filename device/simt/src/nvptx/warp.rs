//! Operations among the lanes of a warp. Each lane of `mask` makes the same call.

unsafe extern "unadjusted" {
    #[link_name = "llvm.nvvm.bar.warp.sync"]
    safe fn bar_warp(mask: u32);
    #[link_name = "llvm.nvvm.vote.ballot.sync"]
    safe fn vote_ballot(mask: u32, vote: bool) -> u32;
    #[link_name = "llvm.nvvm.shfl.sync.idx.i32"]
    safe fn shfl_idx(mask: u32, value: u32, lane: u32, clamp: u32) -> u32;
    #[link_name = "llvm.nvvm.activemask"]
    safe fn activemask() -> u32;
    #[link_name = "llvm.nvvm.match.any.sync.i32"]
    safe fn match_any_sync(mask: u32, value: u32) -> u32;
}

/// Waits for the lanes, and orders their memory accesses.
#[inline(always)]
pub fn sync_warp(mask: u32) {
    bar_warp(mask);
}

/// The lanes that voted true.
#[inline(always)]
pub fn ballot(mask: u32, vote: bool) -> u32 {
    vote_ballot(mask, vote)
}

/// The `value` of `lane`.
#[inline(always)]
pub fn shuffle(mask: u32, value: u32, lane: u32) -> u32 {
    shfl_idx(mask, value, lane, 31)
}

/// The lanes whose `value` equals the caller's.
#[inline(always)]
pub fn match_any(mask: u32, value: u32) -> u32 {
    match_any_sync(mask, value)
}

/// The lanes that happen to be running this instruction together, the caller among them.
#[inline(always)]
pub fn active_mask() -> u32 {
    activemask()
}
