//! Random programs give what they would if all ranks' calls ran one after another.

#[path = "../../../benches/harness/src/bench/soak/model/mod.rs"]
mod sequential;

use warpwire::Requirements;
use warpwire_suite::script::{self, op};

use self::sequential::{Model, Shape};
use crate::common::{assert_same, job};
use crate::script::{Player, Step};

/// The memory is small, so that calls often touch the same bytes.
const SHAPE: Shape =
    Shape { ranks: 3, contexts: 2, half: 16 << 10, block: 0, alone: true, threads: None };

#[test]
fn random_programs_match_a_sequential_model() {
    for (seed, depth) in [(1, 4), (2, 4096)] {
        job(SHAPE.ranks, |rank| {
            let (me, rng) = (rank.rank(), &mut fastrand::Rng::with_seed(seed));
            let wanted = Requirements::new().contexts(SHAPE.contexts).counters(1);
            let player = Player::with(rank, SHAPE.bytes(), wanted.queue_depth(depth))?;
            let mut model = Model::new(SHAPE, rng);
            rank.stream.write(&player.memory.local(), &model.ranks[me].memory)?;
            for program in 0..2 {
                model.advance(150, rng);
                let (due, all, case) = (&model.ranks[me], 0..SHAPE.bytes(), (seed, program, me));
                let noted = due.script.iter().filter(|one| matches!(one.op, op::READ | op::COUNT));
                rank.barrier()?;
                let notes = player.play(&Vec::from_iter(due.script.iter().copied().map(Step)))?;
                assert_eq!(notes, Vec::from_iter(noted.map(|one| [one.value, 0])), "{case:?}");
                assert_same(&player.seen(all.clone())?, &due.seen, ("seen", case));
                assert_same(&player.held(all)?, &due.memory, ("held", case));
            }
            Ok(())
        });
    }
}
