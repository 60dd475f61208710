//! Reading completions. Whoever needs one does so, and ticks the counters that it passes.

use core::mem::offset_of;

use warpwire_abi::gdaki::{Failure, Tick};
use warpwire_abi::mlx5::{Syndrome, Tail};
use warpwire_abi::{FaultKind, Status};
use warpwire_simt::thread;

use super::deferral;
use super::queue::Queue;
use crate::caller::Caller;
use crate::notify::Words;
use crate::{Atomic, Counter, DevComm, Ordering, Scope};

/// Whether all before `position` has completed, well or badly. It does not wait.
#[inline(never)]
pub(super) fn reach(queue: Queue, position: u64) -> bool {
    // This acquires the updates below.
    let mut done = queue.completed().load(Ordering::Acquire);
    if done >= position {
        return true;
    }
    // Further on, an old completion could pass for a new one.
    let farthest = position.min(done + queue.depth());
    // Requests complete in order, and after a failure all fail. So one can speak for all before it.
    match outcome(queue, farthest - 1) {
        _ if queue.ticking().load(Ordering::Relaxed) > done => {}
        None => return false,
        Some(false) => {}
        Some(true) => {
            queue.completed().fetch_max(farthest, Ordering::Release);
            return farthest == position;
        }
    }
    while done < position
        && let Some(succeeded) = outcome(queue, done)
    {
        thread::keep_rolled();
        // Both are read first, since the slot can be reused once it counts as completed.
        let tick = Tick::unpack(queue.tick(done).load(Ordering::Relaxed), done);
        if !succeeded {
            fail(queue, done);
        }
        match queue.completed().compare_exchange(done, done + 1, Ordering::AcqRel) {
            Ok(_) => {
                tick.into_iter()
                    .for_each(|index| Counter::new(queue.caller.comm(), index).tick().now());
                done += 1;
            }
            Err(further) => done = further,
        }
    }
    done >= position
}

/// This acquires what the NIC did before it wrote the completion, and what the producers did before
/// they rang.
#[inline(always)]
fn outcome(queue: Queue, position: u64) -> Option<bool> {
    Tail(queue.completion(position, Tail::OFFSET).load(Ordering::Acquire))
        .outcome(position, queue.depth() as u32)
}

/// Records the queue's first failure. If the peer did not answer, the host decides what that means: the peer
/// may simply have left, and then puts to it count as done.
#[inline(always)]
fn fail(queue: Queue, position: u64) {
    let syndrome =
        Syndrome::decode(queue.completion(position, Syndrome::OFFSET).load(Ordering::Relaxed));
    let first = queue.failure().compare_exchange(
        0,
        Failure { position, syndrome }.pack(),
        Ordering::Relaxed,
    );
    if first.is_ok() && syndrome.is_silence() {
        // SAFETY: the word outlives the launch.
        unsafe { Atomic::global(queue.silence(), Scope::System) }
            .store(u32::from(syndrome.0), Ordering::Relaxed);
    }
}

/// The kind and cause of a fault, if the queue has failed in any other way, or if `gets` matter and one has.
#[inline(always)]
pub(super) fn fault(queue: Queue, gets: bool) -> Option<(FaultKind, u32)> {
    let Failure { position, syndrome } = Failure::unpack(queue.failure().load(Ordering::Relaxed))?;
    if !syndrome.is_silence() && !has_died(queue, syndrome) {
        return Some((FaultKind::Nic, syndrome.0.into()));
    }
    (gets && queue.read().load(Ordering::Relaxed) > position)
        .then(|| (FaultKind::PeerFailed, queue.peer() as u32))
}

/// Raises the [`fault`] that the caller has found.
#[cold]
#[inline(never)]
#[track_caller]
pub(super) fn explain(queue: Queue) {
    if let Some((kind, cause)) = fault(queue, true) {
        let message = match kind {
            FaultKind::Nic => "a request of context {} to rank {} failed",
            _ => "a get of context {} from rank {} was not answered",
        };
        queue.caller.raise_as(kind, cause, message, queue.names());
    }
}

/// A process that is killed loses its keys before its queue pairs, so its last answer can be an access
/// error. The news of its death then follows at once. But the peer may also have given up because this
/// error silenced the queue pair, so it is kept for the report. The host flushes the requests to a peer that is gone.
#[cold]
#[inline(never)]
fn has_died(queue: Queue, syndrome: Syndrome) -> bool {
    const GRACE_NS: u64 = 200_000_000;
    let (status, peer) = (queue.caller.comm().header.status, queue.peer() as u32);
    // SAFETY: the words lie in the status, which outlives the launch.
    let word = |at: usize| unsafe { Atomic::<u32>::global(status + at as u64, Scope::System) };
    let since = thread::now_ns();
    while (syndrome.is_remote_access() || syndrome.is_flushed())
        && thread::now_ns() - since < GRACE_NS
    {
        if word(Status::gone(peer)).load(Ordering::Relaxed) != 0 {
            let refused = peer << 16 | u32::from(syndrome.0);
            if syndrome.is_remote_access() {
                word(offset_of!(Status, refused)).store(refused, Ordering::Relaxed);
            }
            return true;
        }
        thread::pause();
    }
    false
}

/// Tells those who wait for `counter` to look at `queue`.
#[inline(always)]
pub(super) fn expect_tick(comm: DevComm, counter: Counter, queue: Queue) {
    let index = (queue.address - comm.header.queues) as u32 / Queue::BYTES as u32;
    counter.local.queues().fetch_or(1 << (index % 64), Ordering::Relaxed);
}

/// Brings a counter up to date.
#[inline(always)]
pub(crate) fn collect_ticks(comm: DevComm, counter: Words) {
    collect(
        comm.caller,
        comm.header.queues,
        comm.header.contexts * comm.header.size,
        counter.queues().load(Ordering::Relaxed),
    );
}

#[inline(never)]
fn collect(caller: Caller, queues: u64, count: u32, mut marked: u64) {
    while marked != 0 {
        let mut index = marked.trailing_zeros();
        marked &= marked - 1;
        while index < count {
            let queue = Queue::at(caller, queues, index);
            reach(queue, queue.ticking().load(Ordering::Relaxed));
            index += 64;
        }
    }
}

/// For a wait that is taking long. It may be waiting for the answer to a request that has failed or has
/// not been rung, so each call looks at one queue. The `last` of a wait that gives up looks at all.
#[inline(always)]
#[track_caller]
pub(crate) fn tend(comm: DevComm, last: bool) {
    deferral::release(comm);
    look_around(comm.caller, comm.header.queues, comm.header.contexts * comm.header.size, last);
}

#[cold]
#[inline(never)]
#[track_caller]
fn look_around(caller: Caller, queues: u64, count: u32, everywhere: bool) {
    let random = thread::now_ns().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    let chosen = ((random * u64::from(count)) >> 32) as u32;
    for index in if everywhere { 0..count } else { chosen..chosen + 1 } {
        thread::keep_rolled();
        let queue = Queue::at(caller, queues, index);
        reach(queue, queue.reserved().load(Ordering::Relaxed));
        if fault(queue, false).is_some() {
            return explain(queue);
        }
    }
}
