//! An allocation on every rank, mapped by all of its direct peers.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use warpwire_abi::NOT_MAPPED;

use super::mapping::{Physical, Shape};
use super::{Location, Mapping, Memory, borrowed, host};
use crate::bootstrap::{self, Mailbox, Token};
use crate::communicator::{Collective, Rank};
use crate::cuda::retire;
use crate::device::Device;
use crate::error::Context;
use crate::{Result, stream};

/// Each descriptor in the post takes a place in its receiver's backlog, so few go at once.
const PARTS_PER_ROUND: usize = 8;

/// What the ranks of this process are offering each other just now. They share one mapping.
static OFFERED: Mutex<BTreeMap<Token, Weak<Memory>>> = Mutex::new(BTreeMap::new());

/// Where a rank's memory comes from.
pub(crate) enum Source {
    /// Parts of these sizes, in order.
    New(Vec<(Location, usize)>),
    /// The caller.
    Borrowed { address: u64, bytes: usize },
}

/// Each rank holds its peers' memory too. So a put in flight lands in live memory, whenever the
/// target drops its side or dies.
pub(crate) struct Symmetric {
    pub(crate) own: Arc<Memory>,
    /// By rank; `None` outside the direct team.
    mapped: Vec<Option<Arc<Memory>>>,
    /// The direct peers in other processes, each with the label of its letters.
    strangers: Vec<(usize, Token)>,
    label: Token,
    /// The most parts that any rank posts.
    posted_parts: usize,
}

struct Offer {
    label: Token,
    memory: Arc<Memory>,
    shape: Shape,
    physical: Vec<Option<Physical>>,
}

impl Drop for Offer {
    fn drop(&mut self) {
        OFFERED.lock().remove(&self.label);
    }
}

impl Offer {
    fn new(rank: &Rank, source: Source) -> Result<Self> {
        let (device, users) = (rank.device, &rank.topology.local_gpus);
        let (shape, found) = match source {
            Source::Borrowed { address, bytes: bytes @ 1.. } => {
                borrowed::find(device, address, bytes).map(|(shape, all)| (shape, Some(all)))?
            }
            Source::Borrowed { .. } => (Shape::plan(device, &[])?, None),
            Source::New(sizes) => {
                let on_host = |size: &&(_, _)| device == Device::Cpu || size.0 == Location::Host;
                host::check_room(sizes.iter().filter(on_host).map(|size| size.1).sum())?;
                (Shape::plan(device, &sizes)?, None)
            }
        };
        let memory = Arc::new(shape.reserve(device, users)?);
        for (index, physical) in found.iter().flatten().flatten().enumerate() {
            mapping(&memory).map(index, physical)?;
        }
        let physical = found.map_or_else(|| mapping(&memory).allocate(), Ok)?;
        let offer = Self { label: bootstrap::random_token()?, memory, shape, physical };
        OFFERED.lock().insert(offer.label, Arc::downgrade(&offer.memory));
        Ok(offer)
    }
}

fn mapping(memory: &Memory) -> &Mapping {
    memory.mapping().expect("symmetric memory is made of parts")
}

impl Symmetric {
    /// Memory like a window's, on this rank alone.
    pub(crate) fn sample(rank: &Rank, bytes: usize) -> Result<Arc<Memory>> {
        Ok(Offer::new(rank, Source::New(vec![(Location::Device, bytes)]))?.memory.clone())
    }

    /// Allocates on every rank, and lets `finish` make something of it. If any step fails on any
    /// rank, all fail. No rank returns before every `finish` is done.
    pub(crate) fn collectively<T>(
        rank: &Rank,
        call: &mut Collective<'_>,
        bytes: Result<usize>,
        finish: impl FnOnce(Self) -> Result<T>,
    ) -> Result<T> {
        let source = bytes.map(|bytes| Source::New(vec![(Location::Device, bytes)]));
        let memory = Self::new(rank, call, source)?;
        call.all_ok(finish(memory))
    }

    /// Collective. If any step fails on any rank, all fail.
    pub(crate) fn new(
        rank: &Rank,
        call: &mut Collective<'_>,
        source: Result<Source>,
    ) -> Result<Self> {
        let (me, topology) = (rank.control.link.rank, &rank.topology);
        let nearby = |peer: usize| topology.places[peer].process == topology.places[me].process;
        let posts = !topology.direct.iter().all(|&peer| nearby(peer));

        // Ranks compare their arguments before anything is allocated.
        let source = call.all_ok(stream::refuse_capture(rank).and(source))?;
        let offer = Offer::new(rank, source);
        let described = offer.as_ref().map(|offer| (offer.label, offer.shape.clone(), posts));
        let offers = call.gather(described.map_err(Clone::clone))?;
        let offer = offer?;

        let reserve = || {
            let (mut mapped, mut strangers) = (vec![None; offers.len()], Vec::new());
            for &peer in &topology.direct {
                let (label, shape, _) = &offers[peer];
                mapped[peer] = Some(if nearby(peer) {
                    let memory = OFFERED.lock().get(label).and_then(Weak::upgrade);
                    memory.ok_or("it is gone").cannot(format_args!("map rank {peer}'s memory"))?
                } else {
                    strangers.push((peer, *label));
                    Arc::new(shape.reserve(rank.device, rank.device.gpu().as_slice())?)
                });
            }
            let posted = offers.iter().filter(|offer| offer.2).map(|offer| offer.1.parts.len());
            let posted_parts = posted.max().unwrap_or(0);
            let (own, label) = (offer.memory.clone(), offer.label);
            Ok(Self { own, mapped, strangers, label, posted_parts })
        };
        let memory = call.all_ok(reserve())?;
        memory.share(rank, call, &offer.physical)?;
        Ok(memory)
    }

