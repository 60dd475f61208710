//! Copies by the SM's copy engine (TMA), through shared memory.

use bytemuck::Pod;
use warpwire_abi::OpKind;
use warpwire_simt::{BULK_ALIGN, BULK_BARRIERS, BULK_BUFFERS, WARP_SIZE, bulk, mem, thread};

use crate::caller::Caller;
use crate::fault::stop;
use crate::inspect::TraceSpan;
use crate::route::direct;
use crate::wait::Interrupt;
use crate::{
    Atomic, Coop, Gin, LocalMemory, Notify, Ordering, Peer, RemoteMemory, Result, Scope, Span,
    check,
};

/// The size of the smallest buffer.
const LEAST_BYTES: usize = 128;

/// The parts of the buffer that a long copy keeps in flight. Each has a barrier.
const STAGES: usize = BULK_BARRIERS;

/// A buffer in shared memory that the SM's copy engine (TMA) fills and empties while the threads do other work.
/// It wraps PTX's `cp.async.bulk`; NCCL's device API has no equivalent.
///
/// It belongs to one group, whose threads make each call together. Copies of any size and alignment work, but
/// the engine takes only those whose address and size are multiples of 16 bytes, and only from sm_90 on. The
/// group's threads do the others themselves.
///
/// The emulator finishes each copy as late as it may, so that a missing [`wait`](Self::wait) or
/// [`flush`](Self::flush) gives wrong data. A load that outlasts the devcomm's deadline stops the thread.
///
/// A block can have 64 buffers at once. Their `mbarrier`s lie where no [`Span`] reaches, in 2 KiB of shared
/// memory that a kernel with bulk buffers has besides what its launch asks for.
///
/// ```
/// use warpwire_device::{BulkBuffer, prelude::*};
///
/// // Reads a row once, and writes it twice.
/// fn duplicate(block: Block, row: Span<f32>, first: Span<f32>, second: Span<f32>) {
///     let memory = block.shared_memory().take(4 * row.len());
///     let mut buffer = BulkBuffer::new(block, memory);
///     buffer.load(row);
///     buffer.store(first);
///     buffer.store(second);
///     buffer.flush();
/// }
/// ```
#[derive(Debug)]
pub struct BulkBuffer<C: Coop> {
    coop: C,
    data: Span<u8>,
    /// Bit `i` is the parity of barrier `i`'s current phase. The bits above hold the index of the buffer's set
    /// of barriers in the block, which saves a register. Only the leader's value is used.
    barriers: u32,
    /// The engine has a load that nobody has waited for.
    in_engine: bool,
    /// The engine has been ordered after the group's own accesses since the last wait.
    ordered: bool,
}

impl<C: Coop> BulkBuffer<C> {
    /// Creates a buffer for `coop` in `memory`, which is fastest if aligned to 128 bytes.
    ///
    /// Stops the thread unless `memory` is shared memory, aligned to 16 bytes and at least 128 bytes long, or
    /// if the block already has 64 buffers.
    #[inline(always)]
    #[track_caller]
    pub fn new(coop: C, memory: Span<u8>) -> Self {
        let start = memory.as_ptr();
        if !bulk::is_shared(start) || !start.addr().is_multiple_of(BULK_ALIGN) {
            stop!("a bulk buffer needs shared memory that is aligned to {} bytes", BULK_ALIGN);
        }
        if memory.len() < LEAST_BYTES {
            stop!("a bulk buffer needs at least {} bytes, not {}", LEAST_BYTES, memory.len());
        }
        coop.sync();
        let barriers = if coop.is_leader() { open_barriers() << STAGES } else { 0 };
        Self { coop, data: memory, barriers, in_engine: false, ordered: false }
    }

    /// Returns the buffer's bytes. Access them only after a [`wait`](Self::wait), and before the next load or
    /// store.
    #[inline(always)]
    pub fn data(&self) -> Span<u8> {
        self.data
    }

    /// Begins to copy `from` to the start of the buffer, once earlier copies are done with it. The
    /// copy sees what the group has stored or waited for. Stops the thread if `from` is too long.
    #[inline(always)]
    #[track_caller]
    pub fn load<T: Pod>(&mut self, from: Span<T>) {
        let from = self.fitting(from);
        check::copy(self.coop, self.data, from);
        self.wait();
        self.order_engine();
        self.in_engine = suits_engine(from);
        if !self.in_engine {
            by_threads(self.coop, self.data, from);
        } else if self.coop.is_leader() {
            self.start_load(0, self.data, from);
        }
    }

    /// Waits until the last load has arrived, and all stores have left the buffer.
    #[inline(always)]
    #[track_caller]
    pub fn wait(&mut self) {
        self.finish_load();
        if self.coop.is_leader() {
            bulk::await_reads::<0>();
        }
        self.ordered = false;
        self.coop.sync();
    }

