//! A launch that could hang or stray is refused with the limit, and the refusal poisons nothing.

use warpwire::{ErrorKind, Grid, Requirements};
use warpwire_suite::all_to_all::all_to_all;
use warpwire_suite::{atomics, faults};

use crate::common::{Setup, assert_error, job};

#[test]
fn the_most_blocks_are_resident_together_and_one_more_is_refused() {
    for ranks in [1, 3] {
        Setup::any_route().alone().run(ranks, |rank| {
            let (present, devcomm) = (rank.buffer(1)?, rank.devcomm(Requirements::new())?);
            let call = atomics::roll_call(&present);
            let most = devcomm.max_blocks(Grid::new(1, 512), &call)?;
            assert!(most >= rank.sms(), "{most} blocks on {} SMs", rank.sms());

            let words = format!(
                "`roll_call` has {} blocks of 512 threads, but only {most} can be resident",
                most + 1
            );
            let outcome = devcomm.launch(&rank.stream, Grid::new(most + 1, 512), &call);
            assert_error(outcome, ErrorKind::Invalid, &[&words]);
            devcomm.launch(&rank.stream, Grid::new(most, 512), &call)?;
            assert_eq!(rank.read(&present)?, [most as u32]);
            Ok(())
        });
    }
}

#[test]
fn more_blocks_than_barriers_or_signals_are_refused() {
    job(1, |rank| {
        let (send, recv) = (rank.window("send", 100)?, rank.window("recv", 100)?);
        rank.stream.write(&send.local(), &[1.5; 100])?;
        for (signals, barriers, what) in [(3, 2, "barriers"), (2, 3, "signals")] {
            let devcomm = rank.devcomm(Requirements::new().signals(signals).barriers(barriers))?;
            let launch = |blocks| {
                devcomm.launch(&rank.stream, Grid::new(blocks, 32), all_to_all(&send, &recv, 1))
            };
            let words = format!("`all_to_all` needs 3 {what} for 3 blocks, and the devcomm has 2");
            assert_error(launch(3), ErrorKind::Invalid, &[&words]);
            launch(2)?;
            assert_eq!(rank.read(&recv.local())?, [1.5; 100]);
        }
        Ok(())
    });
}

#[test]
fn a_grid_that_no_gpu_has_is_refused() {
    job(1, |rank| {
        let (cell, devcomm) = (rank.buffer(1)?, rank.devcomm(Requirements::new())?);
        for (grid, words) in [
            (Grid::new(0, 32), "kernel `set` cannot have 0 blocks"),
            (Grid::new(1 << 32 | 1, 32), "kernel `set` cannot have 4294967297 blocks"),
            (Grid::new(1, 0), "a multiple of 32 threads up to 1024, not 0"),
            (Grid::new(1, 48), "a multiple of 32 threads up to 1024, not 48"),
            (Grid::new(1, 1056), "a multiple of 32 threads up to 1024, not 1056"),
            (Grid::new(1, 32).shared_bytes(1 << 20), "bytes of shared memory, not 1048576"),
        ] {
            assert_error(
                devcomm.launch(&rank.stream, grid, faults::set(&cell, 1)),
                ErrorKind::Invalid,
                &[words],
            );
        }
        assert_eq!(rank.read(&cell)?, [0]);
        Ok(())
    });
}

#[test]
fn another_communicators_window_is_refused() {
    let foreign = Setup::mapped().run(1, |rank| rank.window::<f32>("theirs", 8)).remove(0);
    job(1, |rank| {
        let (own, devcomm) =
            (rank.window("ours", 8)?, rank.devcomm(Requirements::new().signals(1).barriers(1))?);
        let words =
            "window \"theirs\", passed to kernel `all_to_all`, belongs to another communicator";
        assert_error(
            rank.launch(&devcomm, all_to_all(&own, &foreign, 1)),
            ErrorKind::Invalid,
            &[words],
        );
        rank.run(&devcomm, all_to_all(&own, &own, 1))
    });
}
