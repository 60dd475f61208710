//! Signals between direct peers that cannot use atomics on each other's memory, as over PCIe.
//!
//! A sender keeps the total of its adds to a devcomm's signal, and stores that in [a word of its own](SenderWords) on the
//! peer. A signal in a window has no room for such words, so there the add is a remote atomic over the network. Either way
//! it has been made when the call returns, and so no later signal can pass it.

use core::mem::offset_of;

use warpwire_abi::{AtomicUpdate, Layout, Outgoing, SenderWords};
use warpwire_simt::{atomic, thread};

use super::proxy;
use crate::caller::Caller;
use crate::notify::Words;
use crate::{Atomic, DevComm, Gin, Ordering, Peer, Scope, SignalAdd, Thread, View, fence};

/// Makes `add` on `peer`, after all that the calling thread has stored or synchronised with. A failure faults.
#[inline(always)]
#[track_caller]
pub(super) fn add(gin: Gin, peer: Peer, add: SignalAdd) {
    // Released to `Words::acquire`.
    fence(Ordering::Release, Scope::System);
    let (DevComm { caller, header, .. }, (word, value)) = (gin.comm, add.for_network());
    match index_of(gin.comm, add.words()) {
        Some(index) => store_total(caller, peer, index, value),
        None => ask(caller, (gin.context, header.timeout_ns), peer, word, value),
    }
}

#[inline(never)]
#[track_caller]
fn ask(caller: Caller, (context, timeout_ns): (u32, u64), peer: Peer, word: View<u64>, value: u64) {
    let gin = Gin::new(caller.comm().with_timeout_ns(timeout_ns), context);
    let _ = proxy::atomic(gin, Thread::new(), peer, word, AtomicUpdate::Add(value));
}

/// One thread at a time stores the total, so that the peer never sees it go back. It does so for all that are waiting.
#[inline(never)]
fn store_total(caller: Caller, peer: Peer, signal: u32, value: u64) {
    let comm = caller.comm();
    let (words, signal) = (SenderWords::of(&comm.header), u64::from(signal));
    let position = comm.direct().index_of(peer).unwrap_or_default() as u64;
    let outgoing = comm.header.resources + words.outgoing(signal, position);
    let word = comm.table().entry(peer) + words.word(signal, comm.header.direct.me.into());
    // SAFETY: all these words lie in the resource blocks of this rank and a direct peer, which outlive the launch.
    let at = |address, scope| unsafe { Atomic::<u64>::global(address, scope) };
    let own = |field: usize| at(outgoing + field as u64, Scope::Gpu);
    let (total, adds) = (own(offset_of!(Outgoing, total)), own(offset_of!(Outgoing, adds)));
    let stored = own(offset_of!(Outgoing, stored));

    total.add(value, Ordering::Relaxed);
    // Released to the load of `adds` by the thread that stores.
    let mine = adds.fetch_add(1, Ordering::Release) + 1;
    loop {
        thread::keep_rolled();
        // This acquires the last store of the total, below.
        let seen = stored.load(Ordering::Acquire);
        if seen / 2 >= mine {
            return;
        }
        if seen % 2 == 0 && stored.compare_exchange(seen, seen + 1, Ordering::Acquire).is_ok() {
            let included = adds.load(Ordering::Acquire);
            at(word, Scope::System).store(total.load(Ordering::Relaxed), Ordering::Release);
            return stored.store(2 * included, Ordering::Release);
        }
        thread::pause();
    }
}

/// Which of the devcomm's signals has these `words`, if any.
#[inline(always)]
pub(crate) fn index_of(comm: DevComm, words: Words) -> Option<u32> {
    let first = comm.header.resources + u64::from(comm.header.layout.signals);
    let index = words.address().wrapping_sub(first) / u64::from(Layout::LINE);
    (index < comm.header.signals.into()).then_some(index as u32)
}

/// What the senders' own words add to the signal that has `words`. This acquires their releases.
#[inline(always)]
pub(crate) fn sum(comm: DevComm, words: Words) -> u64 {
    if !comm.lacks_atomics() {
        return 0;
    }
    let Some(index) = index_of(comm, words) else { return 0 };
    let first = comm.header.resources + SenderWords::of(&comm.header).word(index.into(), 0);
    let (mut sum, mut position) = (0_u64, 0);
    while position < comm.header.direct.size {
        thread::keep_rolled();
        let pair = (first + 8 * u64::from(position)) as *mut u64;
        // SAFETY: a signal has an even number of these words, which lie in the resource block.
        let [one, other] = unsafe { atomic::load_pair(pair, Ordering::Acquire) };
        (sum, position) = (sum.wrapping_add(one).wrapping_add(other), position + 2);
    }
    sum
}
