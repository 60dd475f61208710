//! What only a network route needs: bandwidth up to the receiver's answer, and the cost of idling.

use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use warpwire::{Grid, Requirements};
use warpwire_harness_kernels::bench::stream_puts;

use super::{Bench, Row, compare, random};

/// Long enough for the proxy's naps to reach their full length.
const SETTLING: Duration = Duration::from_millis(200);
const IDLING: Duration = Duration::from_millis(500);

pub(super) fn run(bench: &Bench<'_>) -> Result<Vec<Row>> {
    let Bench { comm, stream, .. } = bench;
    let (sizes, threads, least): (&[usize], _, _) = match comm.gpu() {
        Some(_) => (&[4 << 10, 64 << 10, 1 << 20, 8 << 20, 64 << 20], 512, 4),
        None => (&[64 << 10, 4 << 20], 32, 2),
    };
    let largest = sizes[sizes.len() - 1];
    let (target, elapsed_ns) = (comm.window::<u8>("target", largest)?, comm.buffer(1)?);
    let devcomm = comm.devcomm(Requirements::new().signals(1).barriers(1))?;
    let mut rows = Vec::new();
    for &bytes in sizes {
        let (data, rounds) =
            (random::<u8>(bytes, bytes as u64), (largest / bytes).clamp(least, 256));
        let (source, target) = (comm.buffer_from(&data)?, target.slice(..bytes)?);
        let call = stream_puts(&target, &source, rounds as u64, &elapsed_ns);
        let seconds = bench.median(format!("bandwidth, {bytes} B"), || {
            devcomm.launch(stream, Grid::new(1, threads), &call)?;
            Ok(Duration::from_nanos(stream.read(&elapsed_ns)?[0]))
        })?;
        if comm.rank() == comm.size() - 1 {
            compare("the target of the puts", &stream.read(&target.local())?, &data)?;
        }
        let parameters = [("blocks", 1), ("bytes", bytes), ("threads", threads)];
        rows.push(Row::new("put", &parameters, (bytes * rounds) as f64 / seconds / 1e9, "GB/s"));
    }
    comm.barrier()?;

    std::thread::sleep(SETTLING);
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let (began, before) = (Instant::now(), cpu_time()?);
    std::thread::sleep(IDLING);
    let cores = (cpu_time()? - before).as_secs_f64() / began.elapsed().as_secs_f64();
    comm.barrier()?;
    let percent = 100.0 * cores / bench.setup.ranks_per_process() as f64;
    rows.push(Row::new("idle_cpu", &[], percent, "% of a core"));
    Ok(rows)
}
