//! `warpwire run`: a job of local processes.

use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustix::process::{self, Pid, Signal};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;
use socket2::{Domain, Socket, Type};
use warpwire::MAX_RANKS;

use crate::console::complain;
use crate::ranks::from_one_to;

/// How long ranks get to end by themselves once the job has failed, and again after SIGTERM.
const GRACE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many processes to start
    #[arg(short = 'n', long, value_name = "N", value_parser = from_one_to(MAX_RANKS))]
    ranks: usize,
    /// The program and its arguments. It finds its place in WARPWIRE_RANK, WARPWIRE_WORLD_SIZE,
    /// WARPWIRE_ROOT and WARPWIRE_JOB_KEY
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The exit status is that of the first rank seen to fail, as a shell would give it.
pub(crate) fn main(args: &Args) -> Result<u8> {
    let mut signals = Signals::new([SIGINT, SIGTERM]).context("cannot catch signals")?;
    let (_reservation, root) = reserve_port().context("cannot reserve a port on 127.0.0.1")?;
    let mut key = [0; 16];
    getrandom::fill(&mut key).map_err(|cause| anyhow!("cannot make a job key: {cause}"))?;

    let mut job = Job::default();
    for rank in 0..args.ranks {
        let mut command = Command::new(&args.command[0]);
        command
            .args(&args.command[1..])
            .env("WARPWIRE_RANK", rank.to_string())
            .env("WARPWIRE_WORLD_SIZE", args.ranks.to_string())
            .env("WARPWIRE_ROOT", root.to_string())
            .env("WARPWIRE_JOB_KEY", format!("{:032x}", u128::from_le_bytes(key)))
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        let child = die_with_launcher(&mut command).spawn();
        let cannot = || format!("cannot start `{}` as rank {rank}", args.command[0].display());
        job.running.push((rank, child.with_context(cannot)?));
    }
    job.supervise(&mut signals)
}

/// While this socket is bound the system gives its port to nobody else. It does not listen, so
/// rank 0, which also sets `SO_REUSEADDR`, can.
fn reserve_port() -> io::Result<(Socket, SocketAddr)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
    Ok((socket, address))
}

fn die_with_launcher(command: &mut Command) -> &mut Command {
    let launcher = process::getpid();
    let arm = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // No signal comes for a launcher that died before that call.
        if process::getppid() != Some(launcher) {
            return Err(rustix::io::Errno::SRCH.into());
        }
        Ok(())
    };
    // SAFETY: between fork and exec, `arm` makes two system calls and allocates nothing.
    unsafe { command.pre_exec(arm) }
}

#[derive(Default)]
struct Job {
    /// None of these has been reaped, so their pids are still theirs.
    running: Vec<(usize, Child)>,
    /// The exit code and the time of the first failure.
    failure: Option<(u8, Instant)>,
    /// The last signal sent to the ranks. It is no news if they die of it.
    sent: Option<Signal>,
}

impl Job {
    fn supervise(&mut self, signals: &mut Signals) -> Result<u8> {
        let mut steps = [(GRACE, Signal::TERM), (2 * GRACE, Signal::KILL)].into_iter().peekable();
        while !self.running.is_empty() {
            std::thread::sleep(POLL);
            for signal in signals.pending().filter_map(Signal::from_named_raw) {
                complain(format_args!("passing {} on to the ranks", name(signal.as_raw())));
                self.fail(128 + signal.as_raw());
                self.send(signal);
            }
            self.reap()?;
            if let Some((_, since)) = self.failure
                && let Some((_, signal)) = steps.next_if(|(delay, _)| since.elapsed() >= *delay)
                && !self.running.is_empty()
            {
                let (left, name) = (self.running.len(), name(signal.as_raw()));
                complain(format_args!("ending the {left} remaining rank(s) with {name}"));
                self.send(signal);
            }
        }
        Ok(self.failure.map_or(0, |(code, _)| code))
    }

    fn reap(&mut self) -> Result<()> {
        let mut index = 0;
        while let Some((_, child)) = self.running.get_mut(index) {
            match child.try_wait().context("cannot wait for a rank")? {
                Some(status) => {
                    let (rank, child) = self.running.remove(index);
                    self.note_exit(rank, child.id(), status);
                }
                None => index += 1,
            }
        }
        Ok(())
    }

    fn note_exit(&mut self, rank: usize, pid: u32, status: ExitStatus) {
        if let Some(code @ 1..) = status.code() {
            complain(format_args!("rank {rank} (pid {pid}) exited with status {code}"));
            self.fail(code);
        } else if let Some(signal) = status.signal()
            && self.sent.map(Signal::as_raw) != Some(signal)
        {
            complain(format_args!("rank {rank} (pid {pid}) was killed by {}", name(signal)));
            self.fail(128 + signal);
        }
    }

    fn fail(&mut self, code: i32) {
        self.failure.get_or_insert((code as u8, Instant::now()));
    }

    fn send(&mut self, signal: Signal) {
        self.sent = Some(signal);
        for (rank, child) in &self.running {
            if let Err(cause) = process::kill_process(Pid::from_child(child), signal) {
                complain(format_args!("cannot signal rank {rank}: {cause}"));
            }
        }
    }
}

/// Ranks are left only when the launcher itself has failed.
impl Drop for Job {
    fn drop(&mut self) {
        for (_, child) in &mut self.running {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

fn name(signal: i32) -> String {
    signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}
