//! The host memory through which a devcomm's kernels and its host tell each other of failures.

use std::mem::offset_of;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use warpwire_abi::mlx5::Syndrome;
use warpwire_abi::{FaultRecord, Status};
use warpwire_bootstrap::{Departure, DepartureKind, Result, Watcher};
use warpwire_task::clock::Instant;

use crate::deadline::Deadline;
use crate::device::Device;
use crate::memory::Memory;
use crate::watchdog::{self, Lease};

pub(crate) struct StatusPage {
    memory: Memory,
    /// The devcomm's number, which is the same on all ranks.
    pub(crate) devcomm: u64,
    rank: usize,
    size: usize,
    pub(crate) deadline: Deadline,
    /// The timeout of the next launch. It starts as `deadline`'s, and orders no other memory.
    pub(crate) timeout_ns: AtomicU64,
    /// The program has been given an error for this devcomm's failure.
    pub(crate) noticed: AtomicBool,
    /// The program has no handle to the devcomm any more.
    pub(crate) dropped: AtomicBool,
    pub(crate) hold: Hold,
    /// Describes a fault that is a mismatch between ranks. The layer that owns the devcomm sets it.
    pub(crate) explain: OnceLock<fn(&FaultRecord) -> Option<String>>,
    /// The race checker's report, which is set before its fault is recorded.
    pub(crate) finding: OnceLock<String>,
    /// Its kernels' deadlines pass only while the watchdog runs.
    _watchdog: Lease,
}

/// The host's state for blocking a stream behind a failed kernel; see [`crate::hold`].
#[derive(Default)]
pub(crate) struct Hold {
    pub(crate) armed: AtomicBool,
    /// The thread that last launched on a stream that other libraries can use.
    pub(crate) launcher: AtomicU64,
    /// A graph of the caller's can launch its kernels, and cannot be refused.
    pub(crate) replayable: AtomicBool,
    /// What the watchdog last saw of [`Status::held`], and how often that has changed.
    pub(crate) heartbeat: AtomicU32,
    pub(crate) ticks: AtomicU32,
}

impl StatusPage {
    pub(crate) fn new(
        device: Device,
        devcomm: u64,
        rank: usize,
        size: usize,
        deadline: Deadline,
    ) -> Result<Arc<Self>> {
        let memory = Memory::pinned(device, Status::bytes(size as u32))?;
        let (noticed, dropped, hold, explain, finding) = Default::default();
        let status = Arc::new(Self {
            memory,
            devcomm,
            rank,
            size,
            timeout_ns: AtomicU64::new(deadline.span.as_nanos() as u64),
            deadline,
            noticed,
            dropped,
            hold,
            explain,
            finding,
            _watchdog: Lease::new()?,
        });
        status.publish_time(Instant::now());
        watchdog::watch(&status, |status, now| status.publish_time(now));
        Ok(status)
    }

    pub(crate) fn device(&self) -> Device {
        self.memory.device
    }

    pub(crate) fn address(&self) -> u64 {
        self.memory.address
    }

    pub(crate) fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: callers pass the offset of one of the status's words, all accessed atomically.
        unsafe { AtomicU32::from_ptr((self.address() + offset as u64) as *mut u32) }
    }

    fn long_word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: as above.
        unsafe { AtomicU64::from_ptr((self.address() + offset as u64) as *mut u64) }
    }

    /// Advances the clock against which kernels check their deadlines.
    fn publish_time(&self, now: Instant) {
        let word = self.long_word(offset_of!(Status, running_ns));
        word.store(now.since_origin().as_nanos() as u64, Ordering::Relaxed);
    }

    /// Returns a heartbeat that keeps changing while a kernel is in a long wait, and that kernel's number of blocks.
    pub(crate) fn long_wait(&self) -> (u64, usize) {
        let word = self.long_word(offset_of!(Status, long_wait)).load(Ordering::Relaxed);
        (word, word as u32 as usize)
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

    /// Whether a kernel has given up a wait for `whom`, as in [`Status::awaited`].
    pub(crate) fn awaited(&self, whom: u32) -> bool {
        self.word(Status::awaited(whom, self.size as u32)).load(Ordering::Relaxed) != 0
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
        let left = matches!(departure.how, DepartureKind::Left { .. });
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
