//! Ranks as processes, and settings from the environment.

use rustix::process::Signal;
use warpwire::{Communicator, DevComm, DeviceKind, ErrorKind, Requirements, Result};
use warpwire_suite::{barriers, signals};

use super::Root;
use super::children::{Process, child_case, idle};
use crate::common::{Rank, SHORT, Setup, assert_error};
use crate::mapped::check_direct_team;

#[test]
fn processes_map_each_others_windows() -> Result<()> {
    let setup = Setup::mapped();
    let body = |comm: &Communicator| check_direct_team(&Rank::new(comm)?, &[0, 1, 2]);
    if child_case().is_some() {
        assert_eq!(setup.builder.run(4, body)?.len(), 1, "a launcher's process is one rank");
        return Ok(());
    }
    let (root, _admission) = (Root::reserve(), setup.admit());
    let children = [1, 2].map(|rank| {
        Process::rank("processes::processes_map_each_others_windows", root.address, rank, 3, false)
    });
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
    body: impl FnOnce(&Rank, [DevComm; 2], &Process) -> Result<()>,
) -> Result<()> {
    let setup = Setup::emulated();
    let meet = |rank: &Rank| -> Result<_> {
        let wanted = Requirements::new().signals(1).barriers(1);
        let devcomms = [rank.devcomm(wanted)?, rank.devcomm(wanted.timeout(SHORT))?];
        rank.run(&devcomms[0], barriers::meet(0))?;
        rank.barrier().map(|()| devcomms)
    };
    if child_case().is_some() {
        let body = |comm: &Communicator| -> Result<_> {
            let _devcomms = meet(&Rank::new(comm)?)?;
            idle();
            Ok(())
        };
        return setup.builder.run(1, body).map(drop);
    }
    let (root, _admission) = (Root::reserve(), setup.admit());
    let process = Process::rank(test, root.address, victim, 2, true);
    let rank = Rank::new(&setup.builder.join(&root.job(1 - victim, 2))?)?;
    body(&rank, meet(&rank)?, &process)
}

fn kill(rank: &Rank, [devcomm, _]: [DevComm; 2], child: &Process) -> Result<()> {
    let who = format!("rank {} (pid {} on ", rank.next(), child.id());
    rank.launch(&devcomm, signals::wait(0, 1))?;
    child.signal(Signal::KILL);
    for outcome in [rank.stream.synchronize(), rank.window::<u8>("too late", 1).map(drop)] {
        assert_error(outcome, ErrorKind::PeerFailed, &[&who, "closed its connection"]);
    }
    Ok(())
}

#[test]
fn a_killed_rank_is_named() -> Result<()> {
    with_victim("processes::a_killed_rank_is_named", 1, kill)
}

#[test]
fn a_killed_rank_0_is_named() -> Result<()> {
    with_victim("processes::a_killed_rank_0_is_named", 0, kill)
}

#[test]
fn a_stopped_rank_is_named_at_the_deadline() -> Result<()> {
    with_victim(
        "processes::a_stopped_rank_is_named_at_the_deadline",
        1,
        |rank, [_, hasty], child| {
            child.stop();
            let words = "waiting at barrier 0 for rank 1";
            assert_error(rank.run(&hasty, barriers::meet(0)), ErrorKind::Timeout, &[words]);
            Ok(())
        },
    )
}

#[test]
fn bad_settings_are_named() {
    const CASES: &[(&[(&str, &str)], &str)] = &[
        (&[("WARPWIRE_DEVICE", "tpu")], "WARPWIRE_DEVICE is `tpu`"),
        (&[("WARPWIRE_TIMEOUT_MS", "soon")], "WARPWIRE_TIMEOUT_MS is `soon`"),
        (&[("WARPWIRE_TIMEOUT_MS", "0")], "WARPWIRE_TIMEOUT_MS is `0`"),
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
        Process::start("processes::bad_settings_are_named", case, &variables, true).assert_passes();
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
        Process::start(
            "processes::settings_give_the_defaults_and_cuda_needs_a_gpu",
            0,
            &variables,
            false,
        )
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
