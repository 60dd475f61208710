//! A barrier among all ranks.

use std::time::Duration;

use anyhow::Result;
use warpwire::{Grid, Requirements};
use warpwire_harness_kernels::bench::{barriers, pass_through_barriers};

use super::{Bench, Row, compare, random};
use crate::timing::slowest;

const THREADS: usize = 32;

pub(super) fn run(bench: &Bench<'_>) -> Result<Vec<Row>> {
    let Bench { comm, stream, .. } = bench;
    let (rounds, grid) = (bench.rounds(), Grid::new(1, THREADS));
    let values_of = |rank: usize| random::<u64>(rounds as usize, rank as u64);
    let (values, elapsed_ns) = (comm.buffer_from(&values_of(comm.rank()))?, comm.buffer(1)?);
    let (seen, slots) = (comm.buffer(values.len())?, comm.window("slots", values.len())?);
    let devcomm = comm.devcomm(Requirements::new().barriers(1))?;

    let seconds = bench.median("barrier".to_owned(), || {
        devcomm.launch(stream, grid, barriers(rounds, &elapsed_ns))?;
        Ok(Duration::from_nanos(stream.read(&elapsed_ns)?[0]))
    })?;
    let seconds = slowest(comm, seconds / rounds as f64)?;

    // The timed barriers carry no data, so these show that a barrier does hold the ranks back.
    devcomm.launch(stream, grid, pass_through_barriers(&values, &slots, &seen))?;
    let previous = (comm.rank() + comm.size() - 1) % comm.size();
    compare("what the barriers made visible", &stream.read(&seen)?, &values_of(previous))?;
    comm.barrier()?;

    let parameters = [("ranks", comm.size()), ("threads", THREADS)];
    Ok(vec![Row::new("barrier", &parameters, seconds * 1e6, "us")])
}
