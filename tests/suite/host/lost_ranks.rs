//! A rank on another host is killed or stopped. It is a process on the emulator, and the two that
//! survive it are threads of the test.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use warpwire::{Builder, Communicator, ErrorKind, Requirements, Result};
use warpwire_suite::script::op;
use warpwire_suite::signals::{self, MISSED, REACHED};
use warpwire_suite::support::THREADS;
use warpwire_suite::teams::WORLD;

use super::children::{Process, child_case, idle};
use super::{Root, on_threads};
use crate::common::{Rank, Setup, assert_error, assert_same};
use crate::script::{self, Player, Step, barrier, check_transfers_work, flush, get, put, wait};

const DEADLINE: Duration = Duration::from_secs(60);
/// More than the sockets to a stopped rank can hold.
const BYTES: usize = 48 << 20;

fn builder() -> Builder {
    Setup::emulated().builder.hosts(3).timeout(DEADLINE)
}

/// What a survivor has.
struct Survivor<'a> {
    rank: &'a Rank,
    player: Player<'a>,
    victim: usize,
    process: &'a Process,
    /// Host barriers need the victim, so the survivors have a communicator of their own.
    pair: &'a Communicator,
    started: Instant,
}

impl Survivor<'_> {
    /// Collective among the survivors.
    fn strike(&self, blow: impl FnOnce(&Process)) -> Result<()> {
        self.pair.barrier()?;
        if self.pair.rank() == 0 {
            blow(self.process);
        }
        self.pair.barrier()
    }

    /// Gives kernels the time to start waiting first.
    fn kill(&self) -> Result<()> {
        std::thread::sleep(Duration::from_millis(50));
        self.strike(|process| process.signal(Signal::KILL))
    }

    #[track_caller]
    fn assert_blames_the_victim<T>(&self, outcome: Result<T>) {
        // The news can come first by way of the other survivor.
        assert_error(outcome, ErrorKind::PeerFailed, &[&format!("rank {} ", self.victim)]);
    }

    fn kill_during(&self, steps: &[Step]) -> Result<()> {
        self.player.start(steps)?;
        self.kill()?;
        self.assert_blames_the_victim(self.rank.stream.synchronize());
        Ok(())
    }
}

/// Runs `body` on both survivors, with each of `victims` in turn. The victim launches nothing. The
/// devcomm's deadline is `timeout`.
fn lose(
    test: &str,
    victims: &[usize],
    timeout: Duration,
    body: impl Fn(&Survivor) -> Result<()> + Sync,
) -> Result<()> {
    fn prepare(rank: &Rank, timeout: Duration) -> Result<Player<'_>> {
        let player = Player::with(rank, BYTES, Requirements::new().timeout(timeout))?;
        rank.barrier().map(|()| player)
    }
    if child_case().is_some() {
        return builder()
            .run(1, |comm| prepare(&Rank::new(comm)?, timeout).map(|_kept| idle()))
            .map(drop);
    }
    let _admission = Setup::emulated().admit();
    for &victim in victims {
        let ([root, second, third], started) = ([(); 3].map(|()| Root::reserve()), Instant::now());
        let process = &Process::rank(&format!("lost_ranks::{test}"), root.address, victim, 3, true);
        let outcomes = on_threads(2, |index| {
            let pair = &Setup::emulated().builder.join(&second.job(index, 2))?;
            let rank =
                &Rank::new(&builder().join(&root.job(index + usize::from(index >= victim), 3))?)?;
            body(&Survivor {
                rank,
                player: prepare(rank, timeout)?,
                victim,
                process,
                pair,
                started,
            })?;
            check_transfers_work(&Rank::new(&builder().hosts(2).join(&third.job(index, 2))?)?)
        });
        outcomes.into_iter().collect::<Result<()>>()?;
        assert!(started.elapsed() < DEADLINE / 2, "a survivor sat out its deadline");
    }
    Ok(())
}

#[test]
fn killed_during_a_wait() -> Result<()> {
    lose("killed_during_a_wait", &[0, 1], DEADLINE, |me| {
        me.kill_during(&[[wait(0, 1), barrier(WORLD, 0..1)][me.pair.rank()]])?;
        me.assert_blames_the_victim(me.rank.window::<u8>("too late", 1));
        Ok(())
    })
}

#[test]
fn killed_during_the_flush_of_a_get() -> Result<()> {
    lose("killed_during_the_flush_of_a_get", &[0, 2], DEADLINE, |me| {
        me.strike(Process::stop)?;
        let get = [op::GET, op::GET_TO_BUFFER][me.pair.rank()];
        me.kill_during(&[script::transfer(get, me.victim, 0, 0, 1 << 20), flush()])
    })
}

/// The flush itself may succeed, since it promises nothing remote.
#[test]
fn killed_during_the_flush_of_a_put() -> Result<()> {
    lose("killed_during_the_flush_of_a_put", &[1], DEADLINE, |me| {
        me.strike(Process::stop)?;
        me.kill_during(&[put(me.victim, 0, 0, BYTES), flush(), wait(0, 1)])
    })
}

#[test]
fn try_wait_for_masks_a_dead_rank_and_a_get_from_it_fails() -> Result<()> {
    lose("try_wait_for_masks_a_dead_rank_and_a_get_from_it_fails", &[0, 2], DEADLINE, |me| {
        let (rank, devcomm) = (me.rank, &me.player.devcomm);
        let (other, outcomes) = (3 - me.victim - rank.rank(), rank.buffer(THREADS)?);
        rank.launch(devcomm, signals::try_wait_for(me.victim, &outcomes))?;
        me.kill()?;
        assert_eq!(rank.read(&outcomes)?, [MISSED; THREADS]);

        rank.launch(devcomm, signals::add(other, rank.rank(), 1))?;
        rank.launch(devcomm, signals::try_wait_for(other, &outcomes))?;
        assert_eq!(rank.read(&outcomes)?, [REACHED; THREADS]);
        me.pair.barrier()?;
        me.assert_blames_the_victim(me.player.play(&[get(me.victim, 0, 0, 100), flush()]));
        Ok(())
    })
}

