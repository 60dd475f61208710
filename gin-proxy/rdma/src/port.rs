//! The ports of a machine that a rank could use.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use super::choice::Choice;
use super::device::{DeviceContext, DeviceList, unavailable};
use crate::sys::{self, Api};

/// A port that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// Its device's name.
    pub device: String,
    /// Its number there.
    pub number: u8,
    /// Whether it is RoCE.
    pub ethernet: bool,
    /// Its link's speed, in Mb/s.
    pub speed: u32,
    /// Its device's folder in sysfs, with links resolved.
    pub folder: Option<PathBuf>,
}

impl Port {
    /// The ports that `choice` admits and that would work, in the order of their names; at least one. The error says
    /// what is wrong with each.
    pub fn usable(api: &Api, choice: &Choice) -> io::Result<Vec<Self>> {
        let list = DeviceList::new(api)?;
        let (mut usable, mut faults) = (Vec::new(), Vec::new());
        for (device, name) in list.devices()? {
            match survey(api, device, &name, choice) {
                Err(cause) => faults.push(format!("{name}: {cause}")),
                Ok(ports) => usable.extend(ports),
            }
        }
        // So that mlx5_10 follows mlx5_9.
        usable.sort_by_key(|port| (port.device.len(), port.device.clone(), port.number));
        match (usable.is_empty(), faults.is_empty()) {
            (false, _) => Ok(usable),
            (true, true) => Err(unavailable("this machine has no RDMA device")),
            (true, false) => {
                Err(unavailable(format!("no RDMA port will do ({})", faults.join("; "))))
            }
        }
    }

    /// The name of its link layer.
    pub fn kind(&self) -> &'static str {
        if self.ethernet { "RoCE" } else { "InfiniBand" }
    }
}

/// The ports of a device that would do; at least one.
fn survey(
    api: &Api,
    device: *mut sys::ibv_device,
    name: &str,
    choice: &Choice,
) -> io::Result<Vec<Port>> {
    const FILTERED: &str = "left out by WARPWIRE_NICS";
    if !choice.filter.admits(name, None) {
        return Err(unavailable(FILTERED));
    }
    let context = DeviceContext::open(api, device, choice.devx)?;
    let limits = context.limits()?;
    if limits.atomic_cap == sys::IBV_ATOMIC_NONE {
        return Err(unavailable("it has no atomic operations"));
    }
    // SAFETY: the caller's list keeps the device, whose path ends in NUL.
    let folder = unsafe { CStr::from_ptr((*device).ibdev_path.as_ptr()) };
    let folder = Path::new(OsStr::from_bytes(folder.to_bytes()));
    let folder = folder.is_absolute().then(|| folder.join("device").canonicalize().ok()).flatten();
    let examine = |number| {
        let state = context.port(number)?;
        match state.state {
            _ if !choice.filter.admits(name, Some(number)) => return Err(unavailable(FILTERED)),
            sys::IBV_PORT_ACTIVE => {}
            _ => return Err(unavailable("down")),
        }
        context.gid(number, &state, choice.gid_index)?;
        context.partition(number, &state, choice.partition)?;
        let ethernet = state.link_layer == sys::IBV_LINK_LAYER_ETHERNET;
        let speed = speed(state.active_width, state.active_speed);
        Ok(Port { device: name.to_owned(), number, ethernet, speed, folder: folder.clone() })
    };
    let (mut ports, mut faults) = (Vec::new(), Vec::new());
    for number in 1..=limits.phys_port_cnt {
        match examine(number) {
            Ok(port) => ports.push(port),
            Err(cause) => faults.push(format!("port {number} is {cause}")),
        }
    }
    if ports.is_empty() { Err(unavailable(faults.join(", "))) } else { Ok(ports) }
}

/// Decodes a port's `active_width` and `active_speed`, each of which has one bit set, into Mb/s.
fn speed(width: u8, lane: u8) -> u32 {
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    const EACH: [u32; 8] = [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    let look =
        |table: &[u32], bit: u8| table.get(bit.trailing_zeros() as usize).copied().unwrap_or(0);
    look(&LANES, width) * look(&EACH, lane)
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn speeds_are_those_of_ndr_hdr100_and_edr() {
        let speeds =
            [(2, 128), (16, 64), (2, 32), (0, 0)].map(|(width, lane)| super::speed(width, lane));
        assert_eq!(speeds, [400_000, 100_000, 100_000, 0]);
    }
}
