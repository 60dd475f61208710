//! Connecting by a unique id, for the C libraries. A meeting waits for late ranks with a deadline of its own, and
//! another thread can abort it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use warpwire_bootstrap as bootstrap;
pub use warpwire_bootstrap::UniqueId;
use warpwire_bootstrap::{Job, Link, OrCannot, Result, Watcher};

use super::Builder;
use crate::communicator::Communicator;
use crate::communicator::lineage::RankConfig;
use crate::control::Control;
use crate::network_config::own_addresses;
use crate::settings::Settings;

/// Makes an id, on the interfaces that `settings` allow. This process must live until all ranks have connected.
pub fn unique_id(settings: &Settings) -> Result<UniqueId> {
    bootstrap::open_meeting(&own_addresses(settings)?)
}

/// Ends the wait of an id that no communicator will use.
pub fn withdraw(id: &UniqueId) -> Result<()> {
    bootstrap::join_meeting(id, 0, 1).map(drop)
}

/// A rank that has come to a meeting, and may have to wait for the others.
pub struct Meeting {
    control: Control,
    config: RankConfig,
    patience: Duration,
    /// Forwards the failures in the parent communicator, until all ranks have come.
    parents_news: Mutex<Option<Arc<dyn Watcher>>>,
}

impl Meeting {
    /// Comes to the meeting of `id`, and will wait up to `patience` for the others.
    pub fn new(
        builder: &Builder,
        id: &UniqueId,
        (rank, size): (usize, usize),
        patience: Duration,
    ) -> Result<Self> {
        Self::on(bootstrap::join_meeting(id, rank, size)?, builder.config(), patience)
    }

    /// Comes to a meeting that rank 0 of `job` holds.
    pub fn at(builder: &Builder, job: &Job, patience: Duration) -> Result<Self> {
        let _watchdog = crate::watchdog::Lease::new()?;
        Self::on(bootstrap::connect(job, patience)?, builder.config(), patience)
    }

    /// Comes as a rank of `parent`, and keeps its device and settings. The first ranks of the new communicator are
    /// these `members` of the parent.
    pub fn from_parent(
        parent: &Communicator,
        members: Vec<usize>,
        id: &UniqueId,
        (rank, size): (usize, usize),
        patience: Duration,
    ) -> Result<Self> {
        let link = bootstrap::join_meeting(id, rank, size)?;
        let share = (size <= parent.size()).then(|| parent.0.topology.share());
        let news = link.hear_from(&parent.0.control.link, members);
        let meeting = Self::on(link, RankConfig { share, ..parent.config() }, patience)?;
        *meeting.parents_news.lock() = Some(news);
        Ok(meeting)
    }

    fn on(link: Link, config: RankConfig, patience: Duration) -> Result<Self> {
        let deadline =
            config.deadline().inspect_err(|cause| link.fail(None, &cause.to_string()))?;
        Ok(Self {
            control: Control::new(link, deadline)?,
            config,
            patience,
            parents_news: Mutex::default(),
        })
    }

    /// Ends [`connect`](Self::connect), here and on the other ranks.
    pub fn abort(&self, reason: &str) {
        self.control.link.fail(None, reason);
    }

    /// Collective: waits for all ranks, and connects them.
    pub fn connect(&self) -> Result<Communicator> {
        let (meeting, timeout) = (&self.control.link, self.control.deadline.span);
        let mut call = self.control.begin("connect");
        call.allow(Some(self.control.deadline.with_span(self.patience)));
        let machines = call.gather(bootstrap::machine_id())?;
        self.parents_news.lock().take();

        let one_machine = machines.iter().all(|machine| *machine == machines[0]);
        let opened = (meeting.rank == 0).then(|| meeting.open_root(one_machine)).transpose();
        let offer = opened.as_ref().map_err(Clone::clone).and_then(|opened| {
            opened
                .as_ref()
                .map(|(_, address)| Ok((*address, bootstrap::random_token()?)))
                .transpose()
        });
        let (address, nonce) =
            call.gather(offer)?[0].ok_or("rank 0 offers no address").cannot("connect")?;
        let key = meeting.derive_key(nonce);
        let link = match opened? {
            Some((listener, _)) => Link::host(listener, meeting.size, &key, timeout),
            None => {
                let root = meeting.locate_root(address, one_machine);
                Link::join_now(&[root], (meeting.rank, meeting.size), &key, timeout)
            }
        };
        // A rank that fails before it has joined the new root is heard of only at the meeting.
        let link = call.all_ok(link)?;
        let news = link.hear_from(meeting, (0..meeting.size).collect());
        let founded = self.config.clone().found(link, None);
        drop(news);
        call.all_ok(founded)
    }
}
