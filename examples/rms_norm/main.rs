//! The end of a tensor-parallel layer: every rank has a partial sum of each token, and needs the
//! whole sum, normalised. That is a reduce-scatter, an RMSNorm and an all-gather. This runs them as
//! one kernel and as three, checks both, and times both.
//!
//! ```text
//! cargo run --example rms_norm                          # four ranks, as threads
//! warpwire run -n 2 -- target/debug/examples/rms_norm   # two ranks, as processes
//! ```

#[path = "../support/mod.rs"]
mod support;

use warpwire::{Bf16, Communicator, Grid, Requirements, Result};
use warpwire_suite::rms_norm::{ALL_GATHER, EPSILON, NORMALISE, REDUCE_SCATTER, rms_norm};

const FUSED: &[u32] = &[REDUCE_SCATTER | NORMALISE | ALL_GATHER];
const UNFUSED: &[u32] = &[REDUCE_SCATTER, NORMALISE, ALL_GATHER];

fn main() -> Result<()> {
    Communicator::builder().run(4, |comm| match comm.gpu() {
        Some(_) => [8, 128].into_iter().try_for_each(|rows| layer(comm, rows, 7168, 512)),
        None => layer(comm, 6, 520, 64),
    })?;
    Ok(())
}

/// Each rank owns `rows` of the tokens.
fn layer(comm: &Communicator, rows: usize, hidden: usize, threads: usize) -> Result<()> {
    let (stream, blocks, tokens) = (comm.stream()?, support::blocks(comm)?, rows * comm.size());
    let devcomm = comm.devcomm(Requirements::new().barriers(blocks))?;
    let grid = Grid::new(blocks, threads).shared_bytes(2 * hidden + 128);
    let window = |name| comm.window::<Bf16>(name, tokens * hidden);
    let (x, inbox, y) = (window("x")?, window("inbox")?, window("y")?);
    let weights = random(0, hidden);
    let their_weights = comm.buffer_from(&weights)?;

    let mut times = Vec::new();
    for (round, launches) in [FUSED, UNFUSED].into_iter().enumerate() {
        // Each form gets new inputs, so that the other's result cannot pass for its own.
        let input_of = |rank: usize| random(1 + 2 * rank + round, tokens * hidden);
        stream.write(&x.local(), &input_of(comm.rank()))?;
        comm.barrier()?;
        times.push(support::microseconds(comm, &stream, || {
            launches.iter().try_for_each(|&steps| {
                let call =
                    rms_norm(&x.cast()?, &their_weights.cast()?, &inbox.cast()?, &y.cast()?, steps);
                devcomm.launch(&stream, grid, call)
            })
        })?);
        check(&stream.read(&y.local())?, (0..comm.size()).map(input_of), &weights);
    }
    let (fused, unfused) = (times[0], times[1]);
    support::report(
        comm,
        format_args!("{tokens} x {hidden} is right; fused {fused:.1} µs, unfused {unfused:.1} µs"),
    );
    Ok(())
}

fn random(seed: usize, len: usize) -> Vec<Bf16> {
    support::random(seed, len).into_iter().map(Bf16::from_f32).collect()
}

fn check(y: &[Bf16], inputs: impl Iterator<Item = Vec<Bf16>>, weights: &[Bf16]) {
    let mut sums = vec![0.0; y.len()];
    for input in inputs {
        sums.iter_mut().zip(input).for_each(|(sum, x)| *sum += x.to_f32());
    }
    for (token, (y, sums)) in y.chunks(weights.len()).zip(sums.chunks(weights.len())).enumerate() {
        let mean_square = sums.iter().map(|sum| sum * sum).sum::<f32>() / sums.len() as f32;
        for ((y, sum), weight) in y.iter().zip(sums).zip(weights) {
            let expected = sum / (mean_square + EPSILON).sqrt() * weight.to_f32();
            // The sum and the result are each rounded to BF16.
            let close = (y.to_f32() - expected).abs() <= 0.01 * expected.abs();
            assert!(close, "token {token} has {y:?} where {expected} belongs");
        }
    }
}
