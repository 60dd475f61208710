//! Transfers whose local side the proxy cannot touch. The group copies them through the context's
//! staging, a piece at a time, so any size fits a fixed amount of memory.

use warpwire_abi::ring::{Position, Reservation, STAGING_UNIT};
use warpwire_abi::{Addition, Descriptor, Local, Place, Transfer};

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
    /// The piece of the caller's memory, and its staging.
    local: Span<u8>,
    staged: Span<u8>,
}

impl Piece {
    /// Reserves the piece of `whole` from `start` on, with `extra` slots, and waits for credit.
    #[inline(always)]
    #[track_caller]
    fn take(
        gin: Gin,
        coop: impl Coop,
        whole: &Whole,
        local: Span<u8>,
        start: usize,
        extra: u32,
    ) -> Result<Self> {
        let ring = ring::producer(gin);
        let bytes = (local.len() - start).min(ring.geometry.piece_bytes());
        let is_long = whole.part(start, bytes, local.len()).encode().1.is_some();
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
        }

        let at = ring.memory.far + ring.geometry.staging(room.start.unit) as u64;
        // SAFETY: a piece fits the staging wherever it starts, and that outlives the launch.
        let staged = unsafe { Span::from_raw_parts(at as *mut u8, bytes) };
        Ok(Self { room, local: local.slice(start..start + bytes), staged })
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
    let gin = Gin::new(caller.comm().with_timeout_ns(timeout_ns), context);
    let mut sent = 0;
    while sent < source.len() {
        let Piece { room, local, staged } = Piece::take(gin, coop, whole, source, sent, 0)?;
        staged.copy_share(coop, local);
        coop.sync();
        let transfer = Transfer::Put(Local::Staging(room.start.unit));
        let descriptor = whole.part(sent, local.len(), source.len());
        Piece::publish(gin, coop, room.start.slot, Descriptor { transfer, ..descriptor });
        sent += local.len();
    }
    outcome_of(coop.all(!gin.comm.faulted()))
}

/// When this returns, `target` is filled.
///
/// Each piece reserves the slot of its release at the start. Reserved later, that slot could come
/// behind one whose owner is waiting for the very staging that it frees.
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
    let gin = Gin::new(caller.comm().with_timeout_ns(timeout_ns), context);
    let mut received = 0;
    while received < target.len() {
        let Piece { room, local, staged } = Piece::take(gin, coop, whole, target, received, 1)?;
        let (Position { slot, unit }, peer) = (room.start, whole.peer);
        let descriptor = whole.part(received, local.len(), target.len());
        let release = slot.wrapping_add(room.size.slot - 1);
        Piece::publish(
            gin,
            coop,
            slot,
            Descriptor { transfer: Transfer::Get(Local::Staging(unit)), ..descriptor },
        );
        if let Err(why) = wait::leader_until(gin.comm, coop, Watch::NO_PEER, || {
            ring::producer(gin).completed(release)
        }) {
            why.raise(
                "waiting for a get from rank {} on context {}",
                [peer.encode(), context.encode()],
            );
        }
        outcome_of(coop.all(!gin.comm.faulted()))?;
        local.copy_share(coop, staged);
        coop.sync();
        let freed = Descriptor {
            transfer: Transfer::Release(unit),
            bytes: descriptor.bytes,
            ..Descriptor::empty(peer)
        };
        Piece::publish(gin, coop, release, freed);
        received += local.len();
    }
    outcome_of(coop.all(!gin.comm.faulted()))
}
