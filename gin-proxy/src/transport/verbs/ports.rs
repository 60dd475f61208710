//! A rank's ports, and which of them its peers' requests arrive at.
//!
//! Two NICs' adds are not atomic with each other. So all that adds to a rank's memory comes through one port, its *home*.
//! When that goes down the rank moves home, and no queue pair opens there until all have stopped at the old one.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use warpwire_rdma::{Address, Nic};
use warpwire_task::clock::Instant;

/// The most ports that a rank can use.
pub const MAX_PORTS: usize = 8;

/// What the ports after the first are for. All ranks have the same layout.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Layout {
    /// There are none.
    Single,
    /// The second takes over if the first goes down.
    Standby,
    /// The second also carries half of each large put.
    Striped,
    /// The rails are not routed to each other, so a rank sends through its machine's port on the peer's rail. For each rank,
    /// this has the index of that port.
    Rails(Vec<usize>),
}

/// The ports of a rank, and the addresses of every rank's.
pub struct Ports {
    /// Its own first, which is its home at the start.
    pub nics: Vec<Arc<Nic>>,
    /// By rank, and then by port.
    pub addresses: Vec<Vec<Address>>,
    /// How they are used.
    pub layout: Layout,
    /// It changes only under the lock of `leases`.
    home: AtomicUsize,
    /// For each port, how many queue pairs could execute an add there.
    leases: Mutex<[usize; 2]>,
}

/// What a link is for, which decides where it may go when its port is down.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// It joins the homes of two ranks, and follows them.
    Home,
    /// It carries only writes and reads, on whichever port is up.
    Side,
    /// It stays on its rail.
    Fixed,
}

/// The right of one queue pair to execute adds at a port.
pub struct Lease {
    pub(super) ports: Arc<Ports>,
    pub(super) port: usize,
}

impl Ports {
    /// `nics` has one port for [`Layout::Single`], up to [`MAX_PORTS`] for rails, and else two.
    pub fn new(nics: Vec<Arc<Nic>>, addresses: Vec<Vec<Address>>, layout: Layout) -> Arc<Self> {
        assert!((1..=MAX_PORTS).contains(&nics.len()));
        Arc::new(Self {
            nics,
            addresses,
            layout,
            home: AtomicUsize::new(0),
            leases: Mutex::default(),
        })
    }

    /// The index of the port at which adds arrive.
    #[inline]
    pub fn home(&self) -> usize {
        self.home.load(Ordering::Relaxed)
    }

    /// How many of the first ports peers can address.
    pub fn targets(&self) -> usize {
        if self.can_move() { 2 } else { 1 }
    }

    fn can_move(&self) -> bool {
        matches!(self.layout, Layout::Standby | Layout::Striped)
    }

    /// Returns `port`, unless that is down and another can take over.
    pub(super) fn in_place_of(&self, port: usize) -> usize {
        let moves = self.can_move() && !self.nics[port].is_up() && self.nics[1 - port].is_up();
        if moves { 1 - port } else { port }
    }

    /// Gives a lease. If the rank is moving home, it waits until the engines have stopped their links at the old one, so the
    /// caller must hold no other.
    pub fn await_lease(self: &Arc<Self>, limit: Duration) -> io::Result<Lease> {
        let started = Instant::now();
        loop {
            match self.lease() {
                Some(lease) => return Ok(lease),
                None if started.elapsed() < limit => std::thread::sleep(Duration::from_millis(1)),
                None => {
                    return Err(io::Error::other("a port is down, and its links have not moved"));
                }
            }
        }
    }

    /// Moves home if it has to, and gives a lease there. There is none while any is left at the old home.
    pub(super) fn lease(self: &Arc<Self>) -> Option<Lease> {
        let mut leases = self.leases.lock();
        let (old, port) = (self.home(), self.in_place_of(self.home()));
        if port != old {
            self.home.store(port, Ordering::Relaxed);
            tracing::warn!(
                "port {} is down, and port {} takes over",
                self.nics[old],
                self.nics[port]
            );
        }
        (leases[1 - port] == 0).then(|| {
            leases[port] += 1;
            Lease { ports: self.clone(), port }
        })
    }
}

impl Lease {
    /// Whether the rank has moved home since.
    #[inline]
    pub(super) fn is_stale(&self) -> bool {
        self.port != self.ports.home()
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        self.ports.leases.lock()[self.port] += 1;
        Self { ports: self.ports.clone(), port: self.port }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.ports.leases.lock()[self.port] -= 1;
    }
}
