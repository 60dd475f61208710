//! Turns an operation into work requests.

use warpwire_abi::gdaki::{Segment, Tick};
use warpwire_abi::mlx5::{Keyed, MAX_MESSAGE_BYTES, Request};
use warpwire_simt::{Sharers, mem, thread};

use super::batch::{ALONE, Batch, FAILED, IN_BLOCK, write};
use super::queue::Queue;
use crate::gin::check_sharers;
use crate::{Ordering, Scope, fence};

/// Nothing moves.
pub(super) const NONE: u32 = 0;
/// The local offset is itself the data.
pub(super) const VALUE: u32 = 1;
/// The local offset is the address of data that fits a request.
pub(super) const INLINE: u32 = 2;
pub(super) const WRITE: u32 = 3;
pub(super) const READ: u32 = 4;
pub(super) const KIND: u32 = 7;

const NO_COUNTER: u32 = u32::MAX;

/// A transfer and then an addition, either of which can be absent.
///
/// A place is the address of its first [`Segment`] of keys, and an offset. Without keys, the local one
/// lies in staging, and there is no signal.
#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub(super) queue: Queue,
    /// The kind, and a batch's flags.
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

    /// Posts from the calling thread, and returns the position after its last request, or
    /// [`FAILED`] if there is none.
    #[inline(always)]
    #[track_caller]
    pub(super) fn post(self) -> u64 {
        let Self {
            queue,
            how,
            timeout_ns,
            mut remote,
            mut local,
            mut bytes,
            signal,
            value,
            counter,
        } = self;
        let sharers = Sharers { in_block: how & IN_BLOCK != 0, alone: how & ALONE != 0 };
        check_sharers(queue.context() as u32, sharers);
        loop {
            thread::keep_rolled();
            let (end, moved) =
                piece(queue, (how, counter), (timeout_ns, bytes), remote, local, signal, value);
            if end == FAILED || (end != 0 && u64::from(moved) == bytes) {
                return end;
            }
            (bytes, remote.1) = (bytes - u64::from(moved), remote.1 + u64::from(moved));
            local.1 = if how & KIND == VALUE {
                local.1 >> (8 * (moved % 8))
            } else {
                local.1 + u64::from(moved)
            };
        }
    }
}

/// Posts as much as one request can move, and after the last piece the addition. Returns the position
/// after them and the bytes moved. The position is zero if the batch had no room for this lane, which tries
/// again.
///
/// It takes scalars and pairs only, which are passed in registers.
#[inline(never)]
#[track_caller]
fn piece(
    queue: Queue,
    (how, counter): (u32, u32),
    (timeout_ns, bytes): (u64, u64),
    remote: (u64, u64),
    local: (u64, u64),
    signal: (u64, u64),
    value: u64,
) -> (u64, u32) {
    let kind = how & KIND;
    if kind == NONE && signal.0 == 0 {
        return (FAILED, 0);
    }
    let staged = |address| Keyed { address, key: queue.staging_key() as u32 };
    // The three loads travel together. In place of absent keys, they read the queue's constants.
    let first = |keys: u64| segment(if keys == 0 { queue.address } else { keys });
    let (of_signal, of_remote, of_local) = (first(signal.0), first(remote.0), first(local.0));
    let (mut word, mut far, mut far_room) = (Keyed::default(), Keyed::default(), 0);
    let (mut near, mut near_room) = (staged(local.1), bytes);
    if signal.0 != 0 {
        let found = locate(queue, signal, of_signal);
        word = Keyed { address: found.base + signal.1, key: found.strict_key };
    }
    if bytes != 0 {
        let found = locate(queue, remote, of_remote);
        (far, far_room) =
            (Keyed { address: found.base + remote.1, key: found.key }, found.end - remote.1);
    }
    if local.0 != 0 {
        let found = locate(queue, local, of_local);
        (near, near_room) =
            (Keyed { address: found.base + local.1, key: found.key }, found.end - local.1);
        if found.is_in_host() {
            // The NIC reads this source without passing through the GPU.
            fence(Ordering::Release, Scope::System);
        }
    }
    let piece = bytes.min(far_room).min(near_room).min(MAX_MESSAGE_BYTES) as u32;
    let last = u64::from(piece) == bytes;
    let (moves, adds, counter) =
        (kind != NONE, last && signal.0 != 0, if last { counter } else { NO_COUNTER });

    let (batch, mut outcome) =
        (Batch::form(queue, how, u32::from(moves) + u32::from(adds)), (0, 0));
    if batch.admits_me() {
        let batch = batch.reserve(queue, timeout_ns);
        outcome = (batch.mine.saturating_add(u64::from(moves) + u64::from(adds)), piece);
        if batch.mine != FAILED {
            if moves {
                let request = match kind {
                    WRITE => Request::write(far, near, piece),
                    READ => Request::read(near, far, piece),
                    _ => Request::inline_write(far, payload(kind, near.address, piece), piece),
                };
                write(queue, batch.mine, request);
                note(queue, kind, batch.mine, counter);
            }
            if adds {
                write(
                    queue,
                    batch.mine + u64::from(moves),
                    Request::fetch_add(word, value, staged(0)),
                );
            }
            batch.submit(queue, how, timeout_ns);
        }
    }
    batch.part();
    outcome
}

#[inline(always)]
fn segment(at: u64) -> Segment {
    const { assert!(size_of::<Segment>() == 24) };
    // SAFETY: a table of keys changes only while no kernel uses it.
    let word = |index: u64| mem::pin(unsafe { mem::load_constant((at + 8 * index) as *const u64) });
    let (end, base, keys) = (word(0), word(1), word(2));
    Segment { end, base, key: keys as u32, strict_key: (keys >> 32) as u32 }
}

/// The NIC's name for a word that takes atomics.
#[inline(always)]
pub(super) fn strict(queue: Queue, word: (u64, u64)) -> Keyed {
    let found = locate(queue, word, segment(word.0));
    Keyed { address: found.base + word.1, key: found.strict_key }
}

/// The segment that holds a place, given the first. The last has no end.
#[inline(always)]
fn locate(queue: Queue, (mut keys, offset): (u64, u64), mut found: Segment) -> Segment {
    while offset >= found.end {
        thread::keep_rolled();
        keys += (queue.ranks() + 1) * size_of::<Segment>() as u64;
        found = segment(keys);
    }
    found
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

/// Records what flushes and counters need to know of a request. Advancing the ready index releases this to
/// whoever sees the completion.
#[inline(always)]
fn note(queue: Queue, kind: u32, position: u64, counter: u32) {
    if kind == READ {
        queue.read().fetch_max(position + 1, Ordering::Relaxed);
    } else if counter != NO_COUNTER {
        queue.tick(position).store(Tick::pack(position, counter), Ordering::Relaxed);
        queue.ticking().fetch_max(position + 1, Ordering::Relaxed);
    }
}
