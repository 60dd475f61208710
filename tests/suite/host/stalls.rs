//! What CUDA gives no way out of is named long before the deadline.

use std::time::Duration;

use warpwire::{Grid, Requirements, Result, Rma};
use warpwire_suite::{faults, signals};

use super::children::{Process, child_case};
use crate::common::{Rank, Setup, have_gpu};

const QUEUES: usize = 4;

/// Rank 0 has a waiting kernel and its successor in every hardware queue.
fn block_all_queues(rank: &Rank) -> Result<()> {
    let devcomm = rank.devcomm(Requirements::new().signals(1).timeout(Duration::from_secs(60)))?;
    let (cell, grid) = (rank.buffer(1)?, Grid::new(1, 32));
    let streams = (0..2 * QUEUES * (1 - rank.rank())).map(|_| rank.stream());
    let streams: Vec<_> = streams.collect::<Result<_>>()?;
    rank.barrier()?;
    for stream in &streams {
        devcomm.launch(stream, grid, signals::wait(0, 1))?;
        devcomm.launch(stream, grid, faults::set(&cell, 1))?;
    }
    rank.barrier()?;
    if rank.rank() == 1 {
        rank.run(&devcomm, signals::add(0, 0, 1))?;
    }
    streams.iter().try_for_each(|stream| stream.synchronize())
}

#[test]
fn streams_that_share_a_hardware_queue_are_named() {
    if child_case().is_some() {
        let error = Setup::mapped().try_run(2, block_all_queues).unwrap_err().to_string();
        assert!(error.contains("rank 1's work") && error.contains("4 hardware queues"), "{error}");
        assert!(!error.contains("timed out"), "{error}");
    } else if have_gpu() {
        let (test, _admission) =
            ("stalls::streams_that_share_a_hardware_queue_are_named", Setup::mapped().admit());
        let queues = [("CUDA_DEVICE_MAX_CONNECTIONS", &*QUEUES.to_string())];
        Process::start(test, 0, &queues, false).assert_passes();
    }
}

#[test]
fn a_graph_that_the_driver_holds_up_behind_a_full_stream_is_named() {
    if have_gpu() {
        let outcome = Setup::mapped().try_run(2, |rank| {
            let (rma, stream) = (Rma::new(rank)?, &rank.stream);
            std::thread::sleep(Duration::from_millis(500) * rank.rank() as u32);
            let graph = stream.capture(|| rma.barrier(stream))?;
            (0..2000).try_for_each(|_| stream.replay(&graph))?;
            stream.synchronize()
        });
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("holds up rank 1's capture or first replay"), "{error}");
    }
}
