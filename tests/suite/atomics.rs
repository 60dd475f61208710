//! Atomics and fences, at every scope, on both machines.

use warpwire::{Grid, Requirements};
use warpwire_device::Scope;
use warpwire_suite::atomics::{self, OPERATIONS, ORDERS, SCOPES};

use crate::common::{assert_same, job, patterned};

/// The widest grid whose threads share `scope`: how many blocks of 64.
fn blocks_within(scope: usize) -> usize {
    if SCOPES[scope] == Scope::Block { 1 } else { 3 }
}

fn every_scope_and_order() -> impl Iterator<Item = (usize, usize)> {
    (0..SCOPES.len()).flat_map(|scope| (0..ORDERS.len()).map(move |order| (scope, order)))
}

fn sorted<T: Ord>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_unstable();
    values
}

macro_rules! tests {
    ($module:ident, $word:ident, $kernel:ident) => {
        mod $module {
            use super::*;

            const START: $word = $word::MAX / 3;

            /// Half have their top bit set, so that a signed comparison shows.
            fn random(count: usize, seed: u64) -> Vec<$word> {
                let mut random = fastrand::Rng::with_seed(seed);
                (0..count).map(|_| random.$word(1..)).collect()
            }

            #[test]
            fn each_operation_gives_the_old_value_and_leaves_the_new() {
                let (operands, mut olds) = (random(64, 1), random(64, 2));
                olds[..20].fill(START);
                let before: Vec<_> = olds.iter().flat_map(|&old| [old; OPERATIONS]).collect();
                let (mut after, mut expected) = (Vec::new(), Vec::new());
                for (&old, &new) in olds.iter().zip(&operands) {
                    let (sum, hit) = (old.wrapping_add(new), old == START);
                    let exchanged = if hit { new } else { old };
                    after.extend([sum, sum, old.min(new), old.max(new), old & new, old | new]);
                    after.extend([new, exchanged, new]);
                    let (ok, err) = if hit { (old, 0) } else { (0, old) };
                    expected.extend([ok, old, old, old, old, old, old, err, old]);
                }
                job(1, |rank| {
                    let devcomm = rank.devcomm(Requirements::new())?;
                    let operands = rank.buffer_from(&operands)?;
                    for (scope, order) in every_scope_and_order() {
                        let (cells, answers) =
                            (rank.buffer_from(&before)?, rank.buffer(before.len())?);
                        let call =
                            atomics::$kernel([scope, order, 0], &cells, &operands, START, &answers);
                        devcomm.launch(&rank.stream, Grid::new(1, 64), call)?;
                        assert_same(&rank.read(&answers)?, &expected, (scope, order));
                        assert_same(&rank.read(&cells)?, &after, (scope, order));
                    }
                    Ok(())
                });
            }

            #[test]
            fn contending_threads_lose_nothing() {
                job(1, |rank| {
                    let devcomm = rank.devcomm(Requirements::new())?;
                    for (scope, order) in every_scope_and_order() {
                        let blocks = blocks_within(scope);
                        let values = random(64 * blocks, 3);
                        let (cells, operands) =
                            (rank.buffer_from(&[START; OPERATIONS])?, rank.buffer_from(&values)?);
                        let answers = rank.buffer(values.len() * OPERATIONS)?;
                        let call =
                            atomics::$kernel([scope, order, 1], &cells, &operands, START, &answers);
                        devcomm.launch(&rank.stream, Grid::new(blocks, 64), call)?;
                        check_history(&values, &rank.read(&answers)?, &rank.read(&cells)?);
                    }
                    Ok(())
                });
            }

            fn check_history(operands: &[$word], answers: &[$word], cells: &[$word]) {
                let answers =
                    |operation| answers.iter().copied().skip(operation).step_by(OPERATIONS);
                let sum = operands.iter().fold(START, |sum, &operand| sum.wrapping_add(operand));
                assert_eq!(cells[0], sum);

                // What one update wrote, exactly one other read, unless it was the last.
                let updates: [fn($word, $word) -> $word; 6] =
                    [$word::wrapping_add, Ord::min, Ord::max, |a, b| a & b, |a, b| a | b, |_, b| b];
                for (operation, update) in (1..).zip(updates) {
                    let written =
                        answers(operation).zip(operands).map(|(old, &new)| update(old, new));
                    let read = answers(operation).chain([cells[operation]]);
                    assert_same(&sorted(read), &sorted(written.chain([START])), operation);
                }

                let winners = answers(0).zip(operands).filter(|(old, _)| *old == START);
                assert_eq!(winners.map(|(_, &new)| new).collect::<Vec<_>>(), [cells[7]]);
                assert_eq!(answers(7).filter(|&seen| seen == cells[7]).count(), operands.len() - 1);
                assert!(answers(8).all(|seen| seen == START || operands.contains(&seen)));
            }
        }
    };
}
tests!(narrow, u32, operations_32);
tests!(wide, u64, operations_64);

#[test]
fn atomics_work_in_shared_memory() {
    job(1, |rank| {
        let values: Vec<_> = patterned(0, 0, 5000).iter().map(|value| value % 7).collect();
        let out = rank.buffer(7)?;
        let call = atomics::histogram(&rank.buffer_from(&values)?, &out);
        rank.compute(Grid::new(1, 256).shared_bytes(7 * 8), call)?;
        let count = |bin| values.iter().filter(|&&value| value == bin).count() as u64;
        assert_eq!(rank.read(&out)?, (0..7).map(count).collect::<Vec<_>>());
        Ok(())
    });
}

#[test]
fn fences_hand_plain_stores_over() {
    job(1, |rank| {
        for (scope, name) in SCOPES.iter().enumerate() {
            let (flag, data, seen) = (rank.buffer(1)?, rank.buffer(4000)?, rank.buffer(4000)?);
            let call = atomics::hand_over(scope, &flag, &data, &seen);
            rank.compute(Grid::new(blocks_within(scope), 64), call)?;
            assert_same(&rank.read(&seen)?, &patterned(0, 0, 4000), name);
        }
        Ok(())
    });
}
