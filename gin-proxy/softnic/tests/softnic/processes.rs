//! Tests that need a process of their own, which is this program again.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};

use warpwire_rdma::Address;
use warpwire_rdma::sys::*;

use crate::rig::*;

const CHILD: &str = "WARPWIRE_TEST_CHILD";

/// `None` in the child.
fn again(test: &str) -> Option<Child> {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &format!("processes::{test}"), "--nocapture"]).env(CHILD, "1");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    std::env::var_os(CHILD).is_none().then(|| command.spawn().unwrap())
}

/// Connects to the other process, and returns its remote key.
fn shake_hands(pair: &Pair<'_>, mut from: impl Read, mut to: impl Write) -> u32 {
    let mut numbers = [pair.number(), pair.node.region.remote_key()];
    let mut address: Address = pair.node.nic.address;
    to.write_all(&[bytemuck::bytes_of(&address), bytemuck::bytes_of(&numbers)].concat()).unwrap();
    from.read_exact(bytemuck::bytes_of_mut(&mut address)).unwrap();
    from.read_exact(bytemuck::bytes_of_mut(&mut numbers)).unwrap();
    pair.connect(&address, numbers[0], |_| {});
    to.write_all(&[0]).and_then(|()| from.read_exact(&mut [0])).unwrap();
    numbers[1]
}

#[test]
fn bytes_cross_processes_until_the_peer_dies() {
    let (node, data) = (Node::new(ROCE, ""), noise(1 << 20));
    let pair = Pair::new(&node);
    let Some(mut child) = again("bytes_cross_processes_until_the_peer_dies") else {
        node.window.put(0, &data);
        shake_hands(&pair, std::io::stdin(), std::io::stderr());
        return drop(std::io::stdin().read(&mut [0]));
    };
    let rkey = shake_hands(&pair, child.stderr.as_mut().unwrap(), child.stdin.as_mut().unwrap());
    let get = Post { rkey, ..pair.request(IBV_WR_RDMA_READ, &node, 0, 1 << 20) };
    assert_eq!(pair.run(&[get]), [IBV_WC_SUCCESS]);
    assert!(node.window.get(0, 1 << 20) == data);
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!(pair.run(&[get, get]), [IBV_WC_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR]);
}

#[test]
fn closing_leaves_no_thread_or_descriptor() {
    if let Some(child) = again("closing_leaves_no_thread_or_descriptor") {
        let output = child.wait_with_output().unwrap();
        let mut lines = BufReader::new(&output.stdout[..]).lines();
        assert!(lines.any(|line| line.unwrap().contains("ok. 1 passed")), "{output:?}");
        return;
    }
    let count =
        || ["/proc/self/task", "/proc/self/fd"].map(|of| std::fs::read_dir(of).unwrap().count());
    let (before, mut controls) = (count(), Vec::new());
    for _ in 0..20 {
        let (a, b) = (Node::new(ROCE, ""), Node::new(ROCE, ""));
        let (mut queue, _theirs) = Queue::connected(&a, &b);
        queue.push(ADD, &b, 0, 8);
        queue.ring();
        assert_eq!(queue.last(1), [0]);
        controls.push(a.control.clone());
    }
    eventually(|| (count() == before).then_some(()));
    assert!(controls.iter().all(|control| control.errors().is_empty()));
}
