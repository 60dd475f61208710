//! Finding each other through something that the ranks already share.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use serde::Serialize;
use serde::de::DeserializeOwned;
use warpwire_proxy::clock;

use super::{Link, Token, job, wire};
use crate::Result;
use crate::communicator::check_place;
use crate::error::{Context, ensure, error, name_ranks};

/// An all-gather of bytes that the ranks already have, such as MPI's or a key-value store. It is
/// used only while connecting, to pass around rank 0's address and a fresh job key.
pub trait Rendezvous {
    /// The caller's rank.
    fn rank(&self) -> usize;

    /// How many ranks there are.
    fn size(&self) -> usize;

    /// Every rank's `part`, in rank order. It fails if that takes longer than `timeout`.
    fn all_gather(&mut self, part: &[u8], timeout: Duration) -> io::Result<Vec<Vec<u8>>>;

    /// The address at which other machines reach this one. By default they look up its host name.
    fn address(&self) -> Option<IpAddr> {
        None
    }
}

pub(crate) fn connect_through(rendezvous: &mut dyn Rendezvous, timeout: Duration) -> Result<Link> {
    let (rank, size) = (rendezvous.rank(), rendezvous.size());
    check_place(rank, size)?;
    let machines: Vec<String> = gather(rendezvous, &super::machine_id()?, timeout)?;
    let local = machines.iter().all(|machine| *machine == machines[0]);

    let opened = (rank == 0).then(|| listen(local, rendezvous.address()));
    let offer = opened.as_ref().map(|opened| opened.as_ref().map(|(_, offer)| offer));
    let offers: Vec<Option<Result<(String, Token)>>> = gather(rendezvous, &offer, timeout)?;
    let offer = offers.into_iter().next().flatten();
    let (root, key) =
        offer.ok_or("the first part is not rank 0's").cannot("use the rendezvous")??;
    match opened {
        Some(opened) => Link::host(opened?.0, size, &key, timeout),
        None => Link::join(&job::resolve(&root)?, (rank, size), &key, timeout),
    }
}

/// The listener, and the address and key that the others need.
fn listen(local: bool, known: Option<IpAddr>) -> Result<(TcpListener, (String, Token))> {
    let known = if local { Some(Ipv4Addr::LOCALHOST.into()) } else { known };
    let address = known.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    let listener = super::bind((address, 0)).cannot(format_args!("listen at {address}"))?;
    let bound = listener.local_addr().cannot("read the listener's address")?;
    let root = match known {
        Some(_) => bound.to_string(),
        None => format!("{}:{}", super::hostname(), bound.port()),
    };
    Ok((listener, (root, wire::random_token()?)))
}

fn gather<T: DeserializeOwned>(
    through: &mut dyn Rendezvous,
    part: &impl Serialize,
    timeout: Duration,
) -> Result<Vec<T>> {
    let parts = match through.all_gather(&wire::encode(part), timeout) {
        Err(cause) if cause.kind() == io::ErrorKind::TimedOut => {
            let rank = through.rank();
            return Err(error!(
                Timeout,
                "rank {rank} timed out after {timeout:?} while connecting: {cause}"
            ));
        }
        parts => parts.cannot("meet the other ranks")?,
    };
    ensure!(
        parts.len() == through.size(),
        "the rendezvous gave {} parts for {} ranks",
        parts.len(),
        through.size()
    );
    parts.iter().map(|part| wire::decode(part).cannot("read another rank's greeting")).collect()
}

/// The rendezvous of ranks that are threads.
pub(crate) struct Threads {
    size: usize,
    table: Mutex<Table>,
    changed: Condvar,
}

#[derive(Default)]
struct Table {
    /// What the ranks have given, round by round.
    rounds: Vec<BTreeMap<usize, Vec<u8>>>,
    /// Some ranks will never come.
    abandoned: bool,
}

impl Threads {
    pub(crate) fn new(size: usize) -> Self {
        Self { size, table: Mutex::default(), changed: Condvar::new() }
    }

    pub(crate) fn seat(&self, rank: usize) -> impl Rendezvous {
        Seat { threads: self, rank, round: 0 }
    }

    /// Ends all waits, now and later.
    pub(crate) fn abandon(&self) {
        self.table.lock().abandoned = true;
        self.changed.notify_all();
    }
}

struct Seat<'a> {
    threads: &'a Threads,
    rank: usize,
    round: usize,
}

impl Rendezvous for Seat<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.threads.size
    }

    fn all_gather(&mut self, part: &[u8], timeout: Duration) -> io::Result<Vec<Vec<u8>>> {
        let (Threads { size, table, changed }, round) = (self.threads, self.round);
        self.round += 1;
        let mut table = table.lock();
        if table.rounds.len() == round {
            table.rounds.push(BTreeMap::new());
        }
        table.rounds[round].insert(self.rank, part.to_vec());
        let is_whole = |table: &Table| table.rounds[round].len() == *size;
        if is_whole(&table) {
            changed.notify_all();
        }
        let lacking = |table: &mut Table| !is_whole(table) && !table.abandoned;
        clock::within(timeout, |left| {
            !changed.wait_while_for(&mut table, lacking, left).timed_out()
        });
        let parts = &table.rounds[round];
        let missing: Vec<_> = (0..*size).filter(|rank| !parts.contains_key(rank)).collect();
        if missing.is_empty() {
            return Ok(parts.values().cloned().collect());
        }
        Err(io::Error::new(
            io::ErrorKind::TimedOut,
            format!("waiting for {}", name_ranks(&missing)),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_thread_waits_for_one_that_never_started() {
        let threads = Threads::new(2);
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| threads.seat(0).all_gather(&[], Duration::from_secs(3600)));
            threads.abandon();
            assert!(waiter.join().unwrap().is_err());
        });
    }
}
