//! A window's or a devcomm's entry in the proxy's table, from its id to its retirement.
//!
//! An entry outlives its handle. It goes when this rank's kernels have ended, their operations have
//! completed, and every other rank has said the same or is gone. Until then a peer's get still works,
//! as it would on the direct route.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use warpwire_abi::WINDOW_IDS;
use warpwire_proxy::{Handle, Region, Windows};

use super::Network;
use crate::Result;
use crate::communicator::{Collective, Control};
use crate::cuda::retire::{self, Quiet};
use crate::device::Device;
use crate::error::error;
use crate::memory::Memory;

pub(crate) struct Registered {
    pub(crate) id: u32,
    device: Device,
    windows: Weak<Windows>,
    engines: Vec<Handle>,
    control: Weak<Control>,
}

/// Tells the hub when it is dropped.
struct Retirement(u32, Weak<Control>);

impl Network {
    /// Collective. Rank 0 chooses the id. Whatever has left its table has left the others' by the time
    /// they hear of the choice, since both pieces of news come down one link.
    pub(crate) fn register(&self, call: &mut Collective<'_>) -> Result<Registered> {
        let next = || self.last_id.fetch_add(1, Ordering::Relaxed) % (WINDOW_IDS - 1) + 1;
        let free = std::iter::repeat_with(next)
            .take(WINDOW_IDS as usize)
            .find(|id| !self.windows.contains(*id));
        let id = call.gather(free.ok_or_else(|| {
            error!(Invalid, "a communicator has at most 2^24 windows and devcomms")
        }))?[0];
        let engines = self.engines.iter().map(|engine| engine.handle().clone()).collect();
        Ok(Registered {
            id,
            device: self.device,
            windows: Arc::downgrade(&self.windows),
            engines,
            control: self.control.clone(),
        })
    }
}

impl Registered {
    /// Lets peers reach the bytes `open` of `memory`.
    pub(crate) fn expose(&self, memory: &Arc<Memory>, open: Range<usize>) {
        let open = open.start as u64..open.end as u64;
        // SAFETY: the range lies in `memory`, which the region holds, and ranks compared their sizes.
        let region =
            unsafe { Region::new(memory.address, open, Arc::new(Quiet::new(memory.clone()))) };
        if let Some(windows) = self.windows.upgrade() {
            windows.insert(self.id, region);
        }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let (id, engines) = (self.id, std::mem::take(&mut self.engines));
        let retirement = Arc::new(Retirement(id, self.control.clone()));
        let retire = move || {
            for engine in engines {
                engine.after_posted(retirement.clone());
                engine.close(id);
            }
            Ok(())
        };
        match self.device {
            // Launches on a GPU do not hold their windows.
            Device::Cuda(gpu) => retire::later(gpu, retire),
            Device::Cpu => drop(retire()),
        }
    }
}

impl Drop for Retirement {
    fn drop(&mut self) {
        if let Some(control) = self.1.upgrade() {
            control.link.retire(self.0);
        }
    }
}
