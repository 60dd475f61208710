//! Copies by the copy engine, and by the threads where it cannot.

use warpwire::{ErrorKind, Grid, Requirements, Result};
use warpwire_suite::bulk::{copy_ranges, pass_on, peek};

use crate::common::{Rank, Setup, assert_error, assert_same, job, patterned, random_bytes};

#[test]
fn any_range_is_copied_exactly() {
    Setup::mapped().run(1, |rank| {
        for room in [128, 1000, 16 << 10] {
            let source = random_bytes(room, 9 * room + 64);
            let (mut ranges, mut expected) = (Vec::new(), Vec::new());
            let whole = room & !15;
            for len in
                [0, 1, 16, 17, 48, whole, whole + 16, 2 * whole, 9 * whole + 16, 9 * whole + 3]
            {
                for (from, skew) in [(0, 0), (16, 32), (1, 0), (0, 4), (7, 7)] {
                    // Guard bytes lie between the targets.
                    expected.resize((expected.len() + 1).next_multiple_of(16) + skew, 0);
                    let to = expected.len();
                    ranges.push([from, to, len]);
                    expected.extend(&source[from..from + len]);
                    if (1..=room.next_multiple_of(16)).contains(&len) {
                        expected[to] ^= 0xff;
                    }
                }
            }
            expected.push(0);
            let (ranges, source) = (rank.buffer_from(&ranges)?, rank.buffer_from(&source)?);
            let (target, each) = (rank.buffer(expected.len())?, room.next_multiple_of(16));
            let grid = Grid::new(1, 64).shared_bytes(2 * each);
            rank.compute(grid, copy_ranges(&ranges, &source, &target, each))?;
            assert_same(&rank.read(&target)?, &expected, room);
        }
        Ok(())
    });
}

#[test]
fn a_signal_guarantees_a_bulk_put() {
    job(3, |rank| {
        for len in [0, 5, 40_000] {
            let devcomm = rank.devcomm(Requirements::new().signals(1))?;
            let (message, seen) =
                (rank.buffer_from(&patterned(rank.rank(), 0, len))?, rank.buffer(len)?);
            let call = pass_on(&message, &rank.window("inbox", len)?, &seen);
            devcomm.launch(&rank.stream, Grid::new(1, 64).shared_bytes(4096), call)?;
            assert_same(&rank.read(&seen)?, &patterned(rank.previous(), 0, len), len);
        }
        Ok(())
    });
}

fn peek_with(rank: &Rank, mistake: u32) -> Result<Vec<u32>> {
    let (words, seen) = (rank.buffer_from(&Vec::from_iter(10..100))?, rank.buffer(4)?);
    rank.compute(Grid::new(1, 32).shared_bytes(256), peek(&words, &seen, mistake))?;
    rank.read(&seen)
}

#[test]
fn the_emulator_shows_a_missing_wait_or_flush() {
    assert_eq!(Setup::emulated().run(1, |rank| peek_with(rank, 0)), [[u32::MAX, 10, 14, 10]]);
}

#[test]
fn mistakes_stop_the_thread_and_nothing_more() {
    Setup::mapped().run(1, |rank| {
        for (mistake, words) in [
            (1, "a bulk buffer needs shared memory"),
            (2, "a bulk buffer needs at least 128 bytes, not 127"),
            (3, "132 bytes do not fit a bulk buffer of 128"),
            // With a load under way.
            (4, "index 4 is out of bounds"),
        ] {
            assert_error(peek_with(rank, mistake), ErrorKind::Kernel, &[words]);
        }
        let seen = peek_with(rank, 0)?;
        assert_eq!([seen[1], seen[3]], [10, 10]);
        Ok(())
    });
}
