//! A fault reaches the host with its place, strands no thread, and poisons only its devcomm.

use warpwire::{ErrorKind, Grid, Requirements};
use warpwire_suite::faults::{
    self, BAD_INDEX, BLOCK_BARRIER, FAULT, NAMED_BARRIER, PANIC, SHUFFLE,
};
use warpwire_suite::{barriers, signals};

use crate::common::{assert_error, job, place};

/// Each way to fail, with the event, place and detail that its error has.
fn failures() -> [(usize, [String; 3]); 3] {
    [
        (FAULT, "faulted", "fault", "the input -7 is not in 0..18446744073709551615"),
        (BAD_INDEX, "faulted", "bad index", "index 9 is out of bounds: the length is 1"),
        (PANIC, "panicked", "panic", "the kernel has had enough"),
    ]
    .map(|(how, event, marker, detail)| {
        (how, [format!("rank 0 {event} at "), place!("faults.rs", marker), detail.to_owned()])
    })
}

#[test]
fn a_fault_a_bad_index_and_a_panic_each_name_their_line_block_and_thread() {
    job(1, |rank| {
        for (how, [event, place, detail]) in failures() {
            let outcome =
                rank.compute(Grid::new(3, 64), faults::one_thread_fails(how, &rank.buffer(1)?));
            let place = format!("{place} (block 2, thread 33)");
            assert_error(outcome, ErrorKind::Kernel, &[&event, &place, &detail]);
        }
        Ok(())
    });
}

#[test]
fn a_formatted_panic_names_its_line() {
    job(1, |rank| {
        let outcome = rank.compute(Grid::new(1, 64), faults::formatted_panic(12));
        let place = place!("faults.rs", "formatted panic");
        assert_error(outcome, ErrorKind::Kernel, &["rank 0 panicked at ", &place]);
        Ok(())
    });
}

#[test]
fn a_warp_that_fails_before_a_meeting_strands_nobody_and_no_signal_follows() {
    job(2, |rank| {
        let cell = rank.buffer(1)?;
        for meeting in [BLOCK_BARRIER, NAMED_BARRIER, SHUFFLE] {
            for (how, [event, place, detail]) in failures() {
                let devcomm = rank.devcomm(Requirements::new().signals(1))?;
                if rank.rank() == 0 {
                    let outcome =
                        rank.run(&devcomm, faults::fail_before_meeting([how, meeting], &cell));
                    assert_error(outcome, ErrorKind::Kernel, &[&event, &place, &detail]);
                }
                // Rank 1 looks only now, so that it cannot give up just ahead of a wrong signal.
                rank.barrier()?;
                if rank.rank() == 1 {
                    let outcome = rank.run(&devcomm, signals::wait(0, 1));
                    assert_error(outcome, ErrorKind::PeerFailed, &["to reach 1; it is 0", &detail]);
                }
            }
        }
        Ok(())
    });
}

#[test]
fn a_poisoned_devcomm_runs_nothing_more_and_a_new_one_works() {
    job(2, |rank| {
        let (window, wanted) = (rank.window("kept", 1)?, Requirements::new().barriers(1));
        let (cell, devcomm) = (window.local(), rank.devcomm(wanted)?);
        // A graph is sure to have queued the last launch before the fault happens.
        let graph = rank.stream.capture(|| {
            rank.launch(&devcomm, faults::set(&cell, 1))?;
            rank.launch(&devcomm, faults::one_thread_fails(FAULT, &cell))?;
            rank.launch(&devcomm, faults::set(&cell, 2))
        })?;
        rank.stream.replay(&graph)?;
        for outcome in [
            rank.stream.synchronize(),
            devcomm.check(),
            rank.launch(&devcomm, faults::set(&cell, 3)),
            rank.stream.replay(&graph),
        ] {
            assert_error(outcome, ErrorKind::Kernel, &["the input -7"]);
        }
        assert_eq!(rank.read(&cell)?, [1]);

        let rebuilt = rank.devcomm(wanted)?;
        rank.launch(&rebuilt, barriers::meet(0))?;
        rank.launch(&rebuilt, faults::set(&cell, 4))?;
        assert_eq!(rank.read(&cell)?, [4]);
        Ok(())
    });
}
