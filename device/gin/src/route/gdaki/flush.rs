//! Flushes. A context has a queue for each peer, and a ticket has no room for a position in each.
//!
//! So a ticket is the flush's number, and each queue has one *mark*: a position, and the last flush that
//! had begun when it was set. A mark moves only once it has been reached, so a flush is over after at most
//! two, however busy the queue stays. Puts pay nothing for this.

use super::batch::{FAILED, bare, has_room};
use super::completion::{explain, fault, reach};
use super::deferral::nudge;
use super::queue::Queue;
use crate::fault::Number;
use crate::wait::{self, Watch};
use crate::{Atomic, Coop, Gin, Ordering, Scope};

/// Where a flush stands in one queue.
#[repr(u32)]
enum State {
    Pending,
    Over,
    Failed,
}

/// The address of the count of a context's flushes.
#[inline(always)]
fn flushes(gin: Gin) -> u64 {
    gin.comm.header.resources + u64::from(gin.comm.header.layout.context(gin.context))
}

#[inline(always)]
fn count(at: u64) -> Atomic<u64> {
    // SAFETY: it lies in the resource block, which outlives the launch.
    unsafe { Atomic::global(at, Scope::Gpu) }
}

/// The ticket of a group that has synchronised. This releases its reservations to whoever sets a mark.
#[inline(always)]
#[track_caller]
pub(crate) fn begin(gin: Gin, coop: impl Coop) -> u64 {
    coop.broadcast(if coop.is_leader() {
        count(flushes(gin)).fetch_add(1, Ordering::AcqRel) + 1
    } else {
        0
    })
}

/// Whether the flush is over in the calling thread's share of the queues. It moves all of them along.
#[inline(always)]
#[track_caller]
pub(crate) fn test(gin: Gin, coop: impl Coop, ticket: u64) -> bool {
    let mut over = true;
    for peer in coop.each(gin.comm.header.size as usize) {
        match state_at(gin, peer, ticket, false) {
            State::Pending => over = false,
            State::Over => {}
            State::Failed => explain(Queue::of(gin.comm, gin.context, peer as u32)),
        }
    }
    over
}

#[inline(always)]
#[track_caller]
pub(crate) fn wait(gin: Gin, coop: impl Coop, ticket: u64) {
    let (mut peer, mut failed) = (coop.thread_rank(), None);
    let outcome = wait::until(gin.comm, coop, || {
        while peer < gin.comm.header.size as usize {
            match state_at(gin, peer, ticket, true) {
                State::Pending => return Some(Watch::NO_PEER),
                State::Over => {}
                State::Failed => failed = Some(peer as u32),
            }
            peer += coop.size();
        }
        None
    });
    if let Some(peer) = failed {
        explain(Queue::of(gin.comm, gin.context, peer));
    }
    if let Err(why) = outcome {
        let message = "waiting for the puts and gets of context {} to complete, with rank {}";
        why.raise(message, [gin.context.encode(), peer.encode()]);
    }
}

#[inline(always)]
fn state_at(gin: Gin, peer: usize, ticket: u64, insist: bool) -> State {
    let queue = Queue::of(gin.comm, gin.context, peer as u32);
    state(queue, (flushes(gin), ticket), gin.comm.header.timeout_ns, insist)
}

/// Only if it `insist`s does this wait for room for a request of its own.
#[inline(never)]
fn state(queue: Queue, (flushes, ticket): (u64, u64), timeout_ns: u64, insist: bool) -> State {
    // The last load acquires the update in `bare`, so that a later look at `reserved` covers the dump.
    let needs_dump =
        || queue.read().load(Ordering::Relaxed) > queue.dumped().load(Ordering::Acquire);
    let reserved = || queue.reserved().load(Ordering::Relaxed);
    // The loads of `flushed` and `marked_flush` acquire the updates below.
    let over = (!needs_dump() && reach(queue, reserved()))
        || queue.flushed().load(Ordering::Acquire) >= ticket
        || {
            let marked = queue.marked_flush().load(Ordering::Acquire);
            let reached = reach(queue, queue.mark().load(Ordering::Relaxed));
            if reached {
                queue.flushed().fetch_max(marked, Ordering::Release);
            }
            if reached && marked < ticket {
                let begun = count(flushes).load(Ordering::Acquire);
                if !needs_dump()
                    || ((insist || has_room(queue)) && bare(queue, timeout_ns, true) != FAILED)
                {
                    queue.mark().fetch_max(reserved(), Ordering::Relaxed);
                    queue.marked_flush().fetch_max(begun, Ordering::Release);
                }
            }
            reached && marked >= ticket
        };
    if !over {
        nudge(queue, timeout_ns, insist);
        return State::Pending;
    }
    if fault(queue, true).is_some() { State::Failed } else { State::Over }
}
