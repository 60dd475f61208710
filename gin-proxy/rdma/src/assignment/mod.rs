//! Divides a machine's ports among its GPUs. Every process comes to the same division, whichever GPUs it sees and
//! whichever ranks its communicator has.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

use super::Port;

#[cfg(test)]
mod tests;

/// The folders in sysfs of all the machine's GPUs, whose paths name the PCIe bridges above them.
pub struct Gpus {
    all: Vec<PathBuf>,
    mine: usize,
}

/// A rank's ports.
#[derive(Clone, Debug)]
pub struct Assignment {
    /// The one that it starts with.
    pub first: Port,
    /// The next best, of the same kind and speed.
    pub second: Option<Port>,
    /// Whether that is as near as the first, and no other GPU's.
    pub owns_second: bool,
}

impl Gpus {
    /// Reads the tree at `sysfs`, for a rank whose GPU has `bus_id`. A container may not show that.
    pub fn read(sysfs: &Path, bus_id: &str) -> Option<Self> {
        const NVIDIA: &str = "0x10de";
        const DISPLAY_CONTROLLERS: &str = "0x03";
        let devices = sysfs.join("bus/pci/devices");
        let says = |folder: &Path, file, start| {
            text(folder, file).is_some_and(|text| text.starts_with(start))
        };
        let folders = fs::read_dir(&devices)
            .ok()?
            .flatten()
            .filter_map(|entry| entry.path().canonicalize().ok());
        let mut all: Vec<_> = folders
            .filter(|folder| {
                says(folder, "vendor", NVIDIA) && says(folder, "class", DISPLAY_CONTROLLERS)
            })
            .collect();
        all.sort_by(|a, b| a.file_name().cmp(&b.file_name()));
        let mine = all.iter().position(|folder| folder.ends_with(bus_id))?;
        Some(Self { all, mine })
    }

    /// The indices of this rank's NICs among those with these `folders`, of which there is at least one. GPUs that have the
    /// same nearest NICs divide those.
    pub fn share_of(&self, folders: &[Option<&Path>]) -> Vec<usize> {
        let nearest = |gpu: &PathBuf| {
            let best = folders.iter().map(|nic| nearness(gpu, *nic)).max();
            Vec::from_iter(
                (0..folders.len()).filter(|&nic| Some(nearness(gpu, folders[nic])) == best),
            )
        };
        let ours = nearest(&self.all[self.mine]);
        let sharers = |gpus: &[PathBuf]| gpus.iter().filter(|gpu| nearest(gpu) == ours).count();
        let (place, count) = (sharers(&self.all[..self.mine]), sharers(&self.all));
        ours.iter().copied().skip(place % ours.len()).step_by(count).collect()
    }
}

fn text(folder: &Path, file: &str) -> Option<String> {
    fs::read_to_string(folder.join(file)).ok()
}

/// The PCIe bridges that a GPU and a port have in common, and then whether they share a NUMA node.
fn nearness(gpu: &Path, nic: Option<&Path>) -> (usize, bool) {
    let Some(nic) = nic else { return (0, false) };
    let shared = gpu.components().zip(nic.components()).take_while(|(a, b)| a == b).count();
    (shared, text(gpu, "numa_node").is_some_and(|node| Some(node) == text(nic, "numa_node")))
}

/// The ports of the link layer and speed that have the most bandwidth together. Others are for storage or management.
fn compute_fabric(ports: &[Port]) -> Vec<&Port> {
    let alike = |one: &Port| {
        Vec::from_iter(
            ports.iter().filter(|port| (port.ethernet, port.speed) == (one.ethernet, one.speed)),
        )
    };
    let best = ports.iter().map(alike).min_by_key(|all| Reverse(all.len() as u32 * all[0].speed));
    best.unwrap_or_default()
}

impl Assignment {
    /// Chooses among `usable`, which is not empty. Without `gpus`, ranks take the ports by their `turn`.
    pub fn new(usable: &[Port], gpus: Option<&Gpus>, turn: usize) -> Self {
        let ports = compute_fabric(usable);
        let count = ports.len();
        let (first, second, owns_second) = match gpus {
            Some(gpus) => by_gpu(&ports, gpus),
            None => (turn % count, (count > 1).then(|| (turn + 1) % count), false),
        };
        Self {
            first: ports[first].clone(),
            second: second.map(|port| ports[port].clone()),
            owns_second,
        }
    }
}

/// Each GPU takes the least used of its nearest ports, and then one more of those if nobody has it.
fn by_gpu(ports: &[&Port], Gpus { all, mine }: &Gpus) -> (usize, Option<usize>, bool) {
    let count = ports.len();
    let near: Vec<Vec<_>> = all
        .iter()
        .map(|gpu| ports.iter().map(|port| nearness(gpu, port.folder.as_deref())).collect())
        .collect();
    // A GPU with a port beside it chooses before one to which many are equally far.
    let mut order = Vec::from_iter(0..all.len());
    order.sort_by_key(|&gpu| Reverse(near[gpu].iter().max()));
    let least_used = |gpu: usize, users: &[usize]| {
        (0..count).min_by_key(|&port| (Reverse(near[gpu][port]), users[port])).unwrap_or(0)
    };
    let (mut users, mut first) = (vec![0; count], 0);
    for &gpu in &order {
        let port = least_used(gpu, &users);
        users[port] += 1;
        if gpu == *mine {
            first = port;
        }
    }
    for &gpu in &order {
        let port = least_used(gpu, &users);
        if users[port] == 0 && gpu == *mine {
            return (first, Some(port), true);
        }
        users[port] += 1;
    }
    let others = (1..count).map(|step| (first + step) % count);
    (first, others.min_by_key(|&port| Reverse(near[*mine][port])), false)
}
