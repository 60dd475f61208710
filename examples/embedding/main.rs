//! An embedding table too large for one GPU: its rows are dealt out over the ranks, and each rank
//! fetches the ones that it wants with `get`. No collective call is involved, so the ranks here look
//! up different numbers of rows, and rank 0 looks up none at first.
//!
//! ```text
//! cargo run --example embedding                          # four ranks, as threads
//! warpwire run -n 2 -- target/debug/examples/embedding   # two ranks, as processes
//! ```

#[path = "../support/mod.rs"]
mod support;

use warpwire::{Communicator, Grid, Requirements, Result};
use warpwire_suite::embedding::look_up;

const WIDTH: usize = 128;

fn main() -> Result<()> {
    Communicator::builder().run(4, rank)?;
    Ok(())
}

/// A row follows from its id, so a rank can check rows that it does not hold.
fn row(id: usize) -> Vec<f32> {
    support::random(id, WIDTH)
}

fn rank(comm: &Communicator) -> Result<()> {
    let (me, ranks, stream) = (comm.rank(), comm.size(), comm.stream()?);
    let (rows, lookups, threads) =
        if comm.gpu().is_some() { (1 << 16, 1 << 14, 1024) } else { (500, 200, 64) };
    let (devcomm, grid) =
        (comm.devcomm(Requirements::new())?, Grid::new(support::blocks(comm)?, threads));
    let table = comm.window::<f32>("table", rows * WIDTH)?;
    let found = comm.window::<f32>("found", lookups * WIDTH)?;
    let mut random = fastrand::Rng::with_seed(me as u64);
    let ids = Vec::from_iter((0..lookups).map(|_| random.u32(..(ranks * rows) as u32)));
    let their_ids = comm.buffer_from(&ids)?;

    let mine = Vec::from_iter((0..rows).flat_map(|index| row(index * ranks + me)));
    stream.write(&table.local(), &mine)?;
    // Nobody reads the table before all of it is there.
    comm.barrier()?;

    let fetch = |count: usize| {
        devcomm.launch(&stream, grid, look_up(&table, &their_ids.slice(..count)?, &found, WIDTH))
    };
    let check = |count: usize| -> Result<()> {
        for (found, &id) in stream.read(&found.local())?.chunks(WIDTH).zip(&ids[..count]) {
            assert!(found == row(id as usize), "rank {me} got the wrong row for id {id}");
        }
        Ok(())
    };
    if me > 0 {
        fetch(lookups * me / ranks)?;
        check(lookups * me / ranks)?;
    }

    let time = support::microseconds(comm, &stream, || fetch(lookups))?;
    check(lookups)?;
    support::report(
        comm,
        format_args!("{lookups} rows of {WIDTH} a rank are right, in {time:.1} µs"),
    );
    // A rank must stay until its peers' gets from it are over.
    comm.barrier()
}
