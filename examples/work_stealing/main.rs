//! A work-stealing queue on remote atomics. One block of rank 0 starts with every task, and the other blocks of all ranks
//! steal from it and from each other. No host takes part.
//!
//! ```text
//! cargo run --example work_stealing                                             # four ranks, as threads
//! WARPWIRE_HOSTS=2 cargo run --example work_stealing                            # as two hosts, over TCP
//! WARPWIRE_HOSTS=2 WARPWIRE_NET=gdaki-soft cargo run --example work_stealing    # or verbs-soft
//! ```

#[path = "../support/mod.rs"]
#[expect(dead_code, reason = "a run empties the queues, so it is not replayed")]
mod support;

use warpwire::{Communicator, Grid, Requirements, Result};
use warpwire_device::AtomicCell;
use warpwire_suite::work_stealing::{queue, term, work};

const TASKS_EACH: usize = 100;

fn main() -> Result<()> {
    Communicator::builder().run(4, rank)?;
    Ok(())
}

/// Most tasks are short, and a few are a thousand times as long.
fn size(task: usize) -> u32 {
    1 << fastrand::Rng::with_seed(task as u64).u32(6..17)
}

fn rank(comm: &Communicator) -> Result<()> {
    let (me, ranks, stream) = (comm.rank(), comm.size(), comm.stream()?);
    let (blocks, tasks) = (support::blocks(comm)?.min(4), ranks * TASKS_EACH);
    let devcomm =
        comm.devcomm(Requirements::new().contexts(blocks).barriers(blocks).remote_atomics())?;
    let (queues, scratch) =
        (comm.window::<AtomicCell>("queues", blocks)?, comm.window("scratch", blocks)?);
    let (sizes, sums) = (comm.window("sizes", TASKS_EACH)?, comm.window("sums", TASKS_EACH)?);
    let (own, done) = (Vec::from_iter((me..tasks).step_by(ranks)), comm.buffer(blocks)?);
    stream.write(&sizes.local(), &Vec::from_iter(own.iter().map(|&task| size(task))))?;
    if me == 0 {
        stream.write(&queues.local().slice(..1)?, &[queue(0, tasks as u32)])?;
    }
    comm.barrier()?;

    devcomm.launch(
        &stream,
        Grid::new(blocks, 64),
        work(&queues, &sizes, &sums, &scratch, &done),
    )?;
    for (sum, task) in stream.read(&sums.local())?.into_iter().zip(own) {
        let right: u64 = (0..size(task) as usize).map(|index| term(task as u32, index)).sum();
        assert_eq!(sum, right, "the sum of task {task}");
    }
    let done = comm.all_gather(&[stream.read(&done)?.iter().sum::<u32>()])?.concat();
    assert_eq!(done.iter().sum::<u32>() as usize, tasks, "a task was done twice");
    support::report(
        comm,
        format_args!("each of {tasks} tasks was done once, and the ranks did {done:?}"),
    );
    Ok(())
}
