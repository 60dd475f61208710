//! Ranks that leave in good order, and ranks that end after rank 0 has.

use std::time::Duration;

use rustix::process::Signal;
use warpwire::{Builder, Communicator, ErrorKind, Requirements, Result, Rma};
use warpwire_suite::signals::{self, REACHED};
use warpwire_suite::support::THREADS;

use super::children::{Process, child_case, idle};
use super::{Root, on_threads};
use crate::common::{Rank, SHORT, Setup, assert_error, assert_same, layer_job, random_bytes};
use crate::script::{Player, dawdle, observe, put, signal, wait};

fn builder() -> Builder {
    Setup::emulated().builder.timeout(Duration::from_secs(60))
}

fn await_signal(rank: &Rank, rma: &Rma, peer: usize) -> Result<()> {
    rma.wait_signal(&rank.stream, [peer], 0, 1).and_then(|()| rank.stream.synchronize())
}

fn await_gone(comm: &Communicator, rank: usize) {
    let began = std::time::Instant::now();
    while warpwire_runtime::layer::check_present(comm, &[rank]).is_ok() {
        assert!(began.elapsed() < super::HANG_GUARD, "rank {rank} never went");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_rank_that_leaves_ends_only_the_waits_for_what_it_never_sent() {
    for leaver in [0, 2] {
        layer_job(3, |rank| {
            let (rma, player) = (Rma::new(rank)?, Player::new(rank, 1)?);
            if rank.rank() == leaver {
                rma.signal(&rank.stream, 1, 0)?;
                return rank.stream.synchronize();
            }
            await_gone(rank, leaver);
            rank.check()?;
            if rank.rank() != 1 {
                return player
                    .play(&[dawdle(Duration::from_millis(20)), signal(1, 0, 1)])
                    .map(drop);
            }
            player.play(&[wait(0, 1)])?;
            await_signal(rank, &rma, leaver)?;
            let words = [&*format!("gave up on rank {leaver}"), "left the job"];
            assert_error(await_signal(rank, &rma, leaver), ErrorKind::PeerFailed, &words);
            Ok(())
        });
    }
}

#[test]
fn what_a_rank_has_enqueued_is_sent_although_it_drops_everything() {
    const LONG: usize = 100_000;
    let data = random_bytes(0, LONG);
    Setup::any_route().run(2, |rank| {
        let player = Player::new(rank, LONG)?;
        if rank.rank() == 1 {
            rank.stream.write(&player.memory.local(), &data)?;
            let late = dawdle(Duration::from_millis(100));
            return player.start(&[late, put(0, 0, 0, LONG), signal(0, 0, 1)]).map(drop);
        }
        player.play(&[wait(0, 1), observe(0, 0, LONG)])?;
        assert_same(&player.seen(0..LONG)?, &data, ());
        Ok(())
    });
}

#[test]
fn a_wait_for_any_rank_ends_when_all_others_have_left() {
    Setup::mapped().run(3, |rank| {
        let player = Player::new(rank, 1)?;
        if rank.rank() == 1 {
            let words = ["rank 0 (pid", "rank 2 (pid", "left the job"];
            assert_error(player.play(&[wait(0, 1)]), ErrorKind::PeerFailed, &words);
        }
        Ok(())
    });
}

#[test]
fn a_kernel_that_outlasts_its_rank_is_still_awaited() {
    Setup::mapped().run(2, |rank| {
        let (player, outcomes) = (Player::new(rank, 1)?, rank.buffer(THREADS)?);
        if rank.rank() == 1 {
            return player.start(&[dawdle(Duration::from_secs(1)), signal(0, 1, 1)]).map(drop);
        }
        rank.launch(&player.devcomm, signals::try_wait_for(1, &outcomes))?;
        assert_eq!(rank.read(&outcomes)?, [REACHED; THREADS]);
        Ok(())
    });
}

#[test]
fn a_kernel_that_outlasts_its_devcomm_keeps_its_deadline() {
    Setup::mapped().run(1, |rank| {
        let devcomm = rank.devcomm(Requirements::new().signals(1).timeout(5 * SHORT))?;
        rank.launch(&devcomm, signals::wait(0, 1))?;
        drop(devcomm);
        assert_error(rank.stream.synchronize(), ErrorKind::Timeout, &["signal 0"]);
        Ok(())
    });
}

/// The bootstrap root goes from rank to rank while they say their goodbyes.
#[test]
fn ranks_that_leave_together_with_rank_0_are_not_taken_for_lost() -> Result<()> {
    const LAST: usize = 5;
    let _admission = Setup::emulated().admit();
    for _ in 0..3 {
        builder().run_threads(LAST + 1, |comm| {
            comm.barrier()?;
            if comm.rank() == LAST {
                (0..LAST).for_each(|rank| await_gone(comm, rank));
                comm.check()?;
            }
            Result::<()>::Ok(())
        })?;
    }
    Ok(())
}

/// Ranks 0, 1 and 2 are processes, and end one after another. Ranks 3 and 4 are threads of the test.
#[test]
fn ranks_that_end_after_rank_0_are_named() -> Result<()> {
    let prepare = |comm: &Communicator| -> Result<Vec<_>> {
        let rmas = (0..3).map(|_| Rma::new(comm)).collect();
        comm.barrier().and(rmas)
    };
    if child_case().is_some() {
        let body = |comm: &Communicator| {
            let _kept = prepare(comm)?;
            (comm.rank() > 0).then(idle);
            Ok(())
        };
        return builder().run(1, body).map(drop);
    }
    let _admission = Setup::emulated().admit();
    for victims in [[1, 2], [2, 1]] {
        let (root, test) = (Root::reserve(), "departures::ranks_that_end_after_rank_0_are_named");
        let processes = [0, 1, 2].map(|rank| Process::rank(test, root.address, rank, 5, true));
        let joined = on_threads(2, |index| -> Result<_> {
            let comm = builder().join(&root.job(3 + index, 5))?;
            prepare(&comm).map(|rmas| (comm, rmas))
        });
        let [fourth, last]: [_; 2] = joined.try_into().ok().unwrap();
        let ((fourth, _kept), (last, rmas)) = (fourth?, last?);
        let (rank, [first, others @ ..]) = (Rank::new(&last)?, processes);
        first.assert_passes();
        for (victim, rma) in victims.into_iter().zip(&rmas) {
            others[victim - 1].signal(Signal::KILL);
            let who = format!("rank {victim} (pid {} on ", others[victim - 1].id());
            assert_error(await_signal(&rank, rma, victim), ErrorKind::PeerFailed, &[&who]);
        }
        fourth.abort("it has had enough");
        let outcome = await_signal(&rank, &rmas[2], 3);
        assert_error(outcome, ErrorKind::PeerFailed, &["gave up on rank 3", "has had enough"]);
    }
    Ok(())
}

#[test]
fn communicators_share_the_threads_of_their_links() -> Result<()> {
    if child_case().is_none() {
        let test = "departures::communicators_share_the_threads_of_their_links";
        Process::start(test, 0, &[], false).assert_passes();
        return Ok(());
    }
    let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
    let counts = builder().run_threads(2, |comm| -> Result<_> {
        comm.barrier()?;
        let before = threads();
        let _kept = (0..20).map(|_| comm.split(Some(0), 0)).collect::<Result<Vec<_>>>()?;
        let after = threads();
        comm.barrier().map(|()| (before, after))
    })?;
    assert!(counts.iter().all(|(before, after)| after <= before), "{counts:?}");
    Ok(())
}
