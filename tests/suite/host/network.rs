//! Transfers need nothing of their target's application, and go on whatever it does.

use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, result};
use warpwire::{ErrorKind, Grid, Requirements, Result};
use warpwire_suite::script::op;
use warpwire_suite::{faults, signals};

use super::HANG_GUARD;
use crate::common::{
    Rank, Setup, assert_error, assert_same, have_gpu, job, random_bytes, say_skipped,
};
use crate::routes::Route;
use crate::script::{
    Player, check_transfers_work, dawdle, fill, filling, flush, get, observe, on_signal, put,
};

#[test]
fn a_target_that_launches_nothing_takes_puts_and_answers_gets() {
    const LEN: usize = 700_001;
    job(2, |rank| {
        let (player, data) =
            (Player::new(rank, 3 * LEN)?, [0, 1].map(|rank| random_bytes(rank, LEN)));
        rank.stream.write(&player.memory.local().slice(..LEN)?, &data[rank.rank()])?;
        rank.barrier()?;
        if rank.rank() == 0 {
            player.play(&[put(1, LEN, 0, LEN), get(1, LEN, 0, LEN), flush()])?;
            // A flush promises nothing remote, so only looking can tell when the put has landed.
            let started = Instant::now();
            while player.held(2 * LEN..3 * LEN)? != data[0] {
                assert!(started.elapsed() < HANG_GUARD, "the put never landed");
                player.play(&[get(1, 2 * LEN, LEN, LEN), flush()])?;
            }
        }
        rank.barrier()?;
        assert_same(&player.held(LEN..2 * LEN)?, &data[rank.next()], rank.rank());
        Ok(())
    });
}

/// Rank 0's kernel waits for a put, with a block and then with one thread. Its host calls `before`
/// while the put is held back, and `during` just ahead of it, since that may block until it is in.
fn check_waits_end_despite(
    rank: &Rank,
    before: impl Fn() -> Result<()>,
    during: impl Fn(&Player) -> Result<()>,
) -> Result<()> {
    const LEN: usize = 300_000;
    for (round, wait) in [op::WAIT, op::WAIT_ALONE].into_iter().enumerate() {
        let player = Player::new(rank, LEN)?;
        if rank.rank() == 0 {
            player.start(&[on_signal(wait, 0, 1), observe(0, 0, LEN)])?;
            before()?;
        }
        rank.barrier()?;
        if rank.rank() == 1 {
            let put = put(0, 0, 0, LEN).adding(0, 1);
            player.start(&[
                fill(0, LEN, round),
                dawdle(Duration::from_millis(50)),
                put,
                flush(),
            ])?;
        }
        rank.barrier()?;
        if rank.rank() == 0 {
            during(&player)?;
            assert_same(&player.seen(0..LEN)?, &filling(round, LEN), round);
        }
        rank.stream.synchronize()?;
    }
    Ok(())
}

#[test]
fn a_transfer_survives_a_first_launch_frees_and_a_full_launch_queue() {
    job(2, |rank| {
        let (other, cell) = (rank.stream()?, rank.buffer(1)?);
        let devcomm = rank.devcomm(Requirements::new())?;
        let before = || {
            devcomm.launch(&other, Grid::new(1, 32), faults::launched_once(&cell))?;
            assert_eq!(other.read(&cell)?, [1]);
            (0..8).try_for_each(|_| rank.buffer::<u8>(4 << 20).map(drop))
        };
        // A GPU's queue takes about a thousand.
        let flood = |player: &Player| {
            let launch =
                |_| player.devcomm.launch(&rank.stream, Grid::new(1, 32), faults::set(&cell, 0));
            (0..1500).try_for_each(launch)
        };
        check_waits_end_despite(rank, before, flood)
    });
}

/// The driver's free waits for every kernel, and meanwhile holds up other threads' calls. The software
/// NIC is made of such calls, and so can only say why it is stuck.
#[test]
fn a_transfer_survives_the_applications_own_free() {
    if have_gpu() {
        Setup::any_route().each(2, |route, setup| match setup.try_run(2, check_free) {
            Err(error)
                if matches!(
                    route,
                    Route::GdakiSoft
                        | Route::GdakiSoftMixed
                        | Route::VerbsSoft
                        | Route::VerbsSoftChaos
                ) =>
            {
                assert!(error.to_string().contains("while a thread frees GPU memory"), "{error}");
                assert_ne!(error.kind(), ErrorKind::Timeout, "{error}");
            }
            outcome => drop(outcome.unwrap()),
        });
    }
}

fn check_free(rank: &Rank) -> Result<()> {
    let context = CudaContext::new(rank.gpu().unwrap().ordinal).unwrap();
    // SAFETY: the context is current, and nothing reads the memory.
    let allocate = |_| unsafe { result::malloc_sync(4 << 20) }.unwrap();
    let count = if rank.rank() == 0 { 2 } else { 0 };
    let owned = std::sync::Mutex::new((0..count).map(allocate).collect::<Vec<_>>());
    let free = || {
        context.bind_to_thread().unwrap();
        // SAFETY: it was allocated above, and is freed once.
        unsafe { result::free_sync(owned.lock().unwrap().pop().unwrap()) }.unwrap();
    };
    let during = |_: &Player| {
        std::thread::scope(|scope| {
            scope.spawn(free);
            rank.stream.synchronize()
        })
    };
    check_waits_end_despite(rank, || Ok(()), during)
}

#[test]
fn a_fault_reaches_peers_while_its_own_host_is_busy() {
    Setup::any_route().each(2, |route, setup| {
        setup.run(2, |rank| {
            let devcomm = rank.devcomm(Requirements::new().signals(1).timeout(HANG_GUARD))?;
            if rank.rank() == 1 {
                rank.launch(&devcomm, faults::one_thread_fails(faults::FAULT, &rank.buffer(1)?))?;
            } else {
                // Between hosts the news comes from the proxy, and so it has the reason.
                let words = ["rank 0 gave up on rank 1", "the input -7"];
                let words = &words[..route.hosts(2).len()];
                assert_error(rank.run(&devcomm, signals::wait(0, 1)), ErrorKind::PeerFailed, words);
            }
            rank.barrier()
        });
    });
}

fn through(interfaces: &str) -> Result<Vec<()>> {
    let setup = Setup::mapped().with(|job| Route::Tcp.configure(job, 2).interfaces(interfaces));
    setup.try_run(2, check_transfers_work)
}

#[test]
fn interfaces_are_chosen_by_subnet_or_name_and_absent_ones_are_passed_over() -> Result<()> {
    ["127.0.0.0/8", "absent0,lo", "lo*,^::1"]
        .into_iter()
        .try_for_each(|list| through(list).map(drop))
}

#[test]
fn ipv6_works() {
    if std::net::TcpListener::bind("[::1]:0").is_ok() {
        through("::1").unwrap();
    } else {
        assert_error(through("::1"), ErrorKind::System, &["no interface matches"]);
        say_skipped("IPv6");
    }
}

#[test]
fn a_list_that_matches_no_interface_gets_those_that_exist() {
    for list in ["absent0", "lo,^127.0.0.0/8,^::1"] {
        assert_error(through(list), ErrorKind::System, &["no interface matches", "lo 127.0.0.1"]);
    }
    assert_error(through("127.0.0.0/33"), ErrorKind::Invalid, &["`127.0.0.0/33` is no subnet"]);
}
