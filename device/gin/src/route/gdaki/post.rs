//! How many producers share one send queue.
//!
//! A producer *reserves* slots with one atomic, waits until their last requests have completed, and
//! writes its own. Then it waits for its *turn*, which passes on in the order of the slots. Only the
//! holder of the turn rings the doorbell, so that needs no lock and never goes backwards. A holder who
//! sees others in line leaves the doorbell to them.
//!
//! No reservation exceeds half the queue, and a holder always rings once half is unrung. So whatever a
//! producer is waiting to overwrite will be rung without its help.

use warpwire_abi::gdaki::{Segment, Tick, Turn};
use warpwire_abi::mlx5::{self, Keyed, MAX_MESSAGE_BYTES, Request};
use warpwire_simt::{WARP_SIZE, atomic, mem, thread, warp};

use super::completion;
use super::queue::Queue;
use crate::{Atomic, Ordering, Scope, Vec16, fence};

/// Nothing moves.
pub(super) const NONE: u32 = 0;
/// The local offset is itself the data.
pub(super) const VALUE: u32 = 1;
/// The local offset is the address of data that fits a request.
pub(super) const INLINE: u32 = 2;
pub(super) const WRITE: u32 = 3;
pub(super) const READ: u32 = 4;
pub(super) const DUMP: u32 = 5;
pub(super) const NOP: u32 = 6;
pub(super) const KIND: u32 = 7;

/// The doorbell must not wait for a later operation.
pub(super) const URGENT: u32 = 8;
/// Only this block uses the queue just now.
pub(super) const IN_BLOCK: u32 = 16;
/// No other lane of the warp does.
pub(super) const ALONE: u32 = 32;

const NO_COUNTER: u32 = u32::MAX;
/// In place of a position: there has been a fault.
const FAILED: u64 = u64::MAX;

/// A transfer and then an addition, either of which can be absent.
///
/// A place is the address of its first [`Segment`] of keys, and an offset. Without keys, the local one
/// lies in staging, and there is no signal.
#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub(super) queue: Queue,
    /// The kind, and flags.
    pub(super) how: u32,
    pub(super) timeout_ns: u64,
    pub(super) remote: (u64, u64),
    pub(super) local: (u64, u64),
    pub(super) bytes: u64,
    pub(super) signal: (u64, u64),
    pub(super) value: u64,
    pub(super) counter: u32,
}

impl Operation {
    #[inline(always)]
    pub(super) fn new(queue: Queue, how: u32, timeout_ns: u64) -> Self {
        let nowhere = (0, 0);
        Self {
            queue,
            how,
            timeout_ns,
            remote: nowhere,
            local: nowhere,
            bytes: 0,
            signal: nowhere,
            value: 0,
            counter: NO_COUNTER,
        }
    }

    #[inline(always)]
    pub(super) fn with(self, kind: u32, local: (u64, u64)) -> Self {
        Self { how: self.how | kind, local, ..self }
    }

    /// Posts from the calling thread, and returns the position after its last request.
    #[inline(always)]
    #[track_caller]
    pub(super) fn post(self) -> u64 {
        let Self { queue, how, timeout_ns, remote, local, bytes, signal, value, counter } = self;
        post(queue, (how, counter), (timeout_ns, bytes), remote, local, signal, value)
    }
}

/// Takes scalars and pairs only, which are passed in registers.
#[inline(never)]
#[track_caller]
fn post(
    queue: Queue,
    (how, counter): (u32, u32),
    (timeout_ns, mut bytes): (u64, u64),
    mut remote: (u64, u64),
    mut local: (u64, u64),
    signal: (u64, u64),
    value: u64,
) -> u64 {
    let kind = how & KIND;
    if kind == NONE && signal.0 == 0 {
        return 0;
    }
    let staged = |address| Keyed { address, key: queue.staging_key() as u32 };
    let word = if signal.0 == 0 { Keyed::default() } else { locate(queue, signal, true).0 };
    loop {
        thread::keep_rolled();
        let (far, far_room) =
            if bytes == 0 { (Keyed::default(), 0) } else { locate(queue, remote, false) };
        let (near, near_room) =
            if local.0 == 0 { (staged(local.1), bytes) } else { locate(queue, local, false) };
        let piece = bytes.min(far_room).min(near_room).min(MAX_MESSAGE_BYTES) as u32;
        let last = u64::from(piece) == bytes;
        let (moves, adds) = (kind != NONE, last && signal.0 != 0);

        let batch = Batch::reserve(queue, how, timeout_ns, u32::from(moves) + u32::from(adds));
        if batch.mine == FAILED {
            return FAILED;
        }
        let after = batch.mine + u64::from(moves);
        if moves {
            let request = match kind {
                WRITE => Request::write(far, near, piece),
                READ => Request::read(near, far, piece),
                DUMP => Request::dump(staged(0)),
                NOP => Request::nop(),
                _ => Request::inline_write(far, payload(kind, local.1, piece), piece),
            };
            write(queue, batch.mine, request);
            note(queue, kind, batch.mine, if last { counter } else { NO_COUNTER });
        }
        if adds {
            write(queue, after, Request::fetch_add(word, value, staged(0)));
        }
        batch.submit(queue, how, timeout_ns);
        if last {
            return after + u64::from(adds);
        }
        (bytes, remote.1) = (bytes - u64::from(piece), remote.1 + u64::from(piece));
        local.1 =
            if kind == VALUE { local.1 >> (8 * (piece % 8)) } else { local.1 + u64::from(piece) };
    }
}

