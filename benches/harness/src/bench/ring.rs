//! The proxy's ring, with a transport that sends nothing, beside the cost of one word each way.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use warpwire::{Builder, Communicator, Grid, Job, Requirements, Route};
use warpwire_harness_kernels::ring::{ring_flood, ring_round_trips, word_round_trips};
use warpwire_runtime::layer;

use super::discard::Discard;
use super::{Bench, Row};
use crate::timing;

/// Producers as blocks, threads, and lanes of each warp that take part.
const PATTERNS: [(usize, usize, usize); 4] =
    [(1, 32, 1), (4, 1024, 1), (1, 1024, 32), (4, 1024, 32)];

/// Only rank 0 measures, in a communicator of its own.
pub(super) fn run(bench: &Bench<'_>) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    if bench.comm.rank() == 0 {
        let totals = Arc::new([AtomicU64::new(0), AtomicU64::new(0)]);
        let builder = Communicator::builder().device(bench.comm.device()).proxy_threads(1);
        let builder = bench.comm.gpu().map_or(builder.clone(), |gpu| builder.gpu(gpu.ordinal));
        let connect = |builder: Builder| {
            let comm = builder.join(&Job::new(0, 1, "127.0.0.1:0", ""))?;
            comm.load_kernels(&["warpwire_harness_kernels::ring"]).map(|()| comm)
        };
        let iters = bench.iters.min(5);
        bench.progress.set_message("ring");
        // With a proxy, the floor's waits would poll the receive ring too.
        let floor = floor(&connect(builder.clone().set("WARPWIRE_CHAOS", "off"))?, iters)?;
        // Chaos mode sends a lone rank's puts to itself through the proxy, whose transport is then replaced.
        let mut comm = connect(builder.net(Route::Tcp).chaos(1))?;
        layer::replace_transport(&mut comm, Discard::new(totals.clone()))?;
        rows = measure(&comm, &totals, floor, iters)?;
    }
    bench.comm.barrier()?;
    Ok(rows)
}

fn round_trips(comm: &Communicator) -> u64 {
    if comm.gpu().is_some() { 2000 } else { 20 }
}

fn measure(
    comm: &Communicator,
    totals: &[AtomicU64; 2],
    floor: f64,
    iters: usize,
) -> Result<Vec<Row>> {
    let (stream, on_gpu) = (comm.stream()?, comm.gpu().is_some());
    let (window, elapsed_ns) = (comm.window::<u64>("target", 1)?, comm.buffer(1)?);
    let devcomm = comm.devcomm(Requirements::new().queue_depth(4096))?;
    let check = |producers: usize, rounds: u64| {
        let seen = totals.each_ref().map(|word| word.swap(0, Ordering::Relaxed));
        let sent = [rounds, rounds * (rounds + 1) / 2].map(|each| each * producers as u64);
        ensure!(
            seen == sent,
            "mismatch: the count and sum of the values are {seen:?}, and should be {sent:?}"
        );
        Ok(())
    };

    let rounds = round_trips(comm);
    let round_trip = timing::median(iters, || {
        devcomm.launch(
            &stream,
            Grid::new(1, 32),
            ring_round_trips(&window, rounds, &elapsed_ns),
        )?;
        let elapsed = Duration::from_nanos(stream.read(&elapsed_ns)?[0]);
        check(1, rounds).map(|()| elapsed)
    })? / rounds as f64;
    let mut rows = vec![
        Row::new("word_round_trip", &[], floor * 1e6, "us"),
        Row::new("ring_round_trip", &[], round_trip * 1e6, "us"),
        Row::new("ring_over_word", &[], round_trip / floor, "ratio"),
    ];

    for fence in [0, 1] {
        for (blocks, threads, lanes) in PATTERNS {
            let producers = blocks * threads / 32 * lanes;
            let rounds = if on_gpu { ((1 << 20) / producers).min(2048) } else { 2 };
            let call = ring_flood(&window, lanes as u32, rounds as u32, fence as u32);
            let seconds = timing::median(iters, || {
                let elapsed =
                    stream.time(|| devcomm.launch(&stream, Grid::new(blocks, threads), &call))?;
                check(producers, rounds as u64).map(|()| elapsed)
            })?;
            let rate = (producers * rounds) as f64 / seconds / 1e6;
            rows.push(Row::new(
                "ring_rate",
                &[("producers", producers), ("fence", fence)],
                rate,
                "M/s",
            ));
        }
    }
    Ok(rows)
}

/// The seconds that a bare word takes from a kernel to a spinning CPU thread and back.
fn floor(comm: &Communicator, iters: usize) -> Result<f64> {
    let (stream, rounds) = (&comm.stream()?, round_trips(comm));
    let (words, elapsed_ns) = (comm.host_buffer::<u64>(32)?, comm.buffer(1)?);
    let (question, answer) = (words.slice(..1)?, words.slice(16..17)?);
    // SAFETY: the buffer is host memory and outlives both, and the kernel's accesses are atomic too.
    let (asked, answered) =
        unsafe { (AtomicU64::from_ptr(question.as_ptr()), AtomicU64::from_ptr(answer.as_ptr())) };
    let (devcomm, done, mut played) =
        (comm.devcomm(Requirements::new())?, AtomicBool::new(false), 0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut last = 0;
            while !done.load(Ordering::Relaxed) {
                let round = asked.load(Ordering::Relaxed);
                if std::mem::replace(&mut last, round) != round {
                    answered.store(round, Ordering::Relaxed);
                }
            }
        });
        let seconds = timing::median(iters, || {
            let call = word_round_trips(&question, &answer, played, rounds, &elapsed_ns);
            played += rounds;
            devcomm.launch(stream, Grid::new(1, 32), call)?;
            Ok(Duration::from_nanos(stream.read(&elapsed_ns)?[0]))
        });
        done.store(true, Ordering::Relaxed);
        Ok(seconds? / rounds as f64)
    })
}
