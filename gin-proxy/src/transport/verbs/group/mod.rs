//! The links of one devcomm on one engine, and how they are made.

mod plan;
mod serve;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::batches::Batches;
use super::link::Link;
use super::mailbox::{Mailbox, Shape};
use super::pinned::Pinned;
use super::ports::{Lease, MAX_PORTS, Ports, Role};
use super::queue::{Completions, End, Path, QueuePair};
use super::request::Keyed;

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
    /// The traffic class of all packets, if not the default.
    pub traffic_class: Option<u8>,
    /// How its puts use the network.
    pub spread: Spread,
    /// How long a queue pair may take to recover.
    pub recovery: Duration,
    /// Where no NIC can reach the windows: about how much pinned memory the mailboxes may take.
    pub staged: Option<usize>,
}

/// How one context's puts to one peer are spread over the network. All ranks have the same.
#[derive(Clone, Copy, Debug)]
pub struct Spread {
    /// Whether each packet may take its own path.
    pub out_of_order: bool,
    /// How many queue pairs share a large put; at least one.
    pub pairs: usize,
}

impl GroupSpec<'_> {
    fn shape(&self) -> Option<Shape> {
        self.staged.map(|bytes| Shape::new(bytes / self.ranks))
    }

    /// How much pinned memory the mailboxes need, if there are any.
    pub fn mailbox_bytes(&self) -> Option<usize> {
        self.shape().map(|shape| self.peers.len() * shape.bytes() as usize)
    }
}

/// What the other end needs to know of a link: its port and its number, and the address and keys of its mailbox.
pub type LinkOffer = (u8, u32, Option<(u64, [u32; MAX_PORTS])>);

/// The indices of the links to one rank.
#[derive(Clone)]
struct Links {
    all: Range<u32>,
    /// Those on which the contexts send, each with its side links; and how far apart they are.
    sending: Range<u32>,
    stride: u32,
}

/// The queue pairs of one devcomm on one engine.
pub struct Group {
    pub(super) devcomm: u32,
    pub(super) engines: u32,
    traffic_class: Option<u8>,
    ports: Arc<Ports>,
    /// The rank's home, when the links last looked.
    home: usize,
    pub(super) recovery: Duration,
    /// Dropped before the memory that their NIC and their peers use.
    links: Vec<Link>,
    /// For each rank, its links.
    by_rank: Vec<Links>,
    /// The links that are not idle, each once.
    busy: Vec<u32>,
    is_busy: Vec<bool>,
    /// By port.
    completions: Vec<Arc<Completions>>,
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
    /// Makes the queue pairs, at the home of `lease`. `staging` holds all sources and targets that are in no window.
    ///
    /// # Safety
    /// `mail` is given if the spec has [`mailbox_bytes`](GroupSpec::mailbox_bytes). It is that long,
    /// zeroed, aligned to 16, and the GPU reaches it at the same address.
    pub unsafe fn new(
        lease: &Lease,
        spec: GroupSpec<'_>,
        staging: Arc<Pinned>,
        mail: Option<Pinned>,
    ) -> io::Result<Self> {
        let ports = &lease.ports;
        let plans = Vec::from_iter((0..spec.ranks).map(|rank| spec.plan(ports, rank)));
        let count: usize = plans.iter().map(|plan| plan.links.len()).sum();
        let deepest =
            ports.nics.iter().map(|nic| nic.max_depth as usize).fold(SLOTS_EACH.1, usize::min);
        let depth = 1 << (SLOTS / count).max(SLOTS_EACH.0).min(deepest).ilog2();
        let completions = (0..ports.nics.len()).map(|port| {
            Completions::new(&ports.nics, (port, spec.spread.out_of_order), count * depth)
        });
        let completions: Vec<_> = completions.collect::<io::Result<_>>()?;
        let (mut links, mut by_rank) = (Vec::<Link>::with_capacity(count), Vec::new());
        for (rank, plan) in plans.into_iter().enumerate() {
            let first = links.len();
            for (role, port) in plan.links {
                let queue = QueuePair::new(&completions[port.unwrap_or(lease.port)], depth)?;
                let (index, main) =
                    (links.len() as u32, links.iter_mut().rfind(|link| link.role != Role::Side));
                if let (Role::Side, Some(main)) = (role, main) {
                    main.sides =
                        if main.sides.is_empty() { index } else { main.sides.start }..index + 1;
                }
                links.push(Link::new(
                    rank as u32,
                    queue,
                    role,
                    (role == Role::Home).then(|| lease.clone()),
                ));
            }
            let sending = (first + plan.sending.start) as u32..(first + plan.sending.end) as u32;
            by_rank.push(Links {
                all: first as u32..links.len() as u32,
                sending,
                stride: plan.stride as u32,
            });
        }
        Ok(Self {
            devcomm: spec.devcomm,
            engines: spec.engines as u32,
            traffic_class: spec.traffic_class,
            ports: ports.clone(),
            home: lease.port,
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

    /// What `rank` needs to know of its links.
    pub fn offer(&self, rank: usize) -> Vec<LinkOffer> {
        let offer = |index: u32| {
            let mailbox = self
                .mail
                .as_ref()
                .map(|(shape, memory)| memory.remote(place(*shape, memory, index)));
            let End { port, number } = self.links[index as usize].queue.end();
            (port, number, mailbox.map(|Keyed { address, keys }| (address, keys)))
        };
        self.by_rank[rank].all.clone().map(offer).collect()
    }

    /// Connects every link. `offered` gives a rank's offer to this rank.
    pub fn connect<'a>(&mut self, offered: impl Fn(usize) -> &'a [LinkOffer]) -> io::Result<()> {
        for (rank, Links { all: links, .. }) in self.by_rank.iter().enumerate() {
            let offers = offered(rank);
            if offers.len() != links.len() {
                return Err(io::Error::other(format!(
                    "rank {rank} made {} queue pairs for this rank's {}",
                    offers.len(),
                    links.len()
                )));
            }
            for (index, &(port, number, mailbox)) in links.clone().zip(offers) {
                let (address, end) =
                    (self.ports.addresses[rank][usize::from(port)], End { port, number });
                let path = Path { address, end, class: self.traffic_class, patience: None };
                self.links[index as usize]
                    .queue
                    .connect(path, Link::FIRST_PSN, Link::FIRST_PSN)
                    .map_err(|cause| {
                        warpwire_rdma::explained(format!("to rank {rank}: {cause}"), cause)
                    })?;
                if let Some(((shape, memory), (address, keys))) = self.mail.as_ref().zip(mailbox) {
                    let (own, theirs) =
                        (memory.local(place(*shape, memory, index)), Keyed { address, keys });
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
