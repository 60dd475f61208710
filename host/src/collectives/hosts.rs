//! The tables that tell the kernels which ranks share a host.

use std::collections::BTreeMap;

use warpwire_kernels::collectives::{self as kernels, ENDS_HOST};

use crate::bind::bind_fields;
use crate::placement::Placement;
use crate::{Buffer, Communicator, Result};

#[derive(Clone)]
pub(super) struct Hosts {
    order: Buffer<u32>,
    starts: Buffer<u32>,
    places: Buffer<u32>,
    seats: Buffer<u32>,
    clients: Buffer<u32>,
    agents: Buffer<u32>,
    neighbours: Buffer<u32>,
    host: u32,
    start: u32,
    members: u32,
    member: u32,
}

impl Placement {
    /// Writes this rank's tables to its device.
    pub(super) fn tables(&self, comm: &Communicator) -> Result<Hosts> {
        let (me, ranks) = (comm.rank(), self.ranks());
        let ((host, member), (start, members)) = (self.places[me], self.extent(me));
        let (mut order, mut starts, mut places) = (Vec::new(), vec![0], vec![0; ranks]);
        for (index, ranks) in self.hosts.iter().enumerate() {
            for (member, &rank) in ranks.iter().enumerate() {
                places[rank] = index << 16 | order.len();
                order.push(rank | if member + 1 == ranks.len() { ENDS_HOST as usize } else { 0 });
            }
            starts.push(order.len());
        }
        let mut clients_of = BTreeMap::<_, Vec<_>>::new();
        let seats = Vec::from_iter((0..ranks).map(|rank| {
            let agent = self.agent(rank, host);
            let clients = clients_of.entry(agent).or_default();
            clients.push(rank);
            agent << 16 | (clients.len() - 1)
        }));
        let clients = clients_of.remove(&me).unwrap_or_default();
        let agents = Vec::from_iter((0..self.count()).map(|host| self.agent(me, host)));
        let mut neighbours = [&self.hosts[host][..], &clients, &agents].concat();
        neighbours.sort_unstable();
        neighbours.dedup();

        let tables = [order, starts, places, seats, clients, agents, neighbours];
        let all =
            comm.buffer_from(&Vec::from_iter(tables.iter().flatten().map(|&entry| entry as u32)))?;
        let table = |index: usize| {
            let start: usize = tables[..index].iter().map(Vec::len).sum();
            all.slice(start..start + tables[index].len())
        };
        Ok(Hosts {
            order: table(0)?,
            starts: table(1)?,
            places: table(2)?,
            seats: table(3)?,
            clients: table(4)?,
            agents: table(5)?,
            neighbours: table(6)?,
            host: host as u32,
            start: start as u32,
            members: members as u32,
            member: member as u32,
        })
    }
}

const _: () = assert!(crate::MAX_RANKS <= 1 << 16, "the tables keep two numbers in an entry");

bind_fields!(Hosts {
    order,
    starts,
    places,
    seats,
    clients,
    agents,
    neighbours,
    host,
    start,
    members,
    member
});
