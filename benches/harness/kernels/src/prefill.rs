//! The stand-in experts of [`expert`](super::expert), for prefill's rows.

use warpwire_device::prelude::*;
use warpwire_device::{E4m3, fma};

/// Elements of FP8 that share a scale.
const GROUP: usize = 128;

/// Writes to each row of `outputs` the weighted sum of the local experts' results for that row of `rows`. Those are
/// FP8 if there are `scales`, and otherwise BF16. This rank's experts start at `first`.
#[kernel(never_waits)]
pub fn weigh_experts(
    block: Block,
    _: DevComm,
    rows: Span<u8>,
    scales: Span<f32>,
    ids: Span<i64>,
    weights: Span<f32>,
    outputs: Span<Bf16>,
    sizes: [u32; 4],
) -> Result<()> {
    let [hidden, topk, first, experts] = sizes;
    let (width, topk) = (hidden.max(1) as usize, topk as usize);
    let input = |row: usize, column: usize| match rows.cast::<Bf16>() {
        Some(rows) if scales.is_empty() => rows.load(row * width + column).to_f32(),
        _ => {
            let value: E4m3 = bytemuck::cast(rows.load(row * width + column));
            value.to_f32() * scales.load(row * width.div_ceil(GROUP) + column / GROUP)
        }
    };
    for row in block.deal(outputs.len() / width) {
        for column in block.each(width) {
            let mut sum = 0.0;
            for at in row * topk..(row + 1) * topk {
                if let Ok(local) = u32::try_from(ids.load(at)) {
                    let turn = ((first + local) % hidden.max(1)) as usize;
                    let from = column + if column < turn { width } else { 0 } - turn;
                    let scale = 1.0 + (first + local) as f32 / experts as f32;
                    let output = Bf16::from_f32(input(row, from) * scale);
                    sum = fma(output.to_f32(), weights.load(at), sum);
                }
            }
            outputs.store(row * width + column, Bf16::from_f32(sum));
        }
    }
    Ok(())
}
