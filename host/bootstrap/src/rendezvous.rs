//! Finding each other through something that the ranks already share.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use warpwire_task::clock;

use super::secret::{self, Secret};
use super::{Link, Token, wire};
use crate::{OrCannot, Result, check_place, ensure, error, name_ranks};

/// Lets ranks find each other through an all-gather of bytes that they already have, such as MPI's or a key-value
/// store's. It is used only while connecting, to pass around rank 0's address, where an NCCL program would
/// broadcast the result of `ncclGetUniqueId`.
///
/// No secret passes through it. Ranks in different processes must have the same one beforehand:
/// `WARPWIRE_JOB_KEY` if it is set, and else the file `~/.warpwire/key`, which is made on first use.
pub trait Rendezvous {
    /// Returns the caller's rank.
    fn rank(&self) -> usize;

    /// Returns the number of ranks.
    fn size(&self) -> usize;

    /// Sends `part` to every rank, and returns every rank's in rank order, like `MPI_Allgatherv`.
    ///
    /// # Errors
    /// It must fail with [`io::ErrorKind::TimedOut`] if that takes longer than `timeout`. Connecting reports that
    /// as `Timeout`, and any other error as `System`.
    fn all_gather(&mut self, part: &[u8], timeout: Duration) -> io::Result<Vec<Vec<u8>>>;

    /// Returns the address at which other machines reach this one. With `None`, the default, they try the addresses of
    /// the interfaces that `WARPWIRE_INTERFACES` allows.
    fn address(&self) -> Option<IpAddr> {
        None
    }

    /// A secret that the ranks already have in common, in place of the user's.
    #[doc(hidden)]
    fn secret(&self) -> Option<[u8; 32]> {
        None
    }
}

/// A fingerprint can be short, since it only reports a wrong key early. The handshake with rank 0 is what admits a
/// rank.
const FINGERPRINT_DIGITS: usize = 6;

/// What a rank gives to the second all-gather. Anybody may read it.
#[derive(Serialize, Deserialize)]
struct Offer {
    /// A short hash of its secret, salted for this rendezvous alone.
    fingerprint: String,
    /// Where it has its secret from.
    source: String,
    /// Where rank 0 listens.
    root: Option<Vec<SocketAddr>>,
}

/// Makes the control links among the ranks that `rendezvous` introduces. If it knows no address of rank 0's machine, and one is
/// needed, `own_addresses` gives them, the best first.
pub fn connect_through(
    rendezvous: &mut dyn Rendezvous,
    own_addresses: impl FnOnce() -> Result<Vec<IpAddr>>,
    timeout: Duration,
) -> Result<Link> {
    let (rank, size) = (rendezvous.rank(), rendezvous.size());
    check_place(rank, size)?;
    let mine = (super::machine_id()?, super::process_id()?, wire::random_token()?);
    let places: Vec<(String, Token, Token)> = gather(rendezvous, &mine, timeout)?;
    let (machine, process, nonce) = &places[0];
    let local = places.iter().all(|place| place.0 == *machine);
    let threads = places.iter().all(|place| place.1 == *process);
    let secret = match rendezvous.secret() {
        Some(given) => {
            Ok(Secret { text: secret::mix(&given, b"given"), source: "its job".to_owned() })
        }
        None if threads => Secret::of_process(),
        None => Secret::of_user(),
    };
    let derive = |secret: &Secret, purpose: &[u8]| {
        secret::mix(secret.text.as_bytes(), &[purpose, nonce].concat())
    };

    let known = if local { Some(Ipv4Addr::LOCALHOST.into()) } else { rendezvous.address() };
    let opened = (rank == 0)
        .then(|| listen(&known.map_or_else(own_addresses, |known| Ok(vec![known]))?))
        .transpose();
    let offer = secret.as_ref().and_then(|secret| {
        Ok(Offer {
            fingerprint: derive(secret, b"fingerprint")[..FINGERPRINT_DIGITS].to_owned(),
            source: format!("{} on {}", secret.source, super::hostname()),
            root: opened.as_ref()?.as_ref().map(|(_, root)| root.clone()),
        })
    });
    let offers: Vec<Result<Offer>> = gather(rendezvous, &offer, timeout)?;
    let (key, opened) = (derive(&secret?, b"key"), opened?);
    let mut root = agree(offers)?;
    root.retain(|address| !address.ip().is_loopback() || mine.0 == *machine);
    // Rank 0 then listens on all addresses, not all of which other hosts may reach. A rank that came by the loopback
    // listens on all too, and those hosts look for it where they found rank 0.
    if let ([first, _, ..], true) = (&root[..], mine.0 == *machine) {
        let loopback = if first.is_ipv4() {
            IpAddr::V4(Ipv4Addr::LOCALHOST)
        } else {
            Ipv6Addr::LOCALHOST.into()
        };
        root.insert(0, SocketAddr::new(loopback, first.port()));
    }
    match opened {
        Some((listener, _)) => Link::host(listener, size, key.as_bytes(), timeout),
        None => Link::join_now(&root, (rank, size), key.as_bytes(), timeout),
    }
}

/// Returns rank 0's addresses, if all ranks are ready and have the same secret. All reach the same result.
fn agree(offers: Vec<Result<Offer>>) -> Result<Vec<SocketAddr>> {
    let blame = |(rank, offer): (usize, Result<Offer>)| {
        offer.map_err(
            |cause| error!(PeerFailed, source: cause, "`connect` failed on rank {rank}: {cause}"),
        )
    };
    let offers: Vec<_> = offers.into_iter().enumerate().map(blame).collect::<Result<_>>()?;
    let differs = |rank: &usize| offers[*rank].fingerprint != offers[0].fingerprint;
    let others: Vec<_> = (0..offers.len()).filter(differs).collect();
    if let Some(&other) = others.first() {
        return Err(error!(
            Mismatch,
            "rank 0 and {} have different job keys: rank 0's is from {}, and rank {other}'s from {}; {}",
            name_ranks(&others),
            offers[0].source,
            offers[other].source,
            secret::REMEDY
        ));
    }
    offers[0].root.clone().ok_or("the first part is not rank 0's").cannot("use the rendezvous")
}

/// The listener, and the addresses that the others try.
fn listen(addresses: &[IpAddr]) -> Result<(TcpListener, Vec<SocketAddr>)> {
    let (listener, port, addresses) = super::job::listen_on(addresses)?;
    Ok((listener, addresses.into_iter().map(|address| SocketAddr::new(address, port)).collect()))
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
pub struct Threads {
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
    /// Makes a rendezvous for `size` threads.
    pub fn new(size: usize) -> Self {
        Self { size, table: Mutex::default(), changed: Condvar::new() }
    }

    /// One thread's end of it.
    pub fn for_rank(&self, rank: usize) -> impl Rendezvous {
        ThreadRank { threads: self, rank, round: 0 }
    }

    /// Ends all waits, now and later.
    pub fn abandon(&self) {
        self.table.lock().abandoned = true;
        self.changed.notify_all();
    }
}

struct ThreadRank<'a> {
    threads: &'a Threads,
    rank: usize,
    round: usize,
}

impl Rendezvous for ThreadRank<'_> {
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
            let waiter =
                scope.spawn(|| threads.for_rank(0).all_gather(&[], Duration::from_secs(3600)));
            threads.abandon();
            assert!(waiter.join().unwrap().is_err());
        });
    }
}
