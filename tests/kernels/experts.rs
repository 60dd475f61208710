//! A stand-in for the experts between dispatch and combine.

use warpwire_device::prelude::*;

/// What `expert` makes of one element. It keeps whole numbers whole, so sums of them are exact.
#[inline(always)]
pub fn expert_output(expert: usize, input: Bf16) -> Bf16 {
    Bf16::from_f32(input.to_f32() * (1 + expert % 5) as f32 + (expert % 97) as f32)
}

/// Applies each local expert, the first of which is `first`, to its rows. `outputs` may be `rows`.
#[kernel]
pub fn run_experts(
    block: Block,
    _: DevComm,
    [first, hidden]: [usize; 2],
    counts: Span<i32>,
    rows: Span<Bf16>,
    outputs: Span<Bf16>,
) -> Result<()> {
    for expert in block.deal(counts.len()) {
        let room = rows.len() / counts.len();
        let (from, to) = (rows.row(expert, room), outputs.row(expert, room));
        for i in block.each(counts.load(expert) as usize * hidden) {
            to.store(i, expert_output(first + expert, from.load(i)));
        }
    }
    Ok(())
}
