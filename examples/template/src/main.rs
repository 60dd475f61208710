//! The host program. It runs four ranks as threads, or one rank of a launcher's job.

use my_kernels::pass_on;
use warpwire::{Communicator, Grid, Requirements, Result};

const LEN: usize = 1024;
const BLOCKS: usize = 2;

fn main() -> Result<()> {
    Communicator::builder().run(4, rank)?;
    Ok(())
}

fn rank(comm: &Communicator) -> Result<()> {
    let stream = comm.stream()?;
    let message = comm.buffer_from(&[100 + comm.rank() as u32; LEN])?;
    let inbox = comm.window::<u32>("inbox", LEN)?;
    let devcomm = comm.devcomm(Requirements::new().signals(BLOCKS))?;

    devcomm.launch(&stream, Grid::new(BLOCKS, 128), pass_on(&message, &inbox))?;

    let previous = (comm.rank() + comm.size() - 1) % comm.size();
    assert_eq!(stream.read(&inbox.local())?, [100 + previous as u32; LEN]);
    println!("{comm:?}: heard from rank {previous}");
    Ok(())
}
