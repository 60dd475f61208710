//! However many threads share a queue, and however short it is, each operation happens once.

use std::time::Duration;

use warpwire::{DevComm, ErrorKind, Grid, Requirements, Result};
use warpwire_suite::barriers;
use warpwire_suite::queues::{self, BY_ALL, BY_BLOCK, BY_THREAD, NOBODY};
use warpwire_suite::script::op;
use warpwire_suite::teams::WORLD;

use crate::common::{Rank, Setup, assert_error, assert_same, job, patterned};
use crate::routes::Route;
use crate::script::{Player, barrier, fill, filling, flush, put, transfer};

#[derive(Clone, Copy, Debug)]
struct Storm {
    blocks: usize,
    threads: usize,
    rounds: usize,
    sharing: usize,
    contexts: usize,
}

const STORM: Storm = Storm { blocks: 2, threads: 64, rounds: 4, sharing: BY_ALL, contexts: 1 };

impl Storm {
    fn devcomm(self, rank: &Rank, wanted: Requirements) -> Result<DevComm> {
        let signals = self.blocks * self.threads + 1;
        rank.devcomm(wanted.contexts(self.contexts).signals(signals).barriers(1))
    }

    /// Rank 0 sends, and rank 1 counts.
    fn check(self, rank: &Rank, wanted: Requirements) -> Result<()> {
        // One wait of rank 1 spans hundreds of the queue's laps, and on a crowded machine each lap
        // takes several time slices.
        let wanted = wanted.timeout(Duration::from_secs(300));
        let threads = self.blocks * self.threads;
        let (inbox, devcomm) =
            (rank.window("inbox", self.rounds * threads)?, self.devcomm(rank, wanted)?);
        if rank.rank() == 0 {
            let call = queues::storm([self.sharing, self.contexts, NOBODY], &inbox);
            devcomm.launch(&rank.stream, Grid::new(self.blocks, self.threads), call)?;
        }
        rank.launch(&devcomm, barriers::meet(0))?;
        let sums = rank.settle(&devcomm, threads)?;
        if rank.rank() == 1 {
            let sum = |thread| (0..self.rounds).map(|round| queues::weight(thread, round)).sum();
            assert_same(&sums, &(0..threads).map(sum).collect::<Vec<_>>(), self);
            assert_same(&rank.read(&inbox.local())?, &patterned(0, 0, inbox.len()), self);
        }
        Ok(())
    }
}

fn depth(slots: usize) -> Requirements {
    Requirements::new().queue_depth(slots)
}

#[test]
fn a_warp_can_mix_long_and_short_descriptors_and_several_contexts() {
    job(2, |rank| {
        for contexts in [1, 3] {
            Storm { contexts, ..STORM }.check(rank, Requirements::new())?;
            Storm { contexts, ..STORM }.check(rank, depth(4))?;
        }
        Ok(())
    });
}

#[test]
fn a_block_or_a_thread_can_have_a_context_to_itself() {
    job(2, |rank| {
        Storm { sharing: BY_BLOCK, contexts: 2, ..STORM }.check(rank, depth(16))?;
        Storm { sharing: BY_THREAD, contexts: 32, blocks: 1, threads: 32, rounds: 12 }
            .check(rank, depth(4))
    });
}

#[test]
fn four_thousand_threads_share_eight_slots() {
    job(2, |rank| Storm { blocks: 32, threads: 128, rounds: 1, ..STORM }.check(rank, depth(8)));
}

/// A NIC counts in 16 bits, and cannot start elsewhere than at zero.
#[test]
fn a_queue_outlasts_65536_operations() {
    for (route, slots) in [(Route::GdakiSoft, 1 << 15), (Route::GdakiSoftMixed, 256)] {
        let storm = Storm { blocks: 1, threads: 128, rounds: 540, ..STORM };
        Setup::any_route().only(&[route]).run(2, |rank| storm.check(rank, depth(slots)));
    }
}

#[test]
fn the_indices_of_a_ring_and_its_staging_cross_each_power_of_two() {
    const LEN: usize = 1000;
    job(2, |rank| {
        for bits in [16, 31, 32] {
            let wanted = warpwire_runtime::requirements::starting_at((1 << bits) - 3, depth(8));
            STORM.check(rank, wanted)?;

            let (player, peer) = (Player::with(rank, 7 * LEN, wanted)?, rank.next());
            let mut steps = vec![fill(6 * LEN, LEN, rank.rank()), barrier(WORLD, 0..0)];
            for at in (0..6).map(|row| row * LEN) {
                let get = transfer(op::GET_TO_BUFFER, peer, at, 6 * LEN, LEN);
                steps.extend([get, put(peer, at, 6 * LEN, LEN), flush()]);
            }
            steps.push(barrier(WORLD, 0..1));
            player.play(&steps)?;
            for arrived in [player.held(0..6 * LEN)?, player.seen(0..6 * LEN)?] {
                assert_same(&arrived, &filling(peer, LEN).repeat(6), bits);
            }
        }
        Ok(())
    });
}

/// The queue is so short that the other warps hold slots which they cannot fill yet.
#[test]
fn a_fault_strands_no_thread_behind_a_reservation() {
    job(2, |rank| {
        let storm = Storm { blocks: 4, threads: 128, ..STORM };
        let (inbox, devcomm) = (rank.window("inbox", 4 * 512)?, storm.devcomm(rank, depth(4))?);
        if rank.rank() == 0 {
            devcomm.launch(
                &rank.stream,
                Grid::new(4, 128),
                queues::storm([BY_ALL, 1, 5], &inbox),
            )?;
            assert_error(rank.stream.synchronize(), ErrorKind::Kernel, &["warp 5 has had enough"]);
        }
        // A poisoned devcomm, with its holes, must not hold up the proxy.
        STORM.check(rank, depth(4))
    });
}
