//! However its job ends, `warpwire run` leaves no process behind.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::launcher::{has_ended, pid_in};
use crate::process::{Folder, Running, binary, eventually};

/// Starts a wrapped program, and a daemon that has its own session and yields only to SIGKILL.
const FAMILY: &str = "echo $PPID > supervisor$WARPWIRE_RANK; \
    (setsid sh -c 'trap \"\" TERM HUP; echo $$ > daemon$WARPWIRE_RANK; exec sleep 600' &); \
    sh -c 'echo $$ > wrapped$WARPWIRE_RANK; exec sleep 600' & \
    until [ -e end ]; do sleep 0.01; done; exit $(cat end)";

/// Gives the launcher's exit code. If it has one, the launcher has outlived all the rest.
fn ends(end: impl FnOnce(&Folder, Pid)) -> Option<i32> {
    let folder = Folder::without_device();
    let launcher = Running::start(folder.script(2, FAMILY).process_group(0));
    let names = ["daemon0", "daemon1", "wrapped0", "wrapped1", "supervisor0"];
    let pids = names.map(|name| pid_in(&folder, name));
    assert!(!pids.into_iter().any(has_ended));
    end(&folder, Pid::from_child(&launcher.child));
    let outcome = launcher.finish();
    let all_ended = || pids.into_iter().all(has_ended);
    match outcome.status.code() {
        Some(_) => assert!(all_ended(), "{outcome}"),
        None => eventually("the descendants to end", || all_ended().then_some(())),
    }
    outcome.status.code()
}

fn exit_with(folder: &Folder, code: &str) {
    folder.write("draft", code.as_bytes());
    fs::rename(folder.path("draft"), folder.path("end")).unwrap();
}

#[test]
fn when_the_ranks_succeed() {
    assert_eq!(ends(|folder, _| exit_with(folder, "0")), Some(0));
}

#[test]
fn when_the_ranks_fail() {
    assert_eq!(ends(|folder, _| exit_with(folder, "5")), Some(5));
}

#[test]
fn when_the_launcher_is_asked_to_end() {
    std::thread::scope(|scope| {
        for signal in [Signal::TERM, Signal::INT] {
            scope.spawn(move || {
                let code = ends(|_, launcher| kill_process(launcher, signal).unwrap());
                assert_eq!(code, Some(128 + signal.as_raw()));
            });
        }
    });
}

#[test]
fn when_the_launcher_or_its_whole_group_is_killed() {
    assert_eq!(ends(|_, launcher| kill_process(launcher, Signal::KILL).unwrap()), None);
    assert_eq!(ends(|_, launcher| kill_process_group(launcher, Signal::KILL).unwrap()), None);
}

#[test]
fn when_the_supervisor_is_killed() {
    let code = ends(|folder, _| {
        let supervisor = Pid::from_raw(pid_in(folder, "supervisor0") as i32).unwrap();
        kill_process(supervisor, Signal::KILL).unwrap();
    });
    assert_eq!(code, Some(137));
}

#[test]
fn a_hangup_ends_the_job_unless_it_is_ignored() {
    for (disposition, code) in [("--default-signal=HUP", 129), ("--ignore-signal=HUP", 143)] {
        let folder = Folder::without_device();
        let mut command = Command::new("env");
        command.arg(disposition).arg(binary()).args(["run", "-n", "1", "--", "sh", "-c"]);
        command.arg("sh -c 'echo $$ > wrapped; exec sleep 600'; true").current_dir(folder.path(""));
        let launcher = Running::start(&mut command);
        let wrapped = pid_in(&folder, "wrapped");
        // Of two pending signals, the lower is taken first.
        for signal in [Signal::HUP, Signal::TERM] {
            kill_process(Pid::from_child(&launcher.child), signal).unwrap();
        }
        assert_eq!(launcher.finish().status.code(), Some(code));
        assert!(has_ended(wrapped));
    }
}
