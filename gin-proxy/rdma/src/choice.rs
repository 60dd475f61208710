//! Which ports a rank may use, and which of their addresses and partitions.

use std::fmt;
use std::str::FromStr;

use crate::filter;
use crate::sys::{IBV_GID_TYPE_IB, IBV_GID_TYPE_ROCE_V2};

/// A list such as `mlx5_0:1,mlx5_*,^mlx5_3`: devices or their ports. `^` excludes.
#[derive(Clone, Debug, Default)]
pub struct NicFilter {
    wanted: Vec<Pattern>,
    excluded: Vec<Pattern>,
}

#[derive(Clone, Debug)]
struct Pattern {
    name: String,
    port: Option<u8>,
}

/// What a rank asks of its port.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    /// The ports that it may use.
    pub filter: NicFilter,
    /// The GID to use, in place of the best.
    pub gid_index: Option<u8>,
    /// The InfiniBand partition to use, in place of the first in which the port is a full member.
    pub partition: Option<PartitionKey>,
    /// It needs DEVX.
    pub devx: bool,
}

impl FromStr for NicFilter {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let (wanted, excluded) = filter::split(list, |item| {
            let (name, port) = item.split_once(':').map_or((item, None), |(a, b)| (a, Some(b)));
            let port = port.map(|port| port.parse().map_err(|_| format!("`{port}` is no port")));
            Ok(Pattern { name: name.to_owned(), port: port.transpose()? })
        })?;
        Ok(Self { wanted, excluded })
    }
}

impl NicFilter {
    /// With no `port`, whether some port of the device may pass.
    pub fn admits(&self, device: &str, port: Option<u8>) -> bool {
        let names = |pattern: &&Pattern| filter::names(&pattern.name, device);
        let mut wanted = self.wanted.iter().filter(names);
        let mut excluded = self.excluded.iter().filter(names);
        (self.wanted.is_empty()
            || wanted.any(|one| one.port.is_none() || port.is_none() || one.port == port))
            && !excluded.any(|one| one.port.is_none() || one.port == port)
    }
}

/// An InfiniBand partition key, without the bit that says whether a port is a full member. It is written in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartitionKey(u16);

/// In an entry of a port's table. Two ports that both lack it cannot reach each other.
const FULL_MEMBER: u16 = 0x8000;

impl PartitionKey {
    pub(super) fn of(entry: u16) -> Option<Self> {
        Some(Self(entry & !FULL_MEMBER)).filter(|key| key.0 != 0)
    }

    /// Whether an entry of a port's table makes it a full member of this partition, or with `None`, of any.
    pub(super) fn admits(wanted: Option<Self>, entry: u16) -> bool {
        entry & FULL_MEMBER != 0 && Self::of(entry).is_some_and(|key| wanted.unwrap_or(key) == key)
    }
}

impl FromStr for PartitionKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let entry = text.strip_prefix("0x").and_then(|digits| u16::from_str_radix(digits, 16).ok());
        entry.and_then(Self::of).ok_or("a partition key is written like 0x8001")
    }
}

impl fmt::Display for PartitionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#06x}", self.0 | FULL_MEMBER)
    }
}

/// How good a GID is, if it is of any use: RoCE v1 cannot be routed, and nor can a link-local address.
pub(super) fn merit(kind: u32, gid: [u8; 16]) -> Option<u8> {
    let address = std::net::Ipv6Addr::from(gid);
    match (kind, address.to_ipv4_mapped()) {
        (IBV_GID_TYPE_IB, _) => Some(0),
        (IBV_GID_TYPE_ROCE_V2, Some(v4)) => Some(if v4.is_link_local() { 0 } else { 3 }),
        (IBV_GID_TYPE_ROCE_V2, None) => Some(if address.is_unicast_link_local() { 1 } else { 2 }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;
    use crate::sys::IBV_GID_TYPE_ROCE_V1;

    #[test]
    fn a_filter_names_devices_and_ports() {
        let filter: NicFilter = "mlx5_*, rxe0:2, ^mlx5_3, ^mlx5_1:2".parse().unwrap();
        let admitted = [("mlx5_0", Some(1)), ("mlx5_1", Some(1)), ("mlx5_1", None), ("rxe0", None)];
        let refused = [("mlx5_3", None), ("mlx5_1", Some(2)), ("rxe0", Some(1)), ("rxe01", None)];
        assert!(admitted.iter().all(|(name, port)| filter.admits(name, *port)));
        assert!(refused.iter().all(|(name, port)| !filter.admits(name, *port)));
        assert_eq!("a:b".parse::<NicFilter>().unwrap_err(), "`b` is no port");
    }

    #[test]
    fn a_routable_version_2_gid_is_best() {
        let of = |kind, text: &str| merit(kind, text.parse::<Ipv6Addr>().unwrap().octets());
        let rising = ["::ffff:169.254.0.1", "fe80::1", "2001:db8::1", "::ffff:10.0.0.1"];
        assert!(rising.map(|text| of(IBV_GID_TYPE_ROCE_V2, text)).is_sorted_by(|a, b| a < b));
        assert_eq!(of(IBV_GID_TYPE_ROCE_V1, "::ffff:10.0.0.1"), None);
    }
}
