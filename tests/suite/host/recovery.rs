//! Ranks are killed or stopped before and during split, shrink and grow. They are processes on the
//! emulator, and the survivors are threads of the test.

use std::io::{self, Read};
use std::net::TcpStream;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use warpwire::{Builder, Communicator, ErrorKind, Result, plugin};

use super::children::{Process, child_case, idle};
use super::{HANG_GUARD, KEY, Root, on_threads};
use crate::common::{Rank, Setup, assert_error};
use crate::script::{Player, check_transfers_work, wait};

/// For tests that sit a deadline out.
const BRIEF: Duration = Duration::from_secs(4);

fn builder(timeout: Duration) -> Builder {
    Setup::emulated().builder.hosts(2).timeout(timeout)
}

/// A job of `size`, whose `victims` are processes that run `test`.
struct Cast {
    victims: Vec<Process>,
    survivors: Vec<usize>,
    together: Barrier,
}

impl Cast {
    fn play(
        (test, timeout): (&str, Duration),
        size: usize,
        victims: &[usize],
        body: impl Fn(&Self, Communicator) -> Result<()> + Sync,
    ) -> Result<Self> {
        let (root, test) = (Root::reserve(), format!("recovery::{test}"));
        let _admission = Setup::emulated().admit();
        let survivors: Vec<_> = (0..size).filter(|rank| !victims.contains(rank)).collect();
        let start = |&rank: &usize| Process::rank(&test, root.address, rank, size, true);
        let (victims, together) =
            (victims.iter().map(start).collect(), Barrier::new(survivors.len()));
        let cast = Self { victims, survivors, together };
        let outcomes = on_threads(cast.survivors.len(), |index| {
            body(&cast, builder(timeout).join(&root.job(cast.survivors[index], size))?)
        });
        outcomes.into_iter().collect::<Result<()>>().map(|()| cast)
    }

    /// Collective among the survivors.
    fn once(&self, act: impl FnOnce()) {
        if self.together.wait().is_leader() {
            act();
        }
        self.together.wait();
    }

    fn kill(&self, victim: usize) {
        self.victims[victim].signal(Signal::KILL);
    }

    /// Checks that `comm` has just the survivors, in their old order, and works.
    fn check(&self, comm: &Communicator, was: usize) -> Result<()> {
        assert_eq!(comm.all_gather(&[was])?.concat(), self.survivors);
        check_transfers_work(&Rank::new(comm)?)
    }
}

#[test]
fn survivors_of_any_deaths_shrink_at_once() -> Result<()> {
    const TEST: (&str, Duration) =
        ("survivors_of_any_deaths_shrink_at_once", Duration::from_secs(60));
    if child_case().is_some() {
        let linger = |comm: &Communicator| Player::new(&Rank::new(comm)?, 8).map(|_kept| idle());
        return builder(TEST.1).run(1, linger).map(drop);
    }
    let started = Instant::now();
    for victims in [&[0][..], &[2], &[0, 1, 3]] {
        Cast::play(TEST, 4, victims, |cast, comm| {
            let rank = Rank::new(&comm)?;
            let player = Player::new(&rank, 8)?;
            player.start(&[wait(0, 1)])?;
            cast.once(|| (0..victims.len()).for_each(|victim| cast.kill(victim)));
            assert_error(rank.stream.synchronize(), ErrorKind::PeerFailed, &[]);
            assert!(comm.failed_ranks().iter().any(|rank| victims.contains(rank)));
            cast.together.wait();
            cast.check(&comm.shrink(&[])?, comm.rank())
        })?;
    }
    assert!(started.elapsed() < HANG_GUARD, "a survivor sat out its deadline");
    Ok(())
}

#[test]
fn a_stopped_rank_is_left_out_and_learns_so() -> Result<()> {
    const TEST: (&str, Duration) = ("a_stopped_rank_is_left_out_and_learns_so", BRIEF);
    if child_case().is_some() {
        let wake = |comm: &Communicator| {
            // It is stopped before the others abort, and this ends only after that.
            while comm.check().is_ok() {
                std::thread::sleep(Duration::from_millis(5));
            }
            assert_error(comm.shrink(&[]), ErrorKind::PeerFailed, &["shrunk without rank 0"]);
            Ok(())
        };
        return builder(HANG_GUARD).run(1, wake).map(drop);
    }
    let mut cast = Cast::play(TEST, 3, &[0], |cast, comm| {
        cast.once(|| cast.victims[0].stop());
        cast.check(&comm.shrink(&[])?, comm.rank())
    })?;
    // Every other recovery listener is closed by now, so without the new view it would go on alone.
    cast.victims[0].signal(Signal::CONT);
    cast.victims.remove(0).assert_passes();
    Ok(())
}