    /// Begins to fill `to` from the start of the buffer, with what was loaded or what the group has
    /// written there. Stops the thread if `to` is too long.
    ///
    /// Stores are unordered among themselves. They follow what the group had read, stored or waited for
    /// by the last [`load`](Self::load), or by the first store since a [`wait`](Self::wait) or
    /// [`flush`](Self::flush), whichever came later.
    #[inline(always)]
    #[track_caller]
    pub fn store<T: Pod>(&mut self, to: Span<T>) {
        let to = self.fitting(to);
        check::copy(self.coop, to, self.data);
        self.finish_load();
        bulk::fence_shared();
        self.coop.sync();
        self.order_engine();
        if !suits_engine(to) {
            by_threads(self.coop, to, self.data.slice(..to.len()));
        } else if self.coop.is_leader() {
            // SAFETY: both are aligned, and the buffer is as long as `to`.
            unsafe { bulk::store(to.as_ptr(), self.data.as_ptr(), to.len() as u32) };
        }
    }

    /// Waits for all of the buffer's copies to complete. Its stores then count as the group's own: the group
    /// can read them, and a later signal or barrier makes them visible to peers.
    #[inline(always)]
    #[track_caller]
    pub fn flush(&mut self) {
        self.drain();
        self.ordered = false;
        self.coop.sync();
    }

    /// Copies `from`, of any length, to `to` through the buffer, and then flushes. One thread drives the copy,
    /// and keeps the whole buffer in flight. Stops the thread if the lengths differ.
    #[inline(always)]
    #[track_caller]
    pub fn copy<T: Pod>(&mut self, to: Span<T>, from: Span<T>) {
        if to.len() != from.len() {
            stop!("a copy's source has {} elements and its target {}", from.len(), to.len());
        }
        let (to, from) = (to.bytes(), from.bytes());
        check::copy(self.coop, to, from);
        self.wait();
        if !(suits_engine(to) && suits_engine(from)) {
            by_threads(self.coop, to, from);
        } else if self.coop.is_leader() {
            self.stream(to, from);
        }
        self.flush();
    }

    /// Orders the engine's next accesses after those of a group that has just synchronised. The engine is PTX's
    /// async proxy, which only a proxy fence orders with ordinary accesses.
    #[inline(always)]
    fn order_engine(&mut self) {
        if !core::mem::replace(&mut self.ordered, true) && self.coop.is_leader() {
            bulk::fence();
        }
    }

    /// The leader's part of a copy. Piece `i` is stored while the next ones load.
    #[inline(always)]
    #[track_caller]
    fn stream(&mut self, to: Span<u8>, from: Span<u8>) {
        let room = self.data.len() / STAGES;
        let size = room & !(if room < 128 { BULK_ALIGN - 1 } else { 127 });
        let (data, lead) = (self.data, (STAGES - 1) * size);
        let piece = |of: Span<u8>, at: usize| of.slice(at..of.len().min(at + size));
        bulk::fence();
        let (mut at, mut stage) = (0, 0);
        while at < from.len() + lead {
            let next = (stage + 1) % STAGES;
            if at >= lead {
                let (to, from) = (piece(to, at - lead), data.row(next, size));
                self.await_load(next);
                // SAFETY: both are aligned, and a stage is as long as a piece.
                unsafe { bulk::store(to.as_ptr(), from.as_ptr(), to.len() as u32) };
            }
            if at < from.len() {
                bulk::await_reads::<1>();
                self.start_load(stage, data.row(stage, size), piece(from, at));
            }
            (at, stage) = (at + size, next);
        }
    }

    #[inline(always)]
    #[track_caller]
    fn fitting<T: Pod>(&self, span: Span<T>) -> Span<u8> {
        let bytes = span.bytes();
        if bytes.len() > self.data.len() {
            stop!("{} bytes do not fit a bulk buffer of {}", bytes.len(), self.data.len());
        }
        bytes
    }

    #[inline(always)]
    fn barrier(&self, stage: usize) -> bulk::Barrier {
        bulk::barrier(self.barriers >> STAGES, stage)
    }

    #[inline(always)]
    #[track_caller]
    fn start_load(&self, stage: usize, to: Span<u8>, from: Span<u8>) {
        let bytes = from.len() as u32;
        // SAFETY: the callers have checked that `from` suits the engine and fits `to`, and have
        // awaited the stage's last load.
        unsafe { bulk::load(to.as_ptr(), from.as_ptr(), bytes, self.barrier(stage)) };
    }

    #[inline(always)]
    #[track_caller]
    fn await_load(&mut self, stage: usize) {
        let (mut started, mut polls) = (0, 0_u32);
        // SAFETY: the barriers are open until the buffer is dropped.
        while !unsafe { bulk::has_landed(self.barrier(stage), self.barriers >> stage & 1) } {
            polls = polls.wrapping_add(1);
            // Reading the clock takes longer than a load.
            if polls.is_multiple_of(thread::POLLS_PER_CHECK) {
                started = keep_waiting(started);
            }
        }
        self.barriers ^= 1 << stage;
    }

