//! Random calls, before anything orders them.

use fastrand::Rng;

use super::script::{Instruction, flag, op};
use super::{GUARD, Shape};

/// The operations to choose from. Some are listed more than once, to be more likely.
const OPS: [usize; 14] = {
    use op::*;
    [
        FILL,
        FILL,
        OBSERVE,
        PUT,
        PUT,
        PUT,
        PUT,
        PUT_VALUE,
        GET,
        GET,
        GET_TO_BUFFER,
        SIGNAL,
        FLUSH,
        BARRIER,
    ]
};

/// Up to `most`, with every power of two about as likely as another.
pub(crate) fn any_size(rng: &mut Rng, most: usize) -> usize {
    let bound = most >> rng.u32(..=most.max(1).ilog2());
    rng.usize(..=bound)
}

/// Up to `count` calls, each with its caller. They keep to one stretch of each half of the memory,
/// so that they often touch the same bytes.
pub(super) fn any_calls(rng: &mut Rng, shape: Shape, count: usize) -> Vec<(usize, Instruction)> {
    let stretch = if rng.u8(..4) == 0 { shape.half } else { any_size(rng, shape.half).max(16) };
    let start = GUARD + rng.usize(..=shape.half - stretch) / 16 * 16;
    let mut budget = 3 * shape.half;
    let calls = std::iter::repeat_with(|| {
        let call = any_call(rng, shape, start, stretch);
        budget = budget.checked_sub(call.len)?;
        Some((rng.usize(..shape.ranks), call))
    });
    calls.take(count).flatten().collect()
}

/// From one half to the other, so that it never overlaps itself.
fn any_call(rng: &mut Rng, shape: Shape, start: usize, stretch: usize) -> Instruction {
    let op = OPS[rng.usize(..OPS.len())];
    let (len, grain) = match op {
        op::SIGNAL | op::FLUSH | op::BARRIER => (0, 1),
        op::PUT_VALUE => (8, 8),
        _ if rng.bool() => (rng.usize(..=stretch), 1 << rng.u32(..5)),
        _ => (any_size(rng, stretch), 1 << rng.u32(..5)),
    };
    let half = rng.usize(..2);
    let [to, from] = [half, 1 - half]
        .map(|half| half * shape.half + start + rng.usize(..=stretch - len) / grain * grain);

    let mut allowed = flag::DEFERRED;
    if matches!(op, op::PUT | op::PUT_VALUE) {
        allowed |= flag::ADDS | flag::WEAK | flag::TICKS;
    }
    if shape.alone {
        allowed |= flag::BLOCK_SHARED | flag::UNSHARED;
    }
    let flags = match (op, rng.u8(..8), rng.usize(..) & allowed) {
        (_, _, flags) if shape.threads.is_none() => flags,
        (op::PUT | op::GET, 0, flags) => flags & !flag::UNSHARED | flag::BY_THREADS,
        (op::PUT, 1 | 2, flags) => flags & !flag::UNSHARED | flag::BY_WARPS,
        (_, _, flags) => flags,
    };
    let (context, peer) = (rng.usize(..shape.contexts), rng.usize(..shape.ranks));
    let value = rng.u64(..);
    Instruction { block: shape.block, op, flags, context, peer, to, from, len, signal: 0, value }
}
