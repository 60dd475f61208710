//! Chaos mode's layer beneath the counting: it delays every write, so that any can pass any other.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use crate::transport::plugin::{Completion, Endpoint, Memory, Properties, Registration, Transfer};

/// The longest delay in microseconds: of most writes, and of one in sixteen.
const USUAL: u64 = 200;
const RARE: u64 = 3000;

/// An endpoint whose writes start late.
pub struct Shuffled {
    inner: Box<dyn Endpoint>,
    /// By when they are due, and their id.
    held: BTreeMap<(Instant, u64), (Transfer, Option<u32>)>,
    random: fastrand::Rng,
}

impl Shuffled {
    /// The delays follow from `seed`.
    pub fn new(inner: Box<dyn Endpoint>, seed: u64) -> Self {
        Self { inner, held: BTreeMap::new(), random: fastrand::Rng::with_seed(seed) }
    }
}

impl Endpoint for Shuffled {
    fn address(&self) -> Vec<u8> {
        self.inner.address()
    }

    fn properties(&self) -> Properties {
        Properties { is_ordered: false, ..self.inner.properties() }
    }

    fn connect(&mut self, peer: usize, address: &[u8]) -> io::Result<()> {
        self.inner.connect(peer, address)
    }

    unsafe fn register(&mut self, memory: Memory<'_>) -> io::Result<Registration> {
        // SAFETY: the caller guarantees the memory.
        unsafe { self.inner.register(memory) }
    }

    fn deregister(&mut self, handle: u64) {
        self.inner.deregister(handle);
    }

    unsafe fn write(&mut self, transfer: Transfer, immediate: Option<u32>) -> io::Result<()> {
        let longest = if self.random.u8(..16) == 0 { RARE } else { USUAL };
        let due = Instant::now() + Duration::from_micros(self.random.u64(1..longest));
        self.held.insert((due, transfer.id), (transfer, immediate));
        Ok(())
    }

    unsafe fn read(&mut self, transfer: Transfer) -> io::Result<()> {
        // SAFETY: the caller guarantees the memory.
        unsafe { self.inner.read(transfer) }
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        let due = self.held.extract_if(..(Instant::now(), 0), |_, &mut (transfer, immediate)| {
            // SAFETY: the transfer has not ended, so `write`'s caller still guarantees its memory.
            match unsafe { self.inner.write(transfer, immediate) } {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return false,
                Err(cause) => completions.push(Completion::Failed(transfer.id, cause)),
                Ok(()) => {}
            }
            true
        });
        due.for_each(drop);
        self.inner.poll(completions);
    }
}
