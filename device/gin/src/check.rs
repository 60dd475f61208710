//! Tells the emulator's race checker of each call, in the contract's terms. On a GPU all of this is nothing.

use bytemuck::Pod;
use warpwire_simt::check::{self, Quiet, note};
pub(crate) use warpwire_simt::check::{Ticket, is_on, quiet};
use warpwire_simt::event::{Barrier, Call, Event, Group, Members, Payload, Place, Transfer};
use warpwire_simt::thread;

use crate::gin::RELEASED;
use crate::notify::Words;
use crate::{Coop, CounterTick, Gin, Notify, Peer, SignalAdd, Span, Team, View};

/// Runs `accesses`. If `allowed`, the race checker does not see them, so use it where a race is harmless: for a load whose
/// value is dropped, or for stores that all write the same. On a GPU, and with the checker off, it only calls `accesses`.
///
/// Keep `accesses` to plain loads and stores. The checker would not see a `sync` or an atomic there either, and so would report
/// the accesses that those order.
///
/// ```
/// # use warpwire_device::{allow_races, prelude::*};
/// /// Threads past the end load the last element again, and drop it.
/// fn double(block: Block, values: Span<u32>) {
///     let (index, last) = (block.thread_rank(), values.len() - 1);
///     let value = allow_races(index > last, || values.load(index.min(last)));
///     if index <= last {
///         values.store(index, 2 * value);
///     }
/// }
/// ```
#[inline(always)]
pub fn allow_races<T>(allowed: bool, accesses: impl FnOnce() -> T) -> T {
    let _quiet = (is_on() && allowed).then(quiet);
    accesses()
}

#[inline(always)]
#[track_caller]
pub(crate) fn raw(bytes: Span<u8>, writes: bool) {
    if is_on() {
        check::access(&Event::Access {
            at: bytes.as_ptr() as u64,
            bytes: bytes.len() as u64,
            writes,
        });
    }
}

#[inline(always)]
fn group(coop: impl Coop) -> Group {
    Group { leader: thread::thread_idx() - coop.thread_rank() as u32, size: coop.size() as u32 }
}

#[inline(always)]
#[track_caller]
fn begin(coop: impl Coop, call: Call) {
    note(&Event::Begin(group(coop), call));
}

/// What is common to all transfers.
#[inline(always)]
#[track_caller]
fn transfer(
    (gin, coop, peer): (Gin, impl Coop, Peer),
    (payload, local): (Payload, u64),
    (remote, bytes): (Place, usize),
    (add, tick): (Option<SignalAdd>, Option<CounterTick>),
) {
    let (signal, addend, weak) = add.map(SignalAdd::for_checker).unwrap_or_default();
    let transfer = Transfer {
        payload,
        context: gin.context,
        peer: peer.0,
        local,
        remote,
        bytes: bytes as u64,
        signal,
        addend,
        weak,
        counter: tick.map_or(0, |tick| tick.0.local.address()),
        sharers: gin.sharers(),
        released: gin.has(RELEASED),
    };
    begin(coop, Call::Transfer(transfer));
}

#[inline(always)]
fn extent<T: Pod>(view: View<T>) -> (Place, usize) {
    (view.table.place(view.offset), view.len() * size_of::<T>())
}

/// Each thread calls this, or one of the next five, as it begins the call. It keeps the result until the call ends.
#[inline(always)]
#[track_caller]
pub(crate) fn put<T: Pod>(
    gin: Gin,
    coop: impl Coop,
    (peer, to): (Peer, View<T>),
    from: Span<T>,
    then: impl Notify,
) -> Quiet {
    if is_on() {
        transfer((gin, coop, peer), (Payload::Put, from.as_ptr() as u64), extent(to), then.split());
    }
    quiet()
}

