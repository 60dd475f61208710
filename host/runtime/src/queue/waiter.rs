//! How a thread waits for a GPU. CUDA's own waits would spin, and never end behind a failed kernel.

use std::sync::Weak;
use std::time::{Duration, Instant};

use warpwire_bootstrap::Result;

use crate::control::Control;
use crate::hold::Released;

/// A wait spins this long. After that it sleeps for a 64th of the time waited so far, and at most this long.
const SPIN: Duration = Duration::from_millis(1);
/// How often it looks for failed kernels that hold their streams.
const LOOK_EVERY: Duration = Duration::from_millis(10);

/// The rank whose stream is waited for, and the numbers of the devcomms that have run on it.
#[derive(Clone, Default)]
pub(crate) struct Awaited {
    pub(crate) owner: Weak<Control>,
    pub(crate) devcomms: Vec<u64>,
}

pub(crate) struct Waiter {
    awaited: Awaited,
    began: Instant,
    looked: Instant,
    released: Released,
}

impl Waiter {
    pub(crate) fn new(awaited: Awaited) -> Self {
        let began = Instant::now();
        Self { awaited, began, looked: began, released: Released::default() }
    }

    /// Passes the time between two polls.
    pub(crate) fn rest(&mut self) {
        let waited = self.began.elapsed();
        if waited > SPIN {
            std::thread::sleep((waited / 64).min(SPIN));
        }
        if self.looked.elapsed() > LOOK_EVERY {
            self.looked = Instant::now();
            let Awaited { owner, devcomms } = &self.awaited;
            owner.upgrade().inspect(|control| self.released.add_holding(control, devcomms));
        }
    }

    /// Ends the wait, and returns the error of any failed kernel that it has released.
    pub(crate) fn finish(&mut self) -> Result<()> {
        let released = std::mem::take(&mut self.released);
        self.awaited.owner.upgrade().map_or(Ok(()), |control| released.report(&control))
    }
}
