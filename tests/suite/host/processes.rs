//! Ranks as processes, and settings from the environment. The children are this binary, running the
//! one test that started them.

use std::io::Read;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use warpwire::{Communicator, DevComm, DeviceKind, ErrorKind, Requirements, Result};
use warpwire_suite::{barriers, signals};

use super::{KEY, Root};
use crate::common::{Rank, SHORT, Setup, assert_error};
use crate::mapped::check_direct_team;

/// Set in children, to the case that they are to run.
const CHILD: &str = "WARPWIRE_TEST_CHILD";

fn child_case() -> Option<usize> {
    std::env::var(CHILD).ok().map(|case| case.parse().unwrap())
}

/// A child that cannot outlive its test.
struct Process {
    child: Child,
    /// Killing a process that uses a GPU can wedge the others.
    may_kill: bool,
}

impl Process {
    fn start(test: &str, case: usize, variables: &[(&str, &str)], may_kill: bool) -> Self {
        let module = module_path!().split_once("::").unwrap().1;
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", &format!("{module}::{test}")]).env(CHILD, case.to_string());
        command.envs(variables.iter().copied()).stdin(Stdio::piped()).stdout(Stdio::piped());
        Self { child: command.spawn().unwrap(), may_kill }
    }

    fn rank(test: &str, root: &Root, rank: usize, size: usize, may_kill: bool) -> Self {
        let variables = [
            ("WARPWIRE_RANK", &*rank.to_string()),
            ("WARPWIRE_WORLD_SIZE", &size.to_string()),
            ("WARPWIRE_ROOT", &root.address.to_string()),
            ("WARPWIRE_JOB_KEY", KEY),
        ];
        Self::start(test, 0, &variables, may_kill)
    }

    #[track_caller]
    fn assert_passes(mut self) {
        let mut report = String::new();
        self.child.stdout.take().unwrap().read_to_string(&mut report).unwrap();
        assert!(self.child.wait().unwrap().success() && report.contains(" 1 passed"), "{report}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.may_kill {
            let _ = self.child.kill();
        }
        let _ = self.child.wait();
    }
}

#[test]
fn processes_map_each_others_windows() -> Result<()> {
    let setup = Setup::mapped();
    let body = |comm: &Communicator| check_direct_team(&Rank::new(comm)?, &[0, 1, 2]);
    if child_case().is_some() {
        assert_eq!(setup.builder.run(4, body)?.len(), 1, "a launcher's process is one rank");
        return Ok(());
    }
    let (root, _admission) = (Root::reserve(), setup.admit());
    let children = [1, 2]
        .map(|rank| Process::rank("processes_map_each_others_windows", &root, rank, 3, false));
    body(&setup.builder.join(&root.job(0, 3))?)?;
    children.into_iter().for_each(Process::assert_passes);
    Ok(())
}

/// Makes a job of two on the emulator, in which the child is rank `victim`. Once both have met in a
/// kernel, the child idles, and `body` gets a devcomm with the default deadline and one with a
/// short one.
fn with_victim(
    test: &str,
    victim: usize,
    body: impl FnOnce(&Rank, [DevComm; 2], &mut Child) -> Result<()>,
) -> Result<()> {
    let setup = Setup::emulated();
    let meet = |rank: &Rank| -> Result<_> {
        let wanted = Requirements::new().signals(1).barriers(1);
        let devcomms = [rank.devcomm(wanted)?, rank.devcomm(wanted.timeout(SHORT))?];
        rank.run(&devcomms[0], barriers::meet(0))?;
        rank.barrier().map(|()| devcomms)
    };
    if child_case().is_some() {
        let idle = |comm: &Communicator| -> Result<_> {
            let _devcomms = meet(&Rank::new(comm)?)?;
            // This ends when the parent does.
            Ok(std::io::stdin().read(&mut [0]))
        };
        return setup.builder.run(1, idle).map(drop);
    }
    let (root, _admission) = (Root::reserve(), setup.admit());
    let mut process = Process::rank(test, &root, victim, 2, true);
    let rank = Rank::new(&setup.builder.join(&root.job(1 - victim, 2))?)?;
    body(&rank, meet(&rank)?, &mut process.child)
}

