//! How a substream touches this rank's windows: in place, or through staging and the receive ring.

use std::any::Any;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use warpwire_abi::{AtomicUpdate, Delivery, Place};
use warpwire_task::Backlog;

use super::frame::{Frame, Kind, violation};
use super::staging::{Lease, Pool};
use crate::windows::Bounds;
use crate::{ReceiveRing, Region, Windows};

/// Staging for what arrives.
pub(super) const LANDING_BYTES: usize = 2 << 20;
/// Staging for answers to reads. It is a pool of its own, or two ranks whose staging was full of
/// answers for each other could not take them in.
pub(super) const REPLY_BYTES: usize = 1 << 20;

/// Whatever has to live until an access is over.
pub(crate) type Hold = Box<dyn Any + Send>;

pub(crate) struct Staged {
    receive_ring: Arc<ReceiveRing>,
    arrivals: Pool,
    replies: Pool,
    /// Each is dropped once the GPU has got to its position.
    holds: VecDeque<(u32, Hold)>,
}

pub(crate) enum Landing {
    InPlace,
    Staged(Staged),
}

/// Where the CPU is to write some bytes, and what happens once it has.
pub(super) struct Target {
    pub(super) address: u64,
    pub(super) delivery: Delivery,
    pub(super) lease: Option<Lease>,
}

impl Target {
    /// Memory that the CPU writes itself.
    pub(super) fn at(address: u64) -> Self {
        Self { address, delivery: Delivery::default(), lease: None }
    }
}

/// The address of a place, and its region. `None` if the window is gone: every rank has dropped it,
/// so nobody is left to look.
pub(crate) fn locate(
    windows: &Windows,
    at: Place,
    find: impl FnOnce(Bounds) -> Option<u64>,
) -> io::Result<Option<(u64, Arc<Region>)>> {
    let Some(region) = windows.get(at.window) else { return Ok(None) };
    match find(region.bounds) {
        Some(address) => Ok(Some((address, region))),
        None => Err(violation(format!(
            "it sent a frame for offset {} of window {}, which is outside it",
            at.offset, at.window
        ))),
    }
}

/// [`locate`], for the bytes that `frame` writes, reads or updates.
pub(crate) fn locate_frame(
    windows: &Windows,
    frame: Frame,
) -> io::Result<Option<(u64, Arc<Region>)>> {
    let Frame { kind, at, bytes, .. } = frame;
    match kind {
        Kind::Value | Kind::Write | Kind::Read if bytes > 0 => {
            locate(windows, at, |region| region.locate(at.offset, bytes.into()))
        }
        Kind::Atomic => locate(windows, at, |region| region.locate_word(at.offset)),
        _ => Ok(None),
    }
}

impl Staged {
    /// Takes this many bytes of the receive ring's staging for arrivals, and for replies.
    pub(crate) fn new(
        receive_ring: Arc<ReceiveRing>,
        arrivals: usize,
        replies: usize,
    ) -> io::Result<Self> {
        let pool = |bytes| Some(Pool::new(receive_ring.take_staging(bytes)?, bytes));
        let pools = pool(arrivals).zip(pool(replies));
        let (arrivals, replies) =
            pools.ok_or_else(|| io::Error::other("the receive ring has too little staging"))?;
        Ok(Self { receive_ring, arrivals, replies, holds: VecDeque::new() })
    }

    /// Gives the GPU a delivery, if there is room just now, and returns the position after it.
    /// `hold` is kept until then.
    pub(crate) fn push(&mut self, delivery: Delivery, hold: impl Any + Send) -> Option<u32> {
        let position = self.receive_ring.push(delivery)?;
        self.holds.push_back((position, Box::new(hold)));
        Some(position)
    }

    /// Lets go of what the GPU is done with, and says whether there was any.
    pub(crate) fn reap(&mut self) -> bool {
        let before = self.holds.len();
        while self
            .holds
            .pop_front_if(|(position, _)| self.receive_ring.has_applied(*position))
            .is_some()
        {}
        self.holds.len() < before
    }

    pub(crate) fn is_waiting(&self) -> bool {
        !self.holds.is_empty()
    }

    /// Asks the GPU to copy from a window into staging, or to `update` a word there and leave its old value, if there is room
    /// just now. Returns the staging, and the position at which it is filled.
    pub(crate) fn fetch(
        &mut self,
        (from, region): (u64, Arc<Region>),
        bytes: u32,
        update: Option<AtomicUpdate>,
    ) -> Option<(Arc<Lease>, u32)> {
        let words = update.map(AtomicUpdate::encode);
        let lease = Arc::new(
            self.replies.lease(words.map_or(bytes as usize, |words| size_of_val(&words)), from)?,
        );
        let delivery = match words {
            None => Delivery { to: lease.address, from, bytes, ..Delivery::default() },
            Some(words) => {
                // SAFETY: the lease is that long, and aligned like the word.
                unsafe { warpwire_simt::racy::store(lease.address as *mut [u64; 3], words) };
                Delivery {
                    immediate: true,
                    add_at: from | Delivery::ATOMIC,
                    add: lease.address,
                    ..Delivery::default()
                }
            }
        };
        // The connection that asked may close first.
        let position = self.push(delivery, (lease.clone(), region))?;
        Some((lease, position))
    }

