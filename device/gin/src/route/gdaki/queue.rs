//! A kernel's view of a queue pair.

use core::mem::offset_of;

use warpwire_abi::gdaki::{self, ColdFields, Fixed};
use warpwire_abi::mlx5::SLOT_BYTES;
use warpwire_simt::mem;

use crate::caller::Caller;
use crate::wait::{self, Watch};
use crate::{Atomic, DevComm, Scope, Thread};

/// A [`gdaki::Queue`], and who uses it.
#[derive(Clone, Copy)]
pub(super) struct Queue {
    pub(super) address: u64,
    pub(super) caller: Caller,
}

macro_rules! constants {
    ($($name:ident)*) => {$(
        #[inline(always)]
        pub(super) fn $name(self) -> u64 {
            let offset = offset_of!(gdaki::Queue, fixed) + offset_of!(Fixed, $name);
            // SAFETY: the queue outlives the launch, and nobody writes this field.
            unsafe { mem::load_constant((self.address + offset as u64) as *const u64) }
        }
    )*};
}

macro_rules! words {
    ($within:ty, $start:expr; $($name:ident)*) => {$(
        #[inline(always)]
        pub(super) fn $name(self) -> Atomic<u64> {
            // SAFETY: the queue outlives the launch.
            unsafe { Atomic::global(self.address + ($start + offset_of!($within, $name)) as u64, Scope::Gpu) }
        }
    )*};
}

impl Queue {
    pub(super) const BYTES: u64 = size_of::<gdaki::Queue>() as u64;

    /// A direct peer's is all zeros, and so always idle, unless the devcomm has remote atomics.
    #[inline(always)]
    pub(super) fn of(comm: DevComm, context: u32, peer: u32) -> Self {
        Self::at(comm.caller, comm.header.queues, context * comm.header.size + peer)
    }

    /// Queue `index` of those that start at `first`.
    #[inline(always)]
    pub(super) fn at(caller: Caller, first: u64, index: u32) -> Self {
        Self { address: first + u64::from(index) * Self::BYTES, caller }
    }

    constants!(requests completions ticks record doorbell silence depth pair staging_key peer context ranks);
    words!(gdaki::Queue, 0; reserved ready_index completed);
    words!(ColdFields, offset_of!(gdaki::Queue, cold); ticking read dumped failure mark marked_flush flushed);

    #[inline(always)]
    fn slot(self, position: u64) -> u64 {
        position & (self.depth() - 1)
    }

    /// The address of the request at `position`.
    #[inline(always)]
    pub(super) fn request(self, position: u64) -> u64 {
        self.requests() + self.slot(position) * SLOT_BYTES as u64
    }

    /// The word at `offset` in its completion, which the NIC writes.
    #[inline(always)]
    pub(super) fn completion(self, position: u64, offset: u64) -> Atomic<u32> {
        let at = self.completions() + self.slot(position) * SLOT_BYTES as u64 + offset;
        // SAFETY: the ring outlives the launch.
        unsafe { Atomic::global(at, Scope::System) }
    }

    /// Its [`gdaki::Tick`].
    #[inline(always)]
    pub(super) fn tick(self, position: u64) -> Atomic<u64> {
        // SAFETY: as above.
        unsafe { Atomic::global(self.ticks() + self.slot(position) * 8, Scope::Gpu) }
    }

    /// Polls on the calling thread, and says whether `ready` came true. Otherwise there is a fault,
    /// whose message has the context and the peer.
    #[inline(always)]
    #[track_caller]
    pub(super) fn wait(
        self,
        timeout_ns: u64,
        what: &'static str,
        ready: impl FnMut() -> bool,
    ) -> bool {
        // This devcomm claims no network, so that the wait does not poll the queues itself.
        let comm = DevComm { network: false, ..self.caller.comm() }.with_timeout_ns(timeout_ns);
        let outcome = wait::leader_until(comm, Thread::new(), Watch::NO_PEER, ready);
        if let Err(why) = outcome {
            why.raise(what, self.names());
        }
        outcome.is_ok()
    }

    #[inline(always)]
    pub(super) fn names(self) -> [(u64, bool); 2] {
        [(self.context(), false), (self.peer(), false)]
    }
}
