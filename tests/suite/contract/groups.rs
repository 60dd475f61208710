//! Every kind of group can put, get and signal, and a put sends what its group stored before it.

use warpwire::{Grid, Requirements};
use warpwire_suite::support::{THREADS, WIDTHS, pattern};
use warpwire_suite::transfers::{self, BUFFER, SHARED, WINDOW, row_len};

use crate::common::{assert_same, job, patterned};

/// Room for the rows of any width.
const LEN: usize = 8 * THREADS;

/// A width, a local side, and a round that gives the case its own data.
fn cases() -> impl Iterator<Item = [usize; 3]> {
    let pairs =
        WIDTHS.into_iter().flat_map(|width| [WINDOW, BUFFER, SHARED].map(|side| (width, side)));
    pairs.enumerate().map(|(round, (width, side))| [width, side, round])
}

fn grid() -> Grid {
    Grid::new(1, THREADS).shared_bytes(4 * LEN)
}

#[test]
fn a_put_sends_what_its_group_stored_in_a_window_a_buffer_or_shared_memory() {
    job(3, |rank| {
        let (window, inbox) = (rank.window("local", LEN)?, rank.window("inbox", LEN)?);
        let (buffer, seen) = (rank.buffer(LEN)?, rank.buffer(LEN)?);
        for case @ [width, _, round] in cases() {
            let (groups, len) = (THREADS / width, THREADS / width * row_len(width));
            let devcomm = rank.devcomm(Requirements::new().signals(groups + 1))?;
            let call = transfers::put_rows(case, &window, &buffer, &inbox, &seen);
            devcomm.launch(&rank.stream, grid(), call)?;
            assert_same(&rank.read(&seen)?[..len], &patterned(rank.previous(), round, len), case);
            assert_same(&rank.settle(&devcomm, groups)?, &vec![1; groups], case);
        }
        Ok(())
    });
}

#[test]
fn a_get_can_be_read_after_a_flush_in_a_window_a_buffer_or_shared_memory() {
    job(3, |rank| {
        let (window, outbox) = (rank.window("local", LEN)?, rank.window("outbox", LEN)?);
        let (buffer, seen) = (rank.buffer(LEN)?, rank.buffer(LEN)?);
        let devcomm = rank.devcomm(Requirements::new().barriers(1))?;
        for case @ [width, _, round] in cases() {
            let len = THREADS / width * row_len(width);
            let call = transfers::get_rows(case, &window, &buffer, &outbox, &seen);
            devcomm.launch(&rank.stream, grid(), call)?;
            assert_same(&rank.read(&seen)?[..len], &patterned(rank.next(), round, len), case);
        }
        Ok(())
    });
}

#[test]
fn a_group_sends_its_leaders_value_and_signals_once() {
    job(3, |rank| {
        let (inbox, seen) = (rank.window("inbox", THREADS)?, rank.buffer(THREADS)?);
        for width in WIDTHS {
            let groups = THREADS / width;
            let devcomm = rank.devcomm(Requirements::new().signals(groups + 1))?;
            rank.launch(&devcomm, transfers::put_values(width, &inbox, &seen))?;
            let leaders = (0..THREADS).map(|me| pattern(rank.previous(), width, me - me % width));
            assert_same(&rank.read(&seen)?, &leaders.collect::<Vec<_>>(), width);
            assert_same(&rank.settle(&devcomm, groups)?, &vec![3; groups], width);
        }
        Ok(())
    });
}

#[test]
fn a_narrow_value_leaves_its_neighbours_alone() {
    job(2, |rank| {
        let (inbox, mut expected) = (rank.window("inbox", 96)?, [0xee; 96]);
        rank.stream.write(&inbox.local(), &expected)?;
        let devcomm = rank.devcomm(Requirements::new().signals(1))?;
        rank.launch(&devcomm, transfers::put_narrow_values(&inbox, 0x0807_0605_0403_0201))?;
        for (at, len) in [(1, 1), (18, 2), (35, 3), (52, 4), (72, 8)] {
            expected[at..at + len].copy_from_slice(&[1, 2, 3, 4, 5, 6, 7, 8][..len]);
        }
        assert_eq!(rank.read(&inbox.local())?, expected);
        Ok(())
    });
}
