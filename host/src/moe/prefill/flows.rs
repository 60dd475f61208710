//! Who forwards whose tokens: the table of flows that the kernels follow.
//!
//! A source rank sends a token once to each host that needs it, to its *gateway* there, which forwards it to that
//! host's ranks. A *flow* is one such hop of one source's tokens.

use warpwire_kernels::moe::prefill::Flow;

/// The ranks of each host.
pub(super) struct Hosts {
    members: Vec<Vec<usize>>,
    /// Each rank's host, and its position there.
    places: Vec<(usize, usize)>,
    /// For each rank, the sources whose gateway it is: itself, and then those of other hosts.
    sources: Vec<Vec<usize>>,
}

impl Hosts {
    /// Ranks with equal `labels` share a host. Hosts are numbered by their first ranks.
    pub(super) fn new(labels: &[usize]) -> Self {
        let (mut members, mut places) = (Vec::<Vec<usize>>::new(), Vec::new());
        for (rank, label) in labels.iter().enumerate() {
            let host = members.iter().position(|ranks| labels[ranks[0]] == *label);
            let host = host.unwrap_or(members.len());
            members.resize(members.len().max(host + 1), Vec::new());
            places.push((host, members[host].len()));
            members[host].push(rank);
        }
        let sources = (0..labels.len()).map(|rank| vec![rank]).collect();
        let mut hosts = Self { members, places, sources };
        for source in 0..labels.len() {
            for gateway in hosts.far_gateways(source).collect::<Vec<_>>() {
                hosts.sources[gateway].push(source);
            }
        }
        hosts
    }

    pub(super) fn count(&self) -> usize {
        self.members.len()
    }

    pub(super) fn ranks(&self) -> usize {
        self.places.len()
    }

    pub(super) fn host_of(&self, rank: usize) -> usize {
        self.places[rank].0
    }

    pub(super) fn neighbours(&self, rank: usize) -> &[usize] {
        &self.members[self.host_of(rank)]
    }

    pub(super) fn sources(&self, gateway: usize) -> &[usize] {
        &self.sources[gateway]
    }

    /// The gateway of `source` on `host`: the rank at the source's own position, which keeps traffic on its rail.
    /// On a smaller host the positions wrap around.
    fn gateway(&self, source: usize, host: usize) -> usize {
        let ranks = &self.members[host];
        ranks[self.places[source].1 % ranks.len()]
    }

    fn far_gateways(&self, source: usize) -> impl Iterator<Item = usize> {
        let others = (0..self.count()).filter(move |&host| host != self.host_of(source));
        others.map(move |host| self.gateway(source, host))
    }

    /// Returns the flows of `me`, in the kernels' order:
    /// - exits, from `me` to its gateways on other hosts;
    /// - branches, from `me` as a gateway to the ranks of its host;
    /// - arrivals, from the gateways of its host to `me`;
    /// - entries, from sources on other hosts to `me` as their gateway.
    pub(super) fn flows(&self, me: usize) -> Vec<Flow> {
        let flow = |source: usize, peer: usize, here: usize, there: usize| {
            let [source, peer, here, there] = [source, peer, here, there].map(|n| n as u32);
            Flow { source, peer, here, there }
        };
        let source_index = |gateway: usize, source: usize| {
            self.sources[gateway].iter().take_while(|&&other| other != source).count()
        };
        let ((host, position), exits) = (self.places[me], self.count() - 1);
        let (neighbours, mut flows) = (self.neighbours(me), Vec::new());

        for (exit, gateway) in self.far_gateways(me).enumerate() {
            flows.push(flow(me, gateway, exit, exits + source_index(gateway, me) - 1));
        }
        for &source in &self.sources[me] {
            for &peer in neighbours {
                flows.push(flow(source, peer, flows.len() - exits, source));
            }
        }
        for source in 0..self.ranks() {
            let gateway = self.gateway(source, host);
            let branch = source_index(gateway, source) * neighbours.len() + position;
            flows.push(flow(source, gateway, source, branch));
        }
        for (entry, &source) in self.sources[me][1..].iter().enumerate() {
            let exit = host - usize::from(host > self.host_of(source));
            flows.push(flow(source, source, exits + entry, exit));
        }
        flows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_ends_of_every_flow_agree() {
        for labels in [&[0][..], &[0, 0, 0], &[0, 0, 2], &[0, 1, 0, 1, 0], &[0, 1, 1, 1, 4, 4, 6]] {
            let hosts = Hosts::new(labels);
            let (mut starts, mut ends) = (Vec::new(), Vec::new());
            for me in 0..labels.len() {
                let leaving =
                    hosts.count() - 1 + hosts.sources(me).len() * hosts.neighbours(me).len();
                for (index, Flow { source, peer, here, there }) in (0..).zip(hosts.flows(me)) {
                    match index < leaving {
                        true => starts.push((source, me as u32, peer, here, there)),
                        false => ends.push((source, peer, me as u32, there, here)),
                    }
                }
            }
            starts.sort_unstable();
            ends.sort_unstable();
            assert_eq!(starts, ends, "{labels:?}");
            // Each source reaches each rank once, and each other host once.
            assert_eq!(starts.len(), labels.len() * (labels.len() + hosts.count() - 1));
        }
    }

    #[test]
    fn a_small_host_shares_its_sources_out() {
        let hosts = Hosts::new(&[0, 0, 0, 0, 4, 4]);
        assert_eq!(
            [4, 5, 0, 3].map(|rank| hosts.sources(rank)),
            [&[4, 0, 2][..], &[5, 1, 3], &[0, 4], &[3]]
        );
    }
}
