//! Copies what the proxy has received into the windows, where the CPU cannot write them itself.
//!
//! A proxy cannot rely on CUDA's copies: they block while the application frees memory or loads a
//! kernel, and that in turn waits for the kernel that is waiting for the copy. So every wait serves the receive
//! ring as it polls, and the host launches a short progress kernel when no wait does.
//!
//! A group's first warp takes the lock and reads a slot on each lane. Small deliveries are carried out under the
//! lock. A large one is only claimed there, so that several blocks can copy at once.

use core::mem::offset_of;

use warpwire_abi::{AtomicUpdate, Delivery, ReceiveRingLayout, ReceiveRingState, Slot};
use warpwire_simt::{WARP_SIZE, atomic, mem, thread, warp};

use super::direct;
use crate::{Atomic, Coop, DevComm, Ordering, Scope, Vec16, fence};

/// A group leaves a delivery to larger groups if it would have to copy more than this many bytes per thread.
const BYTES_PER_THREAD: usize = 1024;
/// A group takes such a delivery all the same once it has been left for this long.
const PASS_OVER_NS: u64 = 2_000_000;
/// A delivery up to this size is one warp's job. A larger one is the whole group's, and is taken alone.
const SMALL_BYTES: u32 = 16 << 10;
/// How often a group polls for the end of earlier claims: about a minute's worth on a GPU. Those are only copying,
/// so they fail to end only if their threads have stopped. The waits for what is behind them then time out.
const TURN_POLLS: u32 = 1 << 27;

const HELD: u64 = 1;

/// The bits of what the first warp tells its group. Those above are a mask of the batch's copies.
const FOUND: u64 = 1;
const LARGE: u64 = 2;
const COPIES_SHIFT: u32 = 2;

/// Serves the receive ring once, if there is one and no other group holds its lock. Returns whether it delivered
/// anything.
#[inline(always)]
pub(crate) fn serve(comm: DevComm, coop: impl Coop) -> bool {
    comm.has_receive_ring() && {
        coop.sync();
        is_whole(comm, coop) && serve_whole(comm, coop)
    }
}

/// Whether a group that has just synchronised can serve. A lane that has stopped would leave its share out.
#[inline(always)]
pub(crate) fn is_whole(comm: DevComm, coop: impl Coop) -> bool {
    coop.all(!comm.faulted())
}

/// [`serve`], where there is a receive ring and the group is [whole](is_whole).
#[inline(always)]
pub(crate) fn serve_whole(comm: DevComm, coop: impl Coop) -> bool {
    let (proxy, _quiet) = (comm.header.proxy, crate::check::quiet());
    serve_once(ReceiveRing { ring: proxy.receive_ring, state: proxy.receive_ring_state }, coop)
}

#[derive(Clone, Copy)]
struct ReceiveRing {
    ring: u64,
    state: u64,
}

/// The threads of a group that are in its first warp.
#[derive(Clone, Copy)]
struct Lanes {
    /// The calling thread's position among them.
    rank: u32,
    /// The first one's position in the warp.
    first: u32,
    mask: u32,
}

/// The slots that a group has claimed, as one of its [`Lanes`] knows them.
#[derive(Clone, Copy, Default)]
struct Claim {
    start: u32,
    end: u32,
    /// On the leader: all earlier claims were already finished.
    in_turn: bool,
    /// The addition of this lane's slot.
    add_at: u64,
    add: u64,
}

