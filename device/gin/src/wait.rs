//! The one polling loop, with its deadline.

use core::mem::offset_of;

use warpwire_abi::{ANY_PEER, FaultKind, Layout, NO_PEER, Status};
use warpwire_simt::thread;

use crate::caller::Caller;
use crate::fault::Fault;
use crate::route::{gdaki, receive_ring};
use crate::{Atomic, Coop, DevComm, Ordering, Peer, Scope, clock};

/// A read of host memory costs a GPU microseconds, so waits shorter than this make none.
const QUIET_NS: u64 = 200_000;
/// Waits that take this long are reported to the host.
const LONG_NS: u64 = 1_000_000_000;
/// Long waits share one read of the host's status in each such period, until it shows a failure. Reads of one
/// word in host memory are serialised, so a thousand waiters that each read it would hold up all PCIe traffic.
const LOOK_EVERY_NS: u64 = 1 << 15;

/// Once all other ranks have left, a wait that names no peer gives this rank's own threads this long to end it.
const ALONE_NS: u64 = 1_000_000_000;

/// Whose failure or leaving ends a wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Watch(pub(crate) u32);

impl Watch {
    /// The wait does not know who will end it.
    pub(crate) const ANY_PEER: Self = Self(u32::MAX);
    /// The wait depends on this rank alone.
    pub(crate) const NO_PEER: Self = Self(u32::MAX - 1);

    #[inline(always)]
    pub(crate) fn peer(peer: Peer) -> Self {
        Self(peer.0)
    }

    /// Records, for the host's report of a fault, whether a wait for this peer has given up.
    #[inline(always)]
    pub(crate) fn note_given_up(self, comm: DevComm, given_up: bool) {
        let whom = match self {
            Self(peer) if peer < comm.header.size => peer,
            Self::ANY_PEER => ANY_PEER,
            _ => NO_PEER,
        };
        let at = comm.header.status + Status::awaited(whom, comm.header.size) as u64;
        // SAFETY: the word lies in the status, which outlives the launch.
        unsafe { Atomic::<u32>::global(at, Scope::System) }
            .store(given_up.into(), Ordering::Relaxed);
    }
}

/// Why a wait gave up.
#[derive(Clone, Copy)]
pub(crate) struct Interrupt {
    pub(crate) kind: FaultKind,
    pub(crate) cause: u32,
    pub(crate) caller: Caller,
}

impl Interrupt {
    #[inline(always)]
    pub(crate) fn timeout(caller: Caller, limit_ns: u64) -> Self {
        Self { kind: FaultKind::Timeout, cause: (limit_ns as f32 * 1e-6 + 0.5) as u32, caller }
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn raise<const N: usize>(
        self,
        message: &'static str,
        numbers: [(u64, bool); N],
    ) -> Fault {
        self.caller.raise_as(self.kind, self.cause, message, numbers)
    }
}

/// Counts the polls of one wait. Its clock starts at the first check, so a short wait reads none.
struct Patience {
    caller: Caller,
    limit_ns: u64,
    polls: u32,
    started: u64,
}

impl Patience {
    #[inline(always)]
    fn new(comm: DevComm) -> Self {
        Self { caller: comm.caller, limit_ns: comm.header.timeout_ns, polls: 0, started: 0 }
    }

    #[inline(always)]
    fn spend(&mut self, watch: Watch) -> Option<Interrupt> {
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(thread::POLLS_PER_CHECK) { self.check(watch) } else { None }
    }

