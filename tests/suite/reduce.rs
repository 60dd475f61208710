//! Reductions, against plain loops on the host.

use std::fmt::Debug;

use half::{bf16, f16};
use warpwire::{Bf16, ErrorKind, Grid, Pod, Requirements, Result};
use warpwire_suite::reduce::{self, Rows};
use warpwire_suite::support::THREADS;

use crate::common::{Rank, Setup, assert_error, assert_same, layer_job, random_bytes};

/// Values of such different sizes that the order of a sum shows in its result.
fn float(rng: &mut fastrand::Rng) -> f64 {
    (rng.f64() - 0.5) * 2_f64.powi(rng.i32(-6..6))
}

/// A rank's input to a sum. A large value on one rank, cancelled on the next, wipes out what was
/// added before it and nothing after, so the order shows even after rounding.
pub(crate) fn bf16s(rank: usize, len: usize) -> Vec<Bf16> {
    let mut rng = fastrand::Rng::with_seed(rank as u64);
    let value = |index: usize| match (index % 4, rank) {
        (0, 1) => 1e12,
        (0, 2) => -1e12,
        _ => float(&mut rng) as f32,
    };
    (0..len).map(value).map(Bf16::from_f32).collect()
}

/// The sums of [`bf16s`] over every `stride`th rank.
pub(crate) fn bf16_sums(stride: usize, members: usize, len: usize) -> Vec<Bf16> {
    let inputs: Vec<_> = (0..members).map(|member| bf16s(member * stride, len)).collect();
    let sum = |i: usize| inputs.iter().map(|input| input[i].to_f32()).sum();
    (0..len).map(|i| Bf16::from_bits(bf16::from_f32(sum(i)).to_bits())).collect()
}

/// A length, the targets and the sources. Steps that are multiples of 16 keep rows aligned alike.
const LAYOUTS: [(usize, Rows, Rows); 8] = [
    // Several rounds of vectors, the last one partial.
    (9001, [2, 0, 9008], [3, 18016, 9008]),
    // Single elements on both sides of the vectors.
    (300, [1, 3, 0], [5, 323, 320]),
    // A target, and then a source, is aligned unlike the rest.
    (700, [2, 0, 705], [2, 1600, 704]),
    (700, [1, 0, 0], [2, 704, 701]),
    // In place.
    (1000, [3, 1, 1008], [3, 1, 1008]),
    // A copy, less than a vector, and nothing.
    (100, [2, 0, 112], [1, 224, 0]),
    (1, [1, 1, 0], [2, 17, 16]),
    (0, [1, 1, 0], [2, 17, 16]),
];

/// Checks every reduction and layout for type number `element`, and that nothing else is written.
/// `T` has that type's bits, and `reference` reduces a column.
fn check_rows<T: Pod + PartialEq + Debug>(
    rank: &Rank,
    element: usize,
    generate: impl Fn(&mut fastrand::Rng) -> T,
    reference: impl Fn(usize, &[T]) -> T,
) -> Result<()> {
    let (devcomm, mut rng) = (rank.devcomm(Requirements::new())?, fastrand::Rng::with_seed(1));
    let starts = |[count, first, step]: Rows| (0..count).map(move |row| first + row * step);
    for (len, targets, sources) in LAYOUTS {
        let end = starts(targets).chain(starts(sources)).max().unwrap() + len + 16;
        let before: Vec<_> = (0..end).map(|_| generate(&mut rng)).collect();
        let memory = rank.buffer(end)?;
        for reduction in 0..4 {
            let mut expected = before.clone();
            for i in 0..len {
                let column: Vec<_> = starts(sources).map(|start| before[start + i]).collect();
                starts(targets)
                    .for_each(|start| expected[start + i] = reference(reduction, &column));
            }
            rank.stream.write(&memory, &before)?;
            rank.launch(
                &devcomm,
                reduce::rows([element, reduction, len], targets, sources, &memory.cast()?),
            )?;
            assert_same(
                &rank.read(&memory)?,
                &expected,
                (element, reduction, len, targets, sources),
            );
        }
    }
    Ok(())
}

