//! Checks of what unsafe calls promise. The emulator runs a block on one thread and orders every access,
//! so a broken promise would otherwise do no harm until the kernel met a GPU.
//!
//! They report only what is certainly broken, within one launch. A thread that has synchronised with
//! anybody is taken to have done so with the right one.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{self, SeqCst};
use std::sync::{Arc, Mutex, PoisonError};

use super::emulator::lane;
use crate::{Scope, Sharers};

/// How a launch has used its queues.
#[derive(Default)]
pub(crate) struct Queues {
    /// Counts the uses.
    clock: AtomicU64,
    /// The last use of each context.
    last: Mutex<Vec<Option<Use>>>,
}

#[derive(Clone, Copy)]
struct Use {
    block: u32,
    thread: u32,
    sharers: Sharers,
    time: u64,
}

/// What the threads of a block have done to order their accesses.
pub(crate) struct History {
    queues: Arc<Queues>,
    /// When any of them last acquired, by the queues' clock.
    acquired: Cell<u64>,
    /// How many release fences they have made at system scope.
    fences: Cell<u64>,
    threads: Box<[ThreadHistory]>,
}

#[derive(Default)]
struct ThreadHistory {
    /// When it last acquired, or met other threads.
    synchronised: Cell<u64>,
    /// The address of its last store, and the block's count of fences then.
    stored: Cell<(usize, u64)>,
}

impl History {
    pub(crate) fn new(queues: Arc<Queues>, threads: u32) -> Self {
        let threads = (0..threads).map(|_| ThreadHistory::default()).collect();
        Self { queues, acquired: Cell::new(0), fences: Cell::new(0), threads }
    }

    /// Takes in the last store of `thread`, which is running or has just stopped.
    #[inline]
    pub(crate) fn catch_up(&self, thread: u32) {
        match STORED.replace(0) {
            0 => {}
            address => self.threads[thread as usize].stored.set((address, self.fences.get())),
        }
    }

    /// Notes that `thread` has just seen what others did, and gives the time.
    pub(crate) fn synchronise(&self, thread: u32) -> u64 {
        let now = self.queues.clock.load(SeqCst);
        self.threads[thread as usize].synchronised.set(now);
        now
    }
}

/// The host, too, uses atomics, and has no history.
#[inline]
fn note(event: impl FnOnce(&History, u32)) {
    if lane::running() {
        lane::with(|lane| event(&lane.block.history, lane.index));
    }
}

/// Follows each atomic read.
#[inline]
pub(super) fn read(order: Ordering) {
    if order != Ordering::Relaxed {
        note(|history, me| history.acquired.set(history.synchronise(me)));
    }
}

/// Follows each fence.
pub(super) fn fenced(order: Ordering, scope: Scope) {
    read(Ordering::Acquire);
    if scope == Scope::System && order != Ordering::Acquire {
        note(|history, me| {
            history.catch_up(me);
            history.fences.set(history.fences.get() + 1);
        });
    }
}

thread_local! {
    /// The address of the running lane's last store, or zero, until its history has that. Stores are
    /// too many to look the history up for each.
    static STORED: Cell<usize> = const { Cell::new(0) };
}

/// Goes with each plain store.
#[inline(always)]
pub(super) fn stored(at: *const u8, bytes: usize) {
    if bytes > 0 {
        STORED.with(
            #[inline(always)]
            |stored| stored.set(at.addr()),
        );
    }
}

/// Notes that the calling thread uses the queue of `context`. Gives the block and thread of the last
/// user, if the promise of one of the two excludes the other and the caller has not synchronised since.
pub fn use_queue(context: u32, sharers: Sharers) -> Option<(u32, u32)> {
    lane::with(|lane| {
        let (history, block, thread) = (&lane.block.history, lane.block.index, lane.index);
        let mut last = history.queues.last.lock().unwrap_or_else(PoisonError::into_inner);
        if last.len() <= context as usize {
            last.resize(context as usize + 1, None);
        }
        let time = history.queues.clock.fetch_add(1, SeqCst) + 1;
        let other = last[context as usize].replace(Use { block, thread, sharers, time })?;
        let broken = if other.block != block {
            (sharers.in_block || other.sharers.in_block) && history.acquired.get() < other.time
        } else {
            (sharers.alone || other.sharers.alone)
                && other.thread != thread
                && history.threads[thread as usize].synchronised.get() < other.time
        };
        broken.then_some((other.block, other.thread))
    })
}

/// A thread of the block whose last store was to these bytes, if no release fence at system scope has
/// followed it.
pub fn unreleased(start: *const u8, bytes: usize) -> Option<u32> {
    lane::with(|lane| {
        lane.block.history.catch_up(lane.index);
        let History { threads, fences, .. } = &lane.block.history;
        let lacks_fence = |thread: &ThreadHistory| {
            let (address, fences_then) = thread.stored.get();
            address.wrapping_sub(start.addr()) < bytes && fences_then == fences.get()
        };
        threads.iter().position(lacks_fence).map(|thread| thread as u32)
    })
}
