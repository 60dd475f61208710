//! Memory starts zeroed, and lives for as long as anything can still reach it.

use warpwire::{Buffer, Requirements};
use warpwire_suite::support::THREADS;
use warpwire_suite::transfers::{self, Transfer};
use warpwire_suite::{faults, ordering, signals};

use crate::common::{assert_same, job, patterned};

const LEN: usize = 100_000;

#[test]
fn memory_is_zero_even_where_a_closed_window_was() {
    job(2, |rank| {
        for _ in 0..4 {
            let (window, buffer) = (rank.window("again", LEN)?, rank.buffer(LEN)?);
            for memory in [window.local(), buffer] {
                assert_same(&rank.read(&memory)?, &vec![0; LEN], &memory);
                rank.stream.write(&memory, &patterned(0, 0, LEN))?;
            }
            window.close()?;
        }
        Ok(())
    });
}

#[test]
fn a_clone_outlives_a_close() {
    job(2, |rank| {
        let window = rank.window("closed", 3)?;
        let kept = window.slice(1..)?;
        rank.stream.write(&window.local(), &[1_u16, 2, 3])?;
        window.close()?;
        assert_eq!(rank.read(&kept.local())?, [2, 3]);
        Ok(())
    });
}

#[test]
fn a_window_dropped_with_puts_in_flight_harms_no_other() {
    job(2, |rank| {
        let doomed = rank.window::<u8>("doomed", 2 * LEN)?;
        let puts = [Transfer { caller: 0, peer: 1, get: 0, to: LEN, from: 0, len: LEN }; 50];
        let (puts, devcomm) =
            (rank.buffer_from(&puts)?, rank.devcomm(Requirements::new().signals(3))?);
        if rank.rank() == 0 {
            rank.stream.write(&doomed.local(), &vec![0xff; 2 * LEN])?;
            // The puts are queued before the drop, and held back until well after it.
            rank.launch(&devcomm, signals::wait(1, 1))?;
            rank.launch(&devcomm, transfers::transfer([THREADS, 0], &puts, &doomed))?;
        }
        drop((doomed, puts));
        let successor = rank.window::<u8>("successor", 2 * LEN)?;
        if rank.rank() == 1 {
            rank.launch(&devcomm, signals::add(0, 1, 1))?;
        }
        assert_eq!(rank.settle(&devcomm, 2)?, [[0, 1], [50, 0]][rank.rank()]);
        assert_same(&rank.read(&successor.local())?, &vec![0; 2 * LEN], ());
        Ok(())
    });
}

#[test]
fn a_graph_keeps_its_windows_and_devcomm_alive() {
    job(2, |rank| {
        let result = rank.buffer(LEN)?;
        let graph = {
            let (outbox, inbox) = (rank.window("outbox", LEN / 4)?, rank.window("inbox", LEN)?);
            let devcomm = rank.devcomm(Requirements::new().signals(1))?;
            rank.stream.capture(|| {
                rank.launch(&devcomm, ordering::reuse_after_flush(&outbox, &inbox))?;
                rank.stream.copy(&result, &inbox.local())
            })?
        };
        rank.stream.synchronize()?;
        let successor = rank.window::<u32>("successor", LEN)?;
        rank.stream.replay(&graph)?;
        drop(graph);
        assert_same(&rank.read(&result)?, &patterned(rank.previous(), 0, LEN), ());
        assert_same(&rank.read(&successor.local())?, &vec![0; LEN], ());
        Ok(())
    });
}

#[test]
fn a_buffer_can_wrap_the_callers_memory() {
    job(1, |rank| {
        let owner = rank.buffer::<u32>(4)?;
        // SAFETY: these are the owner's two middle elements, and it outlives the launch.
        let wrapped = unsafe { Buffer::from_raw_parts(rank, owner.as_ptr().wrapping_add(1), 2) }?;
        rank.run(&rank.devcomm(Requirements::new())?, faults::set(&wrapped, 9))?;
        drop(wrapped);
        assert_eq!(rank.read(&owner)?, [0, 9, 9, 0]);
        Ok(())
    });
}
