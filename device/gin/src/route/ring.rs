//! A kernel's end of a context's ring. The protocol is in `warpwire_abi::ring`.

use warpwire_abi::ring::{Geometry, Memory, Position, Producer, ProducerMemory, Reservation, Word};
use warpwire_abi::{Descriptor, Layout, OpKind, Slot};
use warpwire_simt::{WARP_SIZE, atomic, thread, warp};

use crate::caller::Caller;
use crate::fault::{Number, outcome_of};
use crate::gin::{DEFERRED, RELEASED};
use crate::inspect::TraceSpan;
use crate::wait::{self, Watch};
use crate::{Atomic, Coop, Gin, Ordering, Result, Scope, Sharing, Thread, fence};

/// A producer that is not first in line asks the host for credit once in this many polls.
const INSIST_EVERY: u32 = 256;

#[derive(Clone, Copy)]
pub(crate) struct RingMemory {
    /// Its words in GPU memory.
    near: u64,
    /// Its words, slots and staging in host memory.
    pub(super) far: u64,
    slots: u32,
    sharing: Sharing,
}

#[inline(always)]
pub(crate) fn producer(gin: Gin) -> Producer<RingMemory> {
    let header = gin.comm.header;
    let geometry = header.proxy.geometry;
    let near = header.resources + u64::from(header.layout.context(gin.context));
    let far = header.proxy.rings + u64::from(gin.context) * geometry.bytes() as u64;
    Producer {
        memory: RingMemory { near, far, slots: geometry.slots, sharing: gin.sharing },
        geometry,
    }
}

/// A producer as scalars, for a function that is not inlined.
#[inline(always)]
pub(super) fn parts(Producer { memory, geometry }: Producer<RingMemory>) -> (u64, u64, (u32, u32)) {
    (memory.near, memory.far, (geometry.slots, geometry.units))
}

/// The reverse of [`parts`]. The context counts as shared by the whole GPU.
#[inline(always)]
pub(super) fn of_parts(near: u64, far: u64, (slots, units): (u32, u32)) -> Producer<RingMemory> {
    Producer {
        memory: RingMemory { near, far, slots, sharing: Sharing::Gpu },
        geometry: Geometry { slots, units },
    }
}

impl RingMemory {
    #[inline(always)]
    fn word(&self, word: Word) -> Atomic<u64> {
        let near = if self.sharing == Sharing::Gpu { Scope::Gpu } else { Scope::Block };
        let (address, scope) = match word {
            Word::Reserved => (self.near, near),
            Word::CachedCredit => (self.near + u64::from(Layout::LINE), near),
            Word::Credit => (self.far + Geometry::CREDIT as u64, Scope::System),
            Word::Completed => (self.far + Geometry::COMPLETED as u64, Scope::System),
        };
        // SAFETY: the context's memory outlives the launch.
        unsafe { Atomic::global(address, scope) }
    }
}

impl Memory for RingMemory {
    #[inline(always)]
    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline(always)]
    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    #[inline(always)]
    fn fence(&self, order: Ordering) {
        fence(order, Scope::System);
    }
}

impl ProducerMemory for RingMemory {
    #[inline(always)]
    fn reserve(&self, amount: u64) -> u64 {
        let reserved = self.word(Word::Reserved);
        if self.sharing != Sharing::Thread {
            return reserved.fetch_add(amount, Ordering::Relaxed);
        }
        let before = reserved.load(Ordering::Relaxed);
        reserved.store(before.wrapping_add(amount), Ordering::Relaxed);
        before
    }

    #[inline(always)]
    fn store_slot(&self, index: u32, [a, b, c, d]: [u64; 4]) {
        let [first, second] = Slot::halves(index, self.slots);
        let slots = (self.far + Geometry::SLOTS as u64) as *mut u64;
        // SAFETY: both halves lie in the ring, which outlives the launch.
        unsafe {
            atomic::store_pair(slots.byte_add(first), [a, b]);
            atomic::store_pair(slots.byte_add(second), [c, d]);
        }
    }
}

