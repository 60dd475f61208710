//! Turning part of a BF16 row into FP8 and its scales.
#![expect(clippy::needless_range_loop, reason = "iterating would put the arrays in local memory")]

use warpwire_device::E4m3;
use warpwire_device::prelude::*;

use super::round::aligned;
use super::{Format, Layout};

/// Elements that share a scale.
pub(super) const GROUP: usize = 128;
/// Elements that a warp takes at once, 16 to a lane. Their UE8M0 scales fill a word.
pub(super) const PIECE: usize = 512;

const LARGEST: f32 = 448.0;
/// The least magnitude that a group is scaled for, so that zeros get a finite scale.
const FLOOR: f32 = 1e-4;

/// Writes the [`PIECE`] of `row` from `start` on into `message`.
#[inline(always)]
pub(super) fn piece(
    warp: Warp,
    layout: Layout,
    row: Span<Bf16>,
    start: usize,
    message: Span<u8>,
) -> Result<()> {
    let lane = warp.thread_rank();
    let at = start + 16 * lane;
    let Loaded([low, high]) = Loaded::from(row, at);
    let mut values = [[0.0; 2]; 8];
    let mut largest = FLOOR;
    for i in 0..8 {
        values[i] = Bf16::unpack(if i < 4 { low.0[i] } else { high.0[i - 4] });
        largest = largest.max(values[i][0].abs()).max(values[i][1].abs());
    }
    for step in 0..3 {
        largest = largest.max(warp.shuffle(largest, lane ^ (1 << step)));
    }

    let mut scale = (largest * (1.0 / LARGEST)).to_bits();
    let factor = if layout.is(Format::Fp8) {
        LARGEST / largest
    } else {
        let exponent = ((scale + 0x7f_ffff) >> 23).min(253);
        scale = exponent << 23;
        f32::from_bits((254 - exponent) << 23)
    };
    let mut packed = Vec16::default();
    for i in 0..4 {
        let ([a, b], [c, d]) = (values[2 * i], values[2 * i + 1]);
        packed.0[i] = E4m3::pack([a * factor, b * factor, c * factor, d * factor]);
    }

    let (bytes, scales) = (message.slice(..layout.scales_at), message.slice(layout.scales_at..));
    if at < row.len() {
        aligned(bytes.cast::<Vec16>())?.store(at / 16, packed);
    }
    if at.is_multiple_of(GROUP) {
        if layout.is(Format::Fp8Ue8m0) {
            scales.store(at / GROUP, if at < row.len() { (scale >> 23) as u8 } else { 0 });
        } else if at < row.len() {
            aligned(scales.cast::<u32>())?.store(at / GROUP, scale);
        }
    }
    Ok(())
}

/// Sixteen elements of a row, with zeros past its end.
struct Loaded([Vec16; 2]);

impl Loaded {
    #[inline(always)]
    fn from(row: Span<Bf16>, at: usize) -> Self {
        let mut halves = [Vec16::default(); 2];
        if let Some(wide) = row.cast::<Vec16>() {
            for i in 0..2 {
                if at / 8 + i < wide.len() {
                    halves[i] = wide.load(at / 8 + i);
                }
            }
            return Self(halves);
        }
        // Shifting the elements in keeps this loop small, and out of local memory.
        let (mut low, mut high) = (0_u128, 0_u128);
        let count = row.len().saturating_sub(at).min(16);
        for i in (at..at + count).rev() {
            (low, high) = (low << 16 | u128::from(row.load(i).to_bits()), high << 16 | low >> 112);
        }
        for i in 0..4 {
            (halves[0].0[i], halves[1].0[i]) =
                ((low >> (32 * i)) as u32, (high >> (32 * i)) as u32);
        }
        Self(halves)
    }
}
