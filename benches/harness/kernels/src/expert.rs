//! A stand-in for the experts, which shows any row that was misrouted.

use warpwire_device::E4m3;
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
    let room = rows.len() / counts.len().max(1);
    apply(block, counts, outputs, [hidden, first, experts], |local, row, column| {
        rows.load(local * room + row * hidden + column)
    });
    Ok(())
}

/// The same experts for FP8 `rows`, which they first turn into BF16 with their column-major `scales`.
#[kernel(never_waits)]
pub fn rotate_and_scale_fp8(
    block: Block,
    _: DevComm,
    rows: Span<E4m3>,
    scales: Span<f32>,
    counts: Span<i32>,
    outputs: Span<Bf16>,
    sizes: [usize; 3],
) -> Result<()> {
    let (groups, room) = (sizes[0].div_ceil(128), rows.len() / counts.len().max(1) / sizes[0]);
    apply(block, counts, outputs, sizes, |local, row, column| {
        let scale = scales.load((local * groups + column / 128) * room + row);
        Bf16::from_f32(rows.load((local * room + row) * sizes[0] + column).to_f32() * scale)
    });
    Ok(())
}

/// Runs the stand-in experts. `input` gives an element of a local expert's row.
#[inline(always)]
fn apply(
    block: Block,
    counts: Span<i32>,
    outputs: Span<Bf16>,
    [hidden, first, experts]: [usize; 3],
    input: impl Fn(usize, usize, usize) -> Bf16,
) {
    let warp = block.warp();
    for local in block.deal(counts.len()) {
        let outputs = outputs.row(local, outputs.len() / counts.len());
        let scale = 1.0 + (first + local) as f32 / experts as f32;
        let turn = (first + local) % hidden;
        for row in warp.deal(counts.load(local) as usize) {
            let to = outputs.row(row, hidden);
            for column in warp.each(hidden) {
                let turned = column + turn - if column + turn >= hidden { hidden } else { 0 };
                to.store(turned, Bf16::from_f32(input(local, row, column).to_f32() * scale));
            }
        }
    }
}
