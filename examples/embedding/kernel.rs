//! The embedding example's kernel.

use warpwire_device::prelude::*;

/// Copies the row of the table that each of `ids` names into `found`. Rows have `width` elements, and
/// row `id` lives on rank `id % ranks`.
///
/// It is one-sided: the ranks that hold the rows run nothing, and need not know.
#[kernel]
pub fn look_up(
    block: Block,
    comm: DevComm,
    table: View<f32>,
    ids: Span<u32>,
    found: View<f32>,
    width: usize,
) -> Result<()> {
    let (world, gin, warp) = (comm.world(), comm.gin(0)?, block.warp());
    // A warp to a row. Across a network, a get into a window only asks, so all of them overlap.
    for position in warp.deal(ids.len().div_ceil(block.count())) {
        let index = position * block.count() + block.index();
        if index < ids.len() {
            let id = ids.load(index) as usize;
            // An id past the table's end is a fault that names this line, never a stray read.
            let from = table.row(id / world.size(), width);
            gin.get(warp, world.peer(id % world.size())?, found.row(index, width), from)?;
        }
    }
    // The rows can be read after this.
    gin.flush(block)
}
