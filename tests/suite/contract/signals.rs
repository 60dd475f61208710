//! Signals are 64-bit sums that wrap around, and each devcomm has its own.

use warpwire::{ErrorKind, Requirements};
use warpwire_suite::support::THREADS;
use warpwire_suite::{barriers, ordering, signals};

use crate::common::{SHORT, assert_error, job};

#[test]
fn adds_from_all_ranks_sum_in_64_bits() {
    job(3, |rank| {
        let devcomm = rank.devcomm(Requirements::new().signals(4))?;
        rank.launch(&devcomm, signals::add(0, 1, 0xffff_ffff << rank.rank()))?;
        rank.launch(&devcomm, signals::add(2, 2, u64::MAX))?;
        rank.launch(&devcomm, signals::add(1, 0, 0))?;
        let expected = [[0, 7 * 0xffff_ffff, 0], [0, 0, 0], [0, 0, u64::MAX - 2]];
        assert_eq!(rank.settle(&devcomm, 3)?, expected[rank.rank()]);
        Ok(())
    });
}

#[test]
fn a_signal_crosses_each_power_of_two_without_loss_or_early_release() {
    job(2, |rank| {
        for bits in [16, 31, 32, 63, 64] {
            let start = ((1_u128 << bits) - 3) as u64;
            let (inbox, seen) = (rank.window("inbox", 6)?, rank.buffer(6)?);
            let devcomm = rank.devcomm(Requirements::new().signals(3).barriers(1))?;
            if rank.rank() == 0 {
                rank.launch(&devcomm, signals::add(1, 0, start))?;
                rank.launch(&devcomm, signals::add(1, 1, 1))?;
            } else {
                rank.launch(&devcomm, signals::wait(1, 1))?;
            }
            rank.launch(&devcomm, signals::count_from(start, &inbox, &seen))?;
            let values = rank.settle(&devcomm, 2)?;
            if rank.rank() == 1 {
                assert_eq!(rank.read(&seen)?, [1, 2, 3, 4, 5, 6], "at 2^{bits}");
                assert_eq!(values, [start.wrapping_add(6), 1]);
            }
        }
        Ok(())
    });
}

#[test]
fn a_new_devcomm_shares_no_signal_or_counter_with_a_live_or_a_dropped_one() {
    job(2, |rank| {
        let (outbox, inbox) = (rank.window("outbox", 2)?, rank.window("inbox", 5)?);
        let (ticks, mut live) = (rank.buffer(1)?, Vec::new());
        for generation in 0..4 {
            let devcomm = rank.devcomm(Requirements::new().signals(2).counters(2))?;
            rank.launch(&devcomm, ordering::reuse_after_tick(5, &outbox, &inbox, &ticks))?;
            assert_eq!(rank.read(&ticks)?, [[3, 2]]);
            assert_eq!(rank.settle(&devcomm, 1)?, [1]);
            live.extend((generation == 0).then_some(devcomm));
        }
        Ok(())
    });
}

#[test]
fn an_arrival_at_one_devcomms_barrier_does_not_count_at_anothers() {
    job(2, |rank| {
        let wanted = Requirements::new().barriers(1).timeout(SHORT);
        let devcomms = [rank.devcomm(wanted)?, rank.devcomm(wanted)?];
        let outcome = rank.run(&devcomms[rank.rank()], barriers::meet(0));
        assert_error(outcome, ErrorKind::Timeout, &["waiting at barrier 0"]);
        rank.barrier()
    });
}

#[test]
fn wait_until_gives_what_its_closure_found() {
    job(2, |rank| {
        let (seen, devcomm) =
            (rank.buffer(THREADS)?, rank.devcomm(Requirements::new().signals(1))?);
        rank.launch(&devcomm, signals::add(rank.next(), 0, 40 + rank.rank() as u64))?;
        rank.launch(&devcomm, signals::poll(&seen))?;
        assert_eq!(rank.read(&seen)?, [40 + rank.previous() as u64; THREADS]);
        Ok(())
    });
}
