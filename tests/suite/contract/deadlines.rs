//! Every wait ends: at its deadline, on an abort, or when a peer fails.

use std::time::{Duration, Instant};

use warpwire::{Call, DevComm, ErrorKind, Requirements, Result};
use warpwire_suite::barriers;
use warpwire_suite::faults::{self, FAULT};
use warpwire_suite::signals::{self, FAULTED, MISSED, REACHED, until};
use warpwire_suite::support::{THREADS, WIDTHS};

use crate::common::{Rank, SHORT, assert_error, job, place, start_waiting};

/// The deadline of waits that something else must end.
const LONG: Duration = Duration::from_secs(40);

fn patient(rank: &Rank) -> Result<DevComm> {
    rank.devcomm(Requirements::new().signals(4).counters(2).barriers(2).timeout(LONG))
}

/// Synchronises, and checks that no wait sat out its deadline.
#[track_caller]
fn finish_early(rank: &Rank) -> Result<()> {
    let started = Instant::now();
    let outcome = rank.stream.synchronize();
    assert!(started.elapsed() < LONG / 2, "the wait went on, and ended with {outcome:?}");
    outcome
}

fn fault(rank: &Rank, devcomm: &DevComm) -> Result<()> {
    let outcome = rank.run(devcomm, faults::one_thread_fails(FAULT, &rank.buffer(1)?));
    assert_error(outcome, ErrorKind::Kernel, &["the input -7"]);
    Ok(())
}

/// Rank 1 runs `call` after adding 3 to its own signal 5, and rank 0 never helps.
fn time_out(call: impl Fn(&Rank) -> Call + Sync, place: &str, detail: &str) {
    job(2, |rank| {
        let devcomm =
            rank.devcomm(Requirements::new().signals(6).counters(2).barriers(2).timeout(SHORT))?;
        if rank.rank() == 1 {
            let started = Instant::now();
            rank.launch(&devcomm, signals::raise(5, 3))?;
            let words =
                ["rank 1 timed out after 0.1 s at ", &format!("{place} (block 0, "), detail];
            assert_error(rank.run(&devcomm, call(rank)), ErrorKind::Timeout, &words);
            assert!(started.elapsed() >= SHORT * 9 / 10, "it gave up before its deadline");
        }
        rank.barrier()
    });
}

#[test]
fn a_timeout_names_the_rank_the_line_the_signal_and_both_values() {
    let detail = "waiting for signal 5 on context 0 to reach 4; it is 3";
    time_out(|_| signals::wait(5, 4), &place!("signals.rs", "wait"), detail);
}

#[test]
fn a_counter_wait_times_out() {
    let detail = "waiting for counter 1 on context 0 to reach 2; it is 0";
    time_out(|_| signals::wait_for_counter(), &place!("signals.rs", "counter"), detail);
}

#[test]
fn a_barrier_times_out() {
    time_out(
        |_| barriers::meet(1),
        &place!("barriers.rs", "meet"),
        "waiting at barrier 1 for rank",
    );
}

#[test]
fn a_barrier_names_all_the_ranks_that_it_lacks_and_the_deadline_of_its_own_call() {
    job(6, |rank| {
        let cases: [(&[usize], _); 3] = [
            (&[0, 1, 2, 3, 5], "for rank 4"),
            (&[0, 2, 4], "for ranks 1, 3 and 5"),
            (&[0], "for ranks 1, 2, 3, 4 and 1 more"),
        ];
        for (present, missing) in cases {
            let (devcomm, call) =
                (patient(rank)?, barriers::meet_in_vain(present.len() as u64, 25));
            if rank.rank() == 0 {
                let place = place!("barriers.rs", "in vain");
                let words = ["timed out after 0.025 s", &place, "waiting at barrier 1 ", missing];
                assert_error(rank.run(&devcomm, call), ErrorKind::Timeout, &words);
            } else if present.contains(&rank.rank()) {
                rank.run(&devcomm, call)?;
            }
        }
        rank.barrier()
    });
}

#[test]
fn wait_until_times_out_with_the_callers_words() {
    let call = |rank: &Rank| signals::poll(&rank.buffer(THREADS).unwrap());
    time_out(call, &place!("signals.rs", "poll"), "waiting for news");
}

#[test]
fn all_lanes_of_a_group_get_the_same_result() {
    job(1, |rank| {
        for width in WIDTHS {
            let outcomes = rank.buffer(THREADS)?;
            let devcomm = rank.devcomm(Requirements::new().signals(1).timeout(SHORT))?;
            rank.launch(&devcomm, signals::wait_in_groups(width, 0, &outcomes))?;
            assert_eq!(rank.read(&outcomes)?, [REACHED; THREADS], "width {width}");
            let outcome = rank.run(&devcomm, signals::wait_in_groups(width, 1, &outcomes));
            assert_error(
                outcome,
                ErrorKind::Timeout,
                &["signal 0 on context 0 to reach 1; it is 0"],
            );
            assert_eq!(rank.read(&outcomes)?, [FAULTED; THREADS], "width {width}");
        }
        Ok(())
    });
}