    #[inline(always)]
    #[track_caller]
    fn finish_load(&mut self) {
        if core::mem::take(&mut self.in_engine) && self.coop.is_leader() {
            self.await_load(0);
        }
    }

    #[inline(always)]
    #[track_caller]
    fn drain(&mut self) {
        self.finish_load();
        if self.coop.is_leader() {
            bulk::await_writes();
        }
    }
}

/// Waits for the engine's copies to end, so that the memory can be reused.
impl<C: Coop> Drop for BulkBuffer<C> {
    #[inline(always)]
    fn drop(&mut self) {
        self.drain();
        if self.coop.is_leader() {
            for stage in 0..STAGES {
                // SAFETY: `new` opened it, and no load is under way.
                unsafe { bulk::close(self.barrier(stage)) };
            }
            // Released to `open_barriers`.
            taken().fetch_and(!(1 << (self.barriers >> STAGES)), Ordering::Release);
        }
    }
}

impl Gin {
    /// Does a [`put`](Self::put) with the group of `buffer`. To a direct peer the data moves by
    /// [`BulkBuffer::copy`], so a single thread can move as much as a block otherwise would. NCCL has no
    /// equivalent.
    ///
    /// # Errors
    /// The same as for [`put`](Self::put).
    #[inline(always)]
    #[track_caller]
    pub fn put_bulk<T: Pod>(
        self,
        buffer: &mut BulkBuffer<impl Coop>,
        peer: Peer,
        to: impl RemoteMemory<T>,
        from: impl LocalMemory<T>,
        then: impl Notify,
    ) -> Result<()> {
        let (coop, source) = (buffer.coop, from.span());
        let mapped = to.reach(peer).0.direct(self.comm, peer);
        let Some(target) = mapped.filter(|target| target.len() == source.len()) else {
            return self.put(coop, peer, to, from, then);
        };
        let _quiet = check::put(self, coop, (peer, to.reach(peer).0), source, then);
        let trace = TraceSpan::transfer(self, OpKind::Put, peer, source.bytes().len(), then);
        let outcome = direct::send(
            self,
            coop,
            peer,
            then,
            #[inline(always)]
            || buffer.copy(target, source),
        );
        self.then_set(coop, peer, then, trace.end(coop, outcome))
    }
}

#[inline(always)]
fn taken() -> Atomic<u64> {
    // SAFETY: the word is the block's.
    unsafe { Atomic::new(bulk::taken(), Scope::Block) }
}

/// Claims and initialises a set of barriers that no other buffer of the block has, and returns its index.
#[inline(always)]
#[track_caller]
fn open_barriers() -> u32 {
    // Warps that have a buffer each all succeed at once.
    let mut number = thread::thread_idx() / WARP_SIZE;
    loop {
        thread::keep_rolled();
        // This acquires the drop of the buffer that had them last.
        let others = taken().fetch_or(1 << number, Ordering::Acquire);
        if others >> number & 1 == 0 {
            break;
        }
        number = others.trailing_ones();
        if number == BULK_BUFFERS {
            stop!("a block can have {} bulk buffers at once", BULK_BUFFERS);
        }
    }
    for stage in 0..STAGES {
        // SAFETY: setting the bit in `taken` gave this thread these barriers, and their last owner closed them.
        unsafe { bulk::open(bulk::barrier(number, stage)) };
    }
    number
}

#[inline(always)]
fn suits_engine(span: Span<u8>) -> bool {
    bulk::AVAILABLE
        && !span.is_empty()
        && (span.as_ptr().addr() | span.len()).is_multiple_of(BULK_ALIGN)
        && bulk::is_global(span.as_ptr())
}

/// The calling thread's share of copying `from` to the start of `to`.
#[inline(always)]
#[track_caller]
fn by_threads(coop: impl Coop, to: Span<u8>, from: Span<u8>) {
    let _quiet = check::copy_by_threads(coop, to, from);
    #[inline(never)]
    fn share(to: Span<u8>, from: Span<u8>, rank: usize, threads: usize) {
        // SAFETY: both spans hold that many bytes.
        unsafe { mem::copy(to.as_ptr(), from.as_ptr(), from.len().min(to.len()), rank, threads) }
    }
    share(to, from, coop.thread_rank(), coop.size());
}

/// Stops the thread if a load has outlasted the deadline. `started` is zero on the first call, and after that
/// the result of the previous one.
#[cold]
#[inline(never)]
#[track_caller]
fn keep_waiting(mut started: u64) -> u64 {
    let waited = crate::clock::waited_ns(Caller::OURS, &mut started);
    let limit = Caller::OURS.comm().header.timeout_ns;
    if waited >= limit {
        Interrupt::timeout(Caller::OURS, limit).raise("waiting for a bulk load", []);
        thread::exit()
    }
    started
}
