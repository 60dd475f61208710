//! Weak signals, signals in a window, and resets and shadows.

use std::time::Duration;

use warpwire::{ErrorKind, Requirements};
use warpwire_suite::script::{flag, op};
use warpwire_suite::teams::WORLD;

use crate::common::{SHORT, assert_error, assert_same, job};
use crate::script::{
    Player, barrier, dawdle, fill, filling, flush, observe, on_signal, put, put_value, read,
    signal, wait,
};

#[test]
fn a_weak_signal_implies_all_of_its_own_put_and_a_later_strong_one_implies_it() {
    // The last two take several pieces of staging.
    const LENGTHS: [usize; 6] = [0, 8, 9, 5000, 300_001, 600_000];
    let room = LENGTHS[5];
    job(2, |rank| {
        let (player, peer) = (Player::new(rank, 7 * room)?, rank.next());
        let mut steps = vec![fill(6 * room, room, rank.rank())];
        for (row, len) in LENGTHS.into_iter().enumerate() {
            steps.push(put(peer, row * room, 6 * room, len).adding(row, 1).with(flag::WEAK));
        }
        steps.extend([signal(peer, 6, 7).with(flag::WEAK), signal(peer, 7, 1)]);
        for (row, len) in LENGTHS.into_iter().enumerate() {
            steps.extend([wait(row, 1), observe(row * room, row * room, len)]);
        }
        steps.extend([wait(7, 1), read(6), flush()]);
        assert_eq!(player.play(&steps)?, [[7, 0]]);
        for (row, len) in LENGTHS.into_iter().enumerate() {
            assert_same(&player.seen(row * room..row * room + len)?, &filling(peer, len), len);
        }
        Ok(())
    });
}

#[test]
fn a_signal_in_a_window_sums_all_ranks_implies_puts_and_outlives_a_devcomm() {
    const LEN: usize = 4000;
    job(3, |rank| {
        let (me, mut player) = (rank.rank(), Player::new(rank, 7 * LEN)?);
        for round in 0..2 {
            let (inbox, goal) = ((1 + 3 * round) * LEN, (round as u64 + 1) * (7 << 33));
            let mut steps = vec![fill(0, LEN, 3 * round + me)];
            for peer in 0..3 {
                let put = put(peer, inbox + me * LEN, 0, LEN);
                steps.push(put.adding(2, 1 << (33 + me)).with(flag::IN_WINDOW));
            }
            steps.extend([wait(2, goal).with(flag::IN_WINDOW), observe(0, inbox, 3 * LEN)]);
            steps.extend([1, 2, 3].map(|cell| read(cell).with(flag::IN_WINDOW)));
            steps.extend([read(2), flush()]);
            assert_eq!(player.play(&steps)?, [[0, 0], [goal, 0], [0, 0], [0, 0]]);
            let sent: Vec<_> = (0..3).flat_map(|peer| filling(3 * round + peer, LEN)).collect();
            assert_same(&player.seen(0..3 * LEN)?, &sent, round);
            player.devcomm = rank.devcomm(Requirements::new().signals(3))?;
        }
        Ok(())
    });
}

#[test]
fn a_timeout_gives_the_place_of_a_signal_in_a_window() {
    job(1, |rank| {
        let player = Player::with(rank, 0, Requirements::new().timeout(SHORT))?;
        let words = "the signal at byte 128 of a window on context 0 to reach 4; it is 0";
        assert_error(
            player.play(&[wait(1, 4).with(flag::IN_WINDOW)]),
            ErrorKind::Timeout,
            &[words],
        );
        Ok(())
    });
}

#[test]
fn a_reset_clears_the_adds_of_every_route_and_the_shadow() {
    job(3, |rank| {
        let (player, world) = (Player::new(rank, 0)?, barrier(WORLD, 0..1));
        for place in [0, flag::IN_WINDOW] {
            let add = |value| (0..3).map(move |peer| signal(peer, 1, value));
            let mut steps: Vec<_> = add(100).collect();
            steps.extend([on_signal(op::EXPECT, 1, 9), world, read(1)]);
            steps.extend([on_signal(op::RESET, 1, 0), read(1), world]);
            steps.extend(add(2).chain([world, read(1)]));
            let steps: Vec<_> = steps.into_iter().map(|step| step.with(place)).collect();
            assert_eq!(player.play(&steps)?, [[300, 9], [0, 0], [6, 0]], "flags {place}");
        }
        Ok(())
    });
}