#[test]
fn stopped_during_a_split() -> Result<()> {
    const TEST: (&str, Duration) = ("stopped_during_a_split", BRIEF);
    if child_case().is_some() {
        return builder(HANG_GUARD).run(1, |comm| comm.barrier().map(|()| idle())).map(drop);
    }
    let play = Cast::play(TEST, 3, &[1], |cast, comm| {
        comm.barrier()?;
        cast.once(|| cast.victims[0].stop());
        assert_error(comm.split(Some(0), 0), ErrorKind::Timeout, &["waiting for rank 1"]);
        assert_error(comm.check(), ErrorKind::Timeout, &["waiting for rank 1"]);
        assert_error(comm.invite(1), ErrorKind::Timeout, &["waiting for rank 1"]);
        cast.together.wait();
        cast.check(&comm.shrink(&[1])?, comm.rank())
    });
    play.map(drop)
}

/// The victim dies at some moment of a series of calls. Wherever that is, the survivors must end up together.
fn kill_during(test: &str, call: fn(&mut Communicator) -> Result<()>) -> Result<()> {
    if child_case().is_some() {
        let mut comm = builder(HANG_GUARD).join(&warpwire::Job::from_env()?.unwrap())?;
        loop {
            call(&mut comm)?;
        }
    }
    for (victim, delay_ms) in [(0, 3), (0, 17), (1, 9), (2, 31)] {
        Cast::play((test, BRIEF), 3, &[victim], |cast, mut comm| {
            let was = comm.rank();
            cast.together.wait();
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    std::thread::sleep(Duration::from_millis(delay_ms));
                    cast.kill(0);
                });
                while comm.size() == 3 {
                    if let Err(error) = call(&mut comm) {
                        // The news can come by way of the other survivor, which has begun to shrink.
                        assert_error::<()>(
                            Err(error),
                            ErrorKind::PeerFailed,
                            &[&format!("rank {victim} ")],
                        );
                        comm = comm.shrink(&[])?;
                    }
                }
                cast.check(&comm, was)
            })
        })?;
    }
    Ok(())
}

#[test]
fn killed_during_a_split() -> Result<()> {
    kill_during("killed_during_a_split", |comm| comm.split(Some(comm.rank() % 2), 0).map(drop))
}

#[test]
fn killed_during_a_shrink() -> Result<()> {
    kill_during("killed_during_a_shrink", |comm| comm.shrink(&[]).map(|next| *comm = next))
}

#[test]
fn an_old_rank_killed_during_a_grow() -> Result<()> {
    const TEST: (&str, Duration) = ("an_old_rank_killed_during_a_grow", Duration::from_secs(60));
    let grow = |comm: &Communicator| comm.grow(comm.invite(1)?);
    if child_case().is_some() {
        return builder(TEST.1).run(1, grow).map(drop);
    }
    let started = Instant::now();
    for victim in [0, 1] {
        Cast::play(TEST, 3, &[victim], |cast, comm| {
            std::thread::scope(|scope| {
                let invitation = comm.invite(1).unwrap();
                let variables = invitation.jobs()[0].variables();
                let growing = scope.spawn(|| comm.grow(invitation));
                cast.once(|| {
                    // The new root greets its callers only once every old rank is in `grow`.
                    let root = variables.iter().find(|(name, _)| *name == "WARPWIRE_ROOT").unwrap();
                    let mut socket = TcpStream::connect(&root.1).unwrap();
                    socket.set_read_timeout(Some(HANG_GUARD)).unwrap();
                    socket.read_exact(&mut [0]).unwrap();
                    cast.kill(0);
                });
                let words = format!("rank {victim} (pid");
                assert_error(growing.join().unwrap(), ErrorKind::PeerFailed, &[&words]);
            });
            cast.together.wait();
            cast.check(&comm.shrink(&[])?, comm.rank())
        })?;
    }
    assert!(started.elapsed() < HANG_GUARD, "a survivor sat out its deadline");
    Ok(())
}

/// Ends its process when it is asked for its name, which a rank does after its first all-gather.
struct Fatal;

impl plugin::Transport for Fatal {
    fn name(&self) -> &str {
        rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
        unreachable!("the process has ended")
    }

    fn listen(&self) -> io::Result<Box<dyn plugin::Listener>> {
        unreachable!("its name comes first")
    }

    fn dial(&self, _: &[u8], _: Duration) -> io::Result<Box<dyn plugin::Channel>> {
        unreachable!("its name comes first")
    }
}

#[test]
fn a_new_rank_killed_during_a_grow() -> Result<()> {
    if child_case().is_some() {
        return builder(HANG_GUARD).plugin(Fatal).run(1, Communicator::barrier).map(drop);
    }
    let root = Root::reserve();
    Setup::emulated().with(|job| job.hosts(2)).try_run(2, |rank| {
        let invitation = rank.invite_at(1, &root.address.to_string(), KEY)?.timeout(HANG_GUARD);
        let test = "recovery::a_new_rank_killed_during_a_grow";
        let _process = (rank.rank() == 0).then(|| Process::rank(test, root.address, 2, 3, true));
        assert_error(
            rank.grow(invitation),
            ErrorKind::PeerFailed,
            &["rank 2 closed its connection"],
        );
        rank.barrier()?;
        check_transfers_work(rank)
    })?;
    Ok(())
}
