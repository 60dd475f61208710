//! Split and grow, which make new communicators from a healthy one.

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use warpwire_bootstrap as bootstrap;
use warpwire_bootstrap::{Job, Link, Result, Token, check_place, ensure};

use crate::collective::CollectiveCall;
use crate::communicator::Communicator;
use crate::communicator::lineage::RankConfig;
use crate::network_config::own_addresses;
use crate::settings;

/// A new bootstrap root's port, and the nonce from which its key is derived.
type Offer = (u16, Token);

/// An offer for new ranks to join, from [`Communicator::invite`]. It has the role of the id from
/// `ncclCommGetUniqueId`. Each new rank joins with one of its [`jobs`](Self::jobs), and the old ranks pass it to
/// [`Communicator::grow`]. Dropping it withdraws the offer.
pub struct Invitation {
    owner: Token,
    /// The new bootstrap root's listener, which only rank 0 has.
    listener: Option<TcpListener>,
    /// Where rank 0 listens: as addresses for this rank, and as `host:port` for the new ranks.
    root: (Vec<SocketAddr>, String),
    key: String,
    ranks: std::ops::Range<usize>,
    patience: Option<Duration>,
}

impl Invitation {
    /// Returns a [`Job`] for each new rank. Pass it to [`Builder::join`](crate::lifecycle::Builder::join), or to
    /// another process through [`Job::variables`].
    pub fn jobs(&self) -> Vec<Job> {
        self.ranks
            .clone()
            .map(|rank| Job::new(rank, self.ranks.end, &self.root.1, &self.key))
            .collect()
    }

    /// Sets how long [`Communicator::grow`] waits for the new ranks. The default is the communicator's timeout.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { patience: Some(timeout), ..self }
    }
}

/// Leaves the key out.
impl fmt::Debug for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invitation for ranks {:?} at {}", self.ranks, self.root.1)
    }
}

impl Communicator {
    /// Returns, for each rank, its number in the communicator that this one was split, shrunk or grown from. A new
    /// rank has `None`. NCCL has no equivalent; NVSHMEM's is `nvshmem_team_translate_pe`.
    pub fn parent_ranks(&self) -> &[Option<usize>] {
        &self.0.lineage.parent_ranks
    }

    /// Collective: makes a new communicator for each `colour`, and returns this rank's, like `ncclCommSplit`. Its
    /// ranks are in the order of `key`, and then in their old order. A rank whose colour is `None`, as with
    /// `NCCL_SPLIT_NOCOLOR`, gets `None`.
    ///
    /// Each rank keeps its device, its share of that device, and its settings. The new communicator has its own
    /// windows and devcomms. It and this one fail, and are dropped, independently.
    ///
    /// ```
    /// let places = warpwire::Communicator::builder().run_threads(3, |comm| {
    ///     let half = comm.split(Some(comm.rank() % 2), 0)?.expect("it has a colour");
    ///     Ok::<_, warpwire::Error>((half.rank(), half.size()))
    /// })?;
    /// assert_eq!(places, [(0, 2), (0, 1), (1, 2)]);
    /// # Ok::<(), warpwire::Error>(())
    /// ```
    ///
    /// # Errors
    /// Returns the [errors of a collective call](Communicator#errors), and
    /// [those of connecting](crate::lifecycle::Builder#errors).
    pub fn split(&self, colour: Option<usize>, key: i64) -> Result<Option<Self>> {
        let (mut call, timeout) = (self.0.control.begin("split"), self.timeout());
        let wishes = call.gather(Ok((colour, key)))?;
        let mut members: Vec<_> =
            (0..self.size()).filter(|&rank| colour.is_some() && wishes[rank].0 == colour).collect();
        members.sort_by_key(|&rank| wishes[rank].1);
        let leads = members.first() == Some(&self.rank());
        let (listener, offers) = self.open_root_servers(&mut call, leads)?;
        let child = members.iter().position(|&rank| rank == self.rank()).map(|rank| {
            let (root, key) = self.find_root_server(&offers, members[0]);
            let link = match listener {
                Some(listener) => Link::host(listener, members.len(), key.as_bytes(), timeout),
                None => Link::join_now(&[root], (rank, members.len()), key.as_bytes(), timeout),
            };
            let config = RankConfig { share: Some(self.0.topology.share()), ..self.config() };
            self.found(config, link?, members)
        });
        call.all_ok(child.transpose())
    }

