//! Keeps streams from using windows and devcomms that are suspended.

use std::sync::Arc;

use warpwire_bootstrap::Result;
use warpwire_kernels::rma::{meet, op};
use warpwire_simt::launcher::Call;

use super::{Needs, Stream};
use crate::devcomm::DevComm;
use crate::memory::{Memory, Residency};
use crate::queue::{Grid, Queue};
use crate::window::Registration;

/// The windows among what `call` holds, whether as views or as spans; and then the devcomm.
pub(super) fn of(devcomm: &DevComm, call: &Call) -> Vec<Arc<Residency>> {
    let memory = call.holds().memory.iter().filter_map(|held| match held.downcast_ref() {
        Some(Registration { memory, .. }) => Some(&*memory.own),
        None => held.downcast_ref::<Memory>(),
    });
    memory.filter_map(Memory::residency).chain([devcomm.residency.clone()]).collect()
}

impl Stream {
    /// Runs `enqueue`, unless one of `windows` is suspended. None of them can be suspended until that work is over.
    pub(super) fn using(
        &self,
        windows: &[Arc<Residency>],
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if windows.is_empty() {
            return enqueue();
        }
        let pins: Vec<_> = windows.iter().map(Residency::pin).collect::<Result<_>>()?;
        enqueue()?;
        match (&mut *self.captured.borrow_mut(), &self.queue) {
            (Some(Needs { windows: captured, .. }), _) => {
                for window in windows {
                    if !captured.iter().any(|other| Arc::ptr_eq(other, window)) {
                        captured.push(window.clone());
                    }
                }
                Ok(())
            }
            (None, Queue::Cpu(queue)) => queue.keep(pins),
            // Suspending waits for the whole GPU.
            (None, Queue::Cuda(_)) => Ok(()),
        }
    }

    /// Guards a launch in one of the caller's own graphs, whose replays the host cannot refuse. A kernel that faults
    /// if a window is suspended goes before the first launch that uses the window, and the launches then do nothing.
    pub(super) fn guard(
        &self,
        devcomm: &DevComm,
        windows: &[Arc<Residency>],
        [id, stream]: [u64; 2],
    ) -> Result<()> {
        if self.captured.borrow().is_some() {
            return Ok(());
        }
        devcomm.resources.status.note_callers_capture();
        devcomm.comm.0.control.link.void_ledger();
        // Nothing shows when this launch is replayed, so its rank may send for as long as the graph lives.
        if let (false, Queue::Cuda(queue)) = (self.sequenced.get(), &self.queue) {
            queue.enqueue(|| devcomm.comm.0.control.link.lease(), |_| Ok(()))?;
        }
        let capture = [id, stream, devcomm.resources.header.resources];
        let mut flags = windows
            .iter()
            .filter_map(|window| window.flag.as_ref().filter(|_| window.needs_guard(capture)));
        flags.try_for_each(|flag| {
            let call = meet(op::GUARD, 0, 0, 0, 0, flag);
            self.queue.launch(&devcomm.resources, Grid::new(1, 32).for_call("replay"), &call)
        })
    }
}
