//! Which of a machine's addresses to offer to peers.

use std::io;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use warpwire_rdma::filter;

/// One address of a network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// The interface's name.
    pub name: String,
    /// The address.
    pub address: IpAddr,
}

impl Interface {
    fn usual_place(&self) -> usize {
        const WITHIN_MACHINE: [&str; 12] = [
            "docker",
            "br-",
            "virbr",
            "veth",
            "podman",
            "lxc",
            "cni",
            "cali",
            "cilium",
            "flannel",
            "kube-",
            "nodelocaldns",
        ];
        match &self.name {
            _ if self.address.is_loopback() => 3,
            name if WITHIN_MACHINE.iter().any(|start| name.starts_with(start)) => 2,
            name => usize::from(!name.starts_with("ib")),
        }
    }
}

/// This machine's addresses. Link-local ones are left out, since a peer could not name their link.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    let usable = if_addrs::get_if_addrs()?.into_iter().filter(|found| !found.is_link_local());
    Ok(usable.map(|found| Interface { address: found.ip(), name: found.name }).collect())
}

#[derive(Clone, Debug)]
enum Pattern {
    Subnet(IpNet),
    Name(String),
}

/// A list such as `ib0,eth*,10.0.0.0/8,^docker*`: names, names that end in `*`, addresses and subnets,
/// in the order of preference. `^` excludes.
#[derive(Clone, Debug, Default)]
pub struct InterfaceFilter {
    wanted: Vec<Pattern>,
    excluded: Vec<Pattern>,
}

impl FromStr for InterfaceFilter {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let (wanted, excluded) = filter::split(list, |item| match item.parse::<IpAddr>() {
            Ok(address) => Ok(Pattern::Subnet(address.into())),
            Err(_) if item.contains('/') => {
                item.parse().map(Pattern::Subnet).map_err(|_| format!("`{item}` is no subnet"))
            }
            Err(_) => Ok(Pattern::Name(item.to_owned())),
        })?;
        Ok(Self { wanted, excluded })
    }
}

impl Pattern {
    fn matches(&self, interface: &Interface) -> bool {
        match self {
            Self::Subnet(subnet) => subnet.contains(&interface.address),
            Self::Name(name) => filter::names(name, &interface.name),
        }
    }
}

impl InterfaceFilter {
    /// The addresses to offer, best first. Unless some are named, a job on one machine gets loopback
    /// alone if that is not excluded, and any other gets all: InfiniBand first, the bridges of containers late, and loopback last for its neighbours.
    pub fn choose(&self, all: &[Interface], one_machine: bool) -> io::Result<Vec<Interface>> {
        let preference = |interface: &Interface| {
            let loopback = interface.address.is_loopback();
            let place = match self.wanted[..] {
                [] if one_machine && !loopback => None,
                [] => Some(interface.usual_place()),
                _ => self.wanted.iter().position(|pattern| pattern.matches(interface)),
            };
            let excluded = self.excluded.iter().any(|pattern| pattern.matches(interface));
            Some((place.filter(|_| !excluded)?, interface.address.is_ipv6()))
        };
        let mut chosen: Vec<_> =
            all.iter().filter(|interface| preference(interface).is_some()).cloned().collect();
        chosen.sort_by_key(preference);
        if chosen.is_empty() && one_machine {
            return self.choose(all, false);
        }
        if chosen.is_empty() {
            let all: Vec<_> = all
                .iter()
                .map(|interface| format!("{} {}", interface.name, interface.address))
                .collect();
            return Err(io::Error::other(format!(
                "no interface matches; there are {}",
                all.join(", ")
            )));
        }
        Ok(chosen)
    }
}
