//! A kernel's end of a context's ring. The protocol is in `warpwire_abi::ring`.

use warpwire_abi::ring::{Geometry, Memory, Position, Producer, ProducerMemory, Reservation, Word};
use warpwire_abi::{Descriptor, Layout, Slot};
use warpwire_simt::{WARP_SIZE, atomic, thread, warp};

use crate::fault::Number;
use crate::wait::{self, Watch};
use crate::{Atomic, Coop, DevComm, Gin, Ordering, Scope, Sharing, Thread, fence};

/// A producer that is not first in line asks the host for credit once in this many polls.
const INSIST_EVERY: u32 = 256;

#[derive(Clone, Copy)]
pub(crate) struct Context {
    /// Its words in GPU memory.
    near: u64,
    /// Its words, slots and staging in host memory.
    pub(super) far: u64,
    slots: u32,
    sharing: Sharing,
}

#[inline(always)]
pub(crate) fn producer(gin: Gin) -> Producer<Context> {
    let header = gin.comm.header;
    let geometry = header.proxy.geometry;
    let near = header.resources + u64::from(header.layout.context(gin.context));
    let far = header.proxy.rings + u64::from(gin.context) * geometry.bytes() as u64;
    Producer {
        memory: Context { near, far, slots: geometry.slots, sharing: gin.sharing },
        geometry,
    }
}

impl Context {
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

impl Memory for Context {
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

impl ProducerMemory for Context {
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
    let ring = producer(gin);
    let slots = Descriptor { deferred: gin.deferred, ..descriptor }.encode();
    let together = Together::find(gin, slots.1.is_some());
    // The atomic, the load and the fence all travel at once.
    let first = together.reserve(ring);
    let credit = if gin.released { ring.cached_credit() } else { ring.cached_credit_and_release() };
    let mine = together.share(first);
    if ring.covers(credit, mine)
        || await_credit_alone(
            gin.context,
            gin.comm.header.timeout_ns,
            mine.start.pack(),
            mine.size.slot,
        )
    {
        publish(ring, mine.start.slot, slots);
    }
}

#[inline(always)]
pub(super) fn publish(ring: Producer<Context>, index: u32, (first, second): (Slot, Option<Slot>)) {
    ring.publish(index, first);
    if let Some(second) = second {
        ring.publish(index.wrapping_add(1), second);
    }
}

/// The lanes that submit together. Those of one context reserve with one atomic, and in lane order.
#[derive(Clone, Copy)]
struct Together {
    /// All of them, or zero if the caller is alone.
    active: u32,
    leader: u32,
    /// The slots of the lanes before the caller, of the caller, and of all lanes of its context.
    before: u32,
    own: u32,
    all: u32,
}

impl Together {
    #[inline(always)]
    #[track_caller]
    fn find(gin: Gin, long: bool) -> Self {
        let (me, own) = (1 << (thread::thread_idx() % WARP_SIZE), 1 + u32::from(long));
        let active = if gin.sharing == Sharing::Thread { me } else { warp::active_mask() };
        if active == me {
            return Self { active: 0, leader: 0, before: 0, own, all: own };
        }
        let (same, longs) = (warp::match_any(active, gin.context), warp::ballot(active, long));
        let slots = |lanes: u32| lanes.count_ones() + (lanes & longs).count_ones();
        // Whatever happened before any lane's call must be ahead of the whole reservation.
        warp::sync_warp(active);
        Self {
            active,
            leader: same.trailing_zeros(),
            before: slots(same & (me - 1)),
            own,
            all: slots(same),
        }
    }

    #[inline(always)]
    fn reserve(self, ring: Producer<Context>) -> u32 {
        if self.before == 0 {
            ring.reserve(Position { slot: self.all, unit: 0 }).start.slot
        } else {
            0
        }
    }

    #[inline(always)]
    #[track_caller]
    fn share(self, first: u32) -> Reservation {
        let first =
            if self.active == 0 { first } else { warp::shuffle(self.active, first, self.leader) };
        let start = Position { slot: first.wrapping_add(self.before), unit: 0 };
        Reservation { start, size: Position { slot: self.own, unit: 0 } }
    }
}

#[cold]
#[inline(never)]
#[track_caller]
fn await_credit_alone(context: u32, timeout_ns: u64, start: u64, slots: u32) -> bool {
    let gin = Gin::new(DevComm::current().with_timeout_ns(timeout_ns), context);
    let mine =
        Reservation { start: Position::unpack(start), size: Position { slot: slots, unit: 0 } };
    await_credit(gin, Thread::new(), mine)
}

/// Whether the calling thread saw no reason to give up. The leader's answer is the one that counts.
#[inline(always)]
#[track_caller]
pub(super) fn await_credit(gin: Gin, coop: impl Coop, mine: Reservation) -> bool {
    let (ring, mut polls) = (producer(gin), 0_u32);
    let outcome = wait::leader_until(gin.comm, coop, Watch::NO_PEER, || {
        polls = polls.wrapping_add(1);
        ring.poll_credit(mine, polls.is_multiple_of(INSIST_EVERY))
    });
    if let Err(why) = outcome {
        why.raise("waiting for room in the queue of context {}", [gin.context.encode()]);
    }
    outcome.is_ok()
}
