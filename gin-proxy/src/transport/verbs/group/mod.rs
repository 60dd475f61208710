//! The links of one devcomm on one engine, and how they are made.

mod serve;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use warpwire_rdma::{Address, Nic};

use super::batches::Batches;
use super::link::Link;
use super::mailbox::{Mailbox, Shape};
use super::pinned::Pinned;
use super::queue::{Completions, Path, QueuePair};
use super::request::Keyed;

/// Contexts share queue pairs beyond this many to one peer, or this many to all.
const LINKS_EACH: usize = 32;
const LINKS: usize = 2048;
/// A group's send queues have this many slots together, within these bounds for each.
const SLOTS: usize = 16_384;
const SLOTS_EACH: (usize, usize) = (4, 512);

/// What a [`Group`] is for. Ranks agree on all that sizes it.
#[derive(Clone, Copy)]
pub struct GroupSpec<'a> {
    /// The id of the devcomm's region.
    pub devcomm: u32,
    /// This rank.
    pub me: usize,
    /// Ranks in the world.
    pub ranks: usize,
    /// The ranks that are reached through the proxy, in order.
    pub peers: &'a [usize],
    /// Whether the other ranks get a link too, for atomics.
    pub atomics: bool,
    /// How many engines take the devcomm's contexts in turn.
    pub engines: usize,
    /// How many contexts this one has; at least one.
    pub contexts: usize,
    /// The traffic class of all packets.
    pub traffic_class: u8,
    /// How long a queue pair may take to recover.
    pub recovery: Duration,
    /// Where no NIC can reach the windows: about how much pinned memory the mailboxes may take.
    pub staged: Option<usize>,
}

impl GroupSpec<'_> {
    fn shape(&self) -> Option<Shape> {
        self.staged.map(|bytes| Shape::new(bytes / self.ranks))
    }

    /// How much pinned memory the mailboxes need, if there are any.
    pub fn mailbox_bytes(&self) -> Option<usize> {
        self.shape().map(|shape| self.peers.len() * shape.bytes() as usize)
    }

    fn links_to(&self, rank: usize) -> usize {
        match (self.peers.binary_search(&rank).is_ok(), self.staged) {
            (true, None) => self.contexts.min((LINKS / self.ranks).clamp(1, LINKS_EACH)),
            (true, Some(_)) => 1,
            // Its own is also for counters, and the flush of gets.
            (false, None) => usize::from(self.atomics || rank == self.me),
            (false, Some(_)) => 0,
        }
    }
}

/// The queue pairs of one devcomm on one engine.
pub struct Group {
    pub(super) devcomm: u32,
    pub(super) engines: u32,
    traffic_class: u8,
    pub(super) recovery: Duration,
    /// Dropped before the memory that their NIC and their peers use.
    links: Vec<Link>,
    /// For each rank, its links.
    by_rank: Vec<Range<u32>>,
    /// The links that are not idle, each once.
    busy: Vec<u32>,
    is_busy: Vec<bool>,
    completions: Arc<Completions>,
    pub(super) batches: Batches,
    /// The devcomm's rings.
    staging: Arc<Pinned>,
    /// One for each link, or none.
    mailboxes: Vec<Mailbox>,
    mail: Option<(Shape, Pinned)>,
    /// Every rank is done with the devcomm.
    pub(super) retired: bool,
}

impl Group {
    /// Makes the queue pairs. `staging` holds all sources and targets that are in no window.
    ///
    /// # Safety
    /// `mail` is given if the spec has [`mailbox_bytes`](GroupSpec::mailbox_bytes). It is that long,
    /// zeroed, aligned to 16, and the GPU reaches it at the same address.
    pub unsafe fn new(
        nic: &Arc<Nic>,
        spec: GroupSpec<'_>,
        staging: Arc<Pinned>,
        mail: Option<Pinned>,
    ) -> io::Result<Self> {
        let count: usize = (0..spec.ranks).map(|rank| spec.links_to(rank)).sum();
        let depth = 1
            << (SLOTS / count)
                .clamp(SLOTS_EACH.0, SLOTS_EACH.1)
                .min(nic.max_depth as usize)
                .ilog2();
        let completions = Completions::new(nic, count * depth)?;
        let (mut links, mut by_rank) = (Vec::with_capacity(count), Vec::new());
        for rank in 0..spec.ranks {
            let first = links.len() as u32;
            for _ in 0..spec.links_to(rank) {
                links.push(Link::new(rank as u32, QueuePair::new(&completions, depth)?));
            }
            by_rank.push(first..links.len() as u32);
        }
        Ok(Self {
            devcomm: spec.devcomm,
            engines: spec.engines as u32,
            traffic_class: spec.traffic_class,
            recovery: spec.recovery,
            links,
            by_rank,
            busy: Vec::new(),
            is_busy: vec![false; count],
            completions,
            batches: Batches::default(),
            staging,
            mailboxes: Vec::new(),
            mail: spec.shape().zip(mail),
            retired: false,
        })
    }

    /// What `rank` needs to know of its links: the queue pair's number, and the address
    /// and key of the mailbox.
    pub fn offer(&self, rank: usize) -> Vec<(u32, u64, u32)> {
        let offer = |index: u32| {
            let mailbox = self
                .mail
                .as_ref()
                .map(|(shape, memory)| memory.remote(place(*shape, memory, index)));
            let Keyed { address, key } = mailbox.unwrap_or_default();
            (self.links[index as usize].queue.number(), address, key)
        };
        self.by_rank[rank].clone().map(offer).collect()
    }

    /// Connects every link. `offered` gives a rank's port, and its offer to this rank.
    pub fn connect<'a>(
        &mut self,
        offered: impl Fn(usize) -> (Address, &'a [(u32, u64, u32)]),
    ) -> io::Result<()> {
        for (rank, links) in self.by_rank.iter().enumerate() {
            let (port, offers) = offered(rank);
            if offers.len() != links.len() {
                return Err(io::Error::other(format!(
                    "rank {rank} made {} queue pairs for this rank's {}",
                    offers.len(),
                    links.len()
                )));
            }
            for (index, &(number, address, key)) in links.clone().zip(offers) {
                let path = Path { port, number, traffic_class: self.traffic_class };
                self.links[index as usize]
                    .queue
                    .connect(path, Link::FIRST_PSN, Link::FIRST_PSN)
                    .map_err(|cause| {
                        warpwire_rdma::explained(format!("to rank {rank}: {cause}"), cause)
                    })?;
                if let Some((shape, memory)) = &self.mail {
                    let (own, theirs) =
                        (memory.local(place(*shape, memory, index)), Keyed { address, key });
                    // SAFETY: `new` was promised the memory, and the group keeps it.
                    self.mailboxes.push(unsafe { Mailbox::new(*shape, own, theirs) });
                }
            }
        }
        Ok(())
    }
}

/// The address of a link's mailbox.
fn place(shape: Shape, memory: &Pinned, link: u32) -> u64 {
    memory.range.start + u64::from(link) * shape.bytes()
}
