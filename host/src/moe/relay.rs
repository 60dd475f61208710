//! The tables and the memory of a hierarchical exchange. `warpwire_kernels::moe::Relay` has the words.

use std::collections::HashMap;

use warpwire_kernels::moe::{self as kernels, BANKS, Path};

use crate::bind::bind_fields;
use crate::placement::Placement;
use crate::{Buffer, Communicator, Result, Window};

pub(super) struct Relay {
    pub(super) paths: Buffer<Path>,
    clients: Buffer<u32>,
    agents: Buffer<u32>,
    slots: Window<u8>,
    relayed: Buffer<u64>,
}

impl Relay {
    /// Collective: allocates the agents' slots, for an exchange whose regions have `region_bytes`.
    pub(super) fn slots(
        comm: &Communicator,
        placement: &Placement,
        region_bytes: usize,
    ) -> Result<Window<u8>> {
        let each = BANKS * kernels::slot_bytes(comm.size(), region_bytes);
        comm.window("moe agents", (placement.clients - 1).saturating_mul(each))
    }

    /// Without a `placement` the exchange is flat, and `slots` is empty.
    pub(super) fn new(
        comm: &Communicator,
        placement: Option<&Placement>,
        slots: Window<u8>,
        blocks: usize,
    ) -> Result<Self> {
        let me = comm.rank() as u32;
        let paths = placement.map(|placement| paths(placement, comm.rank())).unwrap_or_default();
        let far = || (0..).zip(&paths).filter(|(rank, path)| path.inward[0] != *rank);
        let clients = far().filter_map(|(rank, path)| (path.inward[0] == me).then_some(rank));
        let agents = far().filter_map(|(rank, path)| (path.outward[0] == rank).then_some(rank));
        Ok(Self {
            clients: comm.buffer_from(&Vec::from_iter(clients))?,
            agents: comm.buffer_from(&Vec::from_iter(agents))?,
            relayed: comm.buffer(if paths.is_empty() { 0 } else { 4 * blocks })?,
            paths: comm.buffer_from(&paths)?,
            slots,
        })
    }
}

/// The paths between `me` and each rank.
fn paths(placement: &Placement, me: usize) -> Vec<Path> {
    // For each rank: its agent on `host`, and its slot there. An agent's slots follow its clients' ranks.
    let seats = |host: usize| {
        let mut taken = HashMap::new();
        (0..placement.ranks()).map(move |rank| {
            let agent = placement.agent(rank, host);
            let next = taken.entry(agent).or_insert(0);
            let slot = *next;
            *next += u32::from(agent != rank);
            [agent as u32, slot]
        })
    };
    let own_host = placement.places[me].0;
    let own_seats = Vec::from_iter((0..placement.count()).filter_map(|host| seats(host).nth(me)));
    let path = |(inward, &(host, _)): (_, &(usize, usize))| Path {
        inward,
        outward: if host == own_host { inward } else { own_seats[host] },
    };
    seats(own_host).zip(&placement.places).map(path).collect()
}

bind_fields!(Relay { paths, clients, agents, slots, relayed });
