//! A rank's control link to the bootstrap root, and what it learns of the other ranks through it.

pub(crate) mod parting;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use warpwire_bootstrap::new_error;
use warpwire_bootstrap::{Departure, DepartureKind, Error, ErrorKind, Link, Result};

use self::parting::Unattended;
use crate::deadline::Deadline;
use crate::relay::Relay;
use crate::status::StatusPage;
use crate::watchdog;

pub(crate) struct Control {
    pub(crate) link: Link,
    pub(crate) unattended: Unattended,
    pub(crate) deadline: Deadline,
    /// "pid 4121 on node-b" for each rank, once known.
    pub(crate) addresses: OnceLock<Vec<String>>,
    /// The ranks that are reached through a network, once known.
    pub(crate) far_ranks: OnceLock<Vec<usize>>,
    /// Set while connecting, if the race checker is on.
    pub(crate) checked: OnceLock<warpwire_check::Rank>,
    /// Set while a large job connects.
    pub(crate) relay: Mutex<Option<Relay>>,
    statuses: Mutex<Vec<Weak<StatusPage>>>,
    /// Counts the collective calls, and admits one at a time.
    pub(crate) calls: Mutex<u64>,
    blamed: AtomicBool,
    _watchdog: watchdog::Lease,
}

impl Control {
    pub(crate) fn new(link: Link, deadline: Deadline) -> Result<Self> {
        Ok(Self {
            link,
            unattended: Unattended::default(),
            deadline,
            addresses: OnceLock::new(),
            far_ranks: OnceLock::new(),
            checked: OnceLock::new(),
            relay: Mutex::default(),
            statuses: Mutex::default(),
            calls: Mutex::new(0),
            blamed: AtomicBool::new(false),
            _watchdog: watchdog::Lease::new()?,
        })
    }

    /// Makes the error of a call that failed only because another rank did.
    pub(crate) fn blame_a_peer(&self, message: String) -> Error {
        self.blamed.store(true, Ordering::Relaxed);
        new_error(ErrorKind::PeerFailed, message)
    }

    pub(crate) fn blamed_a_peer(&self) -> bool {
        self.blamed.load(Ordering::Relaxed)
    }

    /// Registers a devcomm's status page, so that its kernels hear when a rank fails or leaves.
    pub(crate) fn adopt(&self, status: &Arc<StatusPage>) {
        self.link.watch(status.clone());
        let mut all = self.statuses.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(status));
    }

    /// The status pages of its devcomms, the oldest first.
    pub(crate) fn statuses(&self) -> Vec<Arc<StatusPage>> {
        self.statuses.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn address(&self, rank: usize) -> String {
        self.addresses.get().map_or(String::new(), |all| format!(" ({})", all[rank]))
    }

    /// A line for each rank that is connected but does not answer.
    pub(crate) fn describe_silent(&self) -> impl Iterator<Item = String> {
        let describe =
            |rank| format!("rank {rank}{} does not answer; it may be stopped", self.address(rank));
        self.link.silent().into_iter().map(describe)
    }

    /// Describes a departure, as in "rank 1 (pid 4121 on node-b) closed its connection 9.8 s ago".
    pub(crate) fn describe(&self, departure: &Departure) -> String {
        let Departure { rank, how, at, .. } = departure;
        let address = self.address(*rank);
        let ago = format!("{:.1} s ago", at.elapsed().as_secs_f64());
        match how {
            DepartureKind::Left { after: None } => {
                format!("rank {rank}{address} left the job {ago}")
            }
            DepartureKind::Left { after: Some(cause) } => {
                format!("rank {rank}{address} left the job {ago}, after rank {cause} had failed")
            }
            DepartureKind::Lost => format!("rank {rank}{address} closed its connection {ago}"),
            DepartureKind::Failed(reason) => format!("rank {rank}{address} failed {ago}: {reason}"),
        }
    }
}
