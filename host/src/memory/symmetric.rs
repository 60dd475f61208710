//! An allocation on every rank, mapped by all of its direct peers.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use warpwire_abi::NOT_MAPPED;

use super::Memory;
use crate::Result;
use crate::bootstrap::{self, Mailbox, Token};
use crate::communicator::{Collective, Rank};
use crate::error::Context;

/// What the ranks of this process are offering each other just now. They share one mapping.
static OFFERED: Mutex<BTreeMap<Token, Weak<Memory>>> = Mutex::new(BTreeMap::new());

/// Each rank holds its peers' memory too. So a put in flight lands in live memory, whenever the
/// target drops its side or dies.
pub(crate) struct Symmetric {
    pub(crate) own: Arc<Memory>,
    /// By rank; `None` outside the direct team.
    mapped: Vec<Option<Arc<Memory>>>,
}

struct Offer {
    label: Token,
    memory: Arc<Memory>,
    fd: OwnedFd,
}

impl Drop for Offer {
    fn drop(&mut self) {
        OFFERED.lock().remove(&self.label);
    }
}

impl Symmetric {
    /// Allocates on every rank, and lets `finish` make something of it. If any step fails on any
    /// rank, all fail. No rank returns before every `finish` is done.
    pub(crate) fn collectively<T>(
        rank: &Rank,
        call: &mut Collective<'_>,
        bytes: Result<usize>,
        finish: impl FnOnce(Self) -> Result<T>,
    ) -> Result<T> {
        let (me, topology) = (rank.control.link.rank, &rank.topology);
        let nearby = |peer: usize| topology.places[peer].process == topology.places[me].process;

        // Ranks compare their arguments before anything is allocated.
        let bytes = call.all_ok(bytes)?;
        let offer = Self::offer(rank, bytes);
        let offers = call.gather(
            offer.as_ref().map(|offer| (offer.label, offer.memory.bytes)).map_err(Clone::clone),
        )?;
        let offer = offer?;

        let posted = topology.direct.iter().filter(|&&peer| !nearby(peer)).try_for_each(|&peer| {
            let posted =
                Mailbox::post(topology.places[peer].mailbox, offer.label, offer.fd.as_fd());
            posted.cannot(format_args!("share memory with rank {peer}"))
        });
        call.all_ok(posted)?;

        let map = || {
            let letters: HashMap<_, _> =
                rank.mailbox.collect().cannot("receive shared memory")?.into_iter().collect();
            let mut mapped = vec![None; offers.len()];
            for &peer in &topology.direct {
                let (label, bytes) = offers[peer];
                let memory = if nearby(peer) {
                    OFFERED.lock().get(&label).and_then(Weak::upgrade)
                } else {
                    letters
                        .get(&label)
                        .map(|fd| Memory::import(rank.device, fd, bytes))
                        .transpose()?
                        .map(Arc::new)
                };
                mapped[peer] = Some(
                    memory
                        .ok_or("it did not arrive")
                        .cannot(format_args!("map rank {peer}'s memory"))?,
                );
            }
            finish(Self { own: offer.memory.clone(), mapped })
        };
        call.all_ok(map())
    }

    fn offer(rank: &Rank, bytes: usize) -> Result<Offer> {
        let (memory, fd) = Memory::shareable(rank.device, bytes, &rank.topology.local_gpus)?;
        let offer = Offer { label: bootstrap::random_token()?, memory: Arc::new(memory), fd };
        OFFERED.lock().insert(offer.label, Arc::downgrade(&offer.memory));
        Ok(offer)
    }

    /// Each rank's address here, as kernels look it up.
    pub(crate) fn table(&self) -> Vec<u64> {
        self.mapped
            .iter()
            .map(|memory| memory.as_ref().map_or(NOT_MAPPED, |memory| memory.address))
            .collect()
    }
}
