//! The tensor cores.

use super::emulator::lane;
use super::emulator::meeting::{Group, Op, meet};
use super::float::widen_f16;
use crate::WARP_SIZE;

/// PTX's `mma.sync.aligned.m16n8k16` of BF16s or F16s, with `f32` sums. Every lane of the warp calls it.
///
/// Each sum is rounded once. A GPU's are in an order of its own, and truncated.
#[track_caller]
pub fn mma(is_bf16: bool, a: [u32; 4], b: [u32; 2], c: [f32; 4]) -> [f32; 4] {
    let widen =
        |bits: u32| if is_bf16 { f32::from_bits(bits << 16) } else { widen_f16(bits as u16) };
    let words = [a[0], a[1], a[2], a[3], b[0], b[1]];
    lane::with(|lane| {
        let mut all = lane.block.operands.borrow_mut();
        all.resize(lane.block.threads as usize, Default::default());
        all[lane.index as usize] = words.map(|word| [widen(word), widen(word >> 16)]);
    });
    meet(Group::lanes(u32::MAX), Op::Multiply, 0, 0);
    let sums = lane::with(|lane| {
        let (all, me) = (lane.block.operands.borrow(), (lane.index % WARP_SIZE) as usize);
        let warp = &all[lane.index as usize - me..];
        // Four lanes share rows `r` and `r + 8` of A, and column `r` of B.
        std::array::from_fn(|index| {
            let (of_row, of_column) =
                (&warp[me / 4 * 4..][..4], &warp[(me % 4 * 2 + index % 2) * 4..][..4]);
            let mut sum = f64::from(c[index]);
            for (a, b) in of_row.iter().zip(of_column) {
                for (half, k) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                    sum += f64::from(a[2 * half + index / 2][k]) * f64::from(b[4 + half][k]);
                }
            }
            sum as f32
        })
    });
    meet(Group::lanes(u32::MAX), Op::Multiply, 0, 0);
    sums
}
