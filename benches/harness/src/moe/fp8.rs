//! The CPU reference for quantising a row to FP8.

use warpwire::{Bf16, E4m3};

/// Elements that share a scale. A row's last group can be shorter.
pub(super) const GROUP: usize = 128;

/// A row's values and scales. An element is about its value times its group's scale.
pub(super) fn quantise(row: &[Bf16]) -> (Vec<E4m3>, Vec<f32>) {
    let (mut values, mut scales, most) = (Vec::new(), Vec::new(), E4m3::MAX.to_f32());
    for group in row.chunks(GROUP) {
        let largest = group.iter().map(|value| value.to_f32().abs()).fold(1e-4, f32::max);
        values.extend(group.iter().map(|value| E4m3::from_f32(value.to_f32() * (most / largest))));
        scales.push(largest * (1.0 / most));
    }
    (values, scales)
}

/// What an expert sees of `row`.
pub(super) fn round_trip(row: &[Bf16]) -> Vec<Bf16> {
    let (values, scales) = quantise(row);
    let scaled = values.iter().enumerate().map(|(at, value)| value.to_f32() * scales[at / GROUP]);
    scaled.map(Bf16::from_f32).collect()
}
