//! Chaos mode finds a misplaced flush on one machine, before a real network does.
//!
//! ```text
//! cargo run --example chaos
//! WARPWIRE_CHAOS=7 cargo run --example ring   # any program, unchanged
//! ```

use warpwire::{Buffer, Builder, Call, Communicator, Grid, Requirements, Result, Window};
use warpwire_suite::chaos::{fetch, fetch_hastily};

const LEN: usize = 1000;
const ROUNDS: usize = 50;

type Kernel = fn(&Window<u32>, &Window<u32>, &Buffer<u32>) -> Call;

fn main() -> Result<()> {
    let hasty: Kernel = |data, landing, result| fetch_hastily(data, landing, result);
    let careful: Kernel = |data, landing, result| fetch(data, landing, result);
    // Chaos mode sends everything through the proxy, which delays and reorders all that it may.
    let (calm, chaos) = (Communicator::builder(), Communicator::builder().chaos(1));

    let wrong = wrong_results(&calm, hasty)?;
    println!("the hasty kernel, on one host: {wrong} wrong results");

    let wrong = wrong_results(&chaos, hasty)?;
    println!("the hasty kernel, in chaos:    {wrong} wrong results");
    assert!(wrong > 0, "chaos mode missed the mistake");

    let wrong = wrong_results(&chaos, careful)?;
    println!("the careful kernel, in chaos:  {wrong} wrong results");
    assert!(wrong == 0, "chaos mode broke a kernel that is right");
    Ok(())
}

/// Chaos mode reports nothing itself. It makes a race come out badly, for a check like this to see.
fn wrong_results(job: &Builder, kernel: Kernel) -> Result<usize> {
    let counts = job.run_threads(2, |comm| -> Result<usize> {
        let (stream, devcomm) = (comm.stream()?, comm.devcomm(Requirements::new())?);
        let (data, landing) = (comm.window("data", LEN)?, comm.window("landing", LEN)?);
        let (result, mut wrong) = (comm.buffer(LEN)?, 0);
        // The data changes in each round, or a stale copy would pass for a fresh one.
        for round in 1..=ROUNDS as u32 {
            stream.write(&data.local(), &[round; LEN])?;
            comm.barrier()?;
            devcomm.launch(&stream, Grid::new(1, 128), kernel(&data, &landing, &result))?;
            wrong += usize::from(stream.read(&result)? != [round; LEN]);
            comm.barrier()?;
        }
        Ok(wrong)
    })?;
    Ok(counts.into_iter().sum())
}
