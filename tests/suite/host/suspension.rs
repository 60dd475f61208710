//! Time for which the whole job is stopped counts against no deadline.

use std::time::Duration;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpid, kill_process, waitid};
use warpwire::{Communicator, Requirements, Result};
use warpwire_suite::signals::{self, REACHED};
use warpwire_suite::support::THREADS;

use super::children::{Process, child_case};
use crate::common::{Rank, Setup};

const DEADLINE: Duration = Duration::from_secs(4);
/// For a wait to begin, or to give up if it is going to. A wait that takes longer only goes untested.
const MOMENT: Duration = Duration::from_millis(300);

/// Rank 3 stops the process, and does its part only afterwards. Each of the others waits for it in
/// another way. Rank 0 is also the bootstrap root of the host's barrier.
fn wait_across_a_stop(comm: &Communicator) -> Result<()> {
    let (rank, devcomm) = (Rank::new(comm)?, comm.devcomm(Requirements::new().signals(4))?);
    let outcomes = rank.buffer(THREADS)?;
    rank.barrier()?;
    match rank.rank() {
        0 => rank.launch(&devcomm, signals::wait(3, 1))?,
        1 => rank.launch(&devcomm, signals::try_wait_for(3, &outcomes))?,
        2 => {}
        _ => {
            std::thread::sleep(MOMENT);
            kill_process(getpid(), Signal::STOP).unwrap();
            std::thread::sleep(MOMENT);
            (0..2).try_for_each(|peer| rank.run(&devcomm, signals::add(peer, 3, 1)))?;
        }
    }
    rank.barrier()?;
    assert_eq!(rank.read(&outcomes)?[0] == REACHED, rank.rank() == 1);
    rank.barrier()
}

#[test]
fn a_job_that_is_stopped_past_its_deadline_goes_on() -> Result<()> {
    if child_case().is_some() {
        let job = Communicator::builder().timeout(DEADLINE).hosts(2);
        return job.run_threads(4, wait_across_a_stop).map(drop);
    }
    let _admission = Setup::mapped().admit();
    let test = "suspension::a_job_that_is_stopped_past_its_deadline_goes_on";
    let process = Process::start(test, 0, &[], true);
    let child = WaitId::Pid(Pid::from_raw(process.id().cast_signed()).unwrap());
    waitid(child, WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
    // The host's calls have a second of grace.
    std::thread::sleep(DEADLINE + Duration::from_millis(1500));
    process.signal(Signal::CONT);
    process.assert_passes();
    Ok(())
}