    /// Collective: sends `physical`, by part, to the other processes, and maps what they lack.
    fn share(
        &self,
        rank: &Rank,
        call: &mut Collective<'_>,
        physical: &[Option<Physical>],
    ) -> Result<()> {
        let number = u128::from(call.number());
        let letter = |label: Token, index: usize| {
            (u128::from_le_bytes(label) ^ (number << 32 | index as u128)).to_le_bytes()
        };
        for first in (0..self.posted_parts).step_by(PARTS_PER_ROUND) {
            let mut round = physical.iter().enumerate().skip(first).take(PARTS_PER_ROUND);
            let posted = round.try_for_each(|(index, physical)| {
                let Some(physical) = physical.as_ref().filter(|_| !self.strangers.is_empty())
                else {
                    return Ok(());
                };
                let fd = physical.export()?;
                self.strangers.iter().try_for_each(|&(peer, _)| {
                    let mailbox = rank.topology.places[peer].mailbox;
                    Mailbox::post(mailbox, letter(self.label, index), fd.as_fd())
                        .cannot(format_args!("share memory with rank {peer}"))
                })
            });
            let posted = call.all_ok(posted);
            // Even after a failure, since a letter keeps its memory from being freed.
            let letters = rank.mailbox.collect().cannot("receive shared memory");
            posted?;

            let map = || {
                let mut letters: HashMap<_, _> = letters?.into_iter().collect();
                for (peer, label, theirs) in self.imports() {
                    let round = (0..theirs.parts().count()).skip(first).take(PARTS_PER_ROUND);
                    for index in round.filter(|&index| !theirs.is_mapped(index)) {
                        let fd = letters.remove(&letter(label, index)).ok_or("it did not arrive");
                        let fd = fd.cannot(format_args!("map rank {peer}'s memory"))?;
                        theirs.map(index, &Physical::import(rank.device, fd)?)?;
                    }
                }
                Ok(())
            };
            call.all_ok(map())?;
        }
        Ok(())
    }

    fn imports(&self) -> impl Iterator<Item = (usize, Token, &Mapping)> {
        let import =
            |&(peer, label): &(usize, _)| Some((peer, label, mapping(self.mapped[peer].as_ref()?)));
        self.strangers.iter().filter_map(import)
    }

    /// The parts of this rank's own memory.
    pub(crate) fn mapping(&self) -> &Mapping {
        mapping(&self.own)
    }

    /// Unmaps what lies in `locations`, of this rank's memory and of other processes'. On a GPU it
    /// waits, for at most `patience`, until that is idle.
    ///
    /// # Safety
    /// No rank touches that memory until [`refill`](Self::refill) has succeeded.
    pub(crate) unsafe fn vacate(
        &self,
        locations: &'static [Location],
        patience: Duration,
    ) -> Result<()> {
        let imports = self.strangers.iter().filter_map(|&(peer, _)| self.mapped[peer].clone());
        let mut all: Vec<_> = imports.chain([self.own.clone()]).collect();
        all.retain(|one| mapping(one).has_any_in(locations));
        if all.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller vouches for the memory, and `when_idle` makes the context current.
        let vacate =
            move || all.iter().try_for_each(|one| unsafe { mapping(one).vacate(locations) });
        match self.own.device {
            Device::Cpu => vacate(),
            Device::Cuda(gpu) => retire::when_idle(gpu, patience, vacate),
        }
    }

    /// Collective: puts new, zeroed memory wherever it was vacated.
    pub(crate) fn refill(&self, rank: &Rank, call: &mut Collective<'_>) -> Result<()> {
        let physical = call.all_ok(self.mapping().allocate())?;
        self.share(rank, call, &physical)
    }

    /// Each rank's address here, as kernels look it up.
    pub(crate) fn table(&self) -> Vec<u64> {
        self.mapped
            .iter()
            .map(|memory| memory.as_ref().map_or(NOT_MAPPED, |memory| memory.address))
            .collect()
    }
}
