//! How ranks find each other, and the control connections that they keep.
//!
//! Rank 0 runs the *bootstrap root*, a server to which every rank, 0 too, has one TCP link. The host's collective
//! calls are rounds through the root, which also tells everyone when a rank leaves, aborts or dies. If rank 0's
//! process ends, the lowest rank that is left takes over those announcements.
//!
//! Every rank also has a *recovery listener*. In a shrink, the survivors connect to each other's, agree on the new
//! membership, and start a new bootstrap root.
//!
//! This crate is internal, and never calls CUDA.

mod error;
mod job;
mod key_file;
mod launchers;
pub mod limits;
mod line;
mod link;
mod mailbox;
mod membership;
mod notice;
mod reactor;
mod recovery_listeners;
mod rendezvous;
mod rlimits;
mod root_server;
mod round;
mod secret;
mod unique_id;
pub mod variables;
mod wire;

pub use error::{
    Error, ErrorCode, ErrorKind, OrCannot, Result, name_ranks, name_some_ranks, new_error, reword,
    with_code, with_source,
};
pub use job::{Job, connect, key_of, launcher_settings, open_root};
pub use launchers::local_rank;
pub use limits::{MAX_RANKS, check_place};
pub use link::{Broken, Departure, Link, Watcher, exiting};
pub use mailbox::Mailbox;
pub use membership::Outcome;
pub use notice::warn_once;
pub use recovery_listeners::{RecoveryListener, RecoveryListeners};
pub use rendezvous::{Rendezvous, Threads, connect_through};
pub use round::{Answer, Part, Payload};
pub use unique_id::{UniqueId, join_meeting, open_meeting};
pub use wire::{DepartureKind, Token, decode, encode, random_token};

/// Names the kernel and network namespace of this process. Ranks that agree on it can reach each
/// other by loopback and by abstract socket.
pub fn machine_id() -> Result<String> {
    let boot =
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").cannot("read the boot id")?;
    let network = std::fs::read_link("/proc/self/ns/net").cannot("read the network namespace")?;
    Ok(format!("{} {}", boot.trim(), network.display()))
}

/// Whether two results of [`machine_id`] are of one kernel, but of different network namespaces.
pub fn are_containers(machine: &str, other: &str) -> bool {
    machine != other && machine.split(' ').next() == other.split(' ').next()
}

/// Tells this process from any other, in whatever PID namespace.
pub fn process_id() -> Result<Token> {
    static TOKEN: std::sync::OnceLock<Result<Token>> = std::sync::OnceLock::new();
    let token = u128::from_le_bytes(TOKEN.get_or_init(random_token).clone()?);
    // A forked child has the token too.
    Ok((token ^ u128::from(std::process::id())).to_le_bytes())
}

/// Binds a listener with the largest backlog, so that all ranks can connect at once. Those that overflowed the
/// usual backlog would try again only after seconds.
fn bind(address: impl std::net::ToSocketAddrs) -> std::io::Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind(address)?;
    warpwire_task::fork::close_in_children(&listener);
    rustix::net::listen(&listener, i32::MAX)?;
    Ok(listener)
}

/// This machine's name.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Refuses a caller that is a forked child of `maker`.
#[inline]
pub fn refuse_child(maker: warpwire_task::fork::Process) -> Result<()> {
    ensure!(
        !maker.is_ancestor(),
        "this process is a forked child, and the communicator belongs to its parent; \
         connect a new one here"
    );
    Ok(())
}
