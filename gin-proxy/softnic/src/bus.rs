//! The NIC's reads and writes of memory. Writes become visible in order.
//!
//! Host memory is reached at once. A copy to or from a GPU costs microseconds, so those are gathered
//! until [`Bus::run`].

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::{Duration, Instant};

use super::memory::Place;

/// How long, and how much of it, late data is held back.
const LATEST: Duration = Duration::from_millis(100);
const MOST_LATE_BYTES: usize = 1 << 20;
const MOST_LATE_WRITES: usize = 256;

/// One copy between a GPU and the staged bytes.
#[derive(Clone, Debug)]
pub struct Step {
    /// The first byte on the GPU.
    pub address: u64,
    /// Which of the staged bytes.
    pub staged: Range<usize>,
    /// The direction.
    pub to_gpu: bool,
}

/// Reaches the memory of one GPU while its kernels run.
pub trait CopyEngine: Sync {
    /// Whether this address is mapped, and is this GPU's to copy.
    fn holds(&self, address: u64) -> bool;

    /// Makes the copies, and waits for them. Each is visible to kernels before the next begins.
    ///
    /// # Safety
    /// The GPU's side of each step is mapped.
    unsafe fn run(&self, steps: &[Step], staged: &mut [u8]) -> Result<(), String>;
}

/// Names bytes that can be had after the next [`Bus::run`], until [`Bus::clear`].
pub(super) type Ticket = Range<usize>;

#[derive(Default)]
pub(super) struct Bus {
    staged: Vec<u8>,
    steps: Vec<Step>,
    /// Whose the steps are.
    engine: Option<&'static dyn CopyEngine>,
    /// The sums of the adds since the last run that was asked for.
    sums: Vec<(Place, u64)>,
    /// What reads have fetched, and has not landed yet.
    late: VecDeque<(Place, Vec<u8>, Instant)>,
    failure: Option<String>,
}

impl Bus {
    pub(super) fn read(&mut self, from: Place) -> Ticket {
        self.land_under(from);
        let (start, bytes) = (self.staged.len(), from.bytes as usize);
        let Some(gpu) = from.gpu else {
            // SAFETY: a place is registered memory, which its owner keeps mapped. A work request's
            // bytes are the NIC's until it completes; words that change under it are read whole.
            unsafe {
                if let Some(word) = Word::at(from) {
                    return self.stage(&word.load()[..bytes]);
                }
                self.staged.reserve(bytes);
                warpwire_simt::racy::copy(
                    self.staged.as_mut_ptr().add(start),
                    from.address as *const u8,
                    bytes,
                );
                self.staged.set_len(start + bytes);
                return start..start + bytes;
            }
        };
        self.staged.resize(start + bytes, 0);
        self.switch_to(gpu);
        match self.steps.last_mut() {
            Some(last)
                if !last.to_gpu
                    && last.staged.end == start
                    && last.address + last.staged.len() as u64 == from.address =>
            {
                last.staged.end += bytes;
            }
            _ => self.steps.push(Step {
                address: from.address,
                staged: start..start + bytes,
                to_gpu: false,
            }),
        }
        start..start + bytes
    }

    pub(super) fn write(&mut self, to: Place, data: &[u8]) {
        assert_eq!(to.bytes, data.len() as u64);
        self.land_under(to);
        self.sums.retain(|(word, _)| !word.overlaps(&to));
        let Some(gpu) = to.gpu else {
            if self.steps.iter().any(|step| step.to_gpu) {
                self.copy();
            }
            // With the word's own release, this pairs with the acquire of whoever polls.
            fence(Release);
            // SAFETY: a place is registered memory, which its owner keeps mapped and lets us write.
            unsafe {
                match Word::at(to) {
                    Some(word) => word.store(data),
                    None => {
                        warpwire_simt::racy::copy(to.address as *mut u8, data.as_ptr(), data.len())
                    }
                }
            }
            return;
        };
        self.switch_to(gpu);
        let staged = self.stage(data);
        let step = Step { address: to.address, staged, to_gpu: true };
        // A run of adds to one word, or of their results, needs only its last write.
        self.steps.pop_if(|last| {
            last.to_gpu && last.address == to.address && last.staged.len() == 8 && data.len() == 8
        });
        self.steps.push(step);
    }

