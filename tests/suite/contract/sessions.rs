//! Barriers in two halves, over chosen contexts, and of each kind at once.

use std::time::Duration;

use warpwire::{ErrorKind, Requirements};
use warpwire_suite::script::op;
use warpwire_suite::teams::{DIRECT, RAIL, WORLD};

use crate::common::{Setup, assert_error, assert_same, job};
use crate::script::{
    Player, arrive, barrier, dawdle, fill, filling, flush, get, observe, put, signal, step,
    transfer, wait,
};

const LATE: Duration = Duration::from_millis(2);

#[test]
fn one_barrier_shows_both_direct_stores_and_network_puts() {
    const LEN: usize = 30_000;
    job(5, |rank| {
        let (me, player) = (rank.rank(), Player::new(rank, 6 * LEN)?);
        for round in 0..3 {
            let mut steps = vec![fill(5 * LEN, LEN, 5 * round + me)];
            steps.extend((me == 2 * round).then(|| dawdle(LATE)));
            steps.extend(
                (0..5).map(|peer| transfer(op::STORE_OR_PUT, peer, me * LEN, 5 * LEN, LEN)),
            );
            steps.extend([
                barrier(WORLD, 0..1),
                observe(0, 0, 5 * LEN),
                flush(),
                barrier(WORLD, 0..0),
            ]);
            player.play(&steps)?;
            let sent: Vec<_> = (0..5).flat_map(|peer| filling(5 * round + peer, LEN)).collect();
            assert_same(&player.seen(0..5 * LEN)?, &sent, round);
        }
        Ok(())
    });
}

#[test]
fn arriving_waits_for_nobody_and_the_second_half_waits_for_all() {
    const LEN: usize = 1000;
    job(3, |rank| {
        let (me, player) = (rank.rank(), Player::new(rank, 4 * LEN)?);
        // Each rank arrives only when the one before it has, and has gone on to tell it.
        let mut steps = vec![fill(3 * LEN, LEN, me), wait(0, u64::from(me > 0)), dawdle(LATE)];
        steps.extend((0..3).map(|peer| put(peer, me * LEN, 3 * LEN, LEN)));
        steps.extend([arrive(WORLD, 0..1), signal(rank.next(), 0, 1), step(op::DEPART)]);
        steps.extend([observe(0, 0, 3 * LEN), flush()]);
        player.play(&steps)?;
        assert_same(
            &player.seen(0..3 * LEN)?,
            &[0, 1, 2].map(|peer| filling(peer, LEN)).concat(),
            (),
        );
        Ok(())
    });
}

/// Rank 0 only sends, on the last context named, so it is through each barrier and at the next while
/// its arrival on that context is still behind its put.
#[test]
fn a_barrier_covers_the_contexts_it_names_however_far_ahead_a_peer_is() {
    const LEN: usize = 200_000;
    let named = [0..4, 0..4, 1..3, 0..2, 3..4, 0..4].into_iter().cycle().take(18);
    job(2, |rank| {
        let player = Player::with(rank, 19 * LEN, Requirements::new().contexts(4))?;
        let mut steps = vec![fill(18 * LEN, LEN, 1)];
        for (round, contexts) in named.clone().enumerate() {
            let (at, last) = (round * LEN, contexts.end - 1);
            steps.extend(match rank.rank() {
                0 => [put(1, at, 18 * LEN, LEN).on(last), barrier(WORLD, contexts)],
                _ => [barrier(WORLD, contexts), observe(at, at, LEN)],
            });
            steps.extend((round % 4 == 3).then(|| barrier(WORLD, 2..2)));
        }
        player.play(&steps)?;
        if rank.rank() == 1 {
            assert_same(&player.seen(0..18 * LEN)?, &filling(1, LEN).repeat(18), ());
        }
        rank.barrier()
    });
}

#[test]
fn a_barrier_cannot_name_a_context_that_the_devcomm_lacks() {
    job(1, |rank| {
        let outcome = Player::new(rank, 0)?.play(&[barrier(WORLD, 0..2)]);
        assert_error(
            outcome,
            ErrorKind::Kernel,
            &["contexts 0..2 are out of range: the devcomm has 1"],
        );
        Ok(())
    });
}

/// In each round, each member stores a mark, one of them late, and after the barrier it gets the
/// marks of all. The blocks make different numbers of rounds, so that shared counts would not add up.
#[test]
fn world_direct_rail_and_hybrid_barriers_of_one_index_run_at_once_on_any_hosts() {
    const MARK: usize = 16;
    const HALF: usize = 4096;
    for ranks in [3, 5] {
        Setup::any_route().each(ranks, |route, setup| {
            let hosts = route.hosts(ranks);
            setup.run(ranks, |rank| {
                let me = rank.rank();
                let home = hosts.iter().find(|host| host.contains(&me)).unwrap();
                let rail = hosts.iter().filter_map(|host| host.clone().nth(me - home.start));
                let kinds: [(_, Vec<_>); 4] = [
                    (barrier(WORLD, 0..0), (0..ranks).collect()),
                    (barrier(DIRECT, 0..4), home.clone().collect()),
                    (barrier(RAIL, 1..3), rail.collect()),
                    (step(op::HYBRID_BARRIER), (0..ranks).collect()),
                ];
                let (mut steps, mut expected) = (Vec::new(), Vec::new());
                for (block, (meet, members)) in kinds.into_iter().enumerate() {
                    for round in 0..2 + block {
                        let at = (8 * block + round) * MARK;
                        let late = members[round % members.len()] == me;
                        let mut own = Vec::from_iter(late.then(|| dawdle(LATE)));
                        own.extend([fill(at, MARK, at + me), meet]);
                        for &peer in &members {
                            own.push(get(peer, HALF + expected.len(), at, MARK));
                            expected.extend(filling(at + peer, MARK));
                        }
                        own.push(flush());
                        steps.extend(own.into_iter().map(|step| step.by(block).on(block)));
                    }
                }
                let player = Player::with(rank, 2 * HALF, Requirements::new().contexts(4))?;
                player.play(&steps)?;
                assert_same(&player.held(HALF..HALF + expected.len())?, &expected, (ranks, me));
                rank.barrier()
            });
        });
    }
}
