//! What a lane of the emulator tells the race checker. A library of kernels has its own copy of the emulator, which may
//! come from another compiler, so all of this is `repr(C)`.

use core::marker::PhantomData;

use crate::{Scope, Sharers};

/// Consecutive threads of a block.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    /// The first.
    pub leader: u32,
    /// How many there are.
    pub size: u32,
}

/// An offset in a window or a devcomm, on any rank.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// The address of its table of ranks, or zero for no place.
    pub table: u64,
    /// In bytes.
    pub offset: u64,
}

/// What a [`Transfer`] moves.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    /// The bytes at `local`, to the peer.
    Put,
    /// The bits of `local`, to the peer.
    Value,
    /// The same, in one atomic store.
    Word,
    /// The peer's bytes, to `local`.
    Get,
    /// Nothing.
    Signal,
    /// Nothing, but the signal at `remote` gets the value `local`.
    Set,
    /// Nothing, but the word at `remote` is updated.
    Atomic,
}

/// A put, get or signal.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// What it moves.
    pub payload: Payload,
    /// Its context.
    pub context: u32,
    /// The other rank.
    pub peer: u32,
    /// An address on this rank, or a value.
    pub local: u64,
    /// The peer's side.
    pub remote: Place,
    /// The size of either side.
    pub bytes: u64,
    /// The signal that it adds to.
    pub signal: Place,
    /// What it adds.
    pub addend: u64,
    /// Whether the signal covers only this transfer.
    pub weak: bool,
    /// The address of the counter that it ticks, or zero.
    pub counter: u64,
    /// The promise of `shared_by`.
    pub sharers: Sharers,
    /// The promise of `released`.
    pub released: bool,
}

/// One of a devcomm's barriers.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Barrier {
    /// Which set it is in.
    pub kind: u32,
    /// Its index there.
    pub index: u32,
    /// The first context that it covers, and the one after the last.
    pub contexts: [u32; 2],
    /// Whether its team could have network peers.
    pub may_use_queues: bool,
}

impl Barrier {
    /// The kind of one that counts on a signal, and has no state in the devcomm. Its index is the signal's.
    pub const ON_SIGNAL: u32 = u32::MAX;
}

/// The ranks of a team. Member `i` is entry `first + i * stride` of a list, or without one that rank itself.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "described above")]
pub struct Members {
    /// The address of the `u32`s, or zero.
    pub list: u64,
    pub first: u32,
    pub stride: u32,
    pub size: u32,
}

/// A call that the threads of a group make together, with the same arguments.
#[repr(C, u8)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields are the calls' arguments, with addresses for memory")]
pub enum Call {
    /// A put, get or signal.
    Transfer(Transfer),
    /// An arrival at a barrier.
    Arrive(Barrier, Members),
    /// A flush.
    Flush { context: u32 },
    /// A wait for a signal or a counter.
    Wait { signal: u64, least: u64 },
    /// A copy or a reduction.
    Copy { to: u64, from: u64, bytes: u64 },
}

/// How an atomic access or a fence orders other accesses.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "as in `Ordering`")]
pub struct Order {
    pub acquires: bool,
    pub releases: bool,
    pub scope: Scope,
}

/// What an atomic access did.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Effect {
    /// The value that it found, unless it is a store.
    pub seen: u64,
    /// False for a load, and for a comparison that failed.
    pub wrote: bool,
}

/// What an atomic access does.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicKind {
    /// It reads.
    Load,
    /// It writes.
    Store,
    /// It updates, and the thread learns nothing.
    Add,
    /// It updates, and the thread learns the old value.
    Update,
}

/// An atomic access that has yet to be made. The checker makes it under the lock of the word's clocks.
#[repr(C)]
pub struct Deferred<'a> {
    call: unsafe extern "C" fn(*const ()) -> Effect,
    access: *const (),
    _borrowed: PhantomData<&'a ()>,
}

impl<'a> Deferred<'a> {
    /// Wraps `access`.
    pub fn new<F: Fn() -> Effect>(access: &'a F) -> Self {
        unsafe extern "C" fn call<F: Fn() -> Effect>(access: *const ()) -> Effect {
            // SAFETY: this is the `F` that `new` has borrowed.
            unsafe { (*access.cast::<F>())() }
        }
        Self { call: call::<F>, access: core::ptr::from_ref(access).cast(), _borrowed: PhantomData }
    }

    /// Makes the access.
    pub fn make(&self) -> Effect {
        // SAFETY: the two belong together.
        unsafe { (self.call)(self.access) }
    }
}

/// Something that a thread does.
#[repr(C, u8)]
#[allow(missing_docs, reason = "`at`, `to`, `from`, `signal` and `barrier` are addresses")]
pub enum Event<'a> {
    /// A plain load or store.
    Access { at: u64, bytes: u64, writes: bool },
    /// A group's whole copy.
    Copy { to: u64, from: u64, bytes: u64 },
    /// An atomic access. The thread makes it afterwards unless the checker has.
    Atomic { at: u64, bytes: u64, kind: AtomicKind, order: Order, access: Deferred<'a> },
    /// A fence.
    Fence(Order),
    /// These threads have just synchronised.
    Meet(Group),
    /// The thread begins a call. Its group synchronises before that has any effect.
    Begin(Group, Call),
    /// A leader begins a flush. The answer is its ticket.
    BeginFlush { context: u32 },
    /// That flush is complete.
    Flushed { ticket: u64 },
    /// A signal or counter has reached `least`. If `exact`, the thread knows that it had just that value.
    Reached { signal: u64, least: u64, exact: bool },
    /// The remote atomic on `word` of `peer` has been answered.
    Fetched { peer: u32, word: Place },
    /// A signal or counter is set to zero.
    Reset { signal: u64 },
    /// A block's leader arrives at barrier `index` of the grid, or has passed it.
    Grid { index: u32, passed: bool },
    /// `peer` has arrived.
    Arrived { barrier: Barrier, peer: u32 },
    /// The thread orders the copy engine's later accesses after what it knows of.
    BulkFence,
    /// The engine begins a copy into shared memory.
    BulkLoad { to: u64, from: u64, bytes: u64, barrier: u64 },
    /// That has ended.
    BulkLanded { barrier: u64 },
    /// The engine begins a copy out of shared memory.
    BulkStore { to: u64, from: u64, bytes: u64 },
    /// All of the thread's, but for the last `spared`, have read their sources.
    BulkRead { spared: usize },
    /// All of them have ended.
    BulkWritten,
}
