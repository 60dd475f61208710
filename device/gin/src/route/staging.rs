//! Transfers whose local side the proxy cannot touch. The group copies them through the context's
//! staging, a piece at a time, so any size fits a fixed amount of memory.

use warpwire_abi::ring::{Position, Reservation, STAGING_UNIT};
use warpwire_abi::{Addition, Descriptor, Local, Place, Transfer};
use warpwire_simt::mem;

use super::ring;
use crate::caller::Caller;
use crate::fault::{Number, outcome_of};
use crate::wait::{self, Watch};
use crate::{Coop, Gin, Result, Span};

/// What the pieces of a transfer share. It has no `Option`, since the compiler would carry what a `None` leaves undefined
/// around the caller's loops, in registers.
pub(super) struct Whole {
    remote: Place,
    signal: Addition,
    peer: u32,
    signals: bool,
    deferred: bool,
}

impl Whole {
    #[inline(always)]
    pub(super) fn of(Descriptor { remote, signal, peer, deferred, .. }: Descriptor) -> Self {
        let none = Addition { at: Place::default(), value: 0, weak: false };
        Self { remote, signal: signal.unwrap_or(none), peer, signals: signal.is_some(), deferred }
    }

    /// The same, with its address hidden from the compiler, which then cannot keep its fields in registers from piece to piece.
    #[inline(always)]
    fn opaque(&self) -> &Self {
        // SAFETY: it is the same address.
        unsafe { &*(mem::pin(core::ptr::from_ref(self) as u64) as *const Self) }
    }

    /// Describes `bytes` from `start` on, of a transfer of `all`.
    #[inline(always)]
    fn part(&self, start: usize, bytes: usize, all: usize) -> Descriptor {
        // Even a weak signal covers every piece of its own put.
        let signal = Addition { weak: self.signal.weak && start == 0, ..self.signal };
        Descriptor {
            remote: Place { offset: self.remote.offset + start as u64, ..self.remote },
            bytes: bytes as u64,
            signal: (self.signals && start + bytes == all).then_some(signal),
            deferred: self.deferred,
            ..Descriptor::empty(self.peer)
        }
    }
}

/// One piece of a transfer, with its room in the ring and in staging.
struct Piece {
    room: Reservation,
    staged: Span<u8>,
}

impl Piece {
    /// Reserves the piece from `start` on of a `whole` of `all` bytes, with `extra` slots, and waits for credit.
    #[inline(always)]
    #[track_caller]
    fn take(
        gin: &mut Gin,
        coop: impl Coop,
        whole: &Whole,
        (start, all): (usize, usize),
        extra: u32,
    ) -> Result<Self> {
        let ring = ring::producer(*gin);
        let bytes = (all - start).min(ring.geometry.piece_bytes());
        let is_long = whole.part(start, bytes, all).encode().1.is_some();
        let slot = 1 + u32::from(is_long) + extra;
        let size = Position { slot, unit: (bytes as u32).div_ceil(STAGING_UNIT) };

        // A lane that has stopped would leave its share out, and a stopped leader would reserve nothing.
        coop.sync();
        outcome_of(coop.all(!gin.comm.faulted()))?;
        let (mut first, mut covered) = (0, true);
        if coop.is_leader() {
            gin.check_sharing();
            let room = ring.reserve(size);
            (first, covered) = (room.start.pack(), ring.covers(ring.cached_credit(), room));
        }
        let room = Reservation { start: Position::unpack(coop.broadcast(first)), size };
        if !coop.all(covered) {
            let waits =
                (gin.comm.header.timeout_ns, u64::from(gin.context) << 32 | u64::from(whole.peer));
            ring::await_credit_together(
                gin.comm.caller,
                coop,
                waits,
                (room.start.pack(), size.pack()),
            )?;
            // Looked up again, the ring needs no registers during the wait.
            *gin = Gin::new(gin.comm.caller.comm().with_timeout_ns(waits.0), gin.context);
        }

        let ring = ring::producer(*gin);
        let at = ring.memory.far + ring.geometry.staging(room.start.unit) as u64;
        // SAFETY: a piece fits the staging wherever it starts, and that outlives the launch.
        let staged = unsafe { Span::from_raw_parts(at as *mut u8, bytes) };
        Ok(Self { room, staged })
    }

    /// Publishes `descriptor` at `index`, after the accesses that the group has synchronised on.
    #[inline(always)]
    fn publish(gin: Gin, coop: impl Coop, index: u32, descriptor: Descriptor) {
        if coop.is_leader() {
            let ring = ring::producer(gin);
            ring.release();
            ring::publish(ring, index, descriptor.encode());
        }
    }

