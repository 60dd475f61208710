//! Windows whose size differs by rank.

use warpwire_device::UnevenView;
use warpwire_device::prelude::*;

/// Stores four lengths in `local`: the view's, the peer's, this rank's, and the peer's as it is mapped.
pub const MEASURE: usize = 0;
/// Puts `local`.
pub const PUT: usize = 1;
/// Puts the first element of `local` as a value.
pub const PUT_VALUE: usize = 2;
/// Gets into the same elements of this rank.
pub const GET: usize = 3;

/// Does `what` with the elements of `window` from `start` to `end`, on `peer`.
#[kernel(max_threads = 128)]
pub fn reach(
    block: Block,
    comm: DevComm,
    [what, peer, start, end]: [usize; 4],
    window: UnevenView<u32>,
    local: Span<u32>,
) -> Result<()> {
    let (gin, peer, part) = (comm.gin(0)?, comm.world().peer(peer)?, window.slice(start..end));
    match what {
        MEASURE => {
            local.store(0, part.len() as u32);
            local.store(1, part.len_on(peer) as u32);
            local.store(2, part.local().len() as u32);
            local.store(3, part.on(peer).map_or(part.len_on(peer), Span::len) as u32);
        }
        PUT => gin.put(block, peer, part, local, ())?, // <put>
        PUT_VALUE => gin.put_value(block, peer, part, local.load(0), ())?, // <value>
        _ => gin.get(block, peer, part, part)?,        // <get>
    }
    gin.flush(block)
}