#[inline(never)]
fn serve_once(receive_ring: ReceiveRing, coop: impl Coop) -> bool {
    let lanes = Lanes::of(coop);
    let (claim, news) = match lanes {
        Some(lanes) => receive_ring.claim(lanes, coop.size()),
        None => (Claim::default(), 0),
    };
    let news = coop.broadcast(news);
    if news == 0 {
        return false;
    }

    let (copies, large) = ((news >> COPIES_SHIFT) as u32, news & LARGE != 0);
    if copies != 0 {
        let (rank, size) = (coop.thread_rank() as u32, coop.size() as u32);
        // The group divides into teams of whole warps, one for each copy if there are enough.
        let warps = (size / WARP_SIZE / copies.count_ones()).max(1);
        let team = if large { size } else { size.min(warps * WARP_SIZE) }.max(1);
        let mut mine = if rank / team < size / team { skip(copies, rank / team) } else { 0 };
        while mine != 0 {
            thread::keep_rolled();
            let Delivery { to, from, bytes, .. } = receive_ring.held(mine.trailing_zeros());
            if large {
                coop.sync();
                if coop.is_leader() {
                    receive_ring.unlock(claim.end, Ordering::Release);
                }
            }
            let (rank, threads) = ((rank % team) as usize, team as usize);
            // SAFETY: the proxy checked the ranges, and keeps their memory alive until it sees `finish`.
            unsafe {
                mem::copy_from_host(to as *mut u8, from as *const u8, bytes as usize, rank, threads)
            };
            mine = skip(mine, size / team);
        }
        coop.sync();
    }
    if let Some(lanes) = lanes {
        receive_ring.finish(lanes, claim, !large);
    }
    coop.sync();
    true
}

/// Clears the lowest `count` of the bits that are set.
#[inline(always)]
fn skip(bits: u32, count: u32) -> u32 {
    (0..count).fold(bits, |bits, _| {
        thread::keep_rolled();
        bits & bits.wrapping_sub(1)
    })
}

impl Lanes {
    #[inline(always)]
    fn of(coop: impl Coop) -> Option<Self> {
        let (rank, size) = (coop.thread_rank() as u32, coop.size() as u32);
        let first = thread::thread_idx().wrapping_sub(rank) % WARP_SIZE;
        let mask = (u32::MAX >> (WARP_SIZE.saturating_sub(size) % WARP_SIZE)) << first;
        (rank < WARP_SIZE).then_some(Self { rank, first, mask })
    }

    #[inline(always)]
    fn are_one(self) -> bool {
        self.mask.is_power_of_two()
    }

    /// Bit `i` is the vote of the lane at position `i`.
    #[inline(always)]
    #[track_caller]
    fn ballot(self, vote: bool) -> u32 {
        if self.are_one() {
            return vote.into();
        }
        (warp::ballot(self.mask, vote) & self.mask) >> self.first
    }

    #[inline(always)]
    #[track_caller]
    fn shuffle(self, value: u32, from: u32) -> u32 {
        if self.are_one() { value } else { warp::shuffle(self.mask, value, self.first + from) }
    }

    #[inline(always)]
    #[track_caller]
    fn shuffle_wide(self, value: u64, from: u32) -> u64 {
        let low = self.shuffle(value as u32, from);
        u64::from(self.shuffle((value >> 32) as u32, from)) << 32 | u64::from(low)
    }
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
    fn unlock(self, next: u32, order: Ordering) {
        self.lock().store(u64::from(next) << 1, order);
    }

    #[inline(always)]
    fn finished(self) -> Atomic<u64> {
        self.word(offset_of!(ReceiveRingState, finished))
    }

    #[inline(always)]
    fn passed_over_ns(self) -> Atomic<u64> {
        self.word(offset_of!(ReceiveRingState, passed_over_ns))
    }

    #[inline(always)]
    fn batch(self, index: u32) -> *mut [u64; 4] {
        let batch = (self.state + offset_of!(ReceiveRingState, batch) as u64) as *mut [u64; 4];
        batch.wrapping_add(index as usize % ReceiveRingState::BATCH)
    }

    #[inline(always)]
    fn held(self, index: u32) -> Delivery {
        // SAFETY: the batch belongs to the lock's holder.
        Delivery::decode(&Slot(unsafe { mem::load(self.batch(index)) }))
    }

    /// Reads a slot. This acquires the proxy's writes to its staging.
    #[inline(always)]
    fn fetch(self, position: u32) -> Option<Slot> {
        let slots = (self.ring + ReceiveRingLayout::FIRST_SLOT as u64) as *mut u64;
        let [first, second] = Slot::halves(position, ReceiveRingLayout::SLOTS);
        // SAFETY: both halves lie in the ring, which outlives the launch.
        let ([a, b], [c, d]) = unsafe {
            (
                // If this acquired too, the second read would have to wait for it.
                atomic::load_pair(slots.byte_add(first), Ordering::Relaxed),
                atomic::load_pair(slots.byte_add(second), Ordering::Acquire),
            )
        };
        Slot::untagged([a, b, c, d], position, ReceiveRingLayout::SLOTS)
    }

