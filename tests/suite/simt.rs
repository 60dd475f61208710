//! Threads, warps, blocks, memory and arithmetic give the same results on both machines.

use std::time::{Duration, Instant};

use half::bf16;
use warpwire::{ErrorKind, Grid};
use warpwire_device::Vec16;
use warpwire_suite::simt::{self, BundleArg, Plain};
use warpwire_suite::support::{THREADS, WIDTHS};

use crate::common::{assert_error, assert_same, job, patterned, random_bytes};

#[test]
fn every_thread_knows_its_place() {
    job(1, |rank| {
        for (blocks, threads) in [(1, 32), (3, 96), (2, 1024)] {
            let out = rank.buffer(4 * (blocks * threads) as usize)?;
            rank.compute(Grid::new(blocks as usize, threads as usize), simt::indices(&out))?;
            let places = (0..blocks * threads).flat_map(|global| {
                let thread = global % threads;
                let part = |size| [thread / size, threads / size, thread % size, size];
                [[global / threads, blocks, thread, threads], part(32), part(8), part(1)]
            });
            assert_same(&rank.read(&out)?, &places.collect::<Vec<_>>(), (blocks, threads));
        }
        Ok(())
    });
}

#[test]
fn dealing_and_sharing_cover_each_element_once() {
    job(1, |rank| {
        for len in [0, 50, 350, 5050] {
            let (dealt, shared) = (rank.buffer(len)?, rank.buffer(len)?);
            rank.compute(Grid::new(3, 96), simt::cover(&dealt, &shared))?;
            assert_same(&rank.read(&dealt)?, &vec![1; len], "dealt");
            assert_same(&rank.read(&shared)?, &vec![1; len], "shared");
        }
        Ok(())
    });
}

#[test]
fn one_thread_decides_a_block_vote() {
    job(1, |rank| {
        let out = rank.buffer(2 * 96)?;
        for (odd_one, votes) in [(0, [0, 1]), (96, [1, 0]), (40, [0, 1]), (95, [0, 1])] {
            rank.compute(Grid::new(2, 96), simt::block_votes(odd_one, &out))?;
            assert_same(&rank.read(&out)?, &[votes; 2 * 96], odd_one);
        }
        Ok(())
    });
}

#[test]
fn tiles_of_every_size_vote_match_and_shuffle() {
    job(1, |rank| {
        let values: Vec<[u32; 4]> = bytemuck::cast_slice(&patterned(0, 0, 4 * 128)).to_vec();
        let (input, out) = (rank.buffer_from(&values)?.cast::<Vec16>()?, rank.buffer(3 * 128)?);
        for size in [1, 2, 4, 8, 16, 32] {
            rank.compute(Grid::new(1, 128), simt::tiles(size, &input, &out))?;
            let expected = (0..128).flat_map(|thread| {
                let tile = &values[thread / size * size..][..size];
                let lanes = |test: &dyn Fn([u32; 4]) -> bool| {
                    (0..size).map(|lane| u32::from(test(tile[lane])) << lane).sum::<u32>()
                };
                let votes = [
                    lanes(&|value| value[0] % 2 == 1),
                    lanes(&|value| value[3] % 3 == values[thread][3] % 3),
                    (lanes(&|value| value[1] % 16 == 0) == 0).into(),
                    (lanes(&|value| value[2] % 16 == 0) != 0).into(),
                ];
                let [a, b, c, d] = tile[(3 * (thread % size) + thread / size) % size];
                [votes, [a & 0xffff, b, c, d], [a, b, c, d]]
            });
            assert_same(&rank.read(&out)?, &expected.collect::<Vec<_>>(), size);
        }
        Ok(())
    });
}

#[test]
fn warp_groups_meet_and_vote_apart_and_can_reuse_a_barrier() {
    job(1, |rank| {
        let out = rank.buffer(2 * 192)?;
        rank.compute(Grid::new(1, 192).shared_bytes(4 * 192), simt::warp_groups(&out))?;
        let expected = [(0, 32), (32, 64), (96, 96), (0, 192)].map(|(first, size)| {
            let rounds = size - 1;
            (0..size).map(move |me| [first + (me + rounds) % size, rounds - rounds / 3])
        });
        assert_same(&rank.read(&out)?, &expected.into_iter().flatten().collect::<Vec<_>>(), ());
        Ok(())
    });
}

