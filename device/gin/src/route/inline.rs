//! Short puts, whose payload travels in the ring itself. That takes no fence between the payload and the descriptor.
//!
//! A lone warp takes some nanoseconds for each instruction, so the caller encodes the descriptor, where most of that is
//! constant, and passes all in registers.

use warpwire_abi::ring::{Position, Producer, STAGING_UNIT};
use warpwire_abi::{Descriptor, Slot, Transfer};
use warpwire_simt::thread;

use super::ring::{self, RingMemory};
use crate::caller::Caller;
use crate::fault::outcome_of;
use crate::{Coop, Gin, Result, Span, Vec16};

/// A put is inline only if no thread has to fill more slots than this.
const SLOTS_PER_THREAD: usize = 4;

/// Makes the put if it is short enough. `source` is then free.
#[inline(always)]
#[track_caller]
pub(super) fn put(
    gin: Gin,
    coop: impl Coop,
    whole: Descriptor,
    source: Span<u8>,
) -> Option<Result<()>> {
    let (ring, comm) = (ring::producer(gin), gin.comm);
    let most =
        ring.geometry.inline_bytes().min(coop.size() * SLOTS_PER_THREAD * Slot::PAYLOAD_BYTES);
    let (Slot([a, b, c, d]), None) = Descriptor { transfer: Transfer::Inline(0), ..whole }.encode()
    else {
        return None;
    };
    (source.len() <= most).then(
        #[inline(always)]
        || {
            coop.sync();
            if coop.is_leader() {
                gin.check_sharing();
            }
            let (near, far, sizes) = ring::parts(ring);
            let waits =
                (comm.header.timeout_ns, u64::from(gin.context) << 32 | u64::from(whole.peer));
            send(comm.caller, coop, (near, far), sizes, (a, b), (c, d), source, waits)
        },
    )
}

#[inline(never)]
#[track_caller]
#[expect(
    clippy::too_many_arguments,
    reason = "anything larger than a pair would be passed in local memory"
)]
fn send(
    caller: Caller,
    coop: impl Coop,
    (near, far): (u64, u64),
    sizes: (u32, u32),
    (a, b): (u64, u64),
    (c, d): (u64, u64),
    source: Span<u8>,
    (timeout_ns, context_and_peer): (u64, u64),
) -> Result<()> {
    let ring: Producer<RingMemory> = ring::of_parts(near, far, sizes);
    let (bytes, mut index) = (source.len() as u32, coop.thread_rank() as u32);
    let slots = bytes.div_ceil(Slot::PAYLOAD_BYTES as u32);
    let size = Position { slot: 1 + slots, unit: bytes.div_ceil(STAGING_UNIT) };
    // The load, the atomic and the fence all travel at once. Only a fault, which poisons the devcomm, leaves the
    // reservation a hole in the ring.
    let (mut words, sound) = (payload(source, index), !caller.faulted());
    let (mut first, mut covered) = (0, true);
    if coop.is_leader() {
        let room = ring.reserve(size);
        (first, covered) = (room.start.pack(), ring.covers(ring.cached_credit_and_release(), room));
    }
    let start = Position::unpack(coop.broadcast(first));
    if !coop.all(covered && sound) {
        // A lane that has stopped would leave its slots out.
        outcome_of(coop.all(sound))?;
        ring::await_credit_together(
            caller,
            coop,
            (timeout_ns, context_and_peer),
            (start.pack(), size.pack()),
        )?;
    }
    if coop.is_leader() {
        ring.publish(start.slot, Descriptor::staged_at(Slot([a, b, c, d]), start.unit));
    }
    while index < slots {
        thread::keep_rolled();
        ring.publish(start.slot.wrapping_add(1 + index), Slot::carrying(words));
        index += coop.size() as u32;
        words = payload(source, index);
    }
    // The leader may go on to say that the source is free.
    coop.sync();
    Ok(())
}

/// What inline slot `index` carries of `source`.
#[inline(always)]
fn payload(source: Span<u8>, index: u32) -> [u64; 2] {
    let start = (index as usize * Slot::PAYLOAD_BYTES).min(source.len());
    let part = source.slice(start..source.len().min(start + Slot::PAYLOAD_BYTES));
    if let Some(vector) = part.cast::<Vec16>().filter(|vector| vector.len() == 1) {
        return bytemuck::cast(vector.load(0));
    }
    bytemuck::cast((0..part.len()).fold(0, |all, at| {
        thread::keep_rolled();
        all | u128::from(part.load(at)) << (8 * (at % 16))
    }))
}