    /// Takes the lock, reads the next slots, and carries out the immediate ones. Returns the claim, and the news
    /// for the group of `threads`. It keeps the lock if there is any news.
    #[inline(always)]
    fn claim(self, lanes: Lanes, threads: usize) -> (Claim, u64) {
        let mut lock = HELD;
        // Single threads can poll in such numbers that their atomics would hold up the lock's holder.
        if lanes.rank == 0 && !(lanes.are_one() && self.lock().load(Ordering::Relaxed) & HELD != 0)
        {
            // This acquires the last holder's `unlock`.
            lock = self.lock().fetch_or(HELD, Ordering::Acquire);
        }
        let lock = lanes.shuffle_wide(lock, 0);
        if lock & HELD != 0 {
            return (Claim::default(), 0);
        }
        if !lanes.are_one() {
            warp::sync_warp(lanes.mask);
        }
        let start = (lock >> 1) as u32;
        // The fence in `finish` makes this an acquire.
        let finished = self.finished().load(Ordering::Relaxed) as u32;
        let mut fetched = self.fetch(start.wrapping_add(lanes.rank));
        // A second read at once is sooner than the next poll's.
        if lanes.ballot(fetched.is_some()) & 1 == 0 {
            fetched = self.fetch(start.wrapping_add(lanes.rank));
            if lanes.ballot(fetched.is_some()) & 1 == 0 {
                return self.give_up(lanes);
            }
        }
        let slot = fetched.unwrap_or_default();
        let delivery = Delivery::decode(&slot);
        let is_large = delivery.bytes > SMALL_BYTES;
        let takes = fetched.is_some()
            && if lanes.rank == 0 { self.accepts(delivery, threads) } else { !is_large };
        let large = lanes.ballot(is_large) & 1 != 0;
        let count = lanes.ballot(takes).trailing_ones().min(if large { 1 } else { WARP_SIZE });
        if count == 0 {
            return self.give_up(lanes);
        }

        // An inlined delivery is copied from staging if some of its followers were not read.
        let (mine, after) = (lanes.rank < count, lanes.rank + 1 + delivery.followers());
        let copies = mine && !delivery.immediate && (!delivery.inlined || after > count);
        if copies {
            // SAFETY: the batch belongs to the lock's holder.
            unsafe { mem::store(self.batch(lanes.rank), slot.0) };
        } else if mine && delivery.immediate {
            store_immediate(delivery);
        }
        if lanes.rank == 0 {
            self.passed_over_ns().store(0, Ordering::Relaxed);
        }
        let cut_short = lanes.ballot(mine && after > count);
        let last = if cut_short == 0 { count - 1 } else { cut_short.trailing_zeros() };
        let claim = Claim {
            start,
            end: start.wrapping_add(lanes.shuffle(after, last)),
            in_turn: finished == start,
            add_at: if mine { delivery.add_at } else { 0 },
            add: delivery.add,
        };
        let news = u64::from(lanes.ballot(copies)) << COPIES_SHIFT | FOUND;
        (claim, if large { news | LARGE } else { news })
    }

    #[inline(always)]
    fn give_up(self, lanes: Lanes) -> (Claim, u64) {
        if lanes.rank == 0 {
            // As a read-modify-write, this passes the last holder's release on without a fence.
            self.lock().add(HELD.wrapping_neg(), Ordering::Relaxed);
        }
        (Claim::default(), 0)
    }

    #[inline(always)]
    fn accepts(self, delivery: Delivery, threads: usize) -> bool {
        if delivery.bytes as usize <= threads * BYTES_PER_THREAD {
            return true;
        }
        let (since, now) = (self.passed_over_ns(), thread::now_ns() | 1);
        match since.load(Ordering::Relaxed) {
            0 => since.store(now, Ordering::Relaxed),
            then if now.saturating_sub(then) >= PASS_OVER_NS => return true,
            _ => {}
        }
        false
    }

