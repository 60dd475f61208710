//! Transfers whose local side is not registered. The group copies them through chunks of memory that is,
//! so any size fits a fixed amount.

use core::mem::offset_of;

use warpwire_abi::gdaki::{Chunk, Staging};
use warpwire_simt::mem;

use super::batch::{URGENT, bare};
use super::completion::{explain, fault, reach};
use super::post::{KIND, Operation, READ};
use super::queue::Queue;
use crate::fault::outcome_of;
use crate::{Atomic, Coop, Ordering, Result, Scope, Span};

/// Carries out a write or a read whose local offset is an address. When this returns, a source is free
/// and a target filled.
#[inline(always)]
#[track_caller]
pub(super) fn copy(coop: impl Coop, whole: Operation) -> Result<()> {
    let Operation { queue, how, timeout_ns, remote, local, bytes, signal, value, .. } = whole;
    in_chunks(coop, (queue, how), (timeout_ns, value), remote, (local.1, bytes), signal)
}

#[inline(never)]
#[track_caller]
fn in_chunks(
    coop: impl Coop,
    (queue, how): (Queue, u32),
    (timeout_ns, value): (u64, u64),
    remote: (u64, u64),
    (address, bytes): (u64, u64),
    signal: (u64, u64),
) -> Result<()> {
    let (pool, reads) = (Pool::of(queue), how & KIND == READ);
    let mut done = 0;
    coop.sync();
    while done < bytes {
        // A lane that has stopped would leave its share out, and a stopped leader would take no chunk.
        outcome_of(coop.all(!queue.caller.faulted()))?;
        let ticket =
            coop.broadcast(if coop.is_leader() { pool.take(queue, timeout_ns) } else { 0 });
        outcome_of(coop.all(!queue.caller.faulted()))?;

        let (offset, piece) = (
            pool.offset(ticket),
            (bytes - done).min(pool.constant(offset_of!(Staging, chunk_bytes))),
        );
        // SAFETY: both are in bounds, and outlive the launch.
        let (ours, staged) = unsafe {
            let span = |at: u64| Span::from_raw_parts(at as *mut u8, piece as usize);
            (span(address + done), span(pool.address(ticket)))
        };
        if !reads {
            staged.copy_share(coop, ours);
            coop.sync();
        }
        if coop.is_leader() {
            // The next user of the chunk may not be allowed to ring this queue's doorbell.
            let blank = Operation::new(queue, how & !KIND | URGENT, timeout_ns);
            let signal = if done + piece == bytes { signal } else { blank.signal };
            let part = Operation {
                remote: (remote.0, remote.1 + done),
                bytes: piece,
                signal,
                value,
                ..blank
            };
            let end = part.with(how & KIND, (0, offset)).post();
            if reads {
                await_reads(queue, timeout_ns, "waiting for a get of context {} from rank {}");
            } else {
                pool.give(ticket, queue.address, end);
            }
        }
        if reads {
            coop.sync();
            outcome_of(coop.all(!queue.caller.faulted()))?;
            ours.copy_share(coop, staged);
            coop.sync();
            if coop.is_leader() {
                pool.give(ticket, 0, 0);
            }
        }
        done += piece;
    }
    coop.sync();
    outcome_of(coop.all(!queue.caller.faulted()))
}

/// Waits until the answers to the calling thread's reads and atomics are in memory.
#[inline(always)]
#[track_caller]
pub(super) fn await_reads(queue: Queue, timeout_ns: u64, waiting: &'static str) {
    let end = bare(queue, timeout_ns, true);
    queue.wait(timeout_ns, waiting, || reach(queue, end));
    if fault(queue, true).is_some() {
        explain(queue);
    }
}

/// The address of the [`Staging`].
#[derive(Clone, Copy)]
pub(super) struct Pool(u64);

impl Pool {
    #[inline(always)]
    pub(super) fn of(queue: Queue) -> Self {
        Self(queue.caller.comm().header.queues - size_of::<Staging>() as u64)
    }

    #[inline(always)]
    pub(super) fn address(self, ticket: u64) -> u64 {
        self.constant(offset_of!(Staging, address)) + self.offset(ticket)
    }

    #[inline(always)]
    fn constant(self, field: usize) -> u64 {
        // SAFETY: it outlives the launch, and callers name fields that nobody writes.
        unsafe { mem::load_constant((self.0 + field as u64) as *const u64) }
    }

    /// The chunk of use number `ticket`, and how many uses that has had before.
    #[inline(always)]
    fn chunk(self, ticket: u64) -> (u64, u64) {
        let chunks = self.constant(offset_of!(Staging, chunks));
        (ticket & (chunks - 1), ticket >> chunks.trailing_zeros())
    }

    #[inline(always)]
    pub(super) fn offset(self, ticket: u64) -> u64 {
        Staging::FIRST_CHUNK
            + self.chunk(ticket).0 * self.constant(offset_of!(Staging, chunk_bytes))
    }

    #[inline(always)]
    fn state(self, ticket: u64, field: usize) -> Atomic<u64> {
        let state = self.constant(offset_of!(Staging, states))
            + self.chunk(ticket).0 * size_of::<Chunk>() as u64;
        // SAFETY: there is one for each chunk, and they outlive the launch.
        unsafe { Atomic::global(state + field as u64, Scope::Gpu) }
    }

    /// Begins a use, and waits until the one before it and the NIC are done with its chunk.
    #[inline(always)]
    #[track_caller]
    pub(super) fn take(self, queue: Queue, timeout_ns: u64) -> u64 {
        // SAFETY: the field outlives the launch.
        let uses =
            unsafe { Atomic::<u64>::global(self.0 + offset_of!(Staging, uses) as u64, Scope::Gpu) };
        let ticket = uses.fetch_add(1, Ordering::Relaxed);
        let word = |field, order| self.state(ticket, field).load(order);
        queue.wait(
            timeout_ns,
            "waiting for staging for the queue of context {} to rank {}",
            || {
                // This acquires `give`.
                word(offset_of!(Chunk, posted), Ordering::Acquire) == self.chunk(ticket).1
                    && match word(offset_of!(Chunk, queue), Ordering::Relaxed) {
                        0 => true,
                        last => reach(
                            Queue { address: last, ..queue },
                            word(offset_of!(Chunk, position), Ordering::Relaxed),
                        ),
                    }
            },
        );
        ticket
    }

    /// Ends a use. The chunk is free once `queue`, if it is not zero, has reached `position`.
    #[inline(always)]
    pub(super) fn give(self, ticket: u64, queue: u64, position: u64) {
        self.state(ticket, offset_of!(Chunk, queue)).store(queue, Ordering::Relaxed);
        self.state(ticket, offset_of!(Chunk, position)).store(position, Ordering::Relaxed);
        self.state(ticket, offset_of!(Chunk, posted))
            .store(self.chunk(ticket).1 + 1, Ordering::Release);
    }
}
