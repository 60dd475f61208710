//! An all-to-all that runs several times over the same windows, with a barrier between rounds.
//!
//! ```text
//! cargo run --example all_to_all                          # four ranks, as threads
//! warpwire run -n 3 -- target/debug/examples/all_to_all   # three ranks, as processes
//! ```

use warpwire::{Communicator, Grid, Requirements, Result};
// Only a package's library is compiled for the GPU, so `kernel.rs` is a module of that.
use warpwire_suite::all_to_all::all_to_all;

/// Elements that each rank sends to each rank.
const CHUNK: usize = 4096;
const ROUNDS: u64 = 3;

fn main() -> Result<()> {
    // Under a launcher this process is one rank of the job. Otherwise it runs four as threads.
    Communicator::builder().run(4, rank)?;
    Ok(())
}

fn rank(comm: &Communicator) -> Result<()> {
    let (me, ranks, stream) = (comm.rank(), comm.size(), comm.stream()?);
    let send = comm.window::<f32>("send", ranks * CHUNK)?;
    let recv = comm.window::<f32>("recv", ranks * CHUNK)?;

    // Blocks that wait must all be resident, and one for each of the rank's SMs always is. Shares
    // can differ, and every rank needs the same grid.
    let blocks = comm.all_gather(&[comm.sms()])?.concat().into_iter().fold(8, usize::min);
    let devcomm = comm.devcomm(Requirements::new().signals(blocks).barriers(blocks))?;

    for round in 1..=ROUNDS {
        let outgoing: Vec<_> = (0..ranks).flat_map(|peer| message(round, me, peer)).collect();
        stream.write(&send.local(), &outgoing)?;

        // The launcher has the kernel's own parameters: a wrong type here does not compile.
        devcomm.launch(&stream, Grid::new(blocks, 256), all_to_all(&send, &recv, round))?;

        let expected: Vec<_> = (0..ranks).flat_map(|peer| message(round, peer, me)).collect();
        assert!(stream.read(&recv.local())? == expected, "rank {me} is wrong in round {round}");
    }
    println!("{comm:?}: {ROUNDS} rounds of {CHUNK} elements from each rank are right");
    Ok(())
}

/// What one rank sends to another. It depends on all three, so a stale or misplaced chunk shows.
fn message(round: u64, from: usize, to: usize) -> impl Iterator<Item = f32> {
    let first = round as usize * 1_000_000 + from * 10_000 + to * 100;
    (first..first + CHUNK).map(|value| value as f32)
}