    /// Publishes `descriptor`, waits until its answer is in staging, lets the group `read` that, and frees it.
    ///
    /// The piece has reserved the slot of its release at the start. Reserved later, that slot could come behind one whose owner
    /// is waiting for the very staging that it frees.
    #[inline(always)]
    #[track_caller]
    fn fetch(
        &self,
        gin: Gin,
        coop: impl Coop,
        descriptor: Descriptor,
        waiting: &'static str,
        read: impl FnOnce(),
    ) -> Result<()> {
        let (Position { slot, unit }, Descriptor { peer, bytes, .. }) =
            (self.room.start, descriptor);
        let release = slot.wrapping_add(self.room.size.slot - 1);
        Self::publish(gin, coop, slot, descriptor);
        if let Err(why) = wait::leader_until(gin.comm, coop, Watch::NO_PEER, || {
            ring::producer(gin).completed(release)
        }) {
            why.raise(waiting, [peer.encode(), gin.context.encode()]);
        }
        outcome_of(coop.all(!gin.comm.faulted()))?;
        read();
        coop.sync();
        Self::publish(
            gin,
            coop,
            release,
            Descriptor { transfer: Transfer::Release(unit), bytes, ..Descriptor::empty(peer) },
        );
        Ok(())
    }
}

/// When this returns, `source` is free.
#[inline(never)]
#[track_caller]
pub(super) fn put(
    caller: Caller,
    context: u32,
    timeout_ns: u64,
    coop: impl Coop,
    whole: &Whole,
    source: Span<u8>,
) -> Result<()> {
    let (mut gin, mut sent) = (Gin::new(caller.comm().with_timeout_ns(timeout_ns), context), 0);
    while sent < source.len() {
        let Piece { room, staged } =
            Piece::take(&mut gin, coop, whole.opaque(), (sent, source.len()), 0)?;
        let local = source.slice(sent..sent + staged.len());
        staged.copy_share_anew(coop, local);
        coop.sync();
        let transfer = Transfer::Put(Local::Staging(room.start.unit));
        let descriptor = whole.opaque().part(sent, local.len(), source.len());
        Piece::publish(gin, coop, room.start.slot, Descriptor { transfer, ..descriptor });
        sent += local.len();
    }
    outcome_of(coop.all(!gin.comm.faulted()))
}

/// When this returns, `target` is filled.
#[inline(never)]
#[track_caller]
pub(super) fn get(
    caller: Caller,
    context: u32,
    timeout_ns: u64,
    coop: impl Coop,
    whole: &Whole,
    target: Span<u8>,
) -> Result<()> {
    let mut gin = Gin::new(caller.comm().with_timeout_ns(timeout_ns), context);
    let mut received = 0;
    while received < target.len() {
        let piece = Piece::take(&mut gin, coop, whole.opaque(), (received, target.len()), 1)?;
        let local = target.slice(received..received + piece.staged.len());
        let transfer = Transfer::Get(Local::Staging(piece.room.start.unit));
        let descriptor =
            Descriptor { transfer, ..whole.opaque().part(received, local.len(), target.len()) };
        let waiting = "waiting for a get from rank {} on context {}";
        piece.fetch(
            gin,
            coop,
            descriptor,
            waiting,
            #[inline(always)]
            || local.copy_share_anew(coop, piece.staged),
        )?;
        received += local.len();
    }
    outcome_of(coop.all(!gin.comm.faulted()))
}

/// Applies the leader's encoded `update`, and gives the leader the old value.
#[inline(never)]
#[track_caller]
pub(super) fn atomic(
    caller: Caller,
    context: u32,
    timeout_ns: u64,
    coop: impl Coop,
    whole: &Whole,
    update: [u64; 3],
) -> Result<u64> {
    let mut gin = Gin::new(caller.comm().with_timeout_ns(timeout_ns), context);
    let (piece, mut old) = (Piece::take(&mut gin, coop, whole, (0, 8), 1)?, 0);
    // SAFETY: the piece has a whole unit of staging, which is aligned.
    let words = unsafe { Span::from_raw_parts(piece.staged.as_ptr().cast::<[u64; 3]>(), 1) };
    if coop.is_leader() {
        words.store(0, update);
    }
    let descriptor = Descriptor {
        transfer: Transfer::Atomic(piece.room.start.unit),
        deferred: false,
        ..whole.part(0, 8, 8)
    };
    piece.fetch(gin, coop, descriptor, "waiting for an atomic on rank {} on context {}", || {
        if coop.is_leader() {
            old = words.load(0)[0];
        }
    })?;
    Ok(old)
}
