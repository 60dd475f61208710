//! What only the emulator does: it finds divergence and races, and repeats a schedule.

use std::collections::HashSet;

use warpwire::{Call, ErrorKind, Grid, Requirements};
use warpwire_suite::{emulator, faults, simt};

use crate::common::{Rank, Setup, assert_error, assert_same, place};

fn with_seed<T: Send>(seed: u64, body: impl Fn(&Rank) -> warpwire::Result<T> + Sync) -> T {
    Setup::emulated().with(|job| job.seed(seed)).run(1, body).remove(0)
}

/// The mistake is found whichever lanes come first.
fn assert_diverges(threads: usize, call: impl Fn(&Rank) -> Call + Sync, words: &[&str]) {
    for seed in 0..4 {
        let outcome = with_seed(seed, |rank| Ok(rank.compute(Grid::new(1, threads), call(rank))));
        assert_error(outcome, ErrorKind::Kernel, &[&["rank 0 diverged at "], words].concat());
    }
}

#[test]
fn lanes_at_different_barriers_are_reported_with_both_lines() {
    let (one, other) =
        (place!("emulator.rs", "one barrier"), place!("emulator.rs", "another barrier"));
    let call = |rank: &Rank| emulator::different_barriers(&rank.buffer(1).unwrap());
    assert_diverges(64, call, &["is at the block barrier at", &one, &other]);
}

#[test]
fn a_lane_that_returns_early_is_named() {
    let words = "thread 37 returned without reaching the block barrier";
    assert_diverges(
        64,
        |_| emulator::early_return(),
        &[words, &place!("emulator.rs", "deserted barrier")],
    );
}

#[test]
fn a_shuffle_with_a_missing_lane_is_reported() {
    let shuffle = place!("emulator.rs", "missed shuffle");
    let barrier = place!("emulator.rs", "barrier after the shuffle");
    let words = ["waits at the shuffle at", "thread 5", &shuffle, &barrier];
    assert_diverges(32, |_| emulator::missed_shuffle(), &words);
}

#[test]
fn two_groups_at_one_named_barrier_are_reported() {
    let (one, other) = (place!("emulator.rs", "one group"), place!("emulator.rs", "another group"));
    assert_diverges(128, |_| emulator::clashing_groups(), &["named barrier 3", &one, &other]);
}

#[test]
fn some_seed_exposes_a_missing_barrier() {
    let outcomes = |synchronised: u32| -> HashSet<u32> {
        let run = |rank: &Rank| {
            let cells = rank.buffer(2)?;
            rank.compute(Grid::new(1, 64), emulator::race(synchronised, &cells))?;
            Ok(rank.read(&cells)?[1])
        };
        (0..16).map(|seed| with_seed(seed, run)).collect()
    };
    assert_eq!(outcomes(0), HashSet::from([0, 1]));
    assert_eq!(outcomes(1), HashSet::from([1]));
}

#[test]
fn a_seed_fixes_the_order_within_a_block() {
    let order = |rank: &Rank| {
        let order = rank.buffer(128)?;
        rank.compute(Grid::new(1, 128), emulator::schedule(&rank.buffer(1)?, &order))?;
        rank.read(&order)
    };
    let mut first = with_seed(7, order);
    assert_eq!(first, with_seed(7, order));
    assert_ne!(first, with_seed(8, order));
    first.sort_unstable();
    assert_eq!(first, (0..128).collect::<Vec<_>>());
}

#[test]
fn a_bare_spin_on_an_atomic_lets_the_other_lanes_run() {
    Setup::emulated().run(1, |rank| {
        let order = rank.buffer(96)?;
        rank.compute(Grid::new(1, 96), emulator::take_turns(&rank.buffer(1)?, &order))?;
        assert_eq!(rank.read(&order)?, (0..96).rev().collect::<Vec<_>>());
        Ok(())
    });
}

#[test]
fn shared_memory_is_poisoned_afresh_for_each_block() {
    Setup::emulated().run(1, |rank| {
        let out = rank.buffer(100 * 32)?;
        rank.compute(Grid::new(100, 32).shared_bytes(4 * 32), emulator::unwritten_shared(&out))?;
        assert_same(&rank.read(&out)?, &[u32::MAX; 100 * 32], ());
        Ok(())
    });
}

#[test]
fn a_kernel_that_never_waits_can_have_more_blocks_than_fit() {
    Setup::emulated().alone().run(1, |rank| {
        let (devcomm, blocks) = (rank.devcomm(Requirements::new())?, 300);
        let (grid, out) = (Grid::new(blocks, 256), rank.buffer(4 * 256 * blocks)?);
        assert_eq!(devcomm.max_blocks(grid, &simt::indices(&out))?, 28_672 / 256);
        devcomm.launch(&rank.stream, grid, simt::indices(&out))?;
        let actual: Vec<_> = rank.read(&out)?.into_iter().step_by(4).collect();
        let expected: Vec<_> = (0..300 * 256).map(|i| [i / 256, 300, i % 256, 256]).collect();
        assert_same(&actual, &expected, ());
        Ok(())
    });
}

#[test]
fn a_formatted_panic_keeps_its_message() {
    Setup::emulated().run(1, |rank| {
        let outcome = rank.compute(Grid::new(1, 32), faults::formatted_panic(12));
        let place = place!("faults.rs", "formatted panic");
        assert_error(outcome, ErrorKind::Kernel, &["rank 0 panicked", &place, "12 is too many"]);
        Ok(())
    });
}
