//! Ring attention on the tensor cores: one head of causal attention over a sequence that is cut among the ranks. The keys and
//! values go round the ring while each rank multiplies, so no rank ever holds more than three ranks' share.
//!
//! ```text
//! cargo run --example ring_attention                          # four ranks, as threads
//! warpwire run -n 2 -- target/debug/examples/ring_attention   # two ranks, as processes
//! ```

#[path = "../support/mod.rs"]
#[expect(dead_code, reason = "its signals count one launch, so it is not replayed")]
mod support;

use warpwire::{Communicator, Grid, Requirements, Result};
use warpwire_device::Bf16;
use warpwire_suite::ring_attention::{HEAD, THREADS, TILE, attention};

fn main() -> Result<()> {
    Communicator::builder().run(4, rank)?;
    Ok(())
}

/// The query, the key and the value at a position of the whole sequence.
fn token(position: usize) -> Vec<Bf16> {
    support::random(position, 3 * HEAD)
        .into_iter()
        .map(|value| Bf16::from_f32(2.0 * value))
        .collect()
}

/// The attention of the last of `tokens`.
fn reference(tokens: &[Vec<Bf16>]) -> Vec<f64> {
    let (wide, query) =
        (|value: Bf16| f64::from(value.to_f32()), &tokens[tokens.len() - 1][..HEAD]);
    let (mut sums, mut total) = (vec![0.0; HEAD], 0.0);
    for token in tokens {
        let score: f64 = query.iter().zip(&token[HEAD..]).map(|(q, k)| wide(*q) * wide(*k)).sum();
        let weight = (score / (HEAD as f64).sqrt()).exp();
        sums.iter_mut()
            .zip(&token[2 * HEAD..])
            .for_each(|(sum, value)| *sum += weight * wide(*value));
        total += weight;
    }
    sums.into_iter().map(|sum| sum / total).collect()
}

fn rank(comm: &Communicator) -> Result<()> {
    let (me, stream) = (comm.rank(), comm.stream()?);
    let blocks = if comm.gpu().is_some() { support::blocks(comm)?.min(8) } else { 2 };
    let len = blocks * THREADS / 32 * TILE;
    let sequence = Vec::from_iter((0..(me + 1) * len).map(token));
    let own = |part: std::ops::Range<usize>| {
        Vec::from_iter(sequence[me * len..].iter().flat_map(|token| token[part.clone()].to_vec()))
    };

    let devcomm = comm.devcomm(Requirements::new().signals(4))?;
    let (queries, output) = (comm.buffer_from(&own(0..HEAD))?, comm.buffer::<f32>(len * HEAD)?);
    let tokens = comm.window::<Bf16>("tokens", len * 2 * HEAD)?;
    let transit = comm.window::<Bf16>("transit", 2 * tokens.len())?;
    stream.write(&tokens.local(), &own(HEAD..3 * HEAD))?;
    devcomm.launch(
        &stream,
        Grid::new(blocks, THREADS),
        attention(&queries, &tokens, &transit, &output),
    )?;

    let mut worst = 0.0_f64;
    for (index, ours) in stream.read(&output)?.chunks(HEAD).enumerate() {
        for (ours, right) in ours.iter().zip(reference(&sequence[..=me * len + index])) {
            let error = (f64::from(*ours) - right).abs();
            // The weights are rounded to BF16, and the values are up to 2.
            assert!(error <= 2.0 / 256.0, "query {index} of rank {me} got {ours} for {right}");
            worst = worst.max(error);
        }
    }
    let worst = comm.all_gather(&[worst])?.concat().into_iter().fold(0.0, f64::max);
    support::report(
        comm,
        format_args!("attention over {} tokens is right within {worst:.4}", comm.size() * len),
    );
    Ok(())
}