fn kill(rank: &Rank, [devcomm, _]: [DevComm; 2], child: &mut Child) -> Result<()> {
    let who = format!("rank {} (pid {} on ", rank.next(), child.id());
    rank.launch(&devcomm, signals::wait(0, 1))?;
    child.kill().unwrap();
    for outcome in [rank.stream.synchronize(), rank.window::<u8>("too late", 1).map(drop)] {
        assert_error(outcome, ErrorKind::PeerFailed, &[&who, "closed its connection"]);
    }
    Ok(())
}

#[test]
fn a_killed_rank_is_named() -> Result<()> {
    with_victim("a_killed_rank_is_named", 1, kill)
}

#[test]
fn a_killed_rank_0_is_named() -> Result<()> {
    with_victim("a_killed_rank_0_is_named", 0, kill)
}

#[test]
fn a_stopped_rank_is_named_at_the_deadline() -> Result<()> {
    with_victim("a_stopped_rank_is_named_at_the_deadline", 1, |rank, [_, hasty], child| {
        let pid = Pid::from_child(child);
        kill_process(pid, Signal::STOP).unwrap();
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();
        let words = "waiting at barrier 0 for rank 1";
        assert_error(rank.run(&hasty, barriers::meet(0)), ErrorKind::Timeout, &[words]);
        Ok(())
    })
}

#[test]
fn bad_settings_are_named() {
    const CASES: &[(&[(&str, &str)], &str)] = &[
        (&[("WARPWIRE_DEVICE", "tpu")], "WARPWIRE_DEVICE is `tpu`"),
        (&[("WARPWIRE_TIMEOUT_MS", "soon")], "WARPWIRE_TIMEOUT_MS is `soon`"),
        (&[("WARPWIRE_TIMEOUT_MS", "0")], "WARPWIRE_TIMEOUT_MS is 0ns; a deadline is above zero"),
        (&[("WARPWIRE_SEED", "-1")], "WARPWIRE_SEED is `-1`"),
        (&[("WARPWIRE_RANK", "first")], "WARPWIRE_RANK is `first`"),
        (&[("WARPWIRE_RANK", "0")], "WARPWIRE_WORLD_SIZE is not set"),
        (&[("WARPWIRE_RANK", "0"), ("WARPWIRE_WORLD_SIZE", "1")], "WARPWIRE_ROOT is not set"),
    ];
    if let Some(case) = child_case() {
        return assert_error(
            Communicator::builder().run(1, Communicator::barrier),
            ErrorKind::Invalid,
            &[CASES[case].1],
        );
    }
    for (case, (variables, _)) in CASES.iter().enumerate() {
        let variables = [&[("WARPWIRE_DEVICE", "cpu")], *variables].concat();
        Process::start("bad_settings_are_named", case, &variables, true).assert_passes();
    }
}

#[test]
fn settings_give_the_defaults_and_cuda_needs_a_gpu() -> Result<()> {
    if child_case().is_none() {
        let variables = [
            ("WARPWIRE_DEVICE", "auto"),
            ("CUDA_VISIBLE_DEVICES", ""),
            ("WARPWIRE_TIMEOUT_MS", "54321"),
        ];
        Process::start("settings_give_the_defaults_and_cuda_needs_a_gpu", 0, &variables, false)
            .assert_passes();
        return Ok(());
    }
    let describe =
        |comm: &Communicator| -> Result<_> { Ok((comm.device(), comm.timeout().as_millis())) };
    assert_eq!(Communicator::builder().run(2, describe)?, [(DeviceKind::Cpu, 54_321); 2]);
    let outcome = Communicator::builder().device(DeviceKind::Cuda).run(2, describe);
    assert_error(outcome, ErrorKind::Unavailable, &["GPU"]);
    Ok(())
}