#[test]
fn each_block_has_its_own_shared_memory_even_past_48_kib() {
    job(1, |rank| {
        for len in [1, 1000, 24_000] {
            let mut values = patterned(0, 0, 2 * len);
            let data = rank.buffer_from(&values)?;
            rank.compute(
                Grid::new(2, 256).shared_bytes(4 + 4 * len),
                simt::reverse_in_shared(&data),
            )?;
            values.chunks_mut(len).for_each(<[u32]>::reverse);
            assert_same(&rank.read(&data)?, &values, len);
        }
        Ok(())
    });
}

#[test]
fn too_little_shared_memory_is_a_fault() {
    job(1, |rank| {
        let call = simt::reverse_in_shared(&rank.buffer(100)?);
        assert_error(
            rank.compute(Grid::new(1, 64).shared_bytes(400), call),
            ErrorKind::Kernel,
            &["the kernel needs 404 bytes of shared memory, but the launch gave it 400"],
        );
        Ok(())
    });
}

#[test]
fn elements_of_any_size_load_and_store_whole() {
    job(1, |rank| {
        let bytes = random_bytes(0, 96 * 70);
        let from = rank.buffer_from(&bytes)?;
        for size in [1, 2, 3, 4, 8, 12, 16, 32] {
            let to = rank.buffer(bytes.len())?;
            rank.compute(Grid::new(1, 64), simt::reverse(size, &to, &from))?;
            let expected: Vec<_> = bytes.chunks(size).rev().flatten().copied().collect();
            assert_same(&rank.read(&to)?, &expected, size);
        }
        Ok(())
    });
}

#[test]
fn a_cast_refuses_the_wrong_address_or_size() {
    job(1, |rank| {
        let bytes = rank.buffer::<u8>(64)?;
        for part in [bytes.slice(8..40)?, bytes.slice(..40)?] {
            let outcome = rank.compute(Grid::new(1, 32), simt::reverse(16, &part, &part));
            assert_error(outcome, ErrorKind::Kernel, &["the bytes are not elements of 16"]);
        }
        Ok(())
    });
}

#[test]
fn the_clock_goes_forward_and_no_faster_than_the_hosts() {
    job(1, |rank| {
        let (out, started) = (rank.buffer(32)?, Instant::now());
        rank.compute(Grid::new(1, 32), simt::clock(50_000_000, &out))?;
        assert!(started.elapsed() >= Duration::from_millis(45));
        for [start, end] in rank.read(&out)? {
            assert!(end >= start + 50_000_000, "the clock went from {start} to {end}");
        }
        Ok(())
    });
}

#[test]
fn bf16_conversions_match_the_half_crate_bit_for_bit() {
    // Every BF16, so also infinities, subnormals and NaNs, with each kind of remainder to round.
    let remainders = [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff];
    let values =
        (0..=0xffff).flat_map(|high| remainders.map(|low| f32::from_bits(high << 16 | low)));
    let values: Vec<_> = values.collect();
    let round =
        |value: f32| if value.is_nan() { 0x7fff } else { bf16::from_f32(value).to_bits().into() };
    let expected = values.iter().zip(values.iter().cycle().skip(1)).map(|(&value, &next)| {
        let (value, next): (u32, u32) = (round(value), round(next));
        [value, value << 16, value | next << 16, next << 16]
    });
    let expected: Vec<_> = expected.collect();
    job(1, |rank| {
        let out = rank.buffer(values.len())?;
        rank.compute(Grid::new(1, 256), simt::to_bf16(&rank.buffer_from(&values)?, &out))?;
        assert_same(&rank.read(&out)?, &expected, ());
        Ok(())
    });
}

