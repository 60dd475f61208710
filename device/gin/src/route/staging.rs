//! Transfers whose local side the proxy cannot touch. The group copies them through the context's
//! staging, a piece at a time, so any size fits a fixed amount of memory.

use warpwire_abi::ring::{Position, Reservation, STAGING_UNIT};
use warpwire_abi::{Addition, Descriptor, Local, Place, Transfer};

use super::ring;
use crate::caller::Caller;
use crate::fault::{Number, outcome_of};
use crate::wait::{self, Watch};
use crate::{Coop, Gin, Result, Span};

/// One piece of a transfer, with its room in the ring and in staging.
struct Piece {
    descriptor: Descriptor,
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
        whole: &Descriptor,
        local: Span<u8>,
        start: usize,
        extra: u32,
    ) -> Result<Self> {
        let ring = ring::producer(gin);
        let bytes = (local.len() - start).min(ring.geometry.piece_bytes());
        let last = start + bytes == local.len();
        let descriptor = Descriptor {
            remote: Place { offset: whole.remote.offset + start as u64, ..whole.remote },
            bytes: bytes as u64,
            // Even a weak signal covers every piece of its own put.
            signal: whole
                .signal
                .filter(|_| last)
                .map(|add| Addition { weak: add.weak && start == 0, ..add }),
            ..*whole
        };
        let slot = 1 + u32::from(descriptor.encode().1.is_some()) + extra;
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
            ring::await_credit(gin, coop, whole.peer, room);
            outcome_of(coop.all(!gin.comm.faulted()))?;
        }

        let at = ring.memory.far + ring.geometry.staging(room.start.unit) as u64;
        // SAFETY: a piece fits the staging wherever it starts, and that outlives the launch.
        let staged = unsafe { Span::from_raw_parts(at as *mut u8, bytes) };
        Ok(Self { descriptor, room, local: local.slice(start..start + bytes), staged })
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
    whole: &Descriptor,
    source: Span<u8>,
) -> Result<()> {
    let gin = Gin::new(caller.comm().with_timeout_ns(timeout_ns), context);
    let mut sent = 0;
    while sent < source.len() {
        let Piece { descriptor, room, local, staged } =
            Piece::take(gin, coop, whole, source, sent, 0)?;
        staged.copy_share(coop, local);
        coop.sync();
        let transfer = Transfer::Put(Local::Staging(room.start.unit));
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
    whole: &Descriptor,
    target: Span<u8>,
) -> Result<()> {
    let gin = Gin::new(caller.comm().with_timeout_ns(timeout_ns), context);
    let mut received = 0;
    while received < target.len() {
        let Piece { descriptor, room, local, staged } =
            Piece::take(gin, coop, whole, target, received, 1)?;
        let (Position { slot, unit }, peer) = (room.start, whole.peer);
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
