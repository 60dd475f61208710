//! The emulated copy engine (TMA). It finishes each copy as late as it may, so that a missing wait shows.
//!
//! A load poisons its target at once, and copies only when it is awaited. A store reads its source
//! only when that is awaited, and writes its target only when that is. A thread that has waited for
//! all of its stores must fence before its next copy.

use std::cell::{Cell, RefMut};
use std::collections::HashSet;

use super::emulator::lane::{self, BlockState};
use super::{check, mem, racy, thread};
use crate::event::Event;
use crate::{BULK_ALIGN, BULK_BARRIERS, BULK_BUFFERS};

/// Whether there is an engine.
pub const AVAILABLE: bool = true;

/// A barrier's address.
pub type Barrier = *mut u64;

/// A block's copies that are under way.
#[derive(Default)]
pub(crate) struct Engine {
    /// Each with its barrier.
    loads: Vec<(Barrier, Transfer)>,
    stores: Vec<Store>,
    /// The threads that have fenced since they last waited.
    fenced: HashSet<u32>,
}

/// A block's barriers, and which buffers' are taken.
pub(crate) struct Barriers {
    taken: Cell<u64>,
    all: [[Cell<u64>; BULK_BARRIERS]; BULK_BUFFERS as usize],
}

impl Default for Barriers {
    fn default() -> Self {
        Self { taken: Cell::new(0), all: std::array::from_fn(|_| Default::default()) }
    }
}

struct Transfer {
    to: *mut u8,
    from: *const u8,
    bytes: usize,
}

struct Store {
    thread: u32,
    transfer: Transfer,
    /// The source, once it has been read.
    data: Option<Vec<u8>>,
}

