//! One end of a test of whether two ports reach each other with packets of some size.

use std::io;
use std::sync::Arc;

use warpwire_rdma::{Address, Nic, sys};
use warpwire_task::clock::Instant;

use super::link::Link;
use super::pinned::Pinned;
use super::ports::MAX_PORTS;
use super::queue::{Completions, End, Path, QueuePair, explain};
use super::request::{Keyed, Request, Verb};

/// The longest packet's payload.
const ROW_BYTES: usize = 4096;
const PATTERN: u8 = 0xa7;

/// What the other end needs: the queue pair's number, and the address and key of its memory.
pub type ProbeOffer = (u32, u64, u32);

/// One end writes a row to the other, and reads one from it. Its memory has the row to send, and then the row that comes.
pub struct Probe {
    /// Dropped before the memory.
    queue: QueuePair,
    completions: Arc<Completions>,
    memory: Pinned,
}

impl Probe {
    /// Makes an end on `nic`.
    pub fn new(nic: &Arc<Nic>) -> io::Result<Self> {
        let nics = std::slice::from_ref(nic);
        let (memory, completions) =
            (Pinned::allocate(nics, 2 * ROW_BYTES)?, Completions::new(nics, (0, false), 2)?);
        // SAFETY: the memory is new, and has that row.
        unsafe { (memory.range.start as *mut u8).write_bytes(PATTERN, ROW_BYTES) };
        Ok(Self { queue: QueuePair::new(&completions, 2)?, completions, memory })
    }

    /// For the other end.
    pub fn offer(&self) -> ProbeOffer {
        let Keyed { address, keys } = self.memory.remote(self.memory.range.start);
        (self.queue.end().number, address, keys[0])
    }

    /// Connects it to the other end, at a port whose `address` has the MTU to try. It gives a packet up after four times
    /// `ack_timeout`.
    pub fn connect(
        &mut self,
        address: Address,
        (number, ..): ProbeOffer,
        ack_timeout: u8,
    ) -> io::Result<()> {
        let path = Path {
            address,
            end: End { port: 0, number },
            class: None,
            patience: Some((ack_timeout, 3)),
        };
        self.queue.connect(path, Link::FIRST_PSN, Link::FIRST_PSN)
    }

    /// Posts the write and the read. Both ends are connected.
    pub fn start(&self, (_, address, key): ProbeOffer) -> io::Result<()> {
        let (ours, theirs) =
            (self.memory.local(self.memory.range.start), Keyed { address, keys: [key; MAX_PORTS] });
        let row = ROW_BYTES as u64;
        let requests =
            [(Verb::Write(ours), theirs.plus(row)), (Verb::Read(ours.plus(row)), theirs)]
                .map(|(verb, remote)| Request::new(verb, remote, row as u32, None));
        // SAFETY: the queue pair is dropped before the memory.
        unsafe { self.queue.post(requests.iter(), 0, ours) }
    }

    /// Waits for both, until they are `due`.
    pub fn finish(&self, due: Instant) -> io::Result<()> {
        match self.completions.wait(due)? {
            sys::IBV_WC_SUCCESS => Ok(()),
            status => Err(io::Error::other(explain(status) + &self.queue.nic().reports())),
        }
    }

    /// Whether the other end's write has brought the right bytes. That end has finished.
    pub fn has_received(&self) -> bool {
        let row = (self.memory.range.start + ROW_BYTES as u64) as *const [u8; ROW_BYTES];
        // SAFETY: the row lies in the memory, and the NIC is done with it.
        unsafe { row.read_volatile() == [PATTERN; ROW_BYTES] }
    }
}
