//! Which ranks share a host, and the tables that tell the kernels. `warpwire_kernels::collectives::Hosts` has the words.

use std::collections::BTreeMap;

use warpwire_kernels::collectives::{self as kernels, ENDS_HOST};

use crate::bind::bind_fields;
use crate::{Buffer, Communicator, Result};

/// Each host's ranks in ascending order, and the hosts in the order of their first ranks.
#[derive(Clone, Debug)]
pub(super) struct Placement {
    hosts: Vec<Vec<usize>>,
    /// For each rank: its host, and which of that host's ranks it is.
    places: Vec<(usize, usize)>,
    /// The fewest and the most ranks that a host has.
    pub(super) narrowest: usize,
    pub(super) widest: usize,
    /// The most clients that an agent has, and the most rows that it gathers for them.
    pub(super) clients: usize,
    pub(super) rows: usize,
}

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
    /// Takes the lowest rank of each rank's host.
    pub(super) fn new(firsts: impl IntoIterator<Item = usize>) -> Self {
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        firsts
            .into_iter()
            .enumerate()
            .for_each(|(rank, first)| hosts.entry(first).or_default().push(rank));
        let hosts = Vec::from_iter(hosts.into_values());
        let mut places = vec![(0, 0); hosts.iter().map(Vec::len).sum()];
        for (host, ranks) in hosts.iter().enumerate() {
            ranks.iter().enumerate().for_each(|(member, &rank)| places[rank] = (host, member));
        }
        let mut sizes = Vec::from_iter(hosts.iter().map(Vec::len));
        sizes.sort_unstable();
        sizes.dedup();
        let (narrowest, widest) = (sizes[0], sizes[sizes.len() - 1]);
        let mut all = Self { hosts, places, narrowest, widest, clients: 0, rows: 0 };
        for size in sizes {
            let mut counts = vec![0; size];
            (0..all.ranks()).for_each(|rank| counts[all.agent_among(rank, size)] += 1);
            let most = counts.into_iter().fold(0, usize::max);
            (all.clients, all.rows) = (all.clients.max(most), all.rows.max(most * size));
        }
        all
    }

    pub(super) fn ranks(&self) -> usize {
        self.places.len()
    }

    pub(super) fn count(&self) -> usize {
        self.hosts.len()
    }

    /// Where the host of `rank` starts in the order of reduction, and how many ranks it has.
    pub(super) fn extent(&self, rank: usize) -> (usize, usize) {
        let host = self.places[rank].0;
        (self.hosts[..host].iter().map(Vec::len).sum(), self.hosts[host].len())
    }

    /// Which rank of a host of `size` is the agent of `rank`. Those that have no rail there are spread over all.
    fn agent_among(&self, rank: usize, size: usize) -> usize {
        let (host, member) = self.places[rank];
        if member < size { member } else { (host + member) % size }
    }

    fn agent(&self, rank: usize, host: usize) -> usize {
        self.hosts[host][self.agent_among(rank, self.hosts[host].len())]
    }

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