#[test]
fn integers_wrap_and_compare_by_their_sign() {
    macro_rules! check {
        ($rank:ident: $($element:literal $int:ident),*) => {$(
            check_rows($rank, $element, |rng| rng.$int(..), |reduction, column| {
                let step = [$int::wrapping_add, $int::wrapping_mul, $int::min, $int::max][reduction];
                column.iter().copied().reduce(step).unwrap()
            })?;
        )*};
    }
    layer_job(1, |rank| {
        check!(rank: 0 u8, 1 i8, 2 u16, 3 i16, 4 u32, 5 i32, 6 u64, 7 i64);
        Ok(())
    });
}

#[test]
fn floats_accumulate_in_order_and_round_once() {
    macro_rules! check {
        ($rank:ident, $element:literal, $float:ident in $wide:ident, $narrow:expr) => {
            check_rows(
                $rank,
                $element,
                |rng| $narrow(float(rng) as $wide).to_bits(),
                |reduction, column| {
                    let step = [|a, b| a + b, |a, b| a * b, $wide::min, $wide::max][reduction];
                    let column = column.iter().map(|&bits| $wide::from($float::from_bits(bits)));
                    $narrow(column.reduce(step).unwrap()).to_bits()
                },
            )
        };
    }
    layer_job(1, |rank| {
        check!(rank, 8, f32 in f32, f32::from)?;
        check!(rank, 9, f64 in f64, f64::from)?;
        check!(rank, 10, f16 in f32, f16::from_f32)?;
        check!(rank, 11, bf16 in f32, bf16::from_f32)
    });
}

#[test]
fn nans_spread_zeros_keep_their_order_and_copies_keep_every_bit() {
    layer_job(1, |rank| {
        let grid = Grid::new(1, THREADS);
        for reduction in [2, 3] {
            let memory = rank.buffer_from(&[f32::NAN, 1.0, 0.0, -0.0, 1.0, f32::NAN, -0.0, 0.0])?;
            rank.compute(
                grid,
                reduce::rows([8, reduction, 4], [1, 0, 0], [2, 0, 4], &memory.cast()?),
            )?;
            let result = rank.read(&memory)?;
            assert!(result[0].is_nan() && result[1].is_nan(), "{result:?}");
            assert_eq!([result[2].to_bits(), result[3].to_bits()], [0, 1 << 31]);
        }
        let nans = rank.buffer_from(&[0xfd01_u16, 0x7c55, 0, 0])?;
        rank.compute(grid, reduce::rows([10, 0, 2], [1, 2, 0], [1, 0, 0], &nans.cast()?))?;
        assert_eq!(rank.read(&nans)?, [0xfd01, 0x7c55, 0xfd01, 0x7c55]);
        Ok(())
    });
}

#[test]
fn warps_reduce_arrays_of_spans_through_shared_memory() {
    layer_job(1, |rank| {
        let [a, b] =
            [1, 2].map(|seed| Vec::from_iter(random_bytes(seed, 1001).into_iter().map(f32::from)));
        let expected: Vec<_> = a.iter().zip(&b).map(|(a, b)| a + b + a).collect();
        let (a, b) = (rank.buffer_from(&a)?, rank.buffer_from(&b)?);
        rank.compute(Grid::new(1, THREADS).shared_bytes(4004), reduce::through_shared(&a, &b))?;
        assert_same(&rank.read(&a)?, &expected, "a");
        assert_same(&rank.read(&b)?, &expected, "b");
        Ok(())
    });
}

#[test]
fn bad_spans_are_reported() {
    layer_job(1, |rank| {
        let (grid, memory) = (Grid::new(1, THREADS).shared_bytes(32), rank.buffer::<f32>(8)?);
        let outcome = rank.compute(grid, reduce::through_shared(&memory, &memory.slice(..7)?));
        assert_error(
            outcome,
            ErrorKind::Kernel,
            &["kernels/reduce.rs", "spans of 8 and of 7 elements"],
        );
        let outcome =
            rank.compute(grid, reduce::rows([8, 0, 4], [1, 0, 0], [0, 0, 0], &memory.cast()?));
        assert_error(outcome, ErrorKind::Kernel, &["at least one source"]);
        Ok(())
    });
}

