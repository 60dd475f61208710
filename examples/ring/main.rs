//! An all-gather around a ring: the smallest program that puts, signals and waits.
//!
//! ```text
//! cargo run --example ring                          # four ranks, as threads
//! warpwire run -n 3 -- target/debug/examples/ring   # three ranks, as processes
//! ```

use warpwire::{Communicator, Grid, Requirements, Result};
// Only a package's library is compiled for the GPU, so `kernel.rs` is a module of that.
use warpwire_suite::ring::ring_all_gather;

/// Elements that each rank contributes.
const CHUNK: usize = 10_000;
const BLOCKS: usize = 2;

fn main() -> Result<()> {
    // Under a launcher this process is one rank of the job. Otherwise it runs four as threads.
    Communicator::builder().run(4, rank)?;
    Ok(())
}

fn rank(comm: &Communicator) -> Result<()> {
    let stream = comm.stream()?;
    let everything: Vec<u32> = (1..).take(comm.size() * CHUNK).collect();

    // A window is memory that peers can put to. All ranks make it together, with the same size.
    let data = comm.window::<u32>("data", everything.len())?;
    let mine = comm.rank() * CHUNK..(comm.rank() + 1) * CHUNK;
    stream.write(&data.local().slice(mine.clone())?, &everything[mine])?;

    // A devcomm holds what kernels synchronise with. Its signals start at zero.
    let devcomm = comm.devcomm(Requirements::new().signals(BLOCKS))?;
    devcomm.launch(&stream, Grid::new(BLOCKS, 128), ring_all_gather(&data))?;

    // Reading waits for the kernel. Had it faulted or timed out, this would be the error.
    let gathered = stream.read(&data.local())?;
    assert!(gathered == everything, "rank {} gathered the wrong data", comm.rank());
    println!("{comm:?}: gathered all {} elements", gathered.len());
    Ok(())
}
