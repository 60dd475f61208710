//! Machines as data: a sysfs tree, and what verbs says of the ports.

use std::os::unix::fs::symlink;

use tempfile::TempDir;

use super::*;

const INFINIBAND: bool = false;
const ROCE: bool = true;

struct Machine {
    sysfs: TempDir,
    gpus: Vec<String>,
    ports: Vec<Port>,
}

impl Machine {
    fn new() -> Self {
        let sysfs = TempDir::new().unwrap();
        fs::create_dir_all(sysfs.path().join("bus/pci/devices")).unwrap();
        Self { sysfs, gpus: Vec::new(), ports: Vec::new() }
    }

    /// Adds a PCI device below `bridges`, and gives its bus id and its folder.
    fn device(&self, bridges: &str, node: i32, vendor: &str, class: &str) -> (String, PathBuf) {
        let links = self.sysfs.path().join("bus/pci/devices");
        let id = format!("0000:{:02x}:00.0", fs::read_dir(&links).unwrap().count());
        let folder =
            self.sysfs.path().canonicalize().unwrap().join("devices").join(bridges).join(&id);
        fs::create_dir_all(&folder).unwrap();
        for (file, text) in
            [("numa_node", &*node.to_string()), ("vendor", vendor), ("class", class)]
        {
            fs::write(folder.join(file), format!("{text}\n")).unwrap();
        }
        symlink(&folder, links.join(&id)).unwrap();
        (id, folder)
    }

    fn gpu(&mut self, bridges: &str, node: i32) {
        self.gpus.push(self.device(bridges, node, "0x10de", "0x030200").0);
    }

    fn port(&mut self, name: &str, (bridges, node): (&str, i32), ethernet: bool, gbps: u32) {
        let folder = Some(self.device(bridges, node, "0x15b3", "0x020700").1);
        self.ports.push(Port {
            device: name.into(),
            number: 1,
            ethernet,
            speed: gbps * 1000,
            folder,
        });
    }

    /// The ports of each GPU, as a process finds them that is the first rank of its machine. A second port follows `+` if
    /// it is the GPU's own, and else `/`.
    fn assigned(&self) -> Vec<String> {
        let of = |id: &String| {
            let gpus = Gpus::read(self.sysfs.path(), id).unwrap();
            let Assignment { first, second, owns_second } =
                Assignment::new(&self.ports, Some(&gpus), 0);
            let joint = if owns_second { '+' } else { '/' };
            first.device + &second.map_or(String::new(), |port| format!("{joint}{}", port.device))
        };
        self.gpus.iter().map(of).collect()
    }
}

/// Two sockets with two PCIe switches each, which have two GPUs and `ports` ports. Each socket has a port for storage.
fn hgx(ports: usize, gbps: u32) -> Machine {
    let mut machine = Machine::new();
    // NVSwitches are NVIDIA's too, but no GPUs.
    machine.device("pci0/bridge", 0, "0x10de", "0x068000");
    for socket in 0..2 {
        machine.port(&format!("disk{socket}"), (&format!("pci{socket}9"), socket), ROCE, 400);
    }
    for switch in 0..4 {
        let (bridges, socket) = (format!("pci{switch}/switch"), switch as i32 / 2);
        for slot in 0..2 {
            machine.gpu(&format!("{bridges}/gpu{slot}"), socket);
        }
        for slot in 0..ports {
            let name = format!("ib{}", switch * ports + slot);
            machine.port(&name, (&format!("{bridges}/nic{slot}"), socket), INFINIBAND, gbps);
        }
    }
    machine
}

#[test]
fn each_gpu_of_an_hgx_has_a_port_of_its_own_on_its_switch() {
    let due =
        ["ib0/ib1", "ib1/ib0", "ib2/ib3", "ib3/ib2", "ib4/ib5", "ib5/ib4", "ib6/ib7", "ib7/ib6"];
    assert_eq!(hgx(2, 400).assigned(), due);
    assert_eq!(hgx(2, 200).assigned(), due, "the ports for storage are faster, but fewer");
}

#[test]
fn a_gpu_whose_port_is_down_shares_its_neighbours() {
    let mut machine = hgx(2, 400);
    machine.ports.retain(|port| port.device != "ib5");
    assert_eq!(machine.assigned()[3..7], ["ib3/ib2", "ib4/ib6", "ib4/ib6", "ib6/ib7"]);
}

#[test]
fn with_two_ports_for_each_gpu_each_owns_both() {
    assert_eq!(hgx(4, 200).assigned()[..4], ["ib0+ib2", "ib1+ib3", "ib4+ib6", "ib5+ib7"]);
}

#[test]
fn the_slow_ethernet_port_of_a_flat_cloud_machine_is_left_out() {
    let mut machine = Machine::new();
    machine.port("an0", ("vmbus/an", 0), ROCE, 100);
    for index in 0..8 {
        machine.gpu(&format!("vmbus/gpu{index}"), index / 4);
        machine.port(
            &format!("ib{index}"),
            (&format!("vmbus/nic{index}"), index / 4),
            INFINIBAND,
            400,
        );
    }
    let due =
        ["ib0/ib1", "ib1/ib2", "ib2/ib3", "ib3/ib0", "ib4/ib5", "ib5/ib6", "ib6/ib7", "ib7/ib4"];
    assert_eq!(machine.assigned(), due);
}

#[test]
fn four_pcie_gpus_share_the_port_of_their_socket() {
    let mut machine = Machine::new();
    (0..4).for_each(|index| machine.gpu(&format!("pci{index}"), index / 2));
    machine.port("a", ("pci8", 0), ROCE, 100);
    assert_eq!(machine.assigned(), ["a"; 4]);
    machine.port("b", ("pci9", 1), ROCE, 100);
    assert_eq!(machine.assigned(), ["a/b", "a/b", "b/a", "b/a"]);
}

#[test]
fn where_sysfs_hides_the_gpus_ranks_take_turns() {
    let machine = hgx(2, 400);
    assert!(Gpus::read(machine.sysfs.path(), "0000:ff:00.0").is_none());
    let firsts = [0, 1, 7, 8].map(|turn| Assignment::new(&machine.ports, None, turn).first.device);
    assert_eq!(firsts, ["ib0", "ib1", "ib7", "ib0"]);
}

/// AWS's p5 has a GPU and four NICs below each switch. Its p4d has two GPUs and one.
#[test]
fn gpus_divide_the_nics_that_are_nearest_to_them() {
    for (gpus, nics, shares) in [
        (1, 4, vec![vec![0, 1, 2, 3], vec![4, 5, 6, 7]]),
        (2, 1, vec![vec![0], vec![0], vec![1], vec![1]]),
        (2, 4, vec![vec![0, 2], vec![1, 3], vec![4, 6], vec![5, 7]]),
    ] {
        let mut machine = Machine::new();
        for switch in ["pci0/a", "pci0/b"] {
            (0..gpus).for_each(|_| machine.gpu(switch, 0));
            (0..nics).for_each(|_| machine.port("efa", (switch, 0), ROCE, 100));
        }
        let folders = Vec::from_iter(machine.ports.iter().map(|port| port.folder.as_deref()));
        let share = |id: &String| Gpus::read(machine.sysfs.path(), id).unwrap().share_of(&folders);
        assert_eq!(Vec::from_iter(machine.gpus.iter().map(share)), shares);
    }
}
