//! The proxy route: the group's leader describes each operation to a CPU thread.

use bytemuck::Pod;
use warpwire_abi::{AtomicUpdate, Descriptor, Local, Transfer};
use warpwire_simt::thread;

use super::staging::{self, Whole};
use super::{inline, ring};
use crate::fault::outcome_of;
use crate::gin::DEFERRED;
use crate::{Coop, CounterTick, Gin, LocalMemory, Notify, Peer, Result, SignalAdd, Span, View};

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
    let (add, tick) = then.split();
    let (put, source) = (describe(peer, to, add), from.span().bytes());
    let in_place = from.view().filter(|_| gin.comm.header.proxy.stages_sources == 0);
    if source.len() > 8 && in_place.is_none() {
        let (put, comm) = (Descriptor { deferred: gin.has(DEFERRED), ..put }, gin.comm);
        match inline::put(gin, coop, put, source) {
            Some(outcome) => outcome?,
            None => staging::put(
                comm.caller,
                gin.context,
                comm.header.timeout_ns,
                coop,
                &Whole::of(put),
                source,
            )?,
        }
        if let (true, Some(tick)) = (coop.is_leader(), tick) {
            tick.now();
        }
        return Ok(());
    }
    match in_place.filter(|_| source.len() > 8) {
        Some(from) => post(gin, coop, None, || {
            let transfer = Transfer::Put(Local::Window(from.place()));
            Descriptor { transfer, counter: tick.map(|tick| tick.0.index), ..put }
        }),
        None => {
            post(gin, coop, tick, || Descriptor { transfer: Transfer::Value(small(source)), ..put })
        }
    }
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
    let (add, tick) = then.split();
    let (put, mut bytes) = (describe(peer, to, add), [0; 8]);
    bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    post(gin, coop, tick, || Descriptor {
        transfer: Transfer::Value(u64::from_le_bytes(bytes)),
        ..put
    })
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
    let get = describe(peer, from, None);
    match to.view() {
        Some(to) => post(gin, coop, None, || Descriptor {
            transfer: Transfer::Get(Local::Window(to.place())),
            ..get
        }),
        None => staging::get(
            gin.comm.caller,
            gin.context,
            gin.comm.header.timeout_ns,
            coop,
            &Whole::of(get),
            to.span().bytes(),
        ),
    }
}

/// Only the leader gets the old value.
#[inline(always)]
#[track_caller]
pub(crate) fn atomic(
    gin: Gin,
    coop: impl Coop,
    peer: Peer,
    word: View<u64>,
    update: AtomicUpdate,
) -> Result<u64> {
    let whole = Whole::of(describe(peer, word, None));
    staging::atomic(
        gin.comm.caller,
        gin.context,
        gin.comm.header.timeout_ns,
        coop,
        &whole,
        update.encode(),
    )
}

#[inline(always)]
#[track_caller]
pub(crate) fn signal(gin: Gin, coop: impl Coop, peer: Peer, add: SignalAdd) -> Result<()> {
    post(gin, coop, None, || Descriptor {
        signal: Some(add.for_proxy()),
        ..Descriptor::empty(peer.0)
    })
}

/// All of a descriptor but its transfer.
#[inline(always)]
fn describe<T: Pod>(peer: Peer, remote: View<T>, add: Option<SignalAdd>) -> Descriptor {
    let (bytes, signal) = (remote.local().bytes().len() as u64, add.map(SignalAdd::for_proxy));
    Descriptor { remote: remote.place(), bytes, signal, ..Descriptor::empty(peer.0) }
}

/// `tick` is for a source that is free as soon as the descriptor is made.
#[inline(always)]
#[track_caller]
fn post(
    gin: Gin,
    coop: impl Coop,
    tick: Option<CounterTick>,
    descriptor: impl FnOnce() -> Descriptor,
) -> Result<()> {
    coop.sync();
    // After a fault some of the data may be missing, so no signal may announce it.
    if coop.is_leader() && !gin.comm.faulted() {
        ring::submit(gin, descriptor());
        if let Some(tick) = tick {
            tick.now();
        }
    }
    outcome_of(coop.all(!gin.comm.faulted()))
}

/// Up to 8 bytes, as they travel inside a descriptor.
#[inline(always)]
fn small(source: Span<u8>) -> u64 {
    if let Some(word) = source.cast::<u64>().filter(|word| word.len() == 1) {
        return word.load(0);
    }
    (0..source.len()).fold(0, |value, at| {
        thread::keep_rolled();
        value | u64::from(source.load(at)) << (8 * (at % 8))
    })
}
