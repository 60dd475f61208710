//! What only a network route needs: bandwidth up to the receiver's answer, and the cost of idling.

use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use warpwire::{Grid, Requirements};
use warpwire_kernels::cli::bench::stream_puts;

use super::{Bench, Row, compare, random};

/// Long enough for the proxy's naps to reach their full length.
const SETTLING: Duration = Duration::from_millis(200);
const IDLING: Duration = Duration::from_millis(500);

pub(super) fn run(bench: &Bench<'_>) -> Result<Vec<Row>> {
    let Bench { comm, stream, .. } = bench;
    let (bytes, threads, rounds) =
        if comm.gpu().is_some() { (64 << 20, 512, 4) } else { (4 << 20, 32, 2) };
    let (source, elapsed_ns) = (comm.buffer::<u8>(bytes)?, comm.buffer(1)?);
    let target = comm.window::<u8>("target", bytes)?;
    let devcomm = comm.devcomm(Requirements::new().signals(1).barriers(1))?;
    let data = random::<u8>(bytes, 0);
    stream.write(&source, &data)?;
    let seconds = bench.median("bandwidth, 1 block".to_owned(), || {
        devcomm.launch(
            stream,
            Grid::new(1, threads),
            stream_puts(&target, &source, rounds, &elapsed_ns),
        )?;
        Ok(Duration::from_nanos(stream.read(&elapsed_ns)?[0]))
    })?;
    if comm.rank() == comm.size() - 1 {
        compare("the target of the puts", &stream.read(&target.local())?, &data)?;
    }
    let gb_per_s = (bytes as u64 * rounds) as f64 / seconds / 1e9;
    comm.barrier()?;

    std::thread::sleep(SETTLING);
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let (began, before) = (Instant::now(), cpu_time()?);
    std::thread::sleep(IDLING);
    let cores = (cpu_time()? - before).as_secs_f64() / began.elapsed().as_secs_f64();
    comm.barrier()?;
    Ok(vec![
        Row::new("put", &[("blocks", 1), ("bytes", bytes), ("threads", threads)], gb_per_s, "GB/s"),
        Row::new(
            "idle_cpu",
            &[],
            100.0 * cores / bench.setup.ranks_per_process() as f64,
            "% of a core",
        ),
    ])
}