    /// Makes the claim's additions once all earlier claims are finished, and tells the proxy. The group has
    /// synchronised since its copies.
    #[inline(always)]
    fn finish(self, lanes: Lanes, claim: Claim, holds_lock: bool) {
        let leads = lanes.rank == 0;
        let (mut in_turn, mut polls) = (claim.in_turn || !leads, TURN_POLLS);
        while !in_turn && polls > 0 {
            thread::keep_rolled();
            thread::pause();
            in_turn = self.finished().load(Ordering::Relaxed) as u32 == claim.start;
            polls -= 1;
        }
        if lanes.ballot(!in_turn) != 0 {
            return;
        }
        if leads {
            // This acquires the last claim's `finished`. It is released to `Words::acquire`, to barriers, and to the
            // proxy's `has_applied`.
            fence(Ordering::AcqRel, Scope::System);
        }
        // Every copy comes before any add, which is never wrong, and the adds keep their order.
        let (mut adds, mut last) = (lanes.ballot(claim.add_at != 0), 0);
        while adds != 0 {
            thread::keep_rolled();
            let at = lanes.shuffle_wide(claim.add_at, adds.trailing_zeros());
            let value = lanes.shuffle_wide(claim.add, adds.trailing_zeros());
            if leads && at & Delivery::ATOMIC != 0 {
                core::hint::cold_path();
                update(at - Delivery::ATOMIC, value);
            } else if leads {
                if last != 0 && last != at {
                    fence(Ordering::Release, Scope::Gpu);
                }
                // SAFETY: as for the copies.
                unsafe { Atomic::<u64>::global(at, Scope::System) }.add(value, Ordering::Relaxed);
            }
            (adds, last) = (adds & (adds - 1), at);
        }
        if leads {
            let applied = (self.ring + ReceiveRingLayout::APPLIED as u64) as *mut u32;
            // SAFETY: the word lies in the ring.
            unsafe { Atomic::new(applied, Scope::System) }.store(claim.end, Ordering::Relaxed);
            // The next claim's adds, and its store to `applied`, must follow ours.
            fence(Ordering::Release, Scope::Gpu);
            self.finished().store(claim.end.into(), Ordering::Relaxed);
            if holds_lock {
                self.unlock(claim.end, Ordering::Relaxed);
            }
        }
    }
}

/// Applies the update in `staging` to `word`, and leaves the old value in its place.
#[inline(always)]
fn update(word: u64, staging: u64) {
    // SAFETY: the proxy checked the word, and keeps that and the staging alive until it sees `finish`.
    let at = |address: u64| unsafe { Atomic::<u64>::global(address, Scope::System) };
    let load = |index: u64| at(staging + 8 * index).load(Ordering::Relaxed);
    let update = AtomicUpdate::decode([load(0), load(1), load(2)]);
    // The claim's earlier adds are released to the word's later updates, and the answer to the proxy's `has_applied`.
    fence(Ordering::Release, Scope::System);
    at(staging).store(direct::apply(at(word), update), Ordering::Relaxed);
    fence(Ordering::Release, Scope::System);
}

#[inline(always)]
fn store_immediate(Delivery { to, from: low, add: high, bytes, .. }: Delivery) {
    let to = to as *mut u8;
    // SAFETY: the proxy checked the range, and keeps its memory alive until it sees `finish`.
    unsafe {
        match bytes {
            16 if to.cast::<Vec16>().is_aligned() => {
                mem::store(to.cast::<Vec16>(), bytemuck::cast([low, high]))
            }
            8 if to.cast::<u64>().is_aligned() => {
                Atomic::new(to.cast(), Scope::System).store(low, Ordering::Relaxed)
            }
            4 if to.cast::<u32>().is_aligned() => {
                Atomic::new(to.cast(), Scope::System).store(low as u32, Ordering::Relaxed)
            }
            _ => (0..bytes as usize).for_each(|at| {
                thread::keep_rolled();
                mem::store(to.add(at), (if at < 8 { low } else { high } >> (8 * (at % 8))) as u8);
            }),
        }
    }
}
