//! Where an exchange's values lie, and how each word carries its flag.

use bytemuck::{Pod, Zeroable};

use super::LowLatency;
use crate::{Atomic, Coop, Ordering, Peer, Result, Scope, Thread, fault};

/// The number of slots before the banks. The first holds the epoch, and the rest align the banks to 32 bytes.
pub(super) const HEADER: usize = 4;

/// The element type of the window that a [`LowLatency`] exchange uses. A new window is ready for use.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct LowLatencySlot(u64);

impl LowLatencySlot {
    /// Returns how many slots an exchange needs for each member to receive `values` of `T` in an epoch, like
    /// NCCL's `ncclLLA2ACalcSlots`.
    #[inline(always)]
    pub const fn needed<T>(values: usize) -> usize {
        values.saturating_mul(2 * words::<T>()).saturating_add(HEADER)
    }
}

impl<C: Coop, T: Pod> LowLatency<C, T> {
    #[inline(always)]
    pub(super) fn bank_len(&self) -> usize {
        (self.slots.len() - HEADER) / 2
    }

    #[inline(always)]
    pub(super) fn bank_start(&self) -> usize {
        HEADER + self.epoch as usize % 2 * self.bank_len()
    }

    #[inline(always)]
    fn places(&self) -> usize {
        self.bank_len() / words::<T>()
    }

    #[inline(always)]
    fn slot(&self, index: usize, word: usize) -> usize {
        self.bank_start() + word * self.places() + index
    }

    #[inline(always)]
    fn flag(&self) -> u32 {
        self.epoch.wrapping_add(1)
    }

    /// Returns the word of `slot`, which must lie in a bank.
    #[inline(always)]
    pub(super) fn word(&self, slot: usize) -> Atomic<u64> {
        // SAFETY: the banks lie within the view, and callers have checked their index against them.
        unsafe { Atomic::global(self.slots.local().as_ptr().add(slot) as u64, Scope::System) }
    }

    #[inline(always)]
    #[track_caller]
    pub(super) fn check(&self, index: usize) -> Result<()> {
        if index >= self.places() {
            return Err(fault!(
                "place {} is out of range: the exchange has {}",
                index,
                self.places()
            ));
        }
        Ok(())
    }

    #[inline(always)]
    #[track_caller]
    pub(super) fn post(&self, peer: Peer, index: usize, value: T) -> Result<()> {
        for word in 0..words::<T>() {
            let mut data = 0_u32;
            // SAFETY: the piece lies within `value`, and is no longer than `data`.
            unsafe {
                let from = (&raw const value).cast::<u8>().add(4 * word);
                from.copy_to_nonoverlapping((&raw mut data).cast(), piece_bytes::<T>(word));
            }
            let flagged = u64::from(self.flag()) << 32 | u64::from(data);
            self.gin.put_value(
                Thread::new(),
                peer,
                self.slots.at(self.slot(index, word)),
                flagged,
                (),
            )?;
        }
        Ok(())
    }

    /// Returns the value at a checked `index`, and whether all of its words carry this epoch's flag.
    #[inline(always)]
    pub(super) fn peek(&self, index: usize) -> (T, bool) {
        let (mut value, mut arrived) = (T::zeroed(), true);
        for word in 0..words::<T>() {
            let flagged = self.word(self.slot(index, word)).load(Ordering::Relaxed);
            let data = flagged as u32;
            arrived &= (flagged >> 32) as u32 == self.flag();
            // SAFETY: as in `post`, and any bytes are a `Pod`.
            unsafe {
                let to = (&raw mut value).cast::<u8>().add(4 * word);
                to.copy_from_nonoverlapping((&raw const data).cast(), piece_bytes::<T>(word));
            }
        }
        (value, arrived)
    }
}

/// The words that carry a `T`.
#[inline(always)]
const fn words<T>() -> usize {
    size_of::<T>().div_ceil(4)
}

/// How many bytes of a `T` one of its words carries.
#[inline(always)]
fn piece_bytes<T>(word: usize) -> usize {
    (size_of::<T>() - 4 * word).min(4)
}
