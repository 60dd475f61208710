//! Split, abort, check, shrink and grow, among threads.

use std::sync::{Barrier, Mutex, mpsc};
use std::time::{Duration, Instant};

use warpwire::{Builder, Communicator, ErrorKind, Job, Requirements, Result};

use super::{HANG_GUARD, KEY, Root, on_threads};
use crate::common::{Rank, Setup, assert_error};
use crate::routes::Route;
use crate::script::{Player, check_transfers_work, put, signal, wait};

const ROUTES: [Route; 4] = [Route::Direct, Route::Mixed, Route::ChaosStaged, Route::VerbsSoft];

fn works(comm: &Communicator) -> Result<()> {
    check_transfers_work(&Rank::new(comm)?)
}

/// Polls as a watchdog would.
fn await_error(comm: &Communicator) -> Result<()> {
    let started = Instant::now();
    while comm.check().is_ok() && started.elapsed() < HANG_GUARD {
        std::thread::sleep(Duration::from_millis(1));
    }
    comm.check()
}

#[test]
fn split_orders_by_key_and_keeps_routes_and_shares() {
    Setup::any_route().only(&ROUTES).each(5, |_, setup| {
        let groups = setup.run(5, |rank| {
            let colour = [Some(7), Some(0), None, Some(7), Some(7)][rank.rank()];
            let child = rank.split(colour, [1, 0, 0, -1, 1][rank.rank()])?;
            if let Some(child) = &child {
                for (peer, was) in child.parent_ranks().iter().enumerate() {
                    assert_eq!(child.route(peer), rank.route(was.unwrap()));
                }
                assert_eq!((child.sms(), child.ranks_on_device()), (rank.sms(), 5));
                works(child)?;
            }
            rank.barrier()?;
            Ok(child.map(|child| (child.rank(), child.parent_ranks().to_vec())))
        });
        let trio = |rank| Some((rank, vec![Some(3), Some(0), Some(4)]));
        assert_eq!(groups, [trio(1), Some((0, vec![Some(1)])), None, trio(0), trio(2)]);
    });
}

#[test]
fn communicators_live_side_by_side_and_fail_apart() {
    Setup::any_route().only(&ROUTES).run(2, |rank| {
        let twin = Rank::new(&rank.split(Some(0), 0)?.unwrap())?;
        let (ours, theirs) = (Player::new(rank, 8)?, Player::new(&twin, 8)?);
        ours.play(&[signal(rank.next(), 0, 1)])?;
        // Neither this signal nor the abort is for the other communicator.
        theirs.start(&[wait(0, 1)])?;
        rank.barrier()?;
        if rank.rank() == 0 {
            twin.abort("the twin's end");
        }
        let kind = [ErrorKind::Aborted, ErrorKind::PeerFailed][rank.rank()];
        assert_error(twin.stream.synchronize(), kind, &["the twin's end"]);
        ours.play(&[wait(0, 1)])?;
        rank.check().and_then(|()| check_transfers_work(rank))
    });
}

#[test]
fn check_reports_faults_and_aborts_and_abort_ends_a_collective_call() {
    Setup::any_route().only(&ROUTES).run(3, |rank| {
        let player = Player::with(rank, 8, Requirements::new())?;
        rank.check().and_then(|()| rank.barrier())?;
        if rank.rank() == 1 {
            player.start(&[put(0, 8, 0, 8)])?;
        }
        let kind = if rank.rank() == 1 { ErrorKind::Kernel } else { ErrorKind::PeerFailed };
        assert_error(await_error(rank), kind, &["rank 1 ", "out of"]);
        let _ = rank.stream.synchronize();
        drop(player);
        // A fault goes with its devcomm.
        rank.check()?;
        assert_eq!(rank.failed_ranks(), [0; 0]);
        rank.barrier()?;

        let comm: &Communicator = rank;
        let (outcome, kind) = match comm.rank() {
            0 => (await_error(comm), ErrorKind::PeerFailed),
            1 => (comm.barrier(), ErrorKind::PeerFailed),
            _ => {
                let act = |thread| match thread {
                    0 => comm.barrier(),
                    _ => {
                        comm.abort("a watchdog barked");
                        Ok(())
                    }
                };
                (on_threads(2, act).remove(0), ErrorKind::Aborted)
            }
        };
        assert_error(outcome, kind, &["rank 2 ", "a watchdog barked"]);
        assert_error(comm.check(), kind, &["a watchdog barked"]);
        assert_eq!(comm.failed_ranks(), [2]);
        Ok(())
    });
}

/// Joins the first job that is sent.
fn newcomer(builder: &Builder, jobs: &Mutex<mpsc::Receiver<Job>>) -> Result<Communicator> {
    let job = jobs.lock().unwrap().recv_timeout(HANG_GUARD).unwrap();
    builder.join(&job)
}