#[inline(always)]
#[track_caller]
pub(crate) fn put_value<T: Pod>(
    gin: Gin,
    coop: impl Coop,
    (peer, to): (Peer, View<T>),
    value: T,
    then: impl Notify,
) -> Quiet {
    if is_on() {
        let mut bits = [0; 8];
        bits[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        let is_word = size_of::<T>() >= 4 && align_of::<T>() == size_of::<T>();
        let payload = if is_word { Payload::Word } else { Payload::Value };
        transfer((gin, coop, peer), (payload, u64::from_le_bytes(bits)), extent(to), then.split());
    }
    quiet()
}

#[inline(always)]
#[track_caller]
pub(crate) fn get<T: Pod>(
    gin: Gin,
    coop: impl Coop,
    (peer, from): (Peer, View<T>),
    to: Span<T>,
) -> Quiet {
    if is_on() {
        transfer((gin, coop, peer), (Payload::Get, to.as_ptr() as u64), extent(from), (None, None));
    }
    quiet()
}

#[inline(always)]
#[track_caller]
pub(crate) fn signal(gin: Gin, coop: impl Coop, peer: Peer, add: SignalAdd) -> Quiet {
    if is_on() {
        transfer((gin, coop, peer), (Payload::Signal, 0), Default::default(), add.split());
    }
    quiet()
}

#[inline(always)]
#[track_caller]
pub(crate) fn set(
    gin: Gin,
    coop: impl Coop,
    (peer, signal): (Peer, View<u64>),
    value: u64,
) -> Quiet {
    if is_on() {
        transfer((gin, coop, peer), (Payload::Set, value), extent(signal), (None, None));
    }
    quiet()
}

#[inline(always)]
#[track_caller]
pub(crate) fn atomic(gin: Gin, coop: impl Coop, (peer, word): (Peer, View<u64>)) -> Quiet {
    if is_on() {
        transfer((gin, coop, peer), (Payload::Atomic, 0), extent(word), (None, None));
    }
    quiet()
}

/// Each thread calls this once an atomic is answered. It synchronises the group for the checker, which sees nothing of the route.
#[inline(always)]
#[track_caller]
pub(crate) fn fetched(coop: impl Coop, (peer, word): (Peer, View<u64>)) {
    if is_on() {
        coop.sync();
        if coop.is_leader() {
            note(&Event::Fetched { peer: peer.0, word: extent(word).0 });
            note(&Event::Meet(group(coop)));
        }
    }
}

/// Each thread calls this before its group synchronises for a copy.
#[inline(always)]
#[track_caller]
pub(crate) fn copy<T: Pod>(coop: impl Coop, to: Span<T>, from: Span<T>) {
    if is_on() {
        let bytes = (to.len().min(from.len()) * size_of::<T>()) as u64;
        begin(coop, Call::Copy { to: to.as_ptr() as u64, from: from.as_ptr() as u64, bytes });
    }
}

/// For a copy that is made out of line, where the caller's place is not known.
#[inline(always)]
#[track_caller]
pub(crate) fn copy_by_threads(coop: impl Coop, to: Span<u8>, from: Span<u8>) -> Quiet {
    if is_on() && coop.thread_rank() + 1 == coop.size() {
        let bytes = to.len().min(from.len()) as u64;
        check::access(&Event::Copy { to: to.as_ptr() as u64, from: from.as_ptr() as u64, bytes });
    }
    quiet()
}

/// Each thread calls this before its group synchronises for a flush.
#[inline(always)]
#[track_caller]
pub(crate) fn flush(gin: Gin, coop: impl Coop) {
    if is_on() {
        begin(coop, Call::Flush { context: gin.context });
    }
}

/// And this after that.
#[inline(always)]
#[track_caller]
pub(crate) fn begin_flush(gin: Gin, coop: impl Coop) -> Ticket {
    if is_on() && coop.is_leader() { check::begin_flush(gin.context) } else { Ticket::default() }
}

/// And this before the group synchronises for the last time.
#[inline(always)]
#[track_caller]
pub(crate) fn flushed(coop: impl Coop, ticket: Ticket) {
    if is_on() && coop.is_leader() {
        check::flushed(ticket);
    }
}

/// Each thread calls this before its group synchronises for a wait.
#[inline(always)]
#[track_caller]
pub(crate) fn wait(coop: impl Coop, words: Words, least: u64) {
    if is_on() {
        begin(coop, Call::Wait { signal: words.address(), least });
    }
}

/// And this before the group synchronises for the last time, unless the wait has failed without a fault.
#[inline(always)]
#[track_caller]
pub(crate) fn reached(coop: impl Coop, words: Words, least: u64) {
    if is_on() && coop.is_leader() {
        note(&Event::Reached { signal: words.address(), least, exact: false });
    }
}

/// Returns `value`, which the calling thread has read from `words`.
#[inline(always)]
#[track_caller]
pub(crate) fn read(words: Words, value: u64) -> u64 {
    if is_on() {
        note(&Event::Reached { signal: words.address(), least: value, exact: true });
    }
    value
}

#[inline(always)]
#[track_caller]
pub(crate) fn reset(words: Words) {
    if is_on() {
        note(&Event::Reset { signal: words.address() });
    }
}

/// Each thread calls this between its block's synchronisations: before it arrives at a barrier of the grid, and once it has `passed`.
#[inline(always)]
#[track_caller]
pub(crate) fn grid(block: impl Coop, index: u32, passed: bool) {
    if is_on() && block.is_leader() {
        note(&Event::Grid { index, passed });
    }
}

/// Each thread calls this before its group synchronises to arrive at a barrier.
#[inline(always)]
#[track_caller]
pub(crate) fn arrive(coop: impl Coop, barrier: Barrier, team: Team) {
    if is_on() {
        let Team { list, first, stride, size, .. } = team;
        begin(coop, Call::Arrive(barrier, Members { list, first, stride, size }));
    }
}

/// And this once it has seen its share of the members arrive, before the group synchronises for the last time. The shares
/// leave out the first `skipped`, which fall to the leader here.
#[inline(always)]
#[track_caller]
pub(crate) fn arrived(coop: impl Coop, barrier: Barrier, team: Team, skipped: usize) {
    if is_on() {
        let own = (0..skipped).filter(|_| coop.is_leader());
        for steps in own.chain(coop.each(team.size() - skipped).map(|steps| steps + skipped)) {
            note(&Event::Arrived { barrier, peer: team.after(steps as u32).0 });
        }
    }
}
