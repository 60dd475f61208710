//! FP8 dispatch, against a reference that shares none of the kernel's bit tricks.

use warpwire::{Bf16, E4m3, MoeFormat, MoeShape};

use super::{Layer, SHAPE, inputs};
use crate::common::{assert_same, layer_job};

/// A row's bytes, and its words of scales.
fn quantise(row: &[Bf16], format: MoeFormat) -> (Vec<u8>, Vec<u32>) {
    let (mut values, mut scales) = (Vec::new(), Vec::new());
    for group in row.chunks(128) {
        let largest = group.iter().map(|x| x.to_f32().abs()).fold(1e-4, f32::max);
        let (mut scale, mut factor) = (largest * (1.0 / 448.0), 448.0 / largest);
        if format != MoeFormat::Fp8 {
            scale = (-30..127).map(|power| 2_f32.powi(power)).find(|&two| two >= scale).unwrap();
            factor = 1.0 / scale;
        }
        values.extend(group.iter().map(|x| E4m3::from_f32(x.to_f32() * factor).to_bits()));
        scales.push(scale.to_bits());
    }
    if format == MoeFormat::Fp8Ue8m0 {
        let pack = |four: &[u32]| four.iter().rev().fold(0, |word, scale| word << 8 | scale >> 23);
        scales = scales.chunks(4).map(pack).collect();
    }
    (values, scales)
}

#[test]
fn rows_and_column_major_scales_are_exact_in_every_format() {
    let cases = [(1, 0), (131, 0), (1024, 1), (2880, 0)].map(|(hidden, skew)| {
        let mut all = inputs(MoeShape { hidden, max_tokens: 5, ..SHAPE }, &[5, 2, 4], hidden);
        // Groups of very different sizes, and one of zeros.
        for (at, x) in all.iter_mut().flat_map(|tokens| tokens.x.iter_mut().enumerate()) {
            let size = [1.0, 3e-5, 0.0, 7e20, 3.5][(at / hidden + at % hidden / 128) % 5];
            *x = Bf16::from_f32(x.to_f32() * size);
        }
        (all, skew)
    });
    layer_job(3, |rank| {
        let layer = Layer::new(rank, cases[3].0[0].shape)?;
        for format in [MoeFormat::Fp8, MoeFormat::Fp8PowerOfTwo, MoeFormat::Fp8Ue8m0] {
            for (all, skew) in &cases {
                let (shape, room) = (all[0].shape, 3 * 5);
                let mut step = layer.step(layer.moe.batch(shape, format)?, all, *skew)?;
                layer.dispatch(&mut step)?;
                let (rows, counts) =
                    (rank.read(&step.batch.rows()?)?, rank.read(step.batch.counts())?);
                let scales: Vec<u32> = rank.read(&step.batch.scales()?)?;
                let words = scales.len() / counts.len() / room;
                for (local, expert) in step.batch.local_experts().enumerate() {
                    let row = |row: usize| {
                        let values = &rows[(local * room + row) * shape.hidden..][..shape.hidden];
                        let column = scales[local * words * room + row..].iter().step_by(room);
                        (values.to_vec(), column.take(words).copied().collect())
                    };
                    let wanted = all.iter().flat_map(|tokens| tokens.rows_for(expert));
                    let mut expected = Vec::from_iter(wanted.map(|row| quantise(row, format)));
                    let mut actual = Vec::from_iter((0..counts[local] as usize).map(row));
                    expected.sort_unstable();
                    actual.sort_unstable();
                    assert_same(&actual, &expected, (format, shape, expert));
                }
            }
        }
        Ok(())
    });
}
