//! Chaos mode catches kernels that are wrong but work on one host, and passes their corrected twins.

use warpwire::{Requirements, Result};
use warpwire_suite::chaos::{fetch, fetch_hastily};
use warpwire_suite::script::flag;
use warpwire_suite::teams::WORLD;

use crate::common::{Rank, Setup, patterned};
use crate::script::{Player, Step, barrier, fill, filling, flush, observe, put, signal, wait};

const LEN: usize = 512;
const ROUNDS: usize = 40;
/// One batch of rounds nearly always does. On a busy machine, the proxy may run so seldom that its
/// delays have all passed by then.
const MOST_BATCHES: usize = 50;

/// `batch(rank, corrected)` runs [`ROUNDS`] rounds, and says whether all gave the right data.
fn check(batch: impl Fn(&Rank, bool) -> Result<bool> + Sync) {
    let passes =
        |setup: &Setup, corrected| !setup.run(2, |rank| batch(rank, corrected)).contains(&false);
    assert!(passes(&Setup::emulated(), false), "the mistake shows even on the direct route");
    for seed in 1..=3 {
        let chaos = Setup::emulated().with(|job| job.chaos(seed));
        assert!(
            (0..MOST_BATCHES).any(|_| !passes(&chaos, false)),
            "seed {seed} misses the mistake"
        );
        assert!(passes(&chaos, true), "seed {seed} fails the corrected kernel");
    }
}

/// In each round, `send(peer, row, goal, corrected)` takes the first bytes of the window to a new row
/// of the peer's, and waits for the peer's own. Signal 0 reaches `goal` if each round adds one.
fn check_script(send: impl Fn(usize, usize, u64, bool) -> Vec<Step> + Sync) {
    check(|rank, corrected| {
        let player = Player::with(rank, (1 + ROUNDS) * LEN, Requirements::new().contexts(2))?;
        let mut steps = Vec::new();
        for round in 1..=ROUNDS {
            steps.push(fill(0, LEN, 2 * round + rank.rank()));
            steps.extend(send(rank.next(), round * LEN, round as u64, corrected));
            steps.extend([observe(round * LEN, round * LEN, LEN), flush()]);
        }
        player.play(&steps)?;
        let sent = (1..=ROUNDS).flat_map(|round| filling(2 * round + rank.next(), LEN));
        Ok(sent.eq(player.seen(LEN..(1 + ROUNDS) * LEN)?))
    });
}

#[test]
fn reading_an_inbox_without_waiting_for_its_signal() {
    check_script(|peer, row, goal, corrected| {
        // A relaxed barrier keeps the ranks in step, and promises nothing about puts.
        let mut steps = vec![put(peer, row, 0, LEN).adding(0, 1), barrier(WORLD, 0..0)];
        steps.extend(corrected.then(|| wait(0, goal)));
        steps
    });
}

#[test]
fn reusing_a_source_without_a_flush() {
    check_script(|peer, row, goal, corrected| {
        let mut steps = vec![put(peer, row, 0, LEN).adding(0, 1)];
        steps.extend(corrected.then(flush));
        steps.extend([fill(0, LEN, 0), wait(0, goal)]);
        steps
    });
}

#[test]
fn trusting_a_weak_signal_for_an_earlier_put() {
    check_script(|peer, row, goal, corrected| {
        let strength = if corrected { 0 } else { flag::WEAK };
        vec![put(peer, row, 0, LEN), signal(peer, 0, 1).with(strength), wait(0, goal)]
    });
}

#[test]
fn trusting_a_flush_and_a_barrier_that_does_not_cover_the_put() {
    check_script(|peer, row, _, corrected| {
        let covered = if corrected { 0..2 } else { 0..1 };
        vec![put(peer, row, 0, LEN).on(1), flush().on(1), barrier(WORLD, covered)]
    });
}

#[test]
fn trusting_a_flush_and_a_signal_on_another_context() {
    check_script(|peer, row, goal, corrected| {
        let signal = signal(peer, 0, 1).on(usize::from(corrected));
        vec![put(peer, row, 0, LEN).on(1), flush().on(1), signal, wait(0, goal)]
    });
}

#[test]
fn trusting_a_flush_and_a_weak_signal() {
    check_script(|peer, row, goal, corrected| {
        let strength = if corrected { 0 } else { flag::WEAK };
        vec![put(peer, row, 0, LEN), flush(), signal(peer, 0, 1).with(strength), wait(0, goal)]
    });
}

#[test]
fn reading_a_get_without_a_flush() {
    check(|rank, corrected| {
        let (data, landing) = (rank.window("data", ROUNDS * LEN)?, rank.window("landing", LEN)?);
        rank.stream.write(&data.local(), &patterned(rank.rank(), 0, ROUNDS * LEN))?;
        let (result, devcomm) = (rank.buffer(ROUNDS * LEN)?, rank.devcomm(Requirements::new())?);
        for row in (0..ROUNDS).map(|round| round * LEN..(round + 1) * LEN) {
            let (data, result) = (&data.slice(row.clone())?, &result.slice(row)?);
            let call = if corrected {
                fetch(data, &landing, result)
            } else {
                fetch_hastily(data, &landing, result)
            };
            rank.launch(&devcomm, call)?;
        }
        let right = rank.read(&result)? == patterned(rank.next(), 0, ROUNDS * LEN);
        rank.barrier().map(|()| right)
    });
}
