//! The chaos example's kernels. Each copies the next rank's `data` to `result`, through `landing`.

use warpwire_device::prelude::*;

/// Wrong: a get can be read only after a flush. It works all the same while the peer is mapped,
/// because the calling threads then do the copying themselves.
#[kernel]
pub fn fetch_hastily(
    block: Block,
    comm: DevComm,
    data: View<u32>,
    landing: View<u32>,
    result: Span<u32>,
) -> Result<()> {
    let gin = comm.gin(0)?;
    gin.get(block, comm.world().neighbour(1), landing, data)?;
    result.copy_from(block, landing.local());
    gin.flush(block)
}

/// Right: the same calls, with the flush before the read.
#[kernel]
pub fn fetch(
    block: Block,
    comm: DevComm,
    data: View<u32>,
    landing: View<u32>,
    result: Span<u32>,
) -> Result<()> {
    let gin = comm.gin(0)?;
    gin.get(block, comm.world().neighbour(1), landing, data)?;
    gin.flush(block)?;
    result.copy_from(block, landing.local());
    Ok(())
}