    /// A plain read and a plain write: an add by a GPU or a CPU between the two is lost.
    pub(super) fn update(&mut self, word: Place, change: impl FnOnce(u64) -> u64) -> Ticket {
        let known = self.sums.iter().find(|(other, _)| other.address == word.address);
        let before = known.map(|(_, sum)| *sum).unwrap_or_else(|| {
            let ticket = self.read(word);
            self.copy();
            bytemuck::pod_read_unaligned(self.bytes(ticket))
        });
        let sum = change(before);
        self.write(word, &sum.to_ne_bytes());
        if word.gpu.is_some() {
            self.sums.push((word, sum));
        }
        self.stage(&before.to_ne_bytes())
    }

    /// A write that later ones pass, until something makes it land.
    pub(super) fn write_late(&mut self, to: Place, data: &[u8]) {
        self.late.push_back((to, data.to_vec(), Instant::now()));
        let bytes: usize = self.late.iter().map(|(_, data, _)| data.len()).sum();
        if bytes > MOST_LATE_BYTES || self.late.len() > MOST_LATE_WRITES {
            self.land(self.late.len() / 2);
        }
    }

    pub(super) fn land_all(&mut self) {
        self.land(self.late.len());
    }

    pub(super) fn land_overdue(&mut self) {
        self.land(self.late.iter().take_while(|(.., since)| since.elapsed() > LATEST).count());
    }

    pub(super) fn holds_late(&self) -> bool {
        !self.late.is_empty()
    }

    fn land_under(&mut self, place: Place) {
        if self.late.iter().any(|(late, ..)| late.overlaps(&place)) {
            self.land_all();
        }
    }

    fn land(&mut self, count: usize) {
        let mut late = std::mem::take(&mut self.late);
        late.drain(..count).for_each(|(to, data, _)| self.write(to, &data));
        self.late = late;
    }

    pub(super) fn stage(&mut self, data: &[u8]) -> Ticket {
        self.staged.extend_from_slice(data);
        self.staged.len() - data.len()..self.staged.len()
    }

    fn switch_to(&mut self, gpu: &'static dyn CopyEngine) {
        if !self.engine.is_some_and(|engine| std::ptr::addr_eq(engine, gpu)) {
            self.copy();
            self.engine = Some(gpu);
        }
    }

    fn copy(&mut self) {
        if let Some(engine) =
            self.engine.filter(|_| !self.steps.is_empty() && self.failure.is_none())
        {
            // SAFETY: the steps are of places, and none outlasts the lock on their registration.
            self.failure = unsafe { engine.run(&self.steps, &mut self.staged) }.err();
        }
        self.steps.clear();
    }

    /// Finishes every read and write.
    pub(super) fn run(&mut self) -> Result<(), String> {
        self.copy();
        self.sums.clear();
        self.failure.take().map_or(Ok(()), Err)
    }

    pub(super) fn bytes(&self, ticket: Ticket) -> &[u8] {
        &self.staged[ticket]
    }

    pub(super) fn clear(&mut self) {
        self.copy();
        self.staged.clear();
    }
}

/// Host memory that PCIe would move in one piece.
enum Word<'a> {
    Half(&'a AtomicU32),
    Full(&'a AtomicU64),
}

impl Word<'_> {
    /// # Safety
    /// The place is mapped host memory.
    unsafe fn at(place: Place) -> Option<Self> {
        // SAFETY: each arm has checked size and alignment.
        unsafe {
            match (place.bytes, place.address % 8) {
                (4, 0 | 4) => Some(Self::Half(AtomicU32::from_ptr(place.address as *mut _))),
                (8, 0) => Some(Self::Full(AtomicU64::from_ptr(place.address as *mut _))),
                _ => None,
            }
        }
    }

    /// Acquires what the word's writer released.
    fn load(&self) -> [u8; 8] {
        match self {
            Self::Half(word) => bytemuck::cast([word.load(Acquire), 0]),
            Self::Full(word) => word.load(Acquire).to_ne_bytes(),
        }
    }

    fn store(&self, data: &[u8]) {
        match self {
            Self::Half(word) => word.store(bytemuck::pod_read_unaligned(data), Release),
            Self::Full(word) => word.store(bytemuck::pod_read_unaligned(data), Release),
        }
    }
}
