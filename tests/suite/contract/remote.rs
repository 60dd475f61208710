//! Remote atomics are atomic among all ranks and order puts, and a signal can be set.

use warpwire::{ErrorKind, Grid, Requirements};
use warpwire_device::AtomicCell;
use warpwire_suite::remote;
use warpwire_suite::support::{THREADS, WIDTHS};

use crate::common::{SHORT, Setup, assert_error, assert_same, job, patterned, place};
use crate::routes::Route;

/// Beside the usual ones: NICs' atomics for direct peers, and mailboxes.
fn on_every_route<T: Send + PartialEq + std::fmt::Debug>(
    body: impl Fn(&crate::common::Rank) -> warpwire::Result<T> + Sync,
) {
    job(3, &body);
    for route in [Route::VerbsSoftStaged, Route::VerbsSoftChaos] {
        Setup::mapped().with(|job| route.configure(job, 3)).run(3, &body);
    }
    Setup::mapped().with(|job| job.hosts(2).net(warpwire::Route::VerbsSoft)).run(3, &body);
}

#[test]
fn every_ticket_is_drawn_once_and_every_swapped_value_comes_out_once() {
    on_every_route(|rank| {
        let devcomm = rank.devcomm(Requirements::new().contexts(2).barriers(1).remote_atomics())?;
        // Swaps by NICs take a time that is quadratic in their number.
        for (width, threads, rounds) in WIDTHS
            .map(|width| (width, (8 * width).clamp(32, THREADS), if width < 32 { 1 } else { 3 }))
        {
            let cells = rank.window::<AtomicCell>("cells", 2)?;
            let seen = rank.buffer(threads / width * rounds * rank.size())?;
            devcomm.launch(
                &rank.stream,
                Grid::new(1, threads),
                remote::draw(width, rounds, &cells, &seen),
            )?;
            let all = rank.all_gather(&rank.read(&seen)?)?.concat();
            let ours = || all.iter().skip(rank.rank()).step_by(rank.size());
            let [drawn, last] = rank.read(&cells.local())?[..] else { unreachable!() };

            let mut tickets = Vec::from_iter(ours().map(|[ticket, _]| *ticket).chain([drawn.0]));
            tickets.sort_unstable();
            assert_same(
                &tickets,
                &Vec::from_iter((0..tickets.len() as u64).map(|count| count << 31)),
                width,
            );
            let mut swapped = Vec::from_iter(ours().map(|[_, old]| !old).chain([!last.0]));
            swapped.sort_unstable();
            *tickets.last_mut().unwrap() = !0;
            assert_same(&swapped, &tickets, width);
        }
        Ok(())
    });
}

#[test]
fn a_cell_is_a_lock_for_gets_and_puts() {
    const LEN: usize = 5000;
    on_every_route(|rank| {
        let devcomm = rank.devcomm(Requirements::new().contexts(2).barriers(2).remote_atomics())?;
        let (lock, data, scratch) =
            (rank.window("lock", 1)?, rank.window("data", LEN)?, rank.window("scratch", 2 * LEN)?);
        devcomm.launch(
            &rank.stream,
            Grid::new(2, 32),
            remote::count_under_lock(3, &lock, &data, &scratch),
        )?;
        assert_same(
            &rank.read(&data.local())?,
            &[if rank.rank() == 0 { 18 } else { 0 }; LEN],
            "the counts",
        );
        Ok(())
    });
}

#[test]
fn a_loop_that_takes_a_lock_ends_when_a_rank_fails() {
    job(3, |rank| {
        let (devcomm, lock) =
            (rank.devcomm(Requirements::new().remote_atomics())?, rank.window("lock", 1)?);
        let kind = if rank.rank() == 1 { ErrorKind::Kernel } else { ErrorKind::PeerFailed };
        assert_error(rank.run(&devcomm, remote::wait_for_lock(&lock)), kind, &["rank 1"]);
        rank.barrier()
    });
}

#[test]
fn an_atomic_needs_one_cell_and_a_devcomm_that_was_made_for_it() {
    job(2, |rank| {
        let (cells, with) =
            (rank.window::<AtomicCell>("cells", 2)?, Requirements::new().remote_atomics());
        let outcome = rank
            .run(&rank.devcomm(Requirements::new())?, remote::add(rank.next(), &cells.slice(..1)?));
        assert_error(
            outcome,
            ErrorKind::Kernel,
            &["made without remote atomics", &place!("remote.rs", "add")],
        );
        let outcome = rank.run(&rank.devcomm(with)?, remote::add(rank.next(), &cells));
        assert_error(outcome, ErrorKind::Kernel, &["needs one element, not 2"]);
        let outcome = rank.devcomm(if rank.rank() == 0 { with } else { Requirements::new() });
        assert_error(outcome, ErrorKind::Mismatch, &["use of remote atomics"]);
        assert_eq!(rank.read(&cells.local())?, [AtomicCell(0); 2]);
        Ok(())
    });
}

#[test]
fn a_set_follows_its_puts_and_any_peers_adds_with_no_value_in_between() {
    const LEN: usize = 70_000;
    on_every_route(|rank| {
        let (devcomm, rounds) = (rank.devcomm(Requirements::new().signals(1).barriers(1))?, 12);
        let (inbox, values, seen) =
            (rank.window("inbox", LEN)?, rank.buffer(rounds)?, rank.buffer(rounds * LEN)?);
        rank.run(&devcomm, remote::take_turns(&rank.buffer(LEN)?, &inbox, &values, &seen))?;
        if rank.rank() == 0 {
            assert_eq!(rank.read(&values)?, Vec::from_iter((0..rounds).map(remote::value_after)));
            for (round, message) in rank.read(&seen)?.chunks(LEN).enumerate() {
                assert_same(message, &patterned(round % 3, round, LEN), round);
            }
        }
        Ok(())
    });
}

#[test]
fn each_comparison_ends_a_wait_only_if_it_holds() {
    let cases = [
        ("be", 5, 6),
        ("be other than", 4, 5),
        ("be over", 4, 5),
        ("be at least", 5, 6),
        ("be under", u64::MAX, 5),
        ("be at most", 5, 4),
    ];
    Setup::mapped().run(1, |rank| {
        for (which, (words, holds, fails)) in cases.into_iter().enumerate() {
            let devcomm = rank.devcomm(Requirements::new().signals(1).timeout(SHORT))?;
            rank.run(&devcomm, remote::compare_with_five(which, holds))?;
            let outcome = rank.run(&devcomm, remote::compare_with_five(which, fails));
            assert_error(
                outcome,
                ErrorKind::Timeout,
                &[&format!("a signal to {words} {fails}; it is 5")],
            );
        }
        Ok(())
    });
}
