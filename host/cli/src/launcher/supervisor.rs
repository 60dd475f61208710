//! The ranks' parent, which sees the job to its end and leaves no process behind.

use std::collections::{HashMap, HashSet};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use warpwire_harness::console::complain;

use super::descendants;
use super::signals::{Interruption, Signals, name};

/// How long processes get to end by themselves once the job is over, and again after SIGTERM.
const GRACE: Duration = Duration::from_secs(3);

/// Runs each command as a rank, and gives the job's exit status.
pub(super) fn run(
    ranks: impl Iterator<Item = Command>,
    launcher: Pid,
    signals: Signals,
) -> Result<u8> {
    process::set_child_subreaper(Some(process::getpid())).context("cannot adopt orphans")?;
    // This only wakes the wait for signals. The loop then finds out from the parent's pid what has happened.
    process::set_parent_process_death_signal(Some(Signal::CHILD))
        .context("cannot watch the launcher")?;
    let mut job = Job::default();
    for (rank, mut command) in ranks.enumerate() {
        let child = prepare(&mut command, signals).spawn();
        let cannot =
            || format!("cannot start `{}` as rank {rank}", command.get_program().display());
        job.running.insert(Pid::from_child(&child.with_context(cannot)?), rank);
    }
    // The ranks stay in the launcher's process group, where the terminal serves them. This process
    // leaves it, to outlive a SIGKILL to the whole group.
    process::setsid().context("cannot leave the launcher's session")?;
    job.supervise(launcher, &signals)
}

fn prepare(command: &mut Command, signals: Signals) -> &mut Command {
    let supervisor = process::getpid();
    let arm = move || {
        signals.unblock();
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // No signal comes for a parent that died before that call.
        if process::getppid() != Some(supervisor) {
            return Err(Errno::SRCH.into());
        }
        Ok(())
    };
    // SAFETY: between fork and exec, `arm` makes three system calls and allocates nothing.
    unsafe { command.pre_exec(arm) }
}

#[derive(Default)]
struct Job {
    /// The ranks that have not been reaped, so that their pids are still theirs.
    running: HashMap<Pid, usize>,
    /// The exit code of the first failure.
    failure: Option<u8>,
    /// The last signal that the ranks were sent. A rank that dies of it is not reported.
    sent: Option<Signal>,
}

impl Job {
    fn supervise(&mut self, launcher: Pid, signals: &Signals) -> Result<u8> {
        let (mut deadline, mut terminated) = (None, false);
        while self.reap()? && process::getppid() == Some(launcher) {
            if self.failure.is_some() || self.running.is_empty() {
                deadline.get_or_insert_with(|| Instant::now() + GRACE);
            }
            let left = deadline.map(|end| end.saturating_duration_since(Instant::now()));
            if left != Some(Duration::ZERO) {
                signals.wait(left).into_iter().for_each(|one| self.interrupt(one));
                continue;
            }
            let what = match self.running.len() {
                0 => "the processes that the ranks left behind".to_owned(),
                count => format!("the {count} remaining rank(s)"),
            };
            if terminated {
                complain(format_args!("ending {what} with SIGKILL"));
                break;
            }
            complain(format_args!("ending {what} with SIGTERM"));
            self.send(Signal::TERM);
            (deadline, terminated) = (Some(Instant::now() + GRACE), true);
        }
        Ok(self.failure.unwrap_or(0))
    }

    fn interrupt(&mut self, Interruption { signal, typed }: Interruption) {
        self.fail(128 + signal.as_raw());
        if typed {
            // A second signal would interrupt the ranks' clean-up.
            self.sent = Some(signal);
        } else {
            complain(format_args!("passing {} on to the ranks", name(signal.as_raw())));
            self.send(signal);
        }
    }

    /// Reaps the children that have ended, and says whether any process is left.
    fn reap(&mut self) -> Result<bool> {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => self.note_exit(pid, status),
                Ok(None) => return Ok(true),
                Err(Errno::CHILD) => return Ok(false),
                Err(cause) => return Err(cause).context("cannot wait for a rank"),
            }
        }
    }

    fn note_exit(&mut self, pid: Pid, status: WaitStatus) {
        let Some(rank) = self.running.remove(&pid) else { return };
        let pid = pid.as_raw_pid();
        if let Some(code @ 1..) = status.exit_status() {
            complain(format_args!("rank {rank} (pid {pid}) exited with status {code}"));
            self.fail(code);
        } else if let Some(signal) = status.terminating_signal()
            && self.sent.map(Signal::as_raw) != Some(signal)
        {
            complain(format_args!("rank {rank} (pid {pid}) was killed by {}", name(signal)));
            self.fail(128 + signal);
        }
    }

    fn fail(&mut self, code: i32) {
        self.failure.get_or_insert(code as u8);
    }

    /// Sends `signal` to every descendant, since a wrapper script passes no signal on.
    fn send(&mut self, signal: Signal) {
        self.sent = Some(signal);
        let mut seen = HashSet::new();
        let everyone = self.running.keys().copied().chain(descendants::all());
        for pid in everyone.filter(|pid| seen.insert(*pid)) {
            // A stopped process acts on the signal only once it goes on.
            match [signal, Signal::CONT]
                .into_iter()
                .try_for_each(|it| process::kill_process(pid, it))
            {
                Ok(()) | Err(Errno::SRCH) => {}
                Err(cause) => {
                    complain(format_args!("cannot signal pid {}: {cause}", pid.as_raw_pid()))
                }
            }
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        descendants::kill(&[]);
    }
}