#[test]
fn ranks_shrink_twice_and_grow_again() {
    Setup::any_route().only(&ROUTES).each(4, |_, setup| {
        let (post, jobs) = mpsc::channel();
        let jobs = Mutex::new(jobs);
        let _admission = setup.admit();
        let outcome = setup.builder.run_threads(4, |world| {
            let whole = match world.rank() {
                0 => {
                    assert_error(world.shrink(&[4]), ErrorKind::Invalid, &["there are 4"]);
                    assert_error(world.shrink(&[0]), ErrorKind::Invalid, &["without itself"]);
                    // Only rank 3 names it.
                    assert_error(world.shrink(&[]), ErrorKind::PeerFailed, &["without rank 0"]);
                    newcomer(&setup.builder, &jobs)?
                }
                me => {
                    let trio = world.shrink(&[0][..usize::from(me == 3)])?;
                    assert_eq!(trio.parent_ranks(), [Some(1), Some(2), Some(3)]);
                    assert!(world.barrier().is_err());
                    works(&trio).and_then(|()| trio.barrier())?;
                    if me == 2 {
                        newcomer(&setup.builder, &jobs)?
                    } else {
                        let pair = trio.shrink(&[1])?;
                        assert_eq!(pair.parent_ranks(), [Some(0), Some(2)]);
                        let invitation = pair.invite(2)?;
                        post.send(invitation.jobs().remove(pair.rank())).unwrap();
                        let whole = pair.grow(invitation)?;
                        assert_eq!(whole.rank(), pair.rank());
                        pair.barrier().map(|()| whole)?
                    }
                }
            };
            assert_eq!(whole.parent_ranks(), [Some(0), Some(1), None, None]);
            works(&whole)
        });
        outcome.unwrap();
    });
}

#[test]
fn a_minority_does_not_go_on_alone_and_a_late_rank_is_told() {
    let late = Barrier::new(3);
    Setup::emulated().with(|job| job.timeout(Duration::from_secs(2))).run(3, |rank| {
        if rank.rank() == 2 {
            assert_error(
                rank.shrink(&[]),
                ErrorKind::Timeout,
                &["from ranks 0 and 1", "name those"],
            );
            assert_eq!(rank.shrink(&[0, 1])?.parent_ranks(), [Some(2)]);
        }
        late.wait();
        if rank.rank() < 2 {
            assert_error(rank.shrink(&[]), ErrorKind::PeerFailed, &["have shrunk without"]);
        }
        Ok(())
    });
}

#[test]
fn abort_ends_a_shrink_and_a_grow() {
    fn aborted<T: Send>(comm: &Communicator, call: impl FnOnce() -> Result<T> + Send) {
        std::thread::scope(|scope| {
            let waiting = scope.spawn(call);
            while !waiting.is_finished() {
                std::thread::sleep(Duration::from_millis(20));
                comm.abort("enough");
            }
            assert_error(waiting.join().unwrap(), ErrorKind::Aborted, &[]);
        });
    }
    let (over, started) = (Barrier::new(2), Instant::now());
    Setup::emulated().with(|job| job.timeout(2 * HANG_GUARD)).run(2, |rank| {
        let (alone, comm): (_, &Communicator) = (rank.split(Some(rank.rank()), 0)?.unwrap(), rank);
        let invitation = alone.invite(1)?;
        aborted(&alone, || alone.grow(invitation));
        over.wait();
        if rank.rank() == 1 {
            aborted(comm, || comm.shrink(&[]));
        }
        over.wait();
        Ok(())
    });
    assert!(started.elapsed() < HANG_GUARD, "a call sat out its deadline");
}

#[test]
fn a_grow_that_fails_leaves_the_communicator_working() {
    let (root, builder) = (Root::reserve(), Setup::emulated().builder);
    let address = root.address.to_string();
    Setup::emulated().run(2, |rank| {
        assert_error(rank.invite(4095), ErrorKind::Invalid, &["1 to 4096 ranks"]);
        assert_error(rank.invite(rank.rank()), ErrorKind::Mismatch, &["number of new ranks"]);
        assert_error(rank.invite_at(1, "nowhere", KEY), ErrorKind::Invalid, &["no host:port"]);
        let hasty = rank.invite(1)?.timeout(Duration::from_millis(300));
        // A rank that is slower still finds the new bootstrap root gone.
        let error = rank.grow(hasty).unwrap_err();
        assert!(rank.rank() > 0 || error.kind() == ErrorKind::Timeout, "{error}");

        let invitation = rank.invite_at(1, &address, KEY)?;
        std::thread::scope(|scope| {
            let join = || builder.clone().proxy_threads(2).join(&root.job(2, 3));
            let stranger = (rank.rank() == 0).then(|| scope.spawn(join));
            let outcomes = [rank.grow(invitation)].into_iter();
            for outcome in outcomes.chain(stranger.map(|thread| thread.join().unwrap())) {
                assert_error(outcome, ErrorKind::Mismatch, &["proxy threads", "rank 2 gave 2"]);
            }
        });
        check_transfers_work(rank)
    });
}
