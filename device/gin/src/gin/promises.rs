//! The promises that make a context cheaper, and the emulator's checks of them.

use warpwire_simt::{Sharers, promise};

use super::RELEASED;
use crate::fault::stop;
use crate::{Coop, Gin, Span};

/// The threads that may use a context at the same time, like NCCL's `ncclGinResourceSharingMode`. See
/// [`Gin::shared_by`].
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
    /// Returns this context with cheaper access to its queue, whose atomics and fences then reach only the
    /// threads of `sharing`. Like NCCL's `ncclGinResourceSharingMode`.
    ///
    /// # Safety
    /// Only the threads of `sharing` may use the context, from one synchronisation with its other users until
    /// the next. That excludes other threads, other launches on this devcomm, and their barriers that cover the
    /// context. Otherwise operations are lost, or a NIC reads a half-written one. The emulator stops a thread
    /// that it sees breaking this rule.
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

    /// Returns a context whose operations may skip their release fence, so that one fence can serve many.
    /// NCCL's nearest equivalent is the `givenRelease` argument of `ncclGin::put`.
    ///
    /// # Safety
    /// After the stores that an operation sends or that its signal covers, synchronise the group and make a
    /// release [`fence`](crate::fence) at system scope on its leader. Otherwise the peer may see the signal
    /// before the data. The emulator stops a put if it sees a store to the source with no such fence after it.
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

    /// Checks the promise of `shared_by` on the emulator. The thread that is about to use the context's queue
    /// calls it, once its group has synchronised.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn check_sharing(self) {
        check_sharers(self.context, self.sharers());
    }

    #[inline(always)]
    pub(crate) fn sharers(self) -> Sharers {
        Sharers { in_block: self.sharing != Sharing::Gpu, alone: self.sharing == Sharing::Thread }
    }

    /// Checks the promise of `released` on the emulator. Each thread that begins a put of `source` calls it.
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

/// Does what [`Gin::check_sharing`] does, for a route that no longer has the `Gin`.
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