#[test]
fn a_peers_fault_ends_each_kind_of_wait_and_gives_the_reason() {
    job(2, |rank| {
        for until in [until::SIGNAL_0, until::BARRIER_0, until::POLLED] {
            let devcomm = patient(rank)?;
            if rank.rank() == 0 {
                start_waiting(rank, &devcomm, [1, THREADS], until)?;
            }
            rank.barrier()?;
            if rank.rank() == 1 {
                fault(rank, &devcomm)?;
            } else {
                assert_error(
                    finish_early(rank),
                    ErrorKind::PeerFailed,
                    &["rank 0 gave up on rank 1"],
                );
            }
            // The reason comes through the peer's host, which may be slower than its kernel.
            rank.barrier()?;
            let words = ["rank 1 (pid ", &place!("faults.rs", "fault"), "the input -7 is not in"];
            if rank.rank() == 0 {
                assert_error(devcomm.check(), ErrorKind::PeerFailed, &words);
            }
        }
        Ok(())
    });
}

#[test]
fn aborting_a_devcomm_from_another_thread_ends_its_waits_and_no_others() {
    job(2, |rank| {
        let (doomed, other) = (patient(rank)?, patient(rank)?);
        start_waiting(rank, &doomed, [1, THREADS], until::SIGNAL_0)?;
        rank.barrier()?;
        let outcome = std::thread::scope(|scope| {
            if rank.rank() == 0 {
                scope.spawn(|| doomed.abort("the user pressed stop"));
            }
            finish_early(rank)
        });
        let kind = [ErrorKind::Aborted, ErrorKind::PeerFailed][rank.rank()];
        assert_error(outcome, kind, &["rank 0 (pid ", "the user pressed stop"]);
        rank.run(&other, barriers::meet(0))
    });
}

#[test]
fn aborting_a_communicator_ends_its_waits_launches_and_collective_calls() {
    job(2, |rank| {
        let (devcomm, idle) = (patient(rank)?, patient(rank)?);
        start_waiting(rank, &devcomm, [1, THREADS], until::SIGNAL_0)?;
        rank.barrier()?;
        if rank.rank() == 0 {
            rank.abort("the disk is full");
            assert_error(
                rank.launch(&idle, signals::wait(0, 0)),
                ErrorKind::Aborted,
                &["the disk is full"],
            );
        }
        let kind = [ErrorKind::Aborted, ErrorKind::PeerFailed][rank.rank()];
        assert_error(finish_early(rank), kind, &["the disk is full"]);
        assert_error(rank.barrier(), kind, &["rank 0 (pid ", "the disk is full"]);
        Ok(())
    });
}

#[test]
fn try_wait_for_gives_up_at_its_deadline_and_poisons_nothing() {
    job(2, |rank| {
        let outcomes = rank.buffer(THREADS)?;
        let devcomm = rank.devcomm(Requirements::new().signals(2).timeout(SHORT))?;
        for _ in 0..2 {
            rank.launch(&devcomm, signals::try_wait_for(rank.next(), &outcomes))?;
            assert_eq!(rank.read(&outcomes)?, [MISSED; THREADS]);
        }
        rank.barrier()
    });
}

#[test]
fn try_wait_for_masks_a_failed_peer_and_still_hears_the_others() {
    job(3, |rank| {
        let (dead, devcomm) = (rank.buffer(THREADS)?, patient(rank)?);
        match rank.rank() {
            0 => {
                rank.launch(&devcomm, signals::try_wait_for(2, &dead))?;
                finish_early(rank)?;
                assert_eq!(rank.read(&dead)?, [MISSED; THREADS]);
                start_waiting(rank, &devcomm, [1, THREADS], until::RANK_1_SIGNALS)?;
            }
            2 => fault(rank, &devcomm)?,
            _ => {}
        }
        rank.barrier()?;
        if rank.rank() == 1 {
            rank.run(&devcomm, signals::add(0, 1, 1))?;
        } else if rank.rank() == 0 {
            rank.stream.synchronize()?;
        }
        rank.barrier()
    });
}

#[test]
fn try_wait_for_still_sees_its_own_ranks_abort() {
    job(2, |rank| {
        let (outcomes, devcomm) = (rank.buffer(THREADS)?, patient(rank)?);
        if rank.rank() == 0 {
            rank.launch(&devcomm, signals::try_wait_for(1, &outcomes))?;
            devcomm.abort("enough");
            assert_error(finish_early(rank), ErrorKind::Aborted, &["rank 0 was aborted", "enough"]);
            assert_eq!(rank.read(&outcomes)?, [FAULTED; THREADS]);
        }
        rank.barrier()
    });
}