fn with_engine<R>(action: impl FnOnce(RefMut<'_, Engine>) -> R) -> R {
    lane::with(|lane| action(lane.block.engine.borrow_mut()))
}

#[inline(always)]
#[track_caller]
fn note(event: &Event<'_>) {
    if check::is_on() {
        check::note(event);
    }
}

/// What would end a GPU's context, or be a race there, is a panic here.
fn validate(shared: *const u8, global: *const u8, bytes: u32) {
    let bits = shared.addr() | global.addr() | bytes as usize;
    assert!(bits.is_multiple_of(BULK_ALIGN), "a bulk copy is not aligned");
    assert!(is_shared(shared) && is_global(global), "a bulk copy is between the wrong memories");
    let me = thread::thread_idx();
    let fenced = with_engine(|engine| engine.fenced.contains(&me));
    assert!(fenced, "a bulk copy can overtake ordinary accesses: no fence lies between");
}

/// Whether `at` is in the block's shared memory.
pub fn is_shared(at: *const u8) -> bool {
    let (start, bytes) = mem::shared();
    at.addr().wrapping_sub(start.addr()) < bytes
}

/// Whether `at` is in global memory.
pub fn is_global(at: *const u8) -> bool {
    !is_shared(at)
}

/// A word of shared memory that starts at zero, with a bit for each buffer whose barriers are taken.
pub fn taken() -> *mut u64 {
    lane::with(|lane| lane.block.barriers.taken.as_ptr())
}

/// Barrier `index` of `buffer`, in shared memory that the kernel itself cannot reach.
pub fn barrier(buffer: u32, index: usize) -> Barrier {
    lane::with(|lane| lane.block.barriers.all[buffer as usize][index].as_ptr())
}

/// Makes a barrier, whose first phase has parity 0.
///
/// # Safety
/// `barrier` is the caller's, and is not open.
pub unsafe fn open(barrier: Barrier) {
    // SAFETY: the caller guarantees that the barrier is its own, and is not open.
    unsafe { barrier.write(0) }
}

/// Makes a barrier ordinary memory again.
///
/// # Safety
/// `barrier` is open, and no load is under way on it.
pub unsafe fn close(barrier: Barrier) {
    // SAFETY: the caller guarantees that the barrier is open, with no load under way.
    unsafe { barrier.write_bytes(BlockState::POISON, 1) }
}

/// Orders the calling thread's accesses with those of the engine.
pub fn fence() {
    note(&Event::BulkFence);
    let me = thread::thread_idx();
    with_engine(|mut engine| engine.fenced.insert(me));
}

/// The same, for shared memory alone.
pub fn fence_shared() {}

/// Starts a copy from global into shared memory, which ends the current phase of `barrier`.
///
/// # Safety
/// Both ranges are valid and aligned, and `barrier` is open, with no load under way.
#[track_caller]
pub unsafe fn load(to: *mut u8, from: *const u8, bytes: u32, barrier: Barrier) {
    validate(to, from, bytes);
    if check::is_on() {
        let (to, from, barrier) = (to as u64, from as u64, barrier as u64);
        check::access(&Event::BulkLoad { to, from, bytes: bytes.into(), barrier });
    }
    let bytes = bytes as usize;
    // SAFETY: the caller guarantees that `to` is valid for writes of `bytes` bytes.
    unsafe { to.write_bytes(BlockState::POISON, bytes) };
    with_engine(|mut engine| engine.loads.push((barrier, Transfer { to, from, bytes })));
}

/// Whether the phase of `parity` has ended, which acquires its load.
///
/// # Safety
/// `barrier` is open.
pub unsafe fn has_landed(barrier: Barrier, parity: u32) -> bool {
    let load = with_engine(|mut engine| {
        let index = engine.loads.iter().position(|load| load.0 == barrier)?;
        Some(engine.loads.swap_remove(index).1)
    });
    // SAFETY: `load`'s caller guaranteed that both ranges are valid, and this one that the barrier is open.
    unsafe {
        if let Some(Transfer { to, from, bytes }) = load {
            racy::copy(to, from, bytes);
            *barrier ^= 1;
            note(&Event::BulkLanded { barrier: barrier as u64 });
        }
        *barrier & 1 != u64::from(parity)
    }
}

/// Starts a copy from shared into global memory.
///
/// # Safety
/// Both ranges are valid and aligned.
#[track_caller]
pub unsafe fn store(to: *mut u8, from: *const u8, bytes: u32) {
    validate(from, to, bytes);
    if check::is_on() {
        check::access(&Event::BulkStore { to: to as u64, from: from as u64, bytes: bytes.into() });
    }
    let (thread, transfer) = (thread::thread_idx(), Transfer { to, from, bytes: bytes as usize });
    with_engine(|mut engine| engine.stores.push(Store { thread, transfer, data: None }));
}

/// Waits until the calling thread's stores, but for the last `SPARED`, have read their sources.
pub fn await_reads<const SPARED: usize>() {
    note(&Event::BulkRead { spared: SPARED });
    let me = thread::thread_idx();
    with_engine(|mut engine| {
        if SPARED == 0 {
            engine.fenced.remove(&me);
        }
        let mine = engine.stores.iter_mut().rev().filter(|store| store.thread == me);
        for store in mine.skip(SPARED).take_while(|store| store.data.is_none()) {
            let Transfer { from, bytes, .. } = store.transfer;
            // SAFETY: `store`'s caller guaranteed that the source is valid, and only this OS thread touches it.
            store.data = Some(unsafe { std::slice::from_raw_parts(from, bytes) }.to_vec());
        }
    });
}

/// Waits until the calling thread's stores are as good as its ordinary ones.
pub fn await_writes() {
    note(&Event::BulkWritten);
    let me = thread::thread_idx();
    with_engine(|mut engine| {
        engine.fenced.remove(&me);
        for Store { transfer, data, .. } in engine.stores.extract_if(.., |store| store.thread == me)
        {
            let from = data.as_ref().map_or(transfer.from, |data| data.as_ptr());
            // SAFETY: `store`'s caller guaranteed that both ranges are valid.
            unsafe { racy::copy(transfer.to, from, transfer.bytes) };
        }
    });
}