    #[inline(always)]
    fn check(&mut self, watch: Watch) -> Option<Interrupt> {
        let Self { caller, limit_ns, .. } = *self;
        let reason = check(caller, watch, clock::waited_ns(caller, &mut self.started), limit_ns);
        reason.map(|(kind, cause)| Interrupt { kind, cause, caller })
    }
}

/// Polls `pending` on each thread of `coop` until it returns `None`, or there is a reason to give up. While the
/// thread still has to wait, `pending` returns the peer that it is waiting for.
///
/// If there is a receive ring, the whole group serves it meanwhile, and stays until all its threads are done.
/// Otherwise each thread returns as soon as it is done.
#[inline(always)]
#[track_caller]
pub(crate) fn until(
    comm: DevComm,
    coop: impl Coop,
    mut pending: impl FnMut() -> Option<Watch>,
) -> Result<(), Interrupt> {
    let mut patience = Patience::new(comm);
    // Polling goes on briefly after a failure, since the peer may have sent its signal before it failed.
    let mut interrupt = None;
    gdaki::release(comm);
    // This loop is kept apart because its length adds to every direct latency.
    while !comm.has_receive_ring() {
        let mut polls = thread::POLLS_PER_CHECK;
        let watch = loop {
            thread::keep_rolled();
            let Some(watch) = pending() else { return Ok(()) };
            // Again, since either half of the loop may end up as its head.
            thread::keep_rolled();
            polls -= 1;
            if polls == 0 {
                break watch;
            }
            thread::pause();
        };
        if comm.gdaki {
            gdaki::tend(comm, interrupt.is_some());
        }
        interrupt.map_or(Ok(()), Err)?;
        interrupt = patience.check(watch);
    }
    let (mut done, mut whole) = (false, false);
    loop {
        if !done {
            match pending() {
                None => (interrupt, done) = (None, true),
                Some(_) if interrupt.is_some() => done = true,
                Some(watch) => interrupt = patience.spend(watch),
            }
        }
        if coop.all(done) {
            return interrupt.map_or(Ok(()), Err);
        }
        // A foreign kernel runs no code of its own in a wait, and each look costs it a trip to L2.
        whole = (whole && comm.caller.0.get().is_some()) || receive_ring::is_whole(comm, coop);
        if !(whole && receive_ring::serve_whole(comm, coop)) {
            thread::pause();
        }
    }
}

/// [`until`], for a condition that the group's leader polls.
#[inline(always)]
#[track_caller]
pub(crate) fn leader_until(
    comm: DevComm,
    coop: impl Coop,
    watch: Watch,
    mut ready: impl FnMut() -> bool,
) -> Result<(), Interrupt> {
    until(comm, coop, || (coop.is_leader() && !ready()).then_some(watch))
}

/// What would end a wait for any peer now, but for its deadline.
#[inline(always)]
pub(crate) fn interruption(caller: Caller) -> Option<Interrupt> {
    check(caller, Watch::ANY_PEER, QUIET_NS, u64::MAX).map(|(kind, cause)| Interrupt {
        kind,
        cause,
        caller,
    })
}

#[cold]
#[inline(never)]
fn check(caller: Caller, watch: Watch, waited_ns: u64, limit_ns: u64) -> Option<(FaultKind, u32)> {
    let because = |kind, cause| Some((kind, cause));
    let comm = caller.comm();
    // These acquire the fence in `fault::record`, and the host's release stores.
    let device = |offset| comm.word::<u32>(offset, Scope::System).load(Ordering::Acquire);
    let status = |offset: usize| {
        let at = (comm.header.status + offset as u64) as *mut u32;
        // SAFETY: the offsets below lie in the status, which outlives the launch.
        unsafe { Atomic::new(at, Scope::System) }.load(Ordering::Acquire)
    };
    let aborted = offset_of!(Status, aborted);
    if waited_ns >= QUIET_NS {
        let (looked, now) =
            (comm.word::<u64>(Layout::LOOKED, Scope::Gpu), thread::now_ns() / LOOK_EVERY_NS);
        if looked.load(Ordering::Relaxed) < now
            && looked.fetch_max(now, Ordering::Relaxed) < now
            && (status(aborted) != 0
                || status(offset_of!(Status, first_gone)) != 0
                || status(offset_of!(Status, left)) != 0
                || status(offset_of!(Status, get_failed)) != 0)
        {
            comm.word::<u32>(Layout::NEWS, Scope::Gpu).store(1, Ordering::Relaxed);
        }
    }
    if warpwire_simt::ON_GPU && waited_ns >= LONG_NS {
        note_long_wait(comm);
    }
    let ask = waited_ns >= QUIET_NS && (waited_ns >= limit_ns || device(Layout::NEWS) != 0);
    let host = |offset| if ask { status(offset) } else { 0 };

    let poisoned = device(Layout::POISON) != 0 || host(aborted) != 0;
    if poisoned || waited_ns >= limit_ns {
        watch.note_given_up(comm, true);
    }
    if poisoned {
        return because(FaultKind::Aborted, NO_PEER);
    }
    let failed = match watch {
        Watch::NO_PEER => host(offset_of!(Status, get_failed)).checked_sub(1),
        Watch::ANY_PEER => match host(offset_of!(Status, first_gone)) {
            0 => device(Layout::FIRST_FAULTED).checked_sub(1).or_else(|| {
                let left = host(offset_of!(Status, left));
                let alone = waited_ns >= ALONE_NS && left != 0 && left + 1 == comm.header.size;
                alone.then_some(u32::from(comm.header.rank == 0))
            }),
            gone => Some(gone - 1),
        },
        Watch(peer) => {
            (device(Layout::FAULTED + 4 * peer) | host(Status::gone(peer)) != 0).then_some(peer)
        }
    };
    match failed {
        // The peer may have failed only because this rank aborted.
        Some(_) if status(aborted) != 0 => because(FaultKind::Aborted, NO_PEER),
        Some(peer) => because(FaultKind::PeerFailed, peer),
        None => (waited_ns >= limit_ns)
            .then(|| (FaultKind::Timeout, Interrupt::timeout(caller, limit_ns).cause)),
    }
}

/// Tells the host, which then looks for the causes of stalls. One thread does so every 16 ms.
#[inline(always)]
fn note_long_wait(comm: DevComm) {
    let (noted, now) = (comm.word::<u64>(Layout::NOTED, Scope::Gpu), thread::now_ns() >> 24);
    if noted.load(Ordering::Relaxed) < now && noted.fetch_max(now, Ordering::Relaxed) < now {
        let at = comm.header.status + offset_of!(Status, long_wait) as u64;
        // SAFETY: the word lies in the status, which outlives the launch.
        unsafe { Atomic::<u64>::global(at, Scope::System) }
            .store(now << 32 | u64::from(thread::grid_dim()), Ordering::Relaxed);
    }
}

/// Whether a count that wraps around has reached `least`.
#[inline(always)]
pub(crate) fn reached(value: u64, least: u64) -> bool {
    value.wrapping_sub(least).cast_signed() >= 0
}
