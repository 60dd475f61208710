//! Copies what the proxy has received into the windows, where the CPU cannot write them itself.
//!
//! A proxy cannot rely on CUDA's copies: they block while the application frees memory or loads a
//! kernel, and that in turn waits for the kernel that is waiting for the copy. So every wait serves the receive
//! ring as it polls, and the host launches a short progress kernel when no wait does.

use core::mem::offset_of;

use warpwire_abi::{Delivery, ReceiveRingLayout, ReceiveRingState, Slot};
use warpwire_simt::thread;
use warpwire_simt::{WARP_SIZE, atomic, mem};

use crate::caller::Caller;
use crate::{Atomic, Coop, DevComm, Ordering, Scope, fence};

/// A group leaves a delivery to larger groups if it would have to copy more than this many bytes per thread.
const BYTES_PER_THREAD: usize = 1024;
/// A group takes such a delivery all the same once it has been left for this long.
const PASS_OVER_NS: u64 = 2_000_000;
/// A delivery up to this size is one warp's job. A larger one is the whole group's, and is taken alone.
const SMALL_BYTES: u32 = 16 << 10;

const HELD: u64 = 1;

/// Serves the receive ring once, if there is one and no other group is serving it. Returns whether it delivered
/// anything.
#[inline(always)]
pub(crate) fn serve(comm: DevComm, coop: impl Coop) -> bool {
    let proxy = comm.header.proxy;
    comm.has_receive_ring()
        && serve_once(
            comm.caller,
            ReceiveRing { ring: proxy.receive_ring, state: proxy.receive_ring_state },
            coop,
        )
}

#[derive(Clone, Copy)]
struct ReceiveRing {
    ring: u64,
    state: u64,
}

/// What the leader found, for the rest of its group.
#[repr(u64)]
enum Found {
    Nothing,
    /// A few bytes, which the leader has delivered already.
    Trifle,
    /// The first of the batch, to be taken alone.
    One,
    /// The first of the batch, and perhaps more.
    Many,
}

#[inline(never)]
fn serve_once(caller: Caller, receive_ring: ReceiveRing, coop: impl Coop) -> bool {
    // A lane that has stopped would leave its share out.
    coop.sync();
    if !coop.all(!caller.faulted()) {
        return false;
    }
    let news = coop.broadcast(if coop.is_leader() { receive_ring.look(coop.size()) } else { 0 });
    let (found, next) = (news >> 32, news as u32);
    if found < Found::One as u64 {
        return found == Found::Trifle as u64;
    }

    let mut count = 1;
    if found == Found::Many as u64 {
        let ahead = coop.thread_rank();
        if (1..ReceiveRingState::BATCH).contains(&ahead) {
            match receive_ring.fetch(next.wrapping_add(ahead as u32)) {
                Some(slot) if Delivery::decode(&slot).bytes <= SMALL_BYTES => {
                    receive_ring.hold(ahead, slot)
                }
                _ => drop(receive_ring.count().fetch_min(ahead as u64, Ordering::Relaxed)),
            }
        }
        coop.sync();
        count = receive_ring.count().load(Ordering::Relaxed) as usize;
    }
    let team = if count == 1 { coop.size() } else { coop.size().min(WARP_SIZE as usize) }.max(1);
    let mut index = coop.thread_rank() / team;
    while index < count {
        copy(receive_ring.held(index), coop.thread_rank() % team, team);
        index += (coop.size() / team).max(1);
    }
    coop.sync();
    if coop.is_leader() {
        // Every copy comes before any add, which is never wrong, and the adds keep their order.
        for index in 0..count {
            thread::keep_rolled();
            add(receive_ring.held(index), Ordering::Release);
        }
        fence(Ordering::Release, Scope::System);
        receive_ring.finish(next.wrapping_add(count as u32));
    }
    coop.sync();
    true
}

impl ReceiveRing {
    #[inline(always)]
    fn word(self, offset: usize) -> Atomic<u64> {
        // SAFETY: the offsets are of the state's fields, and it outlives the launch.
        unsafe { Atomic::global(self.state + offset as u64, Scope::Gpu) }
    }

    #[inline(always)]
    fn lock(self) -> Atomic<u64> {
        self.word(offset_of!(ReceiveRingState, lock))
    }

    #[inline(always)]
    fn count(self) -> Atomic<u64> {
        self.word(offset_of!(ReceiveRingState, count))
    }

    #[inline(always)]
    fn batch(self, index: usize) -> *mut [u64; 4] {
        let batch = (self.state + offset_of!(ReceiveRingState, batch) as u64) as *mut [u64; 4];
        batch.wrapping_add(index % ReceiveRingState::BATCH)
    }

    /// Keeps a fetched slot for the group. The fence acquires the proxy's writes to its staging.
    #[inline(always)]
    fn hold(self, index: usize, slot: Slot) {
        fence(Ordering::Acquire, Scope::System);
        // SAFETY: the batch belongs to the lock's holder.
        unsafe { mem::store(self.batch(index), slot.0) }
    }

