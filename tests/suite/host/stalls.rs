//! What CUDA gives no way out of is named long before the deadline.

use std::time::Duration;

use warpwire::{Grid, Requirements, Result};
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
