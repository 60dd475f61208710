//! The start of a tensor-parallel layer: every rank has some rows of the input and its own weights,
//! and needs all the rows times those weights. This runs the product while the all-gather is under
//! way, and after it, checks both, and times both.
//!
//! Mapped peers get their rows from the very threads that then multiply, so the gain is across a
//! network. The job therefore runs twice, the second time as if each rank had a host of its own.
//!
//! ```text
//! cargo run --example gather_matmul
//! ```

#[path = "../support/mod.rs"]
mod support;

use support::random;
use warpwire::{Communicator, Grid, Requirements, Result};
use warpwire_suite::gather_matmul::{GATHER, MULTIPLY, SHARED_BYTES, THREADS, TILE, gather_matmul};

const RANKS: usize = 2;
const FUSED: &[u32] = &[GATHER | MULTIPLY];
const UNFUSED: &[u32] = &[GATHER, MULTIPLY];

fn main() -> Result<()> {
    for hosts in [1, RANKS] {
        Communicator::builder().hosts(hosts).run_threads(RANKS, rank)?;
    }
    Ok(())
}

fn rank(comm: &Communicator) -> Result<()> {
    // Each rank has `rows` x `depth` of the input, and `depth` x `width` weights.
    let [rows, depth, width] =
        if comm.gpu().is_some() { [512, 1024, 2048] } else { [TILE, 32, 2 * TILE] };
    let (me, ranks, stream) = (comm.rank(), comm.size(), comm.stream()?);
    // A few SMs stay free for the kernel that delivers what arrives while these ones compute.
    let blocks = 1 << support::blocks(comm)?.ilog2();
    let devcomm = comm.devcomm(Requirements::new().signals(ranks + blocks).barriers(blocks))?;
    let grid = Grid::new(blocks, THREADS).shared_bytes(SHARED_BYTES);
    let weights = random(me, depth * width);
    let a = comm.window::<f32>("input", ranks * rows * depth)?;
    let (b, c) = (comm.buffer_from(&weights)?, comm.buffer(ranks * rows * width)?);

    let mut times = Vec::new();
    for (round, launches) in [FUSED, UNFUSED].into_iter().enumerate() {
        // Each form gets new inputs, and its first run is the one checked, so stale rows would show.
        let (input, own) =
            (random(ranks + round, a.len()), me * rows * depth..(me + 1) * rows * depth);
        stream.write(&a.local().slice(own.clone())?, &input[own])?;
        let run = || {
            let launch =
                |&steps| devcomm.launch(&stream, grid, gather_matmul(&a, &b, &c, depth, steps));
            launches.iter().try_for_each(launch)
        };
        comm.barrier()?;
        run()?;
        check(&input, &weights, &stream.read(&c)?, depth);
        times.push(support::microseconds(comm, &stream, run)?);
    }
    let (all, fused, unfused) = (ranks * rows, times[0], times[1]);
    support::report(
        comm,
        format_args!(
            "{all} x {depth} x {width} is right; fused {fused:.0} µs, unfused {unfused:.0} µs"
        ),
    );
    Ok(())
}

/// Freivalds' check, which needs no second product: `c * v` is `a * (b * v)` for a random `v`.
fn check(a: &[f32], b: &[f32], c: &[f32], depth: usize) {
    let times = |matrix: &[f32], vector: &[f64]| -> Vec<f64> {
        let dot = |row: &[f32]| row.iter().zip(vector).map(|(&x, y)| f64::from(x) * y).sum();
        matrix.chunks(vector.len()).map(dot).collect()
    };
    let v = Vec::from_iter(random(usize::MAX, b.len() / depth).into_iter().map(f64::from));
    for (row, (found, expected)) in
        times(c, &v).into_iter().zip(times(a, &times(b, &v))).enumerate()
    {
        assert!(
            (found - expected).abs() < 0.01,
            "row {row} gives {found}, and should give {expected}"
        );
    }
}
