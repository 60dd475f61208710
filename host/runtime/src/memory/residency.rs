//! Whether a window or a devcomm is resident or suspended, and how much work is using it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use warpwire_bootstrap::{Result, ensure};

use crate::memory::Buffer;

const SUSPENDED: usize = 1;
const PIN: usize = 2;
/// How many captures are remembered. One that is forgotten merely gets a second guard kernel.
const GUARDS_REMEMBERED: usize = 16;

pub(crate) struct Residency {
    /// Such as `window "x"`.
    pub(crate) name: String,
    /// [`SUSPENDED`], and a [`PIN`] for each use.
    state: AtomicUsize,
    /// A word in device memory that is non-zero while the window is suspended. It is never unmapped itself. A devcomm has none.
    pub(crate) flag: Option<Buffer<u32>>,
    /// The caller's captures that test the flag already: each one's id, stream and devcomm.
    guarded: Mutex<VecDeque<[u64; 3]>>,
}

/// Keeps a window from being suspended.
pub(crate) struct Pin(Arc<Residency>);

impl Residency {
    pub(crate) fn new(name: String, flag: Option<Buffer<u32>>) -> Self {
        Self { name, state: AtomicUsize::new(0), flag, guarded: Mutex::default() }
    }

    pub(crate) fn pin(self: &Arc<Self>) -> Result<Pin> {
        // This acquires `admit`.
        let (state, pin) = (self.state.fetch_add(PIN, Ordering::Acquire), Pin(self.clone()));
        ensure!(state & SUSPENDED == 0, "{} is suspended; resume it first", self.name);
        Ok(pin)
    }

    pub(crate) fn is_suspended(&self) -> bool {
        self.state.load(Ordering::Relaxed) & SUSPENDED != 0
    }

    pub(crate) fn is_pinned(&self) -> bool {
        // This acquires the drop of each pin.
        self.state.load(Ordering::Acquire) >= PIN
    }

    /// Refuses new pins.
    pub(crate) fn bar(&self) {
        self.state.fetch_or(SUSPENDED, Ordering::Relaxed);
    }

    /// Writes the flag that the caller's own graphs test, since the host cannot refuse their replays.
    pub(crate) fn set_flag(&self, suspended: bool) -> Result<()> {
        self.flag.iter().try_for_each(|flag| {
            flag.memory.initialise_at(flag.offset, &u32::from(suspended).to_ne_bytes())
        })
    }

    /// Allows new pins again.
    pub(crate) fn admit(&self) {
        self.state.fetch_and(!SUSPENDED, Ordering::Release);
    }

    /// Whether `capture` has yet to test the flag. From now on it counts as having done so.
    pub(crate) fn needs_guard(&self, capture: [u64; 3]) -> bool {
        let mut guarded = self.guarded.lock();
        let new = !guarded.contains(&capture);
        if new {
            guarded.truncate(GUARDS_REMEMBERED - 1);
            guarded.push_front(capture);
        }
        new
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.0.state.fetch_sub(PIN, Ordering::Release);
    }
}
