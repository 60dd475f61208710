//! Soft-RoCE ports on Linux bridges, which stand in for switches. They run in the same guest as `wire`.

use warpwire::{Requirements, Result};

use super::Exchange;
use super::wire::{job, shell, text, until};
use crate::common::Rank;
use crate::host::{Root, on_threads};

/// Ports with an MTU of 9,000, until this is dropped. Each has an interface of its own name.
struct Fabric(&'static [(&'static str, usize)]);

impl Fabric {
    /// Each of `ports` is on one of two switches, which are not joined, and which pass packets up to `mtu`.
    fn new(ports: &'static [(&'static str, usize)], mtu: usize) -> Self {
        // They are in the ports' own namespace, and would answer for their addresses.
        shell("for switch in switch0 switch1; do ip link add $switch up arp off type bridge; done");
        for ((port, switch), host) in ports.iter().zip(1..) {
            shell(&format!(
                "ip link add {port} mtu 9000 type veth peer name {port}-far mtu {mtu}
                 ip link set {port}-far master switch{switch} up
                 cd /proc/sys/net/ipv4/conf/{port}; echo 1 >accept_local; echo 0 >rp_filter; echo 1 >arp_ignore
                 ip address add 198.51.100.{host}/32 dev {port}
                 ip link set {port} up
                 ip route append 198.51.100.0/24 dev {port}
                 rdma link add {port} type rxe netdev {port}"
            ));
            until("the port is up", || {
                text(&format!("/sys/class/infiniband/{port}/ports/1/state")).contains("ACTIVE")
            });
        }
        Self(ports)
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        for (port, _) in self.0 {
            shell(&format!("rdma link delete {port}; ip link delete {port}"));
        }
        shell("ip link delete switch0; ip link delete switch1");
    }
}

fn sent_bytes(port: &str) -> u64 {
    text(&format!("/sys/class/net/{port}/statistics/tx_bytes")).trim().parse().unwrap()
}

/// Runs `body` on two ranks, each of which may use its `nics`.
fn pair(nics: [&str; 2], body: impl Fn(&Rank) -> Result<()> + Sync) {
    let root = Root::reserve();
    let outcomes = on_threads(2, |rank| {
        let builder = job(2, false).builder.set("WARPWIRE_NICS", nics[rank]);
        body(&Rank::new(&builder.join(&root.job(rank, 2))?)?)
    });
    outcomes.into_iter().collect::<Result<()>>().unwrap();
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_rank_loses_one_of_its_two_ports_in_mid_transfer() {
    const LEN: usize = 100_001;
    let _fabric = Fabric::new(&[("a0", 0), ("a1", 0), ("b0", 0), ("b1", 0)], 9000);
    pair(["a0,a1", "b0,b1"], |rank| {
        let exchange = Exchange::new(rank, 2, LEN, Requirements::new())?;
        if rank.rank() == 1 {
            return rank.barrier().and_then(|()| exchange.check());
        }
        // The port all but stops in the middle of a put, so the loss cannot come too late.
        shell(&format!("tc qdisc add dev a0 root tbf burst {} rate 32kbit limit 8mb", LEN / 2));
        let before = ["a0", "a1"].map(sent_bytes);
        rank.barrier()?;
        std::thread::scope(|scope| {
            scope.spawn(|| {
                until("the transfer began", || sent_bytes("a0") - before[0] > LEN as u64 / 3);
                shell("ip link set a0 down");
            });
            exchange.check()
        })?;
        assert!(sent_bytes("a1") - before[1] > LEN as u64, "the second port did not take over");
        Ok(())
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_switch_has_a_smaller_mtu_than_the_hosts() {
    let _fabric = Fabric::new(&[("a0", 0), ("b0", 0)], 1500);
    pair(["a0", "b0"], |rank| Exchange::new(rank, 2, 20_001, Requirements::new())?.check());
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn the_rails_are_not_routed_to_each_other() {
    let _fabric = Fabric::new(&[("a0", 0), ("a1", 1)], 9000);
    pair(["a0,a1"; 2], |rank| Exchange::new(rank, 2, 20_001, Requirements::new())?.check());
}
