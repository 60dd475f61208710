//! Finds out whether a NIC reports the PSNs that recovery rests on. Some give only the number that
//! the queue pair was connected with.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use warpwire_rdma::{Nic, sys};
use warpwire_task::clock::Instant;

use super::link::Link;
use super::pinned::Pinned;
use super::queue::{Completions, Path, QueuePair, explain};
use super::request::{self, Request, Verb};

/// Room for the longest packet and a little more.
const ROW_BYTES: u64 = 4096 + 8;

/// Makes a write, a read and an add over a queue pair that is connected to itself, halts it, and
/// says whether it then expects the right PSN. It fails if the NIC has no such queue pair.
pub fn reports_psns(nic: &Arc<Nic>, out_of_order: bool, timeout: Duration) -> io::Result<bool> {
    let nics = std::slice::from_ref(nic);
    let memory = Pinned::allocate(nics, 2 * ROW_BYTES as usize)?;
    let completions = Completions::new(nics, (0, out_of_order), 4)?;
    let mut queue = QueuePair::new(&completions, 4)?;
    let path = Path { address: nic.address, end: queue.end(), class: None, patience: None };
    queue.connect(path, Link::FIRST_PSN, Link::FIRST_PSN)?;

    let (local, remote) =
        (memory.local(memory.range.start), memory.remote(memory.range.start + ROW_BYTES));
    let requests = [
        (Verb::Write(local), queue.mtu + 1),
        (Verb::Read(local), queue.mtu + 1),
        (Verb::Add(1), 8),
    ];
    let requests = requests.map(|(verb, bytes)| Request::new(verb, remote, bytes, None));
    // SAFETY: the queue pair is dropped before the memory.
    unsafe { queue.post(requests.iter(), 0, local) }?;

    let status = completions.wait(Instant::now() + timeout)?;
    if status != sys::IBV_WC_SUCCESS {
        return Err(io::Error::other(format!(
            "port {nic} cannot reach itself ({}{})",
            explain(status),
            nic.reports()
        )));
    }
    queue.halt();
    let packets = requests.iter().map(|request| request.packets(queue.mtu)).sum();
    Ok(queue.expected_psn().is_ok_and(|psn| psn == request::after(Link::FIRST_PSN, packets)))
}
