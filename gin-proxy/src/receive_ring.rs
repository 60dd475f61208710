//! The CPU's end of a rank's receive ring. See `warpwire_abi::Delivery`.

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use warpwire_abi::ring::reached;
use warpwire_abi::{Delivery, ReceiveRingLayout, ReceiveRingState, Slot};
use warpwire_simt::racy;
use warpwire_task::Backlog;
use warpwire_task::Waker;

/// The ring of deliveries, and the pinned staging that they point to.
pub struct ReceiveRing {
    address: u64,
    /// The staging that no transport has taken yet.
    spare: Mutex<Range<u64>>,
    /// The next position. Writers hold the lock, so positions are in the order of arrival.
    pushing: Mutex<()>,
    pushed: AtomicU32,
    progress: OnceLock<Waker>,
    _owner: Arc<dyn Any + Send + Sync>,
}

impl ReceiveRing {
    /// Uses `bytes` bytes at `address`: the ring, and staging in the rest.
    ///
    /// # Safety
    /// They are zeroed, aligned to 256, and valid for the CPU and the GPU while `owner` lives.
    pub unsafe fn new(address: u64, bytes: usize, owner: Arc<dyn Any + Send + Sync>) -> Self {
        assert!(bytes >= ReceiveRingLayout::BYTES);
        let spare = Mutex::new(address + ReceiveRingLayout::BYTES as u64..address + bytes as u64);
        Self {
            address,
            spare,
            pushing: Mutex::new(()),
            pushed: AtomicU32::new(0),
            progress: OnceLock::new(),
            _owner: owner,
        }
    }

    /// Sets the task to wake when a delivery is added, which launches the progress kernel.
    pub fn set_progress(&self, progress: Waker) {
        self.progress.get_or_init(|| progress);
    }

    pub(crate) fn take_staging(&self, bytes: usize) -> Option<u64> {
        let mut spare = self.spare.lock();
        let start = spare.start;
        (start + bytes as u64 <= spare.end).then(|| {
            spare.start += bytes as u64;
            start
        })
    }

    /// Adds a delivery if there is room, and returns the position after it.
    pub(crate) fn push(&self, delivery: Delivery) -> Option<u32> {
        self.push_with(|_| delivery)
    }

    /// Does a [`push`](Self::push), and inlines the payload if the GPU will read all of that in its next poll.
    /// Behind a backlog it would only take the place of other deliveries.
    ///
    /// # Safety
    /// Unless the delivery is immediate, the CPU can read its source.
    pub(crate) unsafe fn push_arrival(&self, delivery: Delivery) -> Option<u32> {
        self.push_with(|position| {
            let inlined = Delivery { inlined: true, ..delivery };
            let (slots, batch) = (1 + inlined.followers(), ReceiveRingState::BATCH as u32);
            let fits = slots <= batch && self.has_applied(position.wrapping_sub(batch - slots));
            if delivery.immediate || !fits {
                return delivery;
            }
            for index in 1..slots {
                let start = (index - 1) * Slot::PAYLOAD_BYTES as u32;
                let bytes = (delivery.bytes - start).min(Slot::PAYLOAD_BYTES as u32);
                let (mut words, from) = ([0_u64; 2], delivery.from + u64::from(start));
                // SAFETY: the caller guarantees the source, and the words hold a slot's payload.
                unsafe { racy::copy(words.as_mut_ptr().cast(), from as _, bytes as usize) };
                let (to, [from, add]) = (delivery.to + u64::from(start), words.map(u64::from_le));
                let part =
                    Delivery { to, from, add, bytes, immediate: true, ..Delivery::default() };
                self.store(position.wrapping_add(index), part);
            }
            inlined
        })
    }

    /// `make` gets the delivery's position, and stores its followers. They go first, so that a poll which finds
    /// the delivery has most likely found them too.
    fn push_with(&self, make: impl FnOnce(u32) -> Delivery) -> Option<u32> {
        let turn = self.pushing.lock();
        let position = self.pushed.load(Relaxed);
        if !self.has_applied(position.wrapping_sub(ReceiveRingLayout::SLOTS - 1)) {
            return None;
        }
        let delivery = make(position);
        // Released to the device's `fetch`, for the bytes in staging.
        fence(Release);
        self.store(position, delivery);
        let after = position.wrapping_add(1 + delivery.followers());
        self.pushed.store(after, Release);
        drop(turn);
        self.progress.get().inspect(|progress| progress.wake());
        Some(after)
    }

    fn store(&self, position: u32, delivery: Delivery) {
        let words = delivery.encode().tagged(position, ReceiveRingLayout::SLOTS);
        for (half, words) in
            Slot::halves(position, ReceiveRingLayout::SLOTS).into_iter().zip(words.chunks(2))
        {
            let at = (self.address + (ReceiveRingLayout::FIRST_SLOT + half) as u64) as *mut u64;
            for (index, word) in words.iter().enumerate() {
                // SAFETY: the word lies in the ring.
                unsafe { AtomicU64::from_ptr(at.add(index)) }.store(*word, Relaxed);
            }
        }
    }
}

impl Backlog for ReceiveRing {
    fn pushed(&self) -> u32 {
        self.pushed.load(Acquire)
    }

    fn has_applied(&self, position: u32) -> bool {
        // SAFETY: the word lies in the ring. This acquires the device's `finish`.
        let applied = unsafe {
            AtomicU32::from_ptr((self.address + ReceiveRingLayout::APPLIED as u64) as *mut u32)
        };
        reached(applied.load(Acquire), position)
    }
}
