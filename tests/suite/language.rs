//! Arithmetic, reductions, matrices and grids give the same results on both machines.

use half::{bf16, f16};
use warpwire::{ErrorKind, Grid, Requirements};
use warpwire_device::{Bf16, F16, Half};
use warpwire_suite::language::{self, compose, functions_of};
use warpwire_suite::support::{THREADS, WIDTHS};

use crate::common::{Rank, SHORT, Setup, assert_error, assert_same, patterned, place};

fn alone(body: impl Fn(&Rank) -> warpwire::Result<()> + Sync) {
    Setup::mapped().run(1, body);
}

/// `warpwire-device`'s own tests hold the functions to their errors.
#[test]
fn functions_and_remainders_have_the_bits_of_the_hosts() {
    let mut random = fastrand::Rng::with_seed(1);
    let edges = [0.0, -0.0, 1.0, -3.0, 0.1, 1e10, 1e-40, 88.7, f32::MAX, f32::INFINITY, f32::NAN];
    let mut pairs = Vec::from_iter(edges.into_iter().flat_map(|x| edges.map(|y| [x, y])));
    pairs.extend((0..4000).map(|_| [(); 2].map(|()| f32::from_bits(random.u32(..)))));
    pairs.extend((0..4000).map(|_| [(); 2].map(|()| 200.0 * random.f32() - 100.0)));
    let bits = |all: [f32; 18]| all.map(|value| (!value.is_nan()).then_some(value.to_bits()));
    alone(|rank| {
        let out = rank.buffer(pairs.len())?;
        rank.compute(Grid::new(1, THREADS), language::functions(&rank.buffer_from(&pairs)?, &out))?;
        for (ours, &[x, y]) in rank.read(&out)?.into_iter().zip(&pairs) {
            assert_eq!(bits(ours), bits(functions_of(x, y)), "of {x:e} and {y:e}");
        }
        Ok(())
    });
}

#[test]
fn arithmetic_of_16_bits_is_correctly_rounded() {
    let mut random = fastrand::Rng::with_seed(2);
    let pairs = Vec::from_iter(
        (0..=u16::MAX)
            .map(|a| [a, if a % 2 == 0 { random.u16(..) } else { a ^ random.u16(..) & 0x83ff }]),
    );
    /// The nearest of all values, which an `f64` can tell exactly.
    fn check(ours: [u16; 6], [a, b]: [u16; 2], value: impl Fn(u16) -> f64) {
        let (x, y) = (value(a), value(b));
        for (ours, right) in ours.into_iter().zip([x + y, x - y, x * y, x / y, x.min(y), x.min(y)])
        {
            let (case, error) = (format!("{x:e} and {y:e}"), |bits| (value(bits) - right).abs());
            if !value(ours).is_finite() {
                assert!(
                    value(ours).is_nan() == right.is_nan()
                        && (right.is_nan() || right.abs() > value((ours & 0x7fff) - 1)),
                    "{case}"
                );
                continue;
            }
            for other in [ours.wrapping_sub(1), ours.wrapping_add(1)]
                .into_iter()
                .filter(|other| value(*other).is_finite())
            {
                assert!(
                    error(ours) < error(other) || (error(ours) == error(other) && ours % 2 == 0),
                    "{case}"
                );
            }
        }
    }
    alone(|rank| {
        let out = rank.buffer(pairs.len())?;
        rank.compute(Grid::new(1, THREADS), language::halves(&rank.buffer_from(&pairs)?, &out))?;
        for ([brain, ieee], &pair) in rank.read(&out)?.into_iter().zip(&pairs) {
            check(brain, pair, |bits| bf16::from_bits(bits).to_f64());
            check(ieee, pair, |bits| f16::from_bits(bits).to_f64());
        }
        Ok(())
    });
}

#[test]
fn float_atomics_lose_no_update() {
    alone(|rank| {
        let (narrow, wide) =
            (rank.buffer_from(&[0.5, f32::NAN, -1e9])?, rank.buffer_from(&[1e12])?);
        rank.compute(
            Grid::new(3, THREADS).shared_bytes(4),
            language::float_atomics(&narrow, &wide),
        )?;
        let sum = (-100..284).sum::<i32>();
        assert_eq!(rank.read(&narrow)?, [sum as f32 + 0.5, -100.0, 283.0]);
        assert_eq!(rank.read(&wide)?, [f64::from(sum) + 1e12]);
        Ok(())
    });
}

#[test]
fn reductions_and_scans_keep_the_order_of_their_threads() {
    alone(|rank| {
        let whole_blocks = [32, 96, 224, 1024].map(|threads| (threads, threads));
        for (width, threads) in WIDTHS.map(|width| (width, THREADS)).into_iter().chain(whole_blocks)
        {
            let maps = Vec::from_iter(
                patterned(0, width, threads).into_iter().map(|bits| [bits | 1, bits >> 7]),
            );
            let out = rank.buffer(threads)?;
            rank.compute(
                Grid::new(1, threads),
                language::scans(width, &rank.buffer_from(&maps)?, &out),
            )?;
            let of = |maps: &[[u32; 2]], start| maps.iter().copied().fold(start, compose);
            let right = maps.chunks(width).flat_map(|group| {
                (0..width).map(move |at| {
                    [of(group, [1, 0]), of(&group[..=at], [1, 0]), of(&group[..at], [3, 5])]
                })
            });
            assert_same(&rank.read(&out)?, &Vec::from_iter(right), (width, threads));
        }
        Ok(())
    });
}

