//! Which ranks share a host, and who acts for whom. `warpwire_kernels::collectives::Hosts` has the words.

use std::collections::BTreeMap;

/// Each host's ranks in ascending order, and the hosts in the order of their first ranks.
#[derive(Clone, Debug)]
pub struct Placement {
    pub(crate) hosts: Vec<Vec<usize>>,
    /// For each rank: its host, and which of that host's ranks it is.
    pub(crate) places: Vec<(usize, usize)>,
    /// The fewest and the most ranks that a host has.
    pub(crate) narrowest: usize,
    pub(crate) widest: usize,
    /// The most clients that an agent has, and the most rows that it gathers for them.
    pub(crate) clients: usize,
    pub(crate) rows: usize,
}

impl Placement {
    /// Takes the lowest rank of each rank's host.
    pub fn new(firsts: impl IntoIterator<Item = usize>) -> Self {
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

    pub(crate) fn ranks(&self) -> usize {
        self.places.len()
    }

    pub(crate) fn count(&self) -> usize {
        self.hosts.len()
    }

    /// Where the host of `rank` starts in the order of reduction, and how many ranks it has.
    pub(crate) fn extent(&self, rank: usize) -> (usize, usize) {
        let host = self.places[rank].0;
        (self.hosts[..host].iter().map(Vec::len).sum(), self.hosts[host].len())
    }

    /// Which rank of a host of `size` is the agent of `rank`. Those that have no rail there are spread over all.
    fn agent_among(&self, rank: usize, size: usize) -> usize {
        let (host, member) = self.places[rank];
        if member < size { member } else { (host + member) % size }
    }

    /// Returns the agent of `rank` on the host of `peer`.
    pub fn agent_near(&self, rank: usize, peer: usize) -> usize {
        self.agent(rank, self.places[peer].0)
    }

    pub(crate) fn agent(&self, rank: usize, host: usize) -> usize {
        self.hosts[host][self.agent_among(rank, self.hosts[host].len())]
    }
}