/// How the NIC knows a place, and how many bytes follow it in its segment.
#[inline(always)]
fn locate(queue: Queue, (mut keys, offset): (u64, u64), strict: bool) -> (Keyed, u64) {
    const { assert!(size_of::<Segment>() == 24) };
    loop {
        thread::keep_rolled();
        // SAFETY: the last segment has no end, and the table changes only while no kernel uses it.
        let word = |index: u64| unsafe { mem::load_constant((keys + 8 * index) as *const u64) };
        let (end, base, both) = (word(0), word(1), word(2));
        if offset < end {
            let key = if strict { both >> 32 } else { both } as u32;
            return (Keyed { address: base + offset, key }, end - offset);
        }
        keys += queue.ranks() * size_of::<Segment>() as u64;
    }
}

/// The first `bytes` bytes of a value, or of what lies at an address.
#[inline(always)]
fn payload(kind: u32, local: u64, bytes: u32) -> [u32; 7] {
    if kind == VALUE {
        let value = local & u64::MAX >> (64 - 8 * bytes);
        return [value as u32, (value >> 32) as u32, 0, 0, 0, 0, 0];
    }
    let whole = local.is_multiple_of(4) && bytes.is_multiple_of(4);
    // Nothing here is indexed by a variable, which would put the words in local memory.
    let word = |start: u32| {
        // SAFETY: the caller's span has that many bytes.
        unsafe {
            match bytes.saturating_sub(start).min(4) {
                4 if whole => mem::load((local + u64::from(start)) as *const u32),
                count => (0..count).fold(0, |word, at| {
                    thread::keep_rolled();
                    word | u32::from(mem::load((local + u64::from(start + at)) as *const u8))
                        << (8 * at)
                }),
            }
        }
    };
    [word(0), word(4), word(8), word(12), word(16), word(20), word(24)]
}

#[inline(always)]
fn write(queue: Queue, position: u64, request: Request) {
    let slot = queue.request(position) as *mut Vec16;
    let [a, b, c, d] = request.at(queue.pair() as u32, position);
    // SAFETY: the slot is this producer's, and lies in the ring.
    unsafe {
        mem::store(slot, Vec16(a));
        mem::store(slot.add(1), Vec16(b));
        mem::store(slot.add(2), Vec16(c));
        mem::store(slot.add(3), Vec16(d));
    }
}

/// Keeps the books of flushes and counters. The turn releases this to whoever sees the completion.
#[inline(always)]
fn note(queue: Queue, kind: u32, position: u64, counter: u32) {
    let latest = match kind {
        READ => queue.read(),
        DUMP => queue.dumped(),
        _ if counter == NO_COUNTER => return,
        _ => {
            queue.tick(position).store(Tick::pack(position, counter), Ordering::Relaxed);
            queue.ticking()
        }
    };
    // A flush that acquires a dump's position must also see its reservation.
    latest
        .fetch_max(position + 1, if kind == DUMP { Ordering::Release } else { Ordering::Relaxed });
}

/// The slots of the lanes of a warp that post to one queue at once.
#[derive(Clone, Copy)]
struct Batch {
    lanes: u32,
    leads: bool,
    urgent: bool,
    slots: u32,
    /// The position of this lane's first slot, which for the leader is the batch's; or [`FAILED`].
    mine: u64,
    /// What the leader saw when it reserved.
    turn: u64,
}

