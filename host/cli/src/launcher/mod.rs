//! `warpwire run`: a job of local processes.
//!
//! The launcher forks a supervisor, which starts the ranks. Whichever of the two is killed, the other
//! ends all that the job has started.

mod descendants;
mod signals;
mod supervisor;

use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{self, Pid, WaitOptions};
use socket2::{Domain, Socket, Type};
use warpwire::{Job, MAX_RANKS};
use warpwire_harness::console::complain;
use warpwire_harness::ranks::from_one_to;

use self::signals::Signals;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many processes to start
    #[arg(short = 'n', long, value_name = "N", value_parser = from_one_to(MAX_RANKS))]
    ranks: usize,
    /// Treat the ranks as this many hosts, which reach each other through the network. It sets
    /// WARPWIRE_HOSTS
    #[arg(long, value_name = "N", value_parser = from_one_to(MAX_RANKS))]
    hosts: Option<usize>,
    /// The program and its arguments. It finds its place in WARPWIRE_RANK, WARPWIRE_WORLD_SIZE,
    /// WARPWIRE_ROOT and WARPWIRE_JOB_KEY
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The exit status is that of the first rank seen to fail, as a shell would give it.
///
/// # Safety
/// The process has no other thread.
pub(crate) unsafe fn main(args: &Args) -> Result<u8> {
    let Args { ranks, hosts, command: words } = args;
    if let Some(hosts) = hosts {
        ensure!(hosts <= ranks, "{ranks} ranks cannot be divided among {hosts} hosts");
    }
    let (_reservation, root) = reserve_port().context("cannot reserve a port on 127.0.0.1")?;
    let mut key = [0; 16];
    getrandom::fill(&mut key).map_err(|cause| anyhow!("cannot make a job key: {cause}"))?;
    let key = format!("{:032x}", u128::from_le_bytes(key));
    let commands = (0..*ranks).map(|rank| {
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .envs(Job::new(rank, *ranks, root.to_string(), &key).variables())
            .envs(hosts.map(|hosts| ("WARPWIRE_HOSTS", hosts.to_string())))
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command
    });

    let (launcher, signals) = (process::getpid(), Signals::block());
    // A shell that became this process by `exec` can have left it children.
    let inherited = descendants::children();
    process::set_child_subreaper(Some(launcher)).context("cannot adopt orphans")?;
    // SAFETY: there is no other thread, so the child can go on as any process does.
    let forked = unsafe { libc::fork() };
    ensure!(forked >= 0, "cannot start the ranks' supervisor: {}", io::Error::last_os_error());
    let Some(supervisor) = Pid::from_raw(forked) else {
        let code = supervisor::run(commands, launcher, signals).unwrap_or_else(|error| {
            complain(format_args!("{error:#}"));
            1
        });
        // SAFETY: it only ends this process, without the exit handlers, which are the launcher's.
        unsafe { libc::_exit(code.into()) }
    };
    follow(supervisor, &signals, &inherited)
}

/// Passes signals on to the supervisor until it ends.
fn follow(supervisor: Pid, signals: &Signals, inherited: &[Pid]) -> Result<u8> {
    let mut interrupted = None;
    let status = loop {
        if let Some(interruption) = signals.wait(None) {
            interrupted.get_or_insert(128 + interruption.signal.as_raw());
            interruption.pass_on(supervisor).context("cannot signal the ranks' supervisor")?;
        }
        let ended = process::waitpid(Some(supervisor), WaitOptions::NOHANG);
        if let Some((_, status)) = ended.context("cannot wait for the ranks' supervisor")? {
            break status;
        }
    };
    if let Some(signal) = status.terminating_signal() {
        descendants::kill(inherited);
        complain(format_args!("the ranks' supervisor was killed by {}", signals::name(signal)));
        return Ok(128 + signal as u8);
    }
    // Ranks can act on Ctrl-C and end before the supervisor hears of it.
    Ok(status.exit_status().filter(|&code| code != 0).or(interrupted).unwrap_or(0) as u8)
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
