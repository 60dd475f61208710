//! Keeps streams off windows that are suspended, and set-up out of captures.

use std::cell::Cell;
use std::sync::Arc;

use parking_lot::Mutex;
use warpwire_kernels::rma::{meet, op};

use super::{Needs, Queue, Stream};
use crate::bootstrap::Token;
use crate::communicator::Rank;
use crate::cuda::{Gpu, Handle, retire, sys};
use crate::error::ensure;
use crate::memory::{Memory, Presence};
use crate::window::Registration;
use crate::{Call, DevComm, Grid, Result};

thread_local! {
    /// How many calls of `Stream::capture` this thread is in.
    pub(super) static CAPTURES: Cell<usize> = const { Cell::new(0) };
}

/// Each rank's CUDA streams, by its mailbox. Its caller can capture them without telling us.
static STREAMS: Mutex<Vec<(Token, Handle<sys::CUstream_st>)>> = Mutex::new(Vec::new());

/// An entry in [`STREAMS`].
pub(super) struct Listing(Token, Handle<sys::CUstream_st>);

impl Drop for Listing {
    fn drop(&mut self) {
        let mut streams = STREAMS.lock();
        if let Some(index) = streams.iter().position(|entry| *entry == (self.0, self.1)) {
            streams.swap_remove(index);
        }
    }
}

/// What a graph cannot record must not seem to be part of one.
pub(crate) fn refuse_capture(rank: &Rank) -> Result<()> {
    let _current = rank.device.gpu().map(|gpu| gpu.enter()).transpose()?;
    let captured =
        |&(owner, stream): &(_, _)| owner == rank.mailbox.name && retire::is_capturing(stream);
    ensure!(
        CAPTURES.get() == 0 && !STREAMS.lock().iter().any(captured),
        "windows and devcomms cannot be made, suspended or resumed during a graph capture; \
         do that before the capture begins"
    );
    Ok(())
}

/// Whether any stream of the rank with this `mailbox` is busy.
pub(crate) fn has_work(gpu: &Gpu, mailbox: Token) -> bool {
    let is_busy = |&(owner, stream): &(_, _)| {
        owner == mailbox && !retire::is_capturing(stream) && !retire::is_idle(stream)
    };
    gpu.enter().is_ok_and(|_current| STREAMS.lock().iter().any(is_busy))
}

/// The windows among what `call` holds, whether as views or as spans.
pub(super) fn of(call: &Call) -> Vec<Arc<Presence>> {
    let memory = call.holds().0.iter().filter_map(|held| match held.downcast_ref() {
        Some(Registration { memory, .. }) => Some(&*memory.own),
        None => held.downcast_ref::<Memory>(),
    });
    memory.filter_map(Memory::presence).collect()
}

impl Stream {
    /// Makes it one of `rank`'s, for [`refuse_capture`].
    pub(crate) fn listed(mut self, rank: &Rank) -> Self {
        self.owner = Arc::downgrade(&rank.control);
        if let Queue::Cuda(queue) = &self.queue {
            STREAMS.lock().push((rank.mailbox.name, queue.handle));
            self.listing = Some(Listing(rank.mailbox.name, queue.handle));
        }
        self
    }

    /// Lets `enqueue` use `windows`, unless one is suspended. None can be until that work is over.
    pub(super) fn using(
        &self,
        windows: &[Arc<Presence>],
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if windows.is_empty() {
            return enqueue();
        }
        let pins: Vec<_> = windows.iter().map(Presence::pin).collect::<Result<_>>()?;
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

    /// The caller replays its own graphs unseen. So in those, a kernel that faults if a window is
    /// suspended goes before the first launch that uses it, and the launches then do nothing.
    pub(super) fn guard(
        &self,
        devcomm: &DevComm,
        windows: &[Arc<Presence>],
        [id, stream]: [u64; 2],
    ) -> Result<()> {
        if self.captured.borrow().is_some() {
            return Ok(());
        }
        devcomm.resources.status.note_callers_capture();
        let capture = [id, stream, devcomm.resources.header.resources];
        windows.iter().filter(|window| window.needs_guard(capture)).try_for_each(|window| {
            let call = meet(op::GUARD, 0, 0, 0, 0, &window.flag);
            self.enqueue(&devcomm.resources, Grid::new(1, 32), &call)
        })
    }
}