/// Collective: sums `chunk` elements for each member, with two blocks that have `scratch` each.
fn check_all_reduce(rank: &Rank, stride: usize, chunk: usize, scratch: usize) -> Result<()> {
    let members = rank.size().div_ceil(stride);
    let len = members * chunk;
    let (data, scratch) = (rank.window("data", len)?, rank.window("scratch", 2 * scratch)?);
    let devcomm = rank.devcomm(Requirements::new().signals(2).barriers(2))?;
    let mut expected = bf16s(rank.rank(), len);
    rank.stream.write(&data.local(), &expected)?;
    let call = reduce::all_reduce([stride, members], &data, &scratch);
    devcomm.launch(&rank.stream, Grid::new(2, THREADS), call)?;
    if rank.rank().is_multiple_of(stride) {
        expected = bf16_sums(stride, members, len);
    }
    assert_same(&rank.read(&data.local())?, &expected, (stride, chunk, scratch.len()));
    rank.barrier()
}

#[test]
fn a_team_reduces_and_copies() {
    layer_job(4, |rank| {
        check_all_reduce(rank, 1, 2001, 1024)?;
        check_all_reduce(rank, 3, 512, 4096)?;
        check_all_reduce(rank, 1, 0, 4)
    });
}

#[test]
fn network_peers_are_reduced_tile_by_tile() {
    let hosts = |hosts| Setup::mapped().with(|job| job.hosts(hosts));
    for setup in [hosts(2), hosts(3), hosts(2).with(|job| job.set("WARPWIRE_STAGING", "always"))] {
        setup.run(3, |rank| {
            check_all_reduce(rank, 1, 2000, 1000)?;
            check_all_reduce(rank, 2, 777, 301)?;
            check_all_reduce(rank, 1, 9, 3)
        });
    }
}

#[test]
fn only_network_peers_need_scratch() {
    Setup::mapped().run(2, |rank| check_all_reduce(rank, 1, 100, 0));
    let outcome = Setup::mapped()
        .with(|job| job.hosts(2))
        .try_run(2, |rank| check_all_reduce(rank, 1, 100, 1));
    assert_error(outcome, ErrorKind::Kernel, &["needs an element of scratch for each, but has 1"]);
}

#[test]
fn f16_conversions_match_the_half_crate_bit_for_bit() {
    // Every F16, the tie above it and that tie's neighbours, and then every exponent of `f32`.
    let around = |bits: u16| {
        let [this, next] = [bits, bits.wrapping_add(1)].map(|bits| f16::from_bits(bits).to_f32());
        let tie = this.midpoint(next);
        [this, tie.next_down(), tie, tie.next_up()]
    };
    let mut values: Vec<_> = (0..=u16::MAX).flat_map(around).collect();
    values.extend((0..=u16::MAX).map(|high| f32::from_bits(u32::from(high) << 16)));
    values.extend([65520_f32.next_down(), 65520.0, -65520.0]);
    let round = |&value: &f32| if value.is_nan() { 0x7fff } else { f16::from_f32(value).to_bits() };
    let expected: Vec<_> = values.iter().map(round).collect();
    let unless_nan = |value: f32| (!value.is_nan()).then_some(value.to_bits());
    let widened: Vec<_> =
        expected.iter().map(|&bits| unless_nan(f16::from_bits(bits).to_f32())).collect();
    layer_job(1, |rank| {
        let (wide, narrow) = (rank.buffer_from(&values)?, rank.buffer(values.len())?);
        rank.compute(Grid::new(1, 256), reduce::through_f16(&wide, &narrow))?;
        assert_same(&rank.read(&narrow.cast::<u16>()?)?, &expected, "rounding");
        assert_same(
            &Vec::from_iter(rank.read(&wide)?.into_iter().map(unless_nan)),
            &widened,
            "widening",
        );
        Ok(())
    });
}