/// Small integers keep every sum exact. A skew of one element leaves no pair aligned.
fn check_products<T: Half>(
    rank: &Rank,
    depth: usize,
    launcher: impl Fn([&warpwire::Buffer<T>; 3], &warpwire::Buffer<f32>) -> warpwire::Call,
) -> warpwire::Result<()> {
    let mut random = fastrand::Rng::with_seed(3);
    let [a, b] =
        [32, 16].map(|len| Vec::from_iter((0..len * depth).map(|_| f32::from(random.i8(-2..=2)))));
    let columns = Vec::from_iter((0..16 * depth).map(|at| b[at % depth * 16 + at / depth]));
    let product = |row: usize, column: usize| {
        (0..depth).map(|k| a[row * depth + k] * b[k * 16 + column]).sum::<f32>()
    };
    let right = (0..32 * 24).map(|at| match (at / 24, at % 24) {
        (row, column @ ..16) => product(row, column),
        (row, column) => {
            (0..16).map(|k| product(row, k) * b[k * 16 + column - 16]).sum::<f32>()
                + (row % 16 * 8 + column - 16) as f32
        }
    });
    let right = Vec::from_iter(right);
    for skew in [0, 1] {
        let upload = |values: &[f32]| {
            let padded =
                Vec::from_iter([0.0; 1][..skew].iter().chain(values).map(|value| T::round(*value)));
            rank.buffer_from(&padded)?.slice(skew..)
        };
        let out = rank.buffer(right.len())?;
        rank.compute(
            Grid::new(1, 64),
            launcher([&upload(&a)?, &upload(&b)?, &upload(&columns)?], &out),
        )?;
        assert_same(&rank.read(&out)?, &right, (depth, skew));
    }
    Ok(())
}

#[test]
fn warps_multiply_matrices() {
    alone(|rank| {
        check_products(rank, 32, |[a, b, columns], out| {
            language::multiply::<Bf16, 32>(a, b, columns, out)
        })?;
        check_products(rank, 48, |[a, b, columns], out| {
            language::multiply::<F16, 48>(a, b, columns, out)
        })
    });
}

#[test]
fn each_instance_of_a_generic_kernel_has_its_own_code_name_and_limits() {
    alone(|rank| {
        let (floats, words) =
            (rank.buffer_from(&[1.5_f32, -3.0])?, rank.buffer_from(&[1_u64 << 20])?);
        rank.compute(Grid::new(1, 32), language::square(&floats))?;
        rank.compute(Grid::new(1, 32), language::square(&words))?;
        assert_eq!((rank.read(&floats)?, rank.read(&words)?), (vec![2.25, 9.0], vec![1 << 40]));

        let halves = rank.buffer::<Bf16>(1)?;
        let call = language::multiply::<Bf16, 32>(&halves, &halves, &halves, &floats);
        assert_error(
            rank.compute(Grid::new(1, 96), call),
            ErrorKind::Invalid,
            &["`multiply_bf16_32`", "up to 64"],
        );
        Ok(())
    });
}

#[test]
fn a_grid_has_up_to_three_dimensions() {
    let unfold = |index: usize, [x, y, _]: [usize; 3]| [index % x, index / x % y, index / x / y];
    alone(|rank| {
        for (blocks, threads) in
            [([3, 1, 1], [64, 1, 1]), ([2, 3, 2], [8, 4, 3]), ([1, 1, 5], [1, 32, 1])]
        {
            let [count, size] = [blocks, threads].map(|sizes| sizes.iter().product::<usize>());
            let out = rank.buffer(count * size)?;
            rank.compute(Grid::new_3d(blocks, threads), language::coordinates(&out))?;
            let right = (0..count * size)
                .map(|at| [unfold(at / size, blocks), unfold(at % size, threads), blocks, threads]);
            assert_same(&rank.read(&out)?, &Vec::from_iter(right), (blocks, threads));
        }
        let launch = |blocks, threads| {
            rank.compute(Grid::new_3d(blocks, threads), language::coordinates(&rank.buffer(1)?))
        };
        assert_error(
            launch([1, 65_536, 1], [32, 1, 1]),
            ErrorKind::Invalid,
            &["at most 65535 blocks along y"],
        );
        assert_error(launch([1, 0, 1], [32, 1, 1]), ErrorKind::Invalid, &["cannot have 0 blocks"]);
        assert_error(
            launch([1, 1, 1], [8, 2, 1]),
            ErrorKind::Invalid,
            &["a multiple of 32 threads"],
        );
        Ok(())
    });
}

#[test]
fn a_grid_barrier_orders_all_blocks_whatever_the_last_grid_was() {
    alone(|rank| {
        let devcomm = rank.devcomm(Requirements::new().barriers(2))?;
        for blocks in [5, 1, 8] {
            let (mut values, rounds) = (Vec::from_iter(0..64 * blocks as u32), 7);
            let rows = rank.buffer_from(&values)?;
            devcomm.launch(
                &rank.stream,
                Grid::new(blocks, 64),
                language::rotate(&rows, rounds, 0),
            )?;
            values.rotate_left(rounds % blocks * 64);
            assert_same(
                &rank.read(&rows)?,
                &Vec::from_iter(values.iter().map(|value| value + 7)),
                blocks,
            );
        }
        Ok(())
    });
}

#[test]
fn a_grid_barrier_that_a_block_never_reaches_times_out() {
    alone(|rank| {
        let devcomm = rank.devcomm(Requirements::new().barriers(2).timeout(SHORT))?;
        devcomm.launch(
            &rank.stream,
            Grid::new(3, 32),
            language::rotate(&rank.buffer(96)?, 1, 1),
        )?;
        let words = ["the other blocks of the grid at barrier 1", &place!("language.rs", "rotate")];
        assert_error(rank.stream.synchronize(), ErrorKind::Timeout, &words);
        Ok(())
    });
}