impl Batch {
    #[inline(always)]
    #[track_caller]
    fn reserve(queue: Queue, how: u32, timeout_ns: u64, slots: u32) -> Self {
        let me = 1 << (thread::thread_idx() % WARP_SIZE);
        let alone =
            Self { lanes: me, leads: true, urgent: how & URGENT != 0, slots, mine: 0, turn: 0 };
        let (mut batch, mut before) = (alone, 0);
        let active = if how & ALONE != 0 { me } else { warp::active_mask() };
        if active != me {
            // Queues lie within 4 GiB, and are aligned to more than the flags.
            let lanes = warp::match_any(active, queue.0 as u32 | how & IN_BLOCK);
            let (doubles, urgent) =
                (warp::ballot(active, slots > 1), warp::ballot(active, alone.urgent));
            let slots_of = |lanes: u32| lanes.count_ones() + (lanes & doubles).count_ones();
            if u64::from(slots_of(lanes)) <= queue.depth() / 2 {
                before = slots_of(lanes & (me - 1));
                batch = Self {
                    lanes,
                    leads: before == 0,
                    urgent: urgent & lanes != 0,
                    slots: slots_of(lanes),
                    ..alone
                };
            }
        }
        // Whatever happened before any lane's call must be ahead of the whole reservation.
        batch.sync();
        if batch.leads {
            // These travel together. The last acquires the `fetch_max` or exchange in `reach`.
            batch.mine = queue.reserved().fetch_add(batch.slots.into(), Ordering::Relaxed);
            batch.turn = queue.turn().load(Ordering::Relaxed);
            let (end, completed) =
                (batch.mine + u64::from(batch.slots), queue.completed().load(Ordering::Acquire));
            if end > completed + queue.depth() && !await_room(queue, timeout_ns, end) {
                batch.mine = FAILED;
            }
        }
        if batch.lanes != me {
            batch.sync();
            let leader = batch.lanes.trailing_zeros();
            let half = |shift: u32| {
                u64::from(warp::shuffle(batch.lanes, (batch.mine >> shift) as u32, leader))
            };
            batch.mine = (half(0) | half(32) << 32).saturating_add(before.into());
        }
        batch
    }

    #[inline(always)]
    #[track_caller]
    fn sync(self) {
        if !self.lanes.is_power_of_two() {
            warp::sync_warp(self.lanes);
        }
    }

    /// Takes the turn once every lane has written, rings if that is due, and passes the turn on.
    #[inline(always)]
    #[track_caller]
    fn submit(self, queue: Queue, how: u32, timeout_ns: u64) {
        self.sync();
        if !self.leads {
            return;
        }
        let (mut turn, end, mut last_in_line) =
            (Turn::unpack(self.turn), self.mine + u64::from(self.slots), true);
        if turn.ready != self.mine as u32 {
            turn = Turn::unpack(await_turn(queue, timeout_ns, self.mine as u32));
            if turn.ready != self.mine as u32 {
                return;
            }
            last_in_line = queue.reserved().load(Ordering::Relaxed) == end;
        }
        let mut next = Turn {
            ready: end as u32,
            unrung: turn.unrung + self.slots,
            owed: turn.owed || self.urgent,
        };
        if (next.owed && last_in_line) || u64::from(next.unrung) >= queue.depth() / 2 {
            ring(queue, end);
            (next.unrung, next.owed) = (0, false);
        }
        // This acquires the last holder's requests, and releases them with ours, and the doorbell, to the next.
        fence(Ordering::AcqRel, if how & IN_BLOCK != 0 { Scope::Block } else { Scope::Gpu });
        queue.turn().store(next.pack(), Ordering::Relaxed);
    }
}

/// Tells the NIC of every request before `submitted`.
#[inline(always)]
fn ring(queue: Queue, submitted: u64) {
    // This acquires the earlier holders' requests and sources, and releases all to the NIC or the CPU.
    fence(Ordering::AcqRel, Scope::System);
    // SAFETY: the record and the doorbell outlive the launch.
    unsafe {
        if queue.record() == 0 {
            return Atomic::global(queue.doorbell(), Scope::System)
                .store(submitted, Ordering::Relaxed);
        }
        let record = Atomic::global(queue.record() + mlx5::SEND_RECORD, Scope::System);
        record.store(mlx5::record(submitted), Ordering::Relaxed);
        // The NIC may read the record as soon as it is rung.
        fence(Ordering::Release, Scope::System);
        atomic::store_register(
            queue.doorbell() as *mut u64,
            mlx5::doorbell(queue.pair() as u32, submitted),
        );
    }
}

/// Waits until the slots before `end` are free.
#[inline(never)]
#[track_caller]
fn await_room(queue: Queue, timeout_ns: u64, end: u64) -> bool {
    let needed = end - queue.depth();
    // Looking further ahead saves the next producers the trouble.
    completion::reach(queue, needed + queue.depth() / 4)
        || queue.wait(timeout_ns, "waiting for room in the queue of context {} to rank {}", || {
            completion::reach(queue, needed)
        })
}

/// Returns the [`Turn`], which after a fault is somebody else's.
#[inline(never)]
#[track_caller]
fn await_turn(queue: Queue, timeout_ns: u64, first: u32) -> u64 {
    let mut turn = 0;
    queue.wait(
        timeout_ns,
        "waiting for earlier producers in the queue of context {} to rank {}",
        || {
            turn = queue.turn().load(Ordering::Relaxed);
            Turn::unpack(turn).ready == first
        },
    );
    turn
}

/// Posts a request that needs no places, unless the queue is full and the caller does not `insist`.
#[inline(always)]
#[track_caller]
pub(super) fn bare(queue: Queue, kind: u32, timeout_ns: u64, insist: bool) -> bool {
    let has_room = || {
        let end = queue.reserved().load(Ordering::Relaxed) + 1;
        completion::reach(queue, end.saturating_sub(queue.depth()))
    };
    (insist || has_room())
        && Operation::new(queue, kind | URGENT | ALONE, timeout_ns).post() != FAILED
}
