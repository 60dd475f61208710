//! A barrier releases nobody early, and makes its members' earlier puts visible.

use warpwire::{DevComm, Requirements, Result};
use warpwire_suite::barriers::{self, ROUNDS};
use warpwire_suite::support::{THREADS, WIDTHS, pattern};

use crate::common::{Rank, assert_same, job};

/// Runs barriers among the ranks that are equal modulo `stride`, by groups of `width`.
fn check_rounds(rank: &Rank, devcomm: &DevComm, width: usize, stride: usize) -> Result<()> {
    let (ranks, salt) = (rank.size(), width + stride);
    let (seen, inbox) = (rank.buffer(ROUNDS * ranks)?, rank.window("inbox", ROUNDS * ranks)?);
    rank.launch(devcomm, barriers::barrier_rounds([width, stride, salt], &inbox, &seen))?;
    let expected = (0..ROUNDS * ranks).map(|slot| match (slot / ranks, slot % ranks) {
        (round, peer) if peer % stride == rank.rank() % stride => pattern(peer, salt, round),
        _ => 0,
    });
    assert_same(&rank.read(&seen)?, &expected.collect::<Vec<_>>(), (width, stride));
    Ok(())
}

#[test]
fn any_group_can_hold_a_barrier_even_with_more_peers_than_threads() {
    job(6, |rank| {
        let devcomm = rank.devcomm(Requirements::new().barriers(1))?;
        WIDTHS.into_iter().try_for_each(|width| check_rounds(rank, &devcomm, width, 1))
    });
}

#[test]
fn sub_teams_share_one_barrier_at_once_and_in_turn() {
    job(5, |rank| {
        let devcomm = rank.devcomm(Requirements::new().barriers(1))?;
        [2, 1, 3, 5, 1].into_iter().try_for_each(|stride| check_rounds(rank, &devcomm, 32, stride))
    });
}

#[test]
fn a_barriers_epoch_crosses_each_power_of_two() {
    job(3, |rank| {
        [16, 31, 32, 63, 64].into_iter().try_for_each(|bits| {
            let wanted = warpwire_runtime::requirements::starting_at(
                ((1_u128 << bits) - 3) as u64,
                Requirements::new().barriers(1),
            );
            check_rounds(rank, &rank.devcomm(wanted)?, THREADS, 1)
        })
    });
}
