//! The promises that make a context cheaper, and the emulator's checks of them.

use warpwire_simt::{Sharers, promise};

use super::RELEASED;
use crate::fault::stop;
use crate::{Coop, Gin, Span};

/// Who uses a context at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharing {
    /// Any threads of the rank. The default.
    Gpu,
    /// The threads of one block.
    Block,
    /// One thread, or the leader of one group.
    Thread,
}

impl Gin {
    /// Makes the context's queue cheaper, with atomics and fences that reach only `sharing`, like
    /// NCCL's `ncclGinResourceSharingMode`.
    ///
    /// # Safety
    /// Nobody else uses the context between the last time that these threads synchronised with them and
    /// the next: no other thread, no other launch on this devcomm, and no barrier of theirs that covers
    /// it. Otherwise operations are lost, or a NIC reads half of one. The emulator stops a thread that
    /// it sees breaking this.
    ///
    /// ```compile_fail,E0133
    /// # use warpwire_device::{Gin, Sharing};
    /// fn cheaper(gin: Gin) -> Gin {
    ///     gin.shared_by(Sharing::Block)
    /// }
    /// ```
    #[inline(always)]
    #[must_use]
    pub unsafe fn shared_by(self, sharing: Sharing) -> Self {
        Self { sharing, ..self }
    }

    /// Skips the release fence of each operation, so that one fence can serve many.
    ///
    /// # Safety
    /// After the stores that an operation sends or that its signal guarantees, the calling group has
    /// synchronised and its leader has made a release [`fence`](crate::fence) at system scope. Otherwise
    /// the peer may see the signal before the data. The emulator stops a put whose source it sees
    /// stored with no such fence.
    ///
    /// ```compile_fail,E0133
    /// # use warpwire_device::Gin;
    /// fn cheaper(gin: Gin) -> Gin {
    ///     gin.released()
    /// }
    /// ```
    #[inline(always)]
    #[must_use]
    pub unsafe fn released(self) -> Self {
        Self { options: self.options | RELEASED, ..self }
    }

    /// For the thread that is about to use the context's queue, once its group has synchronised.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn check_sharing(self) {
        let (in_block, alone) = (self.sharing != Sharing::Gpu, self.sharing == Sharing::Thread);
        check_sharers(self.context, Sharers { in_block, alone });
    }

    /// For each thread that begins a put of `source`.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn check_released(self, coop: impl Coop, source: Span<u8>) {
        if self.has(RELEASED)
            && coop.is_leader()
            && let Some(thread) = promise::unreleased(source.as_ptr(), source.len())
        {
            stop!(
                "`released` is broken: no release fence at system scope follows thread {}'s store to the source",
                thread
            );
        }
    }
}

/// [`Gin::check_sharing`], for a route that has taken its `Gin` apart.
#[inline(always)]
#[track_caller]
pub(crate) fn check_sharers(context: u32, sharers: Sharers) {
    if let Some((block, thread)) = promise::use_queue(context, sharers) {
        stop!(
            "`shared_by` is broken: block {}, thread {} uses context {} too, and has not synchronised",
            block,
            thread,
            context
        );
    }
}
