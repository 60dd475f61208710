//! Shows calls to the inspector. They are launches of their own, so that the calls' kernels pay nothing for it.

use warpwire_device::now_ns;
use warpwire_device::prelude::*;

/// What [`mark_call`] does.
pub mod mark {
    /// Records a collective.
    pub const COLLECTIVE: u32 = 0;
    /// Records a send.
    pub const SEND: u32 = 1;
    /// Records a receive.
    pub const RECV: u32 = 2;
    /// Notes the time in `began`.
    pub const BEGIN: u32 = 3;
}

/// Runs before a call, and again after it. `peer` is no rank if the call has none.
#[kernel(max_threads = 32, never_waits)]
pub fn mark_call(
    block: Block,
    comm: DevComm,
    what: u32,
    began: Span<u64>,
    peer: u32,
    bytes: u64,
) -> Result<()> {
    match what {
        _ if !block.is_leader() => {}
        mark::BEGIN => began.store(0, now_ns()),
        _ => comm.__note_call(what, peer, bytes, began.load(0)),
    }
    Ok(())
}
