//! The examples' kernels, with awkward rank counts, many blocks and late ranks.

use std::time::Duration;

use warpwire::{Grid, Requirements, Result};
use warpwire_suite::all_to_all::all_to_all;
use warpwire_suite::ring::ring_all_gather;

use crate::common::{Rank, assert_same, job, patterned};

/// Does not divide among blocks, and leaves the last ones nothing.
const CHUNK: usize = 601;

/// Runs three rounds on a new devcomm, with `before` ahead of each launch.
fn check_all_to_all(rank: &Rank, blocks: usize, before: impl Fn(u64)) -> Result<()> {
    let (me, ranks) = (rank.rank(), rank.size());
    let (send, recv) = (rank.window("send", ranks * CHUNK)?, rank.window("recv", ranks * CHUNK)?);
    let devcomm = rank.devcomm(Requirements::new().signals(blocks + 1).barriers(blocks))?;
    for round in 1..=3 {
        let outgoing = |from| patterned(from, round as usize, ranks * CHUNK);
        rank.stream.write(&send.local(), &outgoing(me))?;
        before(round);
        let call = all_to_all(&send.cast()?, &recv.cast()?, round);
        devcomm.launch(&rank.stream, Grid::new(blocks, 64), call)?;
        let expected = (0..ranks).flat_map(|from| outgoing(from)[me * CHUNK..][..CHUNK].to_vec());
        assert_same(&rank.read(&recv.local())?, &expected.collect::<Vec<_>>(), (ranks, round));
    }
    assert_eq!(rank.settle(&devcomm, blocks)?, vec![3 * ranks as u64; blocks]);
    Ok(())
}

fn check_ring(rank: &Rank) -> Result<()> {
    let data = rank.window("data", rank.size() * CHUNK)?;
    let mine = data.local().slice(rank.rank() * CHUNK..(rank.rank() + 1) * CHUNK)?;
    rank.stream.write(&mine, &patterned(rank.rank(), 0, CHUNK))?;
    let devcomm = rank.devcomm(Requirements::new().signals(2))?;
    devcomm.launch(&rank.stream, Grid::new(2, 64), ring_all_gather(&data))?;
    let expected: Vec<_> = (0..rank.size()).flat_map(|peer| patterned(peer, 0, CHUNK)).collect();
    assert_same(&rank.read(&data.local())?, &expected, rank.size());
    Ok(())
}

#[test]
fn one_three_and_five_ranks_work() {
    for ranks in [1, 3, 5] {
        job(ranks, |rank| check_ring(rank).and_then(|()| check_all_to_all(rank, 2, drop)));
    }
}

#[test]
fn no_block_takes_anothers_signal() {
    job(3, |rank| check_all_to_all(rank, 24, drop));
}

#[test]
fn it_does_not_matter_who_starts_late_even_on_a_recreated_devcomm() {
    job(3, |rank| {
        (0..3).try_for_each(|late| {
            check_all_to_all(rank, 2, |round| {
                if round == 1 && rank.rank() == late {
                    std::thread::sleep(Duration::from_millis(50));
                }
            })
        })
    });
}
