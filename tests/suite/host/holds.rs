//! On a stream that another library can reach, nothing runs behind a failed kernel unless the program
//! gets the error.

use std::process::Command;
use std::time::Duration;

use cudarc::driver::{CudaContext, result};
use warpwire::{Buffer, DevComm, ErrorKind, Grid, Requirements, Result, Stream};
use warpwire_suite::faults;

use super::children::{CHILD, child_case};
use crate::common::{Rank, Setup, assert_error, have_gpu};

const REPORT: &str = "the input -7";

struct Failing {
    devcomm: DevComm,
    wrapper: Stream,
    cell: Buffer<u32>,
}

impl Failing {
    fn new(rank: &Rank) -> Result<Self> {
        // SAFETY: it is a stream of this rank's GPU, which the callers keep.
        let wrapper = unsafe { Stream::from_raw(rank, rank.stream.as_raw().unwrap()) }?;
        Ok(Self { devcomm: rank.devcomm(Requirements::new())?, wrapper, cell: rank.buffer(1)? })
    }

    fn launch(&self, how: usize) -> Result<()> {
        let call = faults::one_thread_fails(how, &self.cell);
        self.devcomm.launch(&self.wrapper, Grid::new(2, 64), call)
    }
}

/// As another library would, which knows nothing of faults.
fn wait_unaware(rank: &Rank) {
    let context = CudaContext::new(rank.gpu().unwrap().ordinal).unwrap();
    context.bind_to_thread().unwrap();
    // SAFETY: the stream is the rank's.
    unsafe { result::stream::synchronize(rank.stream.as_raw().unwrap().cast()) }.unwrap();
}

#[test]
fn a_wait_of_ours_gets_the_error_and_the_program_goes_on() {
    if have_gpu() {
        Setup::mapped().run(1, |rank| {
            for how in [faults::FAULT, faults::PANIC] {
                let failing = Failing::new(rank)?;
                failing.launch(how)?;
                // This wrapper has not seen the launch.
                assert_error(rank.stream.synchronize(), ErrorKind::Kernel, &["rank 0"]);
                wait_unaware(rank);
            }
            std::thread::sleep(Duration::from_secs(2));
            rank.stream.synchronize()
        });
    }
}

#[test]
fn a_program_that_recovers_by_itself_is_not_held() {
    if have_gpu() {
        Setup::mapped().with(|job| job.set("WARPWIRE_ON_FAULT", "continue")).run(1, |rank| {
            let failing = Failing::new(rank)?;
            failing.launch(faults::FAULT)?;
            wait_unaware(rank);
            assert_error(failing.devcomm.check(), ErrorKind::Kernel, &[REPORT]);
            Ok(())
        });
    }
}

/// 0: a launch. 1: the same, once all of ours has been dropped. 2: a replay of the caller's own graph,
/// after the program has been given the error of the first.
fn read_on(rank: &Rank, case: usize) -> Result<()> {
    let failing = Failing::new(rank)?;
    if case == 2 {
        let graph = rank.stream.capture(|| failing.launch(faults::FAULT))?;
        rank.stream.replay(&graph)?;
        assert_error(rank.stream.synchronize(), ErrorKind::Kernel, &[REPORT]);
        rank.stream.replay(&graph)?;
    } else {
        failing.launch(faults::FAULT)?;
    }
    let _kept = (case != 1).then_some(failing);
    wait_unaware(rank);
    panic!("it could read the result");
}

#[test]
fn a_program_that_would_read_on_is_ended_with_the_report() {
    if let Some(case) = child_case() {
        Setup::mapped().run(1, |rank| read_on(rank, case));
    } else if have_gpu() {
        let _admission = Setup::mapped().admit();
        for case in 0..3 {
            let mut child = Command::new(std::env::current_exe().unwrap());
            child.args([
                "--exact",
                "host::holds::a_program_that_would_read_on_is_ended_with_the_report",
            ]);
            let output = child.env(CHILD, case.to_string()).output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            assert_eq!(output.status.code(), Some(1), "case {case}: {output:?}");
            assert!(
                said.contains(REPORT) && said.contains("WARPWIRE_ON_FAULT"),
                "case {case}: {said}"
            );
        }
    }
}
