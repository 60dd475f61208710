//! Teams have the right members, positions and neighbours.

use warpwire::{Grid, Result};
use warpwire_suite::teams::{self, DIRECT, RAIL, REACH, WORLD};

use crate::common::{Rank, Setup, job};

/// Checks that narrowing `base` by `strides` gives a team of `members`.
#[track_caller]
fn check(rank: &Rank, base: usize, strides: &[[usize; 3]], members: &[i32]) -> Result<()> {
    let (me, size) = (rank.rank() as i32, members.len() as i32);
    let position = |rank| members.iter().position(|&member| member == rank).map(|at| at as i32);
    let after = |steps: i32| members[(position(me).unwrap_or(0) + steps).rem_euclid(size) as usize];
    let mut expected = [&[size, me], members].concat();
    expected.extend((0..size).chain(-REACH..=REACH).map(after));
    expected.extend((0..rank.size() as i32).map(|rank| position(rank).unwrap_or(-1)));

    let out = rank.buffer(expected.len())?;
    rank.compute(Grid::new(1, 32), teams::describe_team(base, &rank.buffer_from(strides)?, &out))?;
    assert_eq!(rank.read(&out)?, expected, "team {base} narrowed by {strides:?}");
    Ok(())
}

#[test]
fn strided_teams_nest_and_need_not_hold_the_caller() {
    job(7, |rank| {
        check(rank, WORLD, &[], &[0, 1, 2, 3, 4, 5, 6])?;
        check(rank, WORLD, &[[1, 2, 3]], &[1, 3, 5])?;
        check(rank, WORLD, &[[2, 1, 3]], &[2, 3, 4])?;
        check(rank, WORLD, &[[4, usize::MAX, 1]], &[4])?;
        check(rank, WORLD, &[[0, 2, 4], [1, 2, 2]], &[2, 6])?;
        check(rank, WORLD, &[[1, 1, 6], [1, 2, 3], [1, 1, 2]], &[4, 6])
    });
}

#[test]
fn on_one_host_all_are_direct_and_each_is_its_own_rail() {
    Setup::mapped().run(3, |rank| {
        check(rank, DIRECT, &[], &[0, 1, 2])?;
        check(rank, DIRECT, &[[0, 2, 2]], &[0, 2])?;
        check(rank, RAIL, &[], &[rank.rank() as i32])
    });
}

#[test]
fn hosts_of_two_and_one_leave_a_rank_without_a_rail_peer() {
    Setup::mapped().with(|job| job.hosts(2)).run(3, |rank| {
        let direct: [&[i32]; 3] = [&[0, 1], &[0, 1], &[2]];
        let rail: [&[i32]; 3] = [&[0, 2], &[1], &[0, 2]];
        check(rank, WORLD, &[], &[0, 1, 2])?;
        check(rank, DIRECT, &[], direct[rank.rank()])?;
        check(rank, RAIL, &[], rail[rank.rank()])
    });
}

#[test]
fn a_rail_can_be_strided() {
    Setup::mapped().with(|job| job.hosts(3)).run(6, |rank| {
        let first = rank.rank() as i32 % 2;
        check(rank, RAIL, &[], &[first, first + 2, first + 4])?;
        check(rank, RAIL, &[[0, 2, 2]], &[first, first + 4])
    });
}
