//! What needs peers' memory to be mapped, and so holds for the direct team alone.

use warpwire::{ErrorKind, Requirements, Result, Route};
use warpwire_suite::mapped;
use warpwire_suite::support::THREADS;

use crate::common::{Rank, Setup, assert_error, assert_same, patterned};

const CHUNK: usize = 1001;

/// Each rank's pattern in its chunk, or zeros if it is not in `team`.
fn chunks(rank: &Rank, team: &[usize], round: usize) -> Vec<u32> {
    let chunk =
        |peer| if team.contains(&peer) { patterned(peer, round, CHUNK) } else { vec![0; CHUNK] };
    (0..rank.size()).flat_map(chunk).collect()
}

/// Stores to and loads from the direct team, which must be `team`.
pub(crate) fn check_direct_team(rank: &Rank, team: &[usize]) -> Result<()> {
    let direct = (0..rank.size()).filter(|&peer| rank.route(peer) == Some(Route::Direct));
    assert_eq!(direct.collect::<Vec<_>>(), team);

    let (inbox, seen) =
        (rank.window("inbox", rank.size() * CHUNK)?, rank.buffer(rank.size() * CHUNK)?);
    for by_barrier in [0, 1] {
        let devcomm = rank.devcomm(Requirements::new().signals(1).barriers(1))?;
        rank.launch(&devcomm, mapped::store_to_peers([by_barrier, by_barrier], &inbox, &seen))?;
        assert_same(&rank.read(&seen)?, &chunks(rank, team, by_barrier), by_barrier);
    }

    let outbox = rank.window("outbox", 3 + CHUNK)?.slice(3..)?;
    rank.stream.write(&outbox.local(), &patterned(rank.rank(), 2, CHUNK))?;
    rank.launch(&rank.devcomm(Requirements::new())?, mapped::load_from_peers(&outbox, &seen))?;
    assert_same(&rank.read(&seen)?, &chunks(rank, team, 2), "loads");
    Ok(())
}

#[test]
fn peer_views_can_be_stored_to_and_loaded_from() {
    Setup::mapped().run(3, |rank| check_direct_team(rank, &[0, 1, 2]));
}

#[test]
fn uneven_hosts_map_only_their_own_ranks() {
    Setup::mapped()
        .with(|job| job.hosts(2))
        .run(3, |rank| check_direct_team(rank, if rank.rank() < 2 { &[0, 1] } else { &[2] }));
}

#[test]
fn system_atomics_hold_across_ranks() {
    let tickets = Setup::mapped().run(3, |rank| {
        let (next, tickets) = (rank.window("next", 1)?, rank.buffer(THREADS)?);
        rank.launch(&rank.devcomm(Requirements::new())?, mapped::draw_tickets(&next, &tickets))?;
        rank.read(&tickets)
    });
    let mut tickets = tickets.concat();
    tickets.sort_unstable();
    assert_eq!(tickets, (0..3 * THREADS as u64).collect::<Vec<_>>());
}

#[test]
fn a_peer_view_ends_where_its_view_does() {
    Setup::mapped().run(2, |rank| {
        let (window, devcomm) = (rank.window("guarded", 16)?, rank.devcomm(Requirements::new())?);
        let outcome = rank.run(&devcomm, mapped::store_past_the_end(&window.slice(4..12)?));
        assert_error(outcome, ErrorKind::Kernel, &["index 8 is out of bounds: the length is 8"]);
        rank.barrier()?;
        assert_eq!(rank.read(&window.local())?, [0; 16]);
        Ok(())
    });
}
