//! Child processes. Each is this binary, running the one test that started it.

use std::io::Read;
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::KEY;

/// Set in children, to the case that they are to run.
pub(super) const CHILD: &str = "WARPWIRE_TEST_CHILD";

pub(super) fn child_case() -> Option<usize> {
    std::env::var(CHILD).ok().map(|case| case.parse().unwrap())
}

/// Keeps a child until it is killed, or its parent ends.
pub(super) fn idle() {
    let _ = std::io::stdin().read(&mut [0]);
}

/// A child that cannot outlive its test.
pub(super) struct Process {
    child: Child,
    /// Killing a process that uses a GPU can wedge the others.
    may_kill: bool,
}

impl Process {
    /// `test` is a path within `host`.
    pub(super) fn start(
        test: &str,
        case: usize,
        variables: &[(&str, &str)],
        may_kill: bool,
    ) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", &format!("host::{test}")]).env(CHILD, case.to_string());
        command.envs(variables.iter().copied()).stdin(Stdio::piped()).stdout(Stdio::piped());
        Self { child: command.spawn().unwrap(), may_kill }
    }

    pub(super) fn rank(
        test: &str,
        root: SocketAddr,
        rank: usize,
        size: usize,
        may_kill: bool,
    ) -> Self {
        let variables = [
            ("WARPWIRE_RANK", &*rank.to_string()),
            ("WARPWIRE_WORLD_SIZE", &size.to_string()),
            ("WARPWIRE_ROOT", &root.to_string()),
            ("WARPWIRE_JOB_KEY", KEY),
        ];
        Self::start(test, 0, &variables, may_kill)
    }

    pub(super) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(super) fn signal(&self, signal: Signal) {
        assert!(self.may_kill, "this child may be using a GPU");
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(super) fn stop(&self) {
        self.signal(Signal::STOP);
        waitid(WaitId::Pid(Pid::from_child(&self.child)), WaitIdOptions::STOPPED).unwrap();
    }

    #[track_caller]
    pub(super) fn assert_passes(mut self) {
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