    #[inline(always)]
    fn held(self, index: usize) -> Delivery {
        // SAFETY: as above.
        Delivery::decode(&Slot(unsafe { mem::load(self.batch(index)) }))
    }

    #[inline(always)]
    fn fetch(self, position: u32) -> Option<Slot> {
        let slots = (self.ring + ReceiveRingLayout::FIRST_SLOT as u64) as *mut u64;
        let [first, second] = Slot::halves(position, ReceiveRingLayout::SLOTS);
        // SAFETY: both halves lie in the ring, which outlives the launch.
        let ([a, b], [c, d]) = unsafe {
            (
                atomic::load_pair(slots.byte_add(first), Ordering::Relaxed),
                atomic::load_pair(slots.byte_add(second), Ordering::Relaxed),
            )
        };
        Slot::untagged([a, b, c, d], position, ReceiveRingLayout::SLOTS)
    }

    /// Takes the lock and looks at the next delivery, on the leader. Returns a [`Found`] in the high half and
    /// the ring position in the low half. It keeps the lock if the group has work.
    #[inline(always)]
    fn look(self, threads: usize) -> u64 {
        if self.lock().load(Ordering::Relaxed) & HELD != 0 {
            return Found::Nothing as u64;
        }
        // This acquires the last holder's `finish`.
        let lock = self.lock().fetch_or(HELD, Ordering::Acquire);
        if lock & HELD != 0 {
            return Found::Nothing as u64;
        }
        let next = (lock >> 1) as u32;
        let (first, second) = (self.fetch(next), self.fetch(next.wrapping_add(1)));
        let Some(slot) = first.filter(|slot| self.accepts(Delivery::decode(slot), threads)) else {
            // As a read-modify-write, this passes the last holder's release on without a fence.
            self.lock().add(HELD.wrapping_neg(), Ordering::Relaxed);
            return Found::Nothing as u64;
        };
        let delivery = Delivery::decode(&slot);
        let found = if second.is_some() && threads > 1 && delivery.bytes <= SMALL_BYTES {
            self.count().store(threads.min(ReceiveRingState::BATCH) as u64, Ordering::Relaxed);
            Found::Many
        } else if delivery.immediate {
            copy(delivery, 0, 1);
            fence(Ordering::Release, Scope::System);
            add(delivery, Ordering::Relaxed);
            self.finish(next.wrapping_add(1));
            return (Found::Trifle as u64) << 32;
        } else {
            Found::One
        };
        self.hold(0, slot);
        (found as u64) << 32 | u64::from(next)
    }

    #[inline(always)]
    fn accepts(self, delivery: Delivery, threads: usize) -> bool {
        if delivery.bytes as usize <= threads * BYTES_PER_THREAD {
            return true;
        }
        let (since, now) =
            (self.word(offset_of!(ReceiveRingState, passed_over_ns)), thread::now_ns() | 1);
        match since.load(Ordering::Relaxed) {
            0 => since.store(now, Ordering::Relaxed),
            then if now.saturating_sub(then) >= PASS_OVER_NS => return true,
            _ => {}
        }
        false
    }

    /// Tells the proxy that everything before `next` is done, and unlocks. A release fence has
    /// followed the copies.
    #[inline(always)]
    fn finish(self, next: u32) {
        self.word(offset_of!(ReceiveRingState, passed_over_ns)).store(0, Ordering::Relaxed);
        // SAFETY: the word lies in the ring.
        let applied = unsafe {
            Atomic::new((self.ring + ReceiveRingLayout::APPLIED as u64) as *mut u32, Scope::System)
        };
        applied.store(next, Ordering::Relaxed);
        // The next holder's adds, and its store to `applied`, must follow ours.
        self.lock().store(u64::from(next) << 1, Ordering::Release);
    }
}

/// The share of thread `rank` of `threads`.
#[inline(always)]
fn copy(delivery: Delivery, rank: usize, threads: usize) {
    let (to, bytes) = (delivery.to as *mut u8, delivery.bytes as usize);
    // SAFETY: the proxy checked the ranges, and keeps their memory alive until it sees `finish`.
    unsafe {
        match bytes {
            _ if !delivery.immediate => {
                mem::copy(to, delivery.from as *const u8, bytes, rank, threads)
            }
            _ if rank != 0 => {}
            8 if to.cast::<u64>().is_aligned() => {
                Atomic::new(to.cast(), Scope::System).store(delivery.from, Ordering::Relaxed)
            }
            4 if to.cast::<u32>().is_aligned() => {
                Atomic::new(to.cast(), Scope::System).store(delivery.from as u32, Ordering::Relaxed)
            }
            _ => (0..bytes).for_each(|at| {
                thread::keep_rolled();
                mem::store(to.add(at), (delivery.from >> (8 * (at % 8))) as u8);
            }),
        }
    }
}

#[inline(always)]
fn add(delivery: Delivery, order: Ordering) {
    if delivery.add_at != 0 {
        // SAFETY: as for `copy`. Released to `Words::acquire` and to barriers.
        unsafe { Atomic::<u64>::global(delivery.add_at, Scope::System) }.add(delivery.add, order);
    }
}