#[test]
fn fp8_conversions_give_the_nearest_value_and_ties_go_to_even() {
    let value_of = |code: u8| match (i32::from(code >> 3), f64::from(code & 7)) {
        (0, mantissa) => mantissa / 512.0,
        (exponent, mantissa) => (1.0 + mantissa / 8.0) * 2_f64.powi(exponent - 7),
    };
    let table: Vec<_> = (0..0x7f).map(value_of).collect();
    let nearest = |value: f32| {
        let size = f64::from(value.abs()).min(448.0);
        let miss = |code: u8| ((table[usize::from(code)] - size).abs().to_bits(), code % 2);
        let code = (0..0x7f).min_by_key(|&code| miss(code)).unwrap();
        match value.is_nan() {
            true => (0x7f, 0x7fff_ffff),
            false => (
                code | u8::from(value.is_sign_negative()) << 7,
                (value_of(code) as f32).copysign(value).to_bits(),
            ),
        }
    };
    // Every FP8 and every tie, with the values on both sides of them.
    let values = (0..1 << 13).flat_map(|high| [0, 1, 0x7ffff].map(|low| high << 19 | low));
    let values: Vec<_> = values.map(f32::from_bits).collect();
    let (codes, wide): (Vec<u8>, Vec<u32>) = values.iter().map(|&value| nearest(value)).unzip();
    job(1, |rank| {
        let (packed, widened) = (rank.buffer::<u8>(codes.len())?, rank.buffer::<u32>(wide.len())?);
        let values = rank.buffer_from(&values)?.cast()?;
        rank.compute(Grid::new(1, 256), simt::to_fp8(&values, &packed.cast()?, &widened.cast()?))?;
        assert_same(&rank.read(&packed)?, &codes, "packed");
        assert_same(&rank.read(&widened)?, &wide, "widened");
        Ok(())
    });
}

#[test]
fn fma_rounds_once_and_plain_arithmetic_twice() {
    let mut random = fastrand::Rng::with_seed(1);
    let cancelling = (0..1000).map(|_| (random.f32(), random.f32())).map(|(a, b)| [a, b, -(a * b)]);
    let cases: Vec<_> =
        cancelling.chain([[1e-30, 1e-10, 1e-42], [f32::MAX, 2.0, f32::MIN]]).collect();
    let expected: Vec<_> = cases.iter().map(|&[a, b, c]| [a.mul_add(b, c), a * b + c]).collect();
    job(1, |rank| {
        let out = rank.buffer(cases.len())?;
        rank.compute(Grid::new(1, 64), simt::multiply_add(&rank.buffer_from(&cases)?, &out))?;
        assert_same(&rank.read(&out)?, &expected, ());
        Ok(())
    });
}

#[test]
fn scalars_and_structs_arrive_as_they_were_passed() {
    job(1, |rank| {
        let (window, out) = (rank.window("input", 3)?, rank.buffer(32)?);
        rank.stream.write(&window.local(), &[70, 71, 72])?;
        let (wide, plain) =
            (Vec16([6, 0, 0, 7]), Plain { long: 9 << 50, float: 0.1, shorts: [0, 11] });
        let bundle = BundleArg { tag: 13, window: &window.slice(1..)?, out: &out };
        let call = simt::parameters(201, 2 << 40, -3, 4.5, -5, wide, 8.25, plain, 60_000, bundle);
        rank.compute(Grid::new(1, 32), call)?;
        let (float, signed) = (|value: f32| value.to_bits().into(), i64::cast_unsigned);
        let scalars = [201, 2 << 40, signed(-3), float(4.5), signed(-5), 6, 7, 8.25_f64.to_bits()];
        let expected = [&scalars[..], &[9 << 50, float(0.1), 11, 60_000, 13, 72]].concat();
        assert_same(rank.read(&out)?.as_flattened(), &expected.repeat(32), ());
        Ok(())
    });
}

#[test]
fn a_broadcast_gives_each_group_its_own_leaders_value() {
    job(1, |rank| {
        for width in WIDTHS {
            let out = rank.buffer(THREADS)?;
            rank.compute(Grid::new(1, THREADS), simt::broadcast(width, &out))?;
            let leaders = (0..THREADS).map(|me| (me - me % width) as u64);
            let expected: Vec<_> = leaders.map(|leader| [!leader, leader]).collect();
            assert_same(&rank.read(&out)?, &expected, width);
        }
        Ok(())
    });
}
