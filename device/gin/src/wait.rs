//! The one polling loop, with its deadline.

use warpwire_abi::{CommHeader, FaultKind, Layout, NO_PEER, Status};
use warpwire_simt::thread;

use crate::fault::{self, Fault};
use crate::{Atomic, DevComm, Ordering, Peer, Scope};

/// A look at host memory costs a GPU microseconds, so short waits take none.
const QUIET_NS: u64 = 200_000;

/// Whose failure ends a wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Watch(u32);

impl Watch {
    /// The wait does not know who will end it.
    pub(crate) const ANY_PEER: Self = Self(u32::MAX);
    /// The wait depends on this rank alone.
    pub(crate) const NO_PEER: Self = Self(u32::MAX - 1);

    #[inline(always)]
    pub(crate) fn peer(peer: Peer) -> Self {
        Self(peer.0)
    }
}

/// Why a wait gave up.
#[derive(Clone, Copy)]
pub(crate) struct Interrupt {
    pub(crate) kind: FaultKind,
    peer: u32,
}

impl Interrupt {
    #[inline(always)]
    #[track_caller]
    pub(crate) fn raise<const N: usize>(
        self,
        message: &'static str,
        numbers: [(u64, bool); N],
    ) -> Fault {
        fault::raise_as(self.kind, self.peer, message, numbers)
    }
}

/// Counts the polls of one wait. Its clock starts at the first check, so a short wait reads none.
pub(crate) struct Patience {
    watch: Watch,
    polls: u32,
    started: u64,
    /// The clock runs this many times slower.
    slowdown: u64,
}

impl Patience {
    #[inline(always)]
    pub(crate) fn new(watch: Watch) -> Self {
        Self { watch, polls: 0, started: 0, slowdown: 1 }
    }

    #[inline(always)]
    pub(crate) fn doubled(self) -> Self {
        Self { slowdown: 2, ..self }
    }

    #[inline(always)]
    pub(crate) fn spend(&mut self) -> Option<Interrupt> {
        self.polls = self.polls.wrapping_add(1);
        if !self.polls.is_multiple_of(thread::POLLS_PER_CHECK) {
            return None;
        }
        let now = thread::now_ns() | 1;
        if self.started == 0 {
            self.started = now;
        }
        check(self.watch, now.saturating_sub(self.started) / self.slowdown)
    }
}

/// Calls `ready` until it gives a value, or there is a reason to give up.
#[inline(always)]
pub(crate) fn poll<T>(watch: Watch, mut ready: impl FnMut() -> Option<T>) -> Result<T, Interrupt> {
    let mut patience = Patience::new(watch);
    let mut interrupt = None;
    loop {
        if let Some(value) = ready() {
            return Ok(value);
        }
        // One poll follows the bad news, since the peer may have done its part before it failed.
        if let Some(why) = interrupt {
            return Err(why);
        }
        interrupt = patience.spend();
        thread::pause();
    }
}

#[cold]
#[inline(never)]
fn check(watch: Watch, waited_ns: u64) -> Option<Interrupt> {
    let because = |kind, peer| Some(Interrupt { kind, peer });
    // SAFETY: `enter` made the resource block the context, and that starts with the header.
    let comm = DevComm::new(unsafe { *(thread::context() as *const CommHeader) });
    // These acquire the fence in `fault::record`, and the host's release stores.
    let device = |offset| comm.word::<u32>(offset, Scope::System).load(Ordering::Acquire);
    let host = |offset: usize| {
        let at = (comm.header.status + offset as u64) as *mut u32;
        // SAFETY: the offsets below lie in the status, which outlives the launch.
        let word = unsafe { Atomic::new(at, Scope::System) };
        if waited_ns < QUIET_NS { 0 } else { word.load(Ordering::Acquire) }
    };

    if device(Layout::POISON) != 0 || host(core::mem::offset_of!(Status, aborted)) != 0 {
        return because(FaultKind::Aborted, NO_PEER);
    }
    let failed = match watch {
        Watch::NO_PEER => None,
        Watch::ANY_PEER => match host(core::mem::offset_of!(Status, first_gone)) {
            0 => device(Layout::FIRST_FAULTED).checked_sub(1),
            gone => Some(gone - 1),
        },
        Watch(peer) => {
            (device(Layout::FAULTED + 4 * peer) | host(Status::gone(peer)) != 0).then_some(peer)
        }
    };
    match failed {
        Some(peer) => because(FaultKind::PeerFailed, peer),
        None if waited_ns >= comm.header.timeout_ns => because(FaultKind::Timeout, NO_PEER),
        None => None,
    }
}

/// Whether a count that wraps around has reached `least`.
#[inline(always)]
pub(crate) fn reached(value: u64, least: u64) -> bool {
    value.wrapping_sub(least).cast_signed() >= 0
}