    pub(crate) fn has_applied(&self, position: u32) -> bool {
        self.receive_ring.has_applied(position)
    }
}

impl Drop for Staged {
    /// A substream that is abandoned cannot take its deliveries back, so their memory must never be freed.
    fn drop(&mut self) {
        let pending = self.holds.drain(..).filter(|(at, _)| !self.receive_ring.has_applied(*at));
        pending.for_each(std::mem::forget);
    }
}

impl Landing {
    pub(super) fn new(receive_ring: Option<&Arc<ReceiveRing>>) -> io::Result<Self> {
        let Some(receive_ring) = receive_ring.cloned() else { return Ok(Self::InPlace) };
        Staged::new(receive_ring, LANDING_BYTES, REPLY_BYTES).map(Self::Staged)
    }

    /// A target for `bytes` bytes at `to` in a window, if there is room just now.
    pub(super) fn target(&self, to: u64, bytes: u32) -> Option<Target> {
        let Self::Staged(staged) = self else {
            return Some(Target::at(to));
        };
        let lease = staged.arrivals.lease(bytes as usize, to)?;
        let delivery = Delivery { to, from: lease.address, bytes, ..Delivery::default() };
        Some(Target { address: lease.address, delivery, lease: Some(lease) })
    }

    /// Carries out a delivery that is immediate or copies nothing, or gives any to the GPU. If the
    /// receive ring is full, it returns false and leaves `hold` alone.
    ///
    /// # Safety
    /// The delivery's addresses are valid while `hold` lives.
    pub(crate) unsafe fn deliver(&mut self, delivery: Delivery, hold: &mut Option<Hold>) -> bool {
        match self {
            _ if delivery.bytes == 0 && delivery.add_at == 0 => *hold = None,
            Self::InPlace => {
                // SAFETY: the caller guarantees that the delivery's addresses are valid while `hold` lives.
                unsafe { apply(delivery) };
                *hold = None;
            }
            Self::Staged(staged) => {
                // SAFETY: the source of what has arrived is this substream's staging.
                let position = unsafe { staged.receive_ring.push_arrival(delivery) };
                let Some(position) = position else { return false };
                staged.holds.extend(hold.take().map(|hold| (position, hold)));
            }
        }
        true
    }

    /// Makes a remote atomic and returns the old value, unless that is the GPU's job.
    ///
    /// # Safety
    /// `word` is aligned, and valid during the call.
    pub(crate) unsafe fn update(&self, word: u64, update: AtomicUpdate) -> Option<u64> {
        // SAFETY: the caller guarantees the word, which in place is the CPU's.
        let word = matches!(self, Self::InPlace)
            .then(|| unsafe { AtomicU64::from_ptr(word as *mut u64) })?;
        // This acquires the word's earlier updates, and releases the writes that have landed to later ones.
        Some(word.update(Ordering::AcqRel, Ordering::Acquire, |old| update.after(old)))
    }

    /// The position that the GPU has to reach for all deliveries with a hold to be carried out, unless they are.
    pub(crate) fn mark(&self) -> Option<u32> {
        let Self::Staged(staged) = self else { return None };
        staged.holds.back().map(|(position, _)| *position)
    }

    /// Drops `hold` once all that has been delivered so far has been carried out.
    pub(super) fn keep(&mut self, hold: impl Any + Send) {
        if let Self::Staged(Staged { holds, .. }) = self
            && let Some(&(position, _)) = holds.back()
        {
            holds.push_back((position, Box::new(hold)));
        }
    }

    /// Lets go of what the GPU is done with, and says whether there was any.
    pub(crate) fn reap(&mut self) -> bool {
        let Self::Staged(staged) = self else { return false };
        staged.reap()
    }

    pub(crate) fn is_waiting(&self) -> bool {
        matches!(self, Self::Staged(staged) if staged.is_waiting())
    }
}

/// The CPU's version of the device's `copy` and `add`.
unsafe fn apply(Delivery { to, from, bytes, add_at, add, .. }: Delivery) {
    // SAFETY: the caller guarantees that the delivery's addresses are valid for the CPU during the call.
    unsafe {
        match bytes {
            // This can be a signal's set, which is released to the kernel that waits for it.
            8 if to.is_multiple_of(8) => {
                AtomicU64::from_ptr(to as *mut u64).store(from, Ordering::Release)
            }
            4 if to.is_multiple_of(4) => {
                AtomicU32::from_ptr(to as *mut u32).store(from as u32, Ordering::Relaxed)
            }
            0 => {}
            _ => warpwire_simt::racy::copy(
                to as *mut u8,
                from.to_le_bytes().as_ptr(),
                bytes.min(8) as usize,
            ),
        }
        if add_at != 0 {
            // Released to the kernel that waits on the signal.
            AtomicU64::from_ptr(add_at as *mut u64).fetch_add(add, Ordering::Release);
        }
    }
}
