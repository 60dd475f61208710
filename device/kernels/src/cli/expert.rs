//! A stand-in for the experts, which shows any row that was misrouted.

use warpwire_device::prelude::*;

/// Expert `e` rotates each of its rows by `e` and scales it by `1 + e / experts`. This rank's
/// experts start at `first`, and have `counts` rows each.
#[kernel(never_waits)]
pub fn rotate_and_scale(
    block: Block,
    _: DevComm,
    rows: Span<Bf16>,
    counts: Span<i32>,
    outputs: Span<Bf16>,
    hidden: usize,
    first: usize,
    experts: usize,
) -> Result<()> {
    let warp = block.warp();
    for local in block.deal(counts.len()) {
        let room = rows.len() / counts.len();
        let (rows, outputs) = (rows.row(local, room), outputs.row(local, room));
        let scale = 1.0 + (first + local) as f32 / experts as f32;
        let turn = (first + local) % hidden;
        for row in warp.deal(counts.load(local) as usize) {
            let (from, to) = (rows.row(row, hidden), outputs.row(row, hidden));
            for column in warp.each(hidden) {
                let turned = column + turn - if column + turn >= hidden { hidden } else { 0 };
                to.store(turned, Bf16::from_f32(from.load(column).to_f32() * scale));
            }
        }
    }
    Ok(())
}