/// Posts a descriptor that needs no staging, from the calling thread. No user code runs between
/// reserving and publishing, so only a fault, which poisons the devcomm, leaves a hole in the ring.
#[inline(always)]
#[track_caller]
pub(crate) fn submit(gin: Gin, descriptor: Descriptor) {
    gin.check_sharing();
    let ring = producer(gin);
    let slots = Descriptor { deferred: gin.has(DEFERRED), ..descriptor }.encode();
    let size = Position { slot: 1 + u32::from(slots.1.is_some()), unit: 0 };
    let credit =
        || if gin.has(RELEASED) { ring.cached_credit() } else { ring.cached_credit_and_release() };
    let me = 1 << (thread::thread_idx() % WARP_SIZE);
    let active = if gin.sharing == Sharing::Thread { me } else { warp::active_mask() };
    let (mine, credit) = if active == me {
        // The atomic, the load and the fence all travel at once.
        let (mut mine, mut credit, zero) = (ring.reserve(size), credit(), thread::late_zero());
        mine.start.slot |= mine.start.unit & zero;
        credit.slot |= zero;
        (mine, credit)
    } else {
        let credit = credit();
        (reserve_together(ring, gin.context, active, size), credit)
    };
    if ring.covers(credit, mine)
        || await_credit_alone(
            gin.comm.caller,
            (gin.context, descriptor.peer),
            gin.comm.header.timeout_ns,
            mine.start.slot,
            size.slot,
        )
    {
        publish(ring, mine.start.slot, slots);
    }
}

#[inline(always)]
pub(super) fn publish(
    ring: Producer<RingMemory>,
    index: u32,
    (first, second): (Slot, Option<Slot>),
) {
    ring.publish(index, first);
    if let Some(second) = second {
        ring.publish(index.wrapping_add(1), second);
    }
}

/// The `active` lanes of one context reserve with one atomic, and in lane order.
#[inline(always)]
#[track_caller]
fn reserve_together(
    ring: Producer<RingMemory>,
    context: u32,
    active: u32,
    size: Position,
) -> Reservation {
    let (together, longs) = (warp::match_any(active, context), warp::ballot(active, size.slot > 1));
    let slots_of = |lanes: u32| lanes.count_ones() + (lanes & longs).count_ones();
    let earlier = together & ((1 << (thread::thread_idx() % WARP_SIZE)) - 1);
    // Whatever happened before any lane's call must be ahead of the whole reservation.
    warp::sync_warp(active);
    let mut first = 0;
    if earlier == 0 {
        first = ring.reserve(Position { slot: slots_of(together), unit: 0 }).start.slot;
    }
    let slot =
        warp::shuffle(active, first, together.trailing_zeros()).wrapping_add(slots_of(earlier));
    Reservation { start: Position { slot, unit: 0 }, size }
}

#[cold]
#[inline(never)]
#[track_caller]
fn await_credit_alone(
    caller: Caller,
    (context, peer): (u32, u32),
    timeout_ns: u64,
    slot: u32,
    slots: u32,
) -> bool {
    let gin = Gin::new(caller.comm().with_timeout_ns(timeout_ns), context);
    let mine =
        Reservation { start: Position { slot, unit: 0 }, size: Position { slot: slots, unit: 0 } };
    await_credit(gin, Thread::new(), peer, mine)
}

#[cold]
#[inline(never)]
#[track_caller]
pub(super) fn await_credit_together(
    caller: Caller,
    coop: impl Coop,
    (timeout_ns, context_and_peer): (u64, u64),
    (start, size): (u64, u64),
) -> Result<()> {
    let gin = Gin::new(caller.comm().with_timeout_ns(timeout_ns), (context_and_peer >> 32) as u32);
    let room = Reservation { start: Position::unpack(start), size: Position::unpack(size) };
    await_credit(gin, coop, context_and_peer as u32, room);
    outcome_of(coop.all(!caller.faulted()))
}

/// Whether the calling thread saw no reason to give up. The leader's answer is the one that counts.
#[inline(always)]
#[track_caller]
fn await_credit(gin: Gin, coop: impl Coop, peer: u32, mine: Reservation) -> bool {
    let trace = TraceSpan::begin(gin, OpKind::Stall, 0).towards(peer);
    let (ring, mut polls) = (producer(gin), 0_u32);
    let outcome = wait::leader_until(gin.comm, coop, Watch::NO_PEER, || {
        polls = polls.wrapping_add(1);
        ring.poll_credit(mine, polls.is_multiple_of(INSIST_EVERY))
    });
    if let Err(why) = outcome {
        why.raise("waiting for room in the queue of context {}", [gin.context.encode()]);
    }
    // The first poll may only have refreshed the cached credit.
    if polls > 1 {
        trace.end(coop, ());
    }
    outcome.is_ok()
}
