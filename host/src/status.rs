//! The host memory through which a devcomm's kernels and its host tell each other of failures.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering};

use warpwire_abi::mlx5::Syndrome;
use warpwire_abi::{FaultRecord, Status};

use crate::Result;
use crate::bootstrap::{Departure, Farewell, Watcher};
use crate::device::Device;
use crate::memory::Memory;

pub(crate) struct StatusPage {
    memory: Memory,
    /// The devcomm's number, which is the same on all ranks.
    pub(crate) devcomm: u64,
    rank: usize,
    size: usize,
}

impl StatusPage {
    pub(crate) fn new(device: Device, devcomm: u64, rank: usize, size: usize) -> Result<Self> {
        Ok(Self { memory: Memory::pinned(device, Status::gone(size as u32))?, devcomm, rank, size })
    }

    pub(crate) fn address(&self) -> u64 {
        self.memory.address
    }

    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: callers pass the offset of one of the status's words, all accessed atomically.
        unsafe { AtomicU32::from_ptr((self.address() + offset as u64) as *mut u32) }
    }

    pub(crate) fn fault(&self) -> Option<FaultRecord> {
        // This acquires the store that ends the device's `record`.
        let recorded = self.word(offset_of!(Status, recorded)).load(Ordering::Acquire) != 0;
        // SAFETY: the record is written once, before that store.
        recorded.then(|| unsafe { (&raw const (*(self.address() as *const Status)).record).read() })
    }

    /// A peer that is gone, and the access error that its NIC gave ours.
    pub(crate) fn refused(&self) -> Option<(u32, Syndrome)> {
        let word = self.word(offset_of!(Status, refused)).load(Ordering::Relaxed);
        (word != 0).then_some((word >> 16, Syndrome(word as u16)))
    }

    pub(crate) fn aborted(&self) -> bool {
        self.word(offset_of!(Status, aborted)).load(Ordering::Acquire) != 0
    }

    pub(crate) fn fail_get(&self, peer: usize) {
        self.word(offset_of!(Status, get_failed)).store(peer as u32 + 1, Ordering::Release);
    }

    pub(crate) fn concerns(&self, departure: &Departure) -> bool {
        departure.devcomm.is_none_or(|devcomm| devcomm == self.devcomm)
    }
}

impl Watcher for StatusPage {
    /// These stores are released to the checks of the device's waits.
    fn departed(&self, departure: &Departure) {
        let rank = departure.rank;
        let left = matches!(departure.how, Farewell::Left { .. });
        if !self.concerns(departure) || left || rank >= self.size {
            return;
        }
        if rank == self.rank {
            return self.word(offset_of!(Status, aborted)).store(1, Ordering::Release);
        }
        self.word(Status::gone(rank as u32)).store(1, Ordering::Release);
        // The link calls its watchers one at a time.
        let first = self.word(offset_of!(Status, first_gone));
        if first.load(Ordering::Relaxed) == 0 {
            first.store(rank as u32 + 1, Ordering::Release);
        }
    }

    fn gone(&self, rank: usize) {
        if rank == self.rank || rank >= self.size {
            return;
        }
        self.word(Status::gone(rank as u32)).store(1, Ordering::Release);
        let left = self.word(offset_of!(Status, left));
        left.store(left.load(Ordering::Relaxed) + 1, Ordering::Release);
    }
}