#[test]
fn follow_passes_over_each_value_once() {
    job(2, |rank| {
        let (player, world) = (Player::new(rank, 0)?, barrier(WORLD, 0..1));
        let (add, follow) =
            (|value| signal(rank.next(), 3, value), |ahead| on_signal(op::FOLLOW, 3, ahead));
        let steps =
            [add(5), world, follow(2), follow(0), world, add(1), add(3), follow(4), read(3)];
        assert_eq!(player.play(&steps)?, [[0, 5], [5, 5], [5, 9], [9, 9]]);
        Ok(())
    });
}

#[test]
fn shadows_let_a_replayed_graph_wait_for_each_rounds_own_data() {
    const LEN: usize = 3000;
    job(2, |rank| {
        let (player, peer) = (Player::new(rank, 4 * LEN)?, rank.next());
        // Rank 1 is late, so a wait that earlier rounds could satisfy would see their data.
        let late = dawdle(Duration::from_millis(rank.rank() as u64));
        let (grid, call, notes) = player.prepare(&[
            late,
            put(peer, LEN, 0, LEN).adding(0, 3),
            on_signal(op::EXPECT, 0, 3),
            on_signal(op::WAIT_SHADOW, 0, 0),
            observe(0, LEN, LEN),
            late,
            put(peer, 2 * LEN, 0, LEN).adding(1, 1),
            on_signal(op::FOLLOW, 1, 1),
            observe(LEN, 2 * LEN, LEN),
            read(0),
            flush(),
            barrier(WORLD, 0..0),
        ])?;
        let graph = rank.stream.capture(|| player.devcomm.launch(&rank.stream, grid, &call))?;
        let source = player.memory.local().slice(..LEN)?;
        for round in 0..5 {
            rank.stream.write(&source, &filling(2 * round + rank.rank(), LEN))?;
            rank.stream.replay(&graph)?;
            assert_same(
                &player.seen(0..2 * LEN)?,
                &filling(2 * round + peer, LEN).repeat(2),
                round,
            );
            let (notes, done) = (rank.read(&notes)?, round as u64 + 1);
            assert_eq!([notes[7], notes[9]], [[done - 1, done], [3 * done; 2]]);
        }
        Ok(())
    });
}

#[test]
fn deferred_operations_arrive_whether_or_not_another_follows() {
    job(2, |rank| {
        let (player, peer) = (Player::new(rank, 4000)?, rank.next());
        let deferred = [put(peer, 1000, 0, 1000), put_value(peer, 2000, 77), signal(peer, 0, 1)]
            .map(|step| step.with(flag::DEFERRED));
        for (round, followed) in [(1, true), (2, false)] {
            let mut steps = vec![fill(0, 1000, 2 * round + rank.rank())];
            steps.extend(deferred);
            steps.extend(followed.then(|| signal(peer, 1, 1)));
            // Both ranks wait here, so nothing else can ring the doorbell.
            steps.extend([wait(0, round as u64), observe(0, 1000, 1008)]);
            steps.extend([flush(), barrier(WORLD, 0..0)]);
            player.play(&steps)?;
            let sent = [filling(2 * round + peer, 1000), 77_u64.to_ne_bytes().into()].concat();
            assert_same(&player.seen(0..1008)?, &sent, followed);
        }
        Ok(())
    });
}

#[test]
fn one_fence_serves_many_released_operations() {
    const PART: usize = 500;
    const LEN: usize = 20 * PART;
    job(2, |rank| {
        let (player, peer) = (Player::new(rank, 2 * LEN)?, rank.next());
        for round in 1..=3 {
            let mut steps = vec![fill(0, LEN, 2 * round + rank.rank())];
            for at in (0..LEN).step_by(PART) {
                let fenced = if at == 0 { flag::FENCED } else { 0 };
                steps.push(put(peer, LEN + at, at, PART).with(flag::RELEASED | fenced));
            }
            steps.extend([signal(peer, 0, 1).with(flag::RELEASED), wait(0, round as u64)]);
            steps.extend([observe(0, LEN, LEN), flush(), barrier(WORLD, 0..0)]);
            player.play(&steps)?;
            assert_same(&player.seen(0..LEN)?, &filling(2 * round + peer, LEN), round);
        }
        Ok(())
    });
}
