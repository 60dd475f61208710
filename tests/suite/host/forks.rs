//! Ranks that fork. Each is a process of its own, on the emulator.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use warpwire::{Builder, Communicator, ErrorKind, Requirements, Result};
use warpwire_suite::signals;

use super::Root;
use super::children::{Process, child_case, idle};
use crate::common::{Rank, Setup, assert_error};
use crate::script::{Player, check_transfers_work, flush, get, wait};

const DEADLINE: Duration = Duration::from_secs(60);

fn builder() -> Builder {
    Setup::emulated().builder.hosts(2).timeout(DEADLINE)
}

/// Runs `body` in a forked child, and gives its id. Its status is 0 if `body` succeeds.
fn fork(body: impl FnOnce() -> Result<()>) -> libc::pid_t {
    // SAFETY: the process runs this test alone, and the child never returns to it.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(2 * DEADLINE.as_secs() as u32);
            libc::_exit(catch_unwind(AssertUnwindSafe(|| body().unwrap())).is_err().into());
        }
        assert!(child > 0);
        child
    }
}

#[test]
fn a_forked_child_does_not_hide_its_parents_death() -> Result<()> {
    if child_case().is_some() {
        let body = |comm: &Communicator| {
            let rank = Rank::new(comm)?;
            let _kept = [Player::new(&rank, 100)?, Player::new(&rank, 100)?];
            fork(|| {
                idle();
                Ok(())
            });
            comm.barrier().map(|()| idle())
        };
        return builder().run(1, body).map(drop);
    }
    let _admission = Setup::emulated().admit();
    for victim in [0, 1] {
        let (root, began) = (Root::reserve(), Instant::now());
        let test = "forks::a_forked_child_does_not_hide_its_parents_death";
        let process = Process::rank(test, root.address, victim, 2, true);
        let rank = Rank::new(&builder().join(&root.job(1 - victim, 2))?)?;
        let players = [Player::new(&rank, 100)?, Player::new(&rank, 100)?];
        rank.barrier()?;
        process.signal(Signal::KILL);
        // The first is ended by the control link, and the second by the data sockets.
        let steps = [vec![wait(0, 1)], vec![get(victim, 0, 0, 100), flush()]];
        for (player, steps) in players.iter().zip(steps) {
            let who = format!("rank {victim} (pid {} on ", process.id());
            assert_error(player.play(&steps), ErrorKind::PeerFailed, &[&who]);
        }
        assert_eq!(rank.shrink(&[])?.size(), 1);
        assert!(began.elapsed() < DEADLINE, "the child kept the listener for recovery open");
    }
    Ok(())
}

#[test]
fn a_forked_child_is_refused_and_speaks_only_for_itself() -> Result<()> {
    if child_case().is_none() {
        let test = "forks::a_forked_child_is_refused_and_speaks_only_for_itself";
        Process::start(test, 0, &[], true).assert_passes();
        return Ok(());
    }
    let root = Root::reserve();
    let outcomes = super::on_threads(2, |me| {
        let comm = builder().join(&root.job(me, 2))?;
        let (devcomm, window) =
            (comm.devcomm(Requirements::new().signals(1))?, comm.window::<u8>("kept", 1)?);
        let mut held = Some((Rank::new(&comm)?, comm, devcomm, window));
        let mut status = 0;
        if me == 0 {
            let child = fork(|| {
                let (rank, comm, devcomm, window) = held.take().unwrap();
                comm.abort("the child aborted");
                devcomm.abort("the child aborted");
                for outcome in [
                    comm.barrier(),
                    comm.check(),
                    comm.stream().map(drop),
                    comm.window::<u8>("new", 1).map(drop),
                    comm.devcomm(Requirements::new()).map(drop),
                    comm.split(Some(0), 0).map(drop),
                    comm.shrink(&[]).map(drop),
                    rank.launch(&devcomm, signals::add(1, 0, 1)),
                    rank.read(&window.local()).map(drop),
                    window.close(),
                ] {
                    assert_error(outcome, ErrorKind::Invalid, &["forked child"]);
                }
                drop((rank, comm, devcomm));
                builder().run_threads(2, |own| check_transfers_work(&Rank::new(own)?)).map(drop)
            });
            // SAFETY: the status is valid for a write.
            assert_eq!(unsafe { libc::waitpid(child, &raw mut status, 0) }, child);
        }
        assert_eq!(status, 0, "the child failed");
        let (rank, ..) = held.as_ref().unwrap();
        check_transfers_work(rank).and_then(|()| rank.check()).and_then(|()| rank.barrier())
    });
    outcomes.into_iter().collect()
}
