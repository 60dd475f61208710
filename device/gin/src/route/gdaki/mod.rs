//! The GDAKI route: kernels write an mlx5 NIC's work requests and ring its doorbell.
//!
//! Each context has a queue pair to each network peer. The NIC carries out one pair's requests in
//! order, so a signal that follows a put needs no fence. What is inlined here only gathers arguments.

mod atomic;
mod batch;
mod completion;
mod deferral;
pub(crate) mod flush;
mod post;
mod queue;
mod staging;

use bytemuck::Pod;
use warpwire_abi::mlx5::MAX_INLINE_BYTES;

pub(crate) use self::atomic::atomic;
use self::batch::{ALONE, IN_BLOCK, URGENT};
pub(crate) use self::completion::{collect_ticks, tend};
pub(crate) use self::deferral::release;
use self::post::{INLINE, NONE, Operation, READ, VALUE, WRITE};
use self::queue::Queue;
use crate::fault::outcome_of;
use crate::gin::DEFERRED;
use crate::memory::Table;
use crate::{Coop, CounterTick, Gin, LocalMemory, Notify, Peer, Result, Sharing, SignalAdd, View};

#[inline(always)]
#[track_caller]
pub(crate) fn put<T: Pod>(
    gin: Gin,
    coop: impl Coop,
    peer: Peer,
    to: View<T>,
    from: impl LocalMemory<T>,
    then: impl Notify,
) -> Result<()> {
    let ((add, tick), source) = (then.split(), from.span().bytes());
    let put = describe(gin, peer, to, add);
    let small = source.len() <= MAX_INLINE_BYTES as usize;
    if !small && from.view().is_none() {
        staging::copy(coop, put.with(WRITE, (0, source.as_ptr() as u64)))?;
        if let (true, Some(tick)) = (coop.is_leader(), tick) {
            tick.now();
        }
        return Ok(());
    }
    let (put, later) = match from.view().filter(|_| !small) {
        Some(from) => (put.with(WRITE, own(gin, from)), tick),
        None => (
            put.with(if source.is_empty() { NONE } else { INLINE }, (0, source.as_ptr() as u64)),
            None,
        ),
    };
    send(gin, coop, put, tick.filter(|_| small), later)
}

#[inline(always)]
#[track_caller]
pub(crate) fn put_value<T: Pod>(
    gin: Gin,
    coop: impl Coop,
    peer: Peer,
    to: View<T>,
    value: T,
    then: impl Notify,
) -> Result<()> {
    let ((add, tick), mut bytes) = (then.split(), [0; 8]);
    bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    let put = describe(gin, peer, to, add).with(VALUE, (0, u64::from_le_bytes(bytes)));
    send(gin, coop, put, tick, None)
}

#[inline(always)]
#[track_caller]
pub(crate) fn get<T: Pod>(
    gin: Gin,
    coop: impl Coop,
    peer: Peer,
    to: impl LocalMemory<T>,
    from: View<T>,
) -> Result<()> {
    let get = describe(gin, peer, from, None);
    match to.view() {
        Some(to) => send(
            gin,
            coop,
            get.with(if to.is_empty() { NONE } else { READ }, own(gin, to)),
            None,
            None,
        ),
        None => staging::copy(coop, get.with(READ, (0, to.span().as_ptr() as u64))),
    }
}

#[inline(always)]
#[track_caller]
pub(crate) fn signal(gin: Gin, coop: impl Coop, peer: Peer, add: SignalAdd) -> Result<()> {
    let (table, offset, value) = add.for_nic();
    send(gin, coop, addition(gin, peer, table, offset, value), None, None)
}

/// Adds one to a word of `peer`'s resource block, from the calling thread.
#[inline(always)]
#[track_caller]
pub(crate) fn arrive(gin: Gin, peer: Peer, offset: u32) {
    let add = addition(gin, peer, gin.comm.table(), offset.into(), 1);
    Operation { how: add.how | URGENT, ..add }.post();
}

#[inline(always)]
fn addition(gin: Gin, peer: Peer, table: Table, offset: u64, value: u64) -> Operation {
    Operation { signal: (table.keys(peer), offset), value, ..empty(gin, peer) }
}

#[inline(always)]
fn empty(gin: Gin, peer: Peer) -> Operation {
    let how = match gin.sharing {
        Sharing::Gpu => 0,
        Sharing::Block => IN_BLOCK,
        Sharing::Thread => IN_BLOCK | ALONE,
    };
    Operation::new(Queue::of(gin.comm, gin.context, peer.0), how, gin.comm.header.timeout_ns)
}

/// All of an operation but its kind and its local side.
#[inline(always)]
fn describe<T: Pod>(gin: Gin, peer: Peer, remote: View<T>, add: Option<SignalAdd>) -> Operation {
    let rest = match add.map(SignalAdd::for_nic) {
        Some((table, offset, value)) => addition(gin, peer, table, offset, value),
        None => empty(gin, peer),
    };
    let bytes = remote.local().bytes().len() as u64;
    Operation { remote: (remote.table.keys(peer), remote.offset as u64), bytes, ..rest }
}

#[inline(always)]
fn own<T: Pod>(gin: Gin, view: View<T>) -> (u64, u64) {
    (view.table.keys(gin.comm.world().me()), view.offset as u64)
}

/// Posts from the leader. A source that is free at once ticks `now`; another, `later`, as it completes.
#[inline(always)]
#[track_caller]
fn send(
    gin: Gin,
    coop: impl Coop,
    mut operation: Operation,
    now: Option<CounterTick>,
    later: Option<CounterTick>,
) -> Result<()> {
    coop.sync();
    // After a fault some of the data may be missing, so no signal may announce it.
    if coop.is_leader() && !gin.comm.faulted() {
        let queue = operation.queue;
        if let Some(CounterTick(counter)) = later {
            completion::expect_tick(gin.comm, counter, queue);
            operation.counter = counter.index;
        }
        // Whoever waits for the tick may not be allowed to ring this queue's doorbell.
        let deferred = gin.has(DEFERRED) && later.is_none() && deferral::is_open(queue);
        Operation { how: operation.how | if deferred { 0 } else { URGENT }, ..operation }.post();
        match deferred {
            true => deferral::hold(queue, operation.timeout_ns),
            false if gin.has(DEFERRED) => {}
            false => release(gin.comm),
        }
        if let Some(tick) = now {
            tick.now();
        }
    }
    outcome_of(coop.all(!gin.comm.faulted()))
}
