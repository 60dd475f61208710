//! How ranks find each other, and the control connections that they keep.
//!
//! Rank 0 runs a hub, and every rank, 0 too, has one TCP link to it. Collective calls are
//! rounds through the hub, which also tells everyone when a rank leaves, aborts or dies.
//! If rank 0's process ends, the lowest rank that is left takes the news over.
//! Every rank also has a door, at which the survivors muster to start a new hub.

mod doors;
mod hub;
mod job;
mod key_file;
mod launchers;
mod line;
mod link;
mod mailbox;
mod muster;
mod reactor;
mod rendezvous;
mod round;
mod secret;
mod wire;

pub(crate) use doors::{Door, Doors};
pub use job::Job;
pub(crate) use job::launcher_settings;
pub(crate) use launchers::local_rank;
pub use link::exiting;
pub(crate) use link::{Broken, Departure, Link, Watcher};
pub(crate) use mailbox::Mailbox;
pub(crate) use muster::Outcome;
pub use rendezvous::Rendezvous;
pub(crate) use rendezvous::{Threads, connect_through};
pub(crate) use round::{Answer, Gift, Part};
pub(crate) use wire::{Farewell, Token, decode, encode, random_token};

/// Names the kernel and network namespace of this process. Ranks that agree on it can reach each
/// other by loopback and by abstract socket.
pub(crate) fn machine_id() -> crate::Result<String> {
    use crate::error::Context;
    let boot =
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").cannot("read the boot id")?;
    let network = std::fs::read_link("/proc/self/ns/net").cannot("read the network namespace")?;
    Ok(format!("{} {}", boot.trim(), network.display()))
}

/// Whether two of those ids are of one kernel, but of different network namespaces.
pub(crate) fn are_containers(machine: &str, other: &str) -> bool {
    machine != other && machine.split(' ').next() == other.split(' ').next()
}

/// Tells this process from any other, in whatever PID namespace.
pub(crate) fn process_id() -> crate::Result<Token> {
    static TOKEN: std::sync::OnceLock<crate::Result<Token>> = std::sync::OnceLock::new();
    let token = u128::from_le_bytes(TOKEN.get_or_init(random_token).clone()?);
    // A forked child has the token too.
    Ok((token ^ u128::from(std::process::id())).to_le_bytes())
}

/// Binds a listener at which all ranks may call at once. Those that overflowed the usual backlog
/// would try again only after seconds.
fn bind(address: impl std::net::ToSocketAddrs) -> std::io::Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind(address)?;
    warpwire_proxy::fork::close_in_children(&listener);
    rustix::net::listen(&listener, i32::MAX)?;
    Ok(listener)
}

pub(crate) fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
