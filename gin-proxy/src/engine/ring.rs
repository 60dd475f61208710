//! A context's ring, as the CPU reaches it.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use warpwire_abi::Slot;
use warpwire_abi::ring::{ConsumerMemory, Geometry, Memory, Word};

#[derive(Clone, Copy)]
pub(super) struct HostRing {
    address: u64,
    slots: u32,
}

impl HostRing {
    /// # Safety
    /// `address` is a context's host memory, with that many slots, and outlives the result.
    pub(super) unsafe fn new(address: u64, slots: u32) -> Self {
        Self { address, slots }
    }

    #[inline(always)]
    fn at(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the offsets below lie in the context's memory.
        unsafe { AtomicU64::from_ptr((self.address + offset as u64) as *mut u64) }
    }

    #[inline(always)]
    fn word(&self, word: Word) -> &AtomicU64 {
        match word {
            Word::Credit => self.at(Geometry::CREDIT),
            Word::Completed => self.at(Geometry::COMPLETED),
            Word::Reserved | Word::CachedCredit => {
                unreachable!("the consumer uses no word in GPU memory")
            }
        }
    }
}

impl Memory for HostRing {
    #[inline(always)]
    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline(always)]
    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    #[inline(always)]
    fn fence(&self, order: Ordering) {
        fence(order);
    }
}

impl ConsumerMemory for HostRing {
    #[inline(always)]
    fn load_slot(&self, index: u32) -> [u64; 4] {
        let [first, second] = Slot::halves(index, self.slots);
        let load = |offset: usize| self.at(Geometry::SLOTS + offset).load(Ordering::Relaxed);
        [load(first), load(first + 8), load(second), load(second + 8)]
    }
}