    /// Collective: invites `count` new ranks, at an address and with a key that are chosen now, like
    /// `ncclCommGetUniqueId`. If the job is on loopback, so is that address.
    ///
    /// # Errors
    /// `Invalid` if the ranks would exceed [`MAX_RANKS`](warpwire_bootstrap::MAX_RANKS), `Mismatch` if the ranks
    /// differ in `count`, and the other [errors of a collective call](Communicator#errors).
    pub fn invite(&self, count: usize) -> Result<Invitation> {
        let mut call = self.0.control.begin("invite");
        let ranks = self.room(&mut call, count)?;
        let (listener, offers) = self.open_root_servers(&mut call, self.rank() == 0)?;
        let (root, key) = self.find_root_server(&offers, 0);
        let places = &self.0.topology.places;
        let hidden =
            root.ip().is_loopback() && places.iter().any(|one| one.machine != places[0].machine);
        let known = match hidden {
            true => own_addresses(self.settings()).map(|all| SocketAddr::new(all[0], root.port())),
            false => Ok(root),
        };
        let root = (vec![root], call.all_ok(known)?.to_string());
        Ok(Invitation { owner: self.0.id, listener, root, key, ranks, patience: None })
    }

    /// Collective: invites `count` new ranks as [`invite`](Self::invite) does, at the address `root` and with `key`,
    /// as in [`Job::new`]. Anybody who knows those can start the new ranks beforehand. NCCL has no equivalent.
    ///
    /// # Errors
    /// Fails as `invite` does, with `Invalid` if `root` is not a `host:port`, and with `System` if rank 0 cannot
    /// listen there.
    pub fn invite_at(&self, count: usize, root: &str, key: &str) -> Result<Invitation> {
        let mut call = self.0.control.begin("invite_at");
        let ranks = self.room(&mut call, count)?;
        let job = Job::new(self.rank(), ranks.end, root, key);
        let (key, (addresses, listener)) = call.all_ok(
            bootstrap::key_of(&job).and_then(|key| Ok((key, bootstrap::open_root(&job)?))),
        )?;
        let root = (addresses, root.to_owned());
        Ok(Invitation { owner: self.0.id, listener, root, key, ranks, patience: None })
    }

    /// Collective: returns a new communicator of these ranks, which keep their numbers, and the invited ones, like
    /// `ncclCommGrow`. The invited ranks call [`Builder::join`](crate::lifecycle::Builder::join), with the same
    /// shared settings. This communicator goes on working, even if they never come.
    ///
    /// # Errors
    /// - `Invalid` if the invitation belongs to another communicator, or if its timeout is zero or over a year.
    /// - `Timeout` if an invited rank does not arrive in time.
    /// - The other [errors of a collective call](Communicator#errors), and
    ///   [those of connecting](crate::lifecycle::Builder#errors).
    pub fn grow(&self, invitation: Invitation) -> Result<Self> {
        let Invitation { owner, listener, root, key, ranks, patience } = invitation;
        let (mut call, timeout) = (self.0.control.begin("grow"), self.timeout());
        let check = || {
            ensure!(owner == self.0.id, "the invitation belongs to another communicator");
            let checked = patience.map(|time| settings::checked_timeout("its timeout", time));
            checked.transpose()
        };
        call.expect("number of new ranks", ranks.len()).expect("timeout", format!("{patience:?}"));
        let patience = call.all_ok(check())?;
        let link = match listener {
            Some(listener) => Link::host(listener, ranks.end, key.as_bytes(), timeout),
            None => Link::join_now(&root.0, (self.rank(), ranks.end), key.as_bytes(), timeout),
        };
        let config = RankConfig { patience, ..self.config() };
        call.all_ok(link.and_then(|link| self.found(config, link, (0..self.size()).collect())))
    }

    fn room(&self, call: &mut CollectiveCall<'_>, count: usize) -> Result<std::ops::Range<usize>> {
        let size = self.size().saturating_add(count);
        call.expect("number of new ranks", count).all_ok(check_place(0, size))?;
        Ok(self.size()..size)
    }

    /// Collective: opens a new bootstrap root's listener if this rank `leads` a group. Returns it and every rank's
    /// offer.
    fn open_root_servers(
        &self,
        call: &mut CollectiveCall<'_>,
        leads: bool,
    ) -> Result<(Option<TcpListener>, Vec<Offer>)> {
        let opened =
            leads.then(|| self.0.lineage.roster.recovery_listeners.listen_beside()).transpose();
        let port = opened.as_ref().map(|opened| opened.as_ref().map_or(0, |opened| opened.1));
        let offer =
            port.map_err(Clone::clone).and_then(|port| Ok((port, bootstrap::random_token()?)));
        let offers = call.gather(offer)?;
        Ok((opened?.map(|opened| opened.0), offers))
    }

    fn find_root_server(&self, offers: &[Offer], leader: usize) -> (SocketAddr, String) {
        let ((port, nonce), roster) = (offers[leader], &self.0.lineage.roster);
        let key = blake3::Hash::from(self.0.control.link.derive_key(nonce)).to_string();
        (roster.recovery_listeners.beside(roster.candidates[leader], port), key)
    }

    /// Connects the new communicator, whose first ranks are `members` of this one. If one of those fails before it
    /// has joined the new bootstrap root, only the old root hears of it, so its reports are forwarded meanwhile.
    fn found(&self, config: RankConfig, link: Link, members: Vec<usize>) -> Result<Self> {
        let _news = link.hear_from(&self.0.control.link, members);
        config.found(link, None)
    }
}