#[test]
fn stopped_during_a_wait_or_a_flush() -> Result<()> {
    lose("stopped_during_a_wait_or_a_flush", &[1], Duration::from_secs(1), |me| {
        me.strike(Process::stop)?;
        // They take turns, or the barrier would give up on the rank that timed out first.
        if me.pair.rank() == 0 {
            let outcome = me.player.play(&[barrier(WORLD, 0..1)]);
            assert_error(
                outcome,
                ErrorKind::Timeout,
                &["after 1 s", "barrier 0 for ranks 1 and 2"],
            );
        }
        me.pair.barrier()?;
        if me.pair.rank() == 1 {
            let outcome = me.player.play(&[get(me.victim, 0, 0, 100), flush()]);
            assert_error(
                outcome,
                ErrorKind::Timeout,
                &["after 1 s", "gets of context 0 to complete", "rank 1 (pid", "does not answer"],
            );
        }
        me.strike(|process| process.signal(Signal::KILL))
    })
}

#[test]
fn a_flush_holds_its_sources_while_a_stopped_rank_takes_nothing() -> Result<()> {
    const TEST: &str = "a_flush_holds_its_sources_while_a_stopped_rank_takes_nothing";
    const TAIL: usize = 1 << 16;
    lose(TEST, &[1], DEADLINE, |me| {
        me.strike(Process::stop)?;
        let (last, sender) = (BYTES - TAIL, me.pair.rank() == 0);
        let fill = |salt| script::fill(last, TAIL, salt);
        if sender {
            me.player.start(&[fill(1), put(me.victim, 0, 0, BYTES), flush(), fill(2)])?;
        }
        std::thread::sleep(Duration::from_millis(200));
        me.strike(|process| process.signal(Signal::CONT))?;
        // The victim signals nothing, so only looking can tell when the put has landed.
        let fetch = [get(me.victim, 0, last, TAIL), flush()];
        while sender && me.player.play(&fetch).and_then(|_| me.player.held(0..TAIL))?.contains(&0) {
            assert!(me.started.elapsed() < DEADLINE / 2, "the put never landed");
        }
        if sender {
            assert_same(&me.player.held(0..TAIL)?, &script::filling(1, TAIL), ());
        }
        me.strike(|process| process.signal(Signal::KILL))
    })
}

/// Passes the child's first `messages` on to rank 0, and strikes it when the next one comes.
fn progress(child: TcpStream, root: &Root, messages: usize, blow: impl FnOnce()) -> io::Result<()> {
    let root_server = root.dial();
    std::thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut &root_server, &mut &child));
        let next = || -> io::Result<Vec<u8>> {
            let mut length = [0; 4];
            (&child).read_exact(&mut length)?;
            let mut body = vec![0; u32::from_le_bytes(length) as usize];
            (&child).read_exact(&mut body).map(|()| [&length[..], &body].concat())
        };
        let outcome = (0..messages)
            .try_for_each(|_| (&root_server).write_all(&next()?))
            .and_then(|()| next());
        blow();
        // This returns when the child has died, as rank 0 would find.
        let _ = io::copy(&mut &child, &mut io::sink());
        let _ = root_server.shutdown(Shutdown::Both);
        outcome.map(drop)
    })
}

/// Rank 1 is struck after some `messages` of set-up. Gives the errors of the other two.
fn strike_during_set_up(
    test: &str,
    messages: usize,
    timeout: Duration,
    blow: impl Fn(&Process) + Sync,
) -> Vec<Result<()>> {
    let (root, listener) = (Root::reserve(), TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    let process =
        Process::rank(&format!("lost_ranks::{test}"), listener.local_addr().unwrap(), 1, 3, true);
    std::thread::scope(|scope| {
        // The survivors' clocks start only once the child is up.
        let child = listener.accept().unwrap().0;
        let (root, process, blow) = (&root, &process, &blow);
        scope.spawn(move || progress(child, root, messages, || blow(process)).unwrap());
        let outcomes = on_threads(2, |index| {
            set_up(&builder().timeout(timeout).join(&root.job(2 * index, 3))?)
        });
        process.signal(Signal::KILL);
        outcomes
    })
}

fn set_up(comm: &Communicator) -> Result<()> {
    comm.window::<u8>("first", 1).and_then(|_kept| comm.devcomm(Requirements::new()).map(drop))
}

#[test]
fn killed_at_each_step_of_set_up() -> Result<()> {
    if child_case().is_some() {
        return builder().run(1, set_up).map(drop);
    }
    // Connecting takes the first dozen, and the window and the devcomm five each.
    for messages in 1..=20 {
        let (started, kill) = (Instant::now(), |process: &Process| process.signal(Signal::KILL));
        for outcome in
            strike_during_set_up("killed_at_each_step_of_set_up", messages, DEADLINE, kill)
        {
            assert_error(outcome, ErrorKind::PeerFailed, &["rank 1 "]);
        }
        assert!(started.elapsed() < DEADLINE / 2, "a rank sat out its deadline at step {messages}");
    }
    Ok(())
}

#[test]
fn stopped_during_set_up() -> Result<()> {
    if child_case().is_some() {
        return builder().run(1, set_up).map(drop);
    }
    for outcome in
        strike_during_set_up("stopped_during_set_up", 3, Duration::from_secs(3), Process::stop)
    {
        assert_error(outcome, ErrorKind::Timeout, &["timed out after 3s waiting for rank 1"]);
    }
    Ok(())
}
