//! Which port a rank uses, and which of its addresses.

use std::path::{Path, PathBuf};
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
    /// Its GPU's folder in sysfs, with links resolved.
    pub near: Option<PathBuf>,
    /// Its position among its machine's ranks. They take equally near ports in turn.
    pub turn: usize,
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
    pub(super) fn admits(&self, device: &str, port: Option<u8>) -> bool {
        let names = |pattern: &&Pattern| filter::names(&pattern.name, device);
        let mut wanted = self.wanted.iter().filter(names);
        let mut excluded = self.excluded.iter().filter(names);
        (self.wanted.is_empty()
            || wanted.any(|one| one.port.is_none() || port.is_none() || one.port == port))
            && !excluded.any(|one| one.port.is_none() || one.port == port)
    }
}

impl Choice {
    /// How near the device in this sysfs folder is: the PCIe bridges that it shares with the GPU, and
    /// then whether it shares its NUMA node.
    pub(super) fn nearness(&self, device: &Path) -> (usize, bool) {
        let Some(gpu) = &self.near else { return (0, false) };
        let shared = gpu.components().zip(device.components()).take_while(|(a, b)| a == b).count();
        let node = |folder: &Path| std::fs::read_to_string(folder.join("numa_node")).ok();
        (shared, node(gpu).is_some() && node(gpu) == node(device))
    }

    /// Picks one of the nearest ports, round robin by the rank's position on its machine.
    pub(super) fn pick<T>(&self, mut ports: Vec<((usize, bool), T)>) -> Option<T> {
        let nearest = ports.iter().map(|(nearness, _)| *nearness).max()?;
        ports.retain(|(nearness, _)| *nearness == nearest);
        Some(ports.swap_remove(self.turn % ports.len()).1)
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
    fn ranks_take_the_nearest_ports_in_turn() {
        let devices = ["/pci0/a/nic0", "/pci1/b/c/nic1", "/pci1/b/d/nic2", "/pci1/e/nic3"];
        let pick = |turn| {
            let choice = Choice { near: Some("/pci1/b/f/gpu".into()), turn, ..Choice::default() };
            choice.pick(devices.map(|path| (choice.nearness(Path::new(path)), path)).into())
        };
        assert_eq!([0, 1, 2].map(pick), [1, 2, 1].map(|index| Some(devices[index])));
    }

    #[test]
    fn a_routable_version_2_gid_is_best() {
        let of = |kind, text: &str| merit(kind, text.parse::<Ipv6Addr>().unwrap().octets());
        let rising = ["::ffff:169.254.0.1", "fe80::1", "2001:db8::1", "::ffff:10.0.0.1"];
        assert!(rising.map(|text| of(IBV_GID_TYPE_ROCE_V2, text)).is_sorted_by(|a, b| a < b));
        assert_eq!(of(IBV_GID_TYPE_ROCE_V1, "::ffff:10.0.0.1"), None);
    }
}
