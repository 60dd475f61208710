//! How many producers share one send queue.
//!
//! A producer *reserves* slots with one atomic, waits until the requests that last used them have completed,
//! and writes its own. Then it waits until the queue's *ready index* reaches its first slot, and so becomes the
//! *holder*, until it advances the index past its slots. Only the holder rings the doorbell, so that needs no
//! lock and never goes backwards. A holder that sees other producers waiting leaves the doorbell to them.
//!
//! No reservation exceeds half the queue, and a holder always rings once half is unrung. So whatever a
//! producer is waiting to overwrite will be rung without its help.

use warpwire_abi::OpKind;
use warpwire_abi::gdaki::ReadyIndex;
use warpwire_abi::mlx5::{self, Keyed, Request};
use warpwire_simt::{WARP_SIZE, atomic, mem, thread, warp};

use super::completion;
use super::queue::Queue;
use crate::inspect::TraceSpan;
use crate::{Atomic, Gin, Ordering, Scope, Thread, Vec16, fence};

/// The doorbell must not wait for a later operation.
pub(super) const URGENT: u32 = 8;
/// Only this block uses the queue just now.
pub(super) const IN_BLOCK: u32 = 16;
/// No other lane of the warp does.
pub(super) const ALONE: u32 = 32;

/// In place of a position: there has been a fault.
pub(super) const FAILED: u64 = u64::MAX;

/// The slots of the lanes of a warp that post to one queue at once.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    lanes: u32,
    /// Those, and the lanes for which there was no room this time.
    applicants: u32,
    /// The slots of all, and of the lanes before this one.
    slots: u32,
    before: u32,
    urgent: bool,
    /// The position of this lane's first slot, which for the leader is the batch's; or [`FAILED`].
    pub(super) mine: u64,
    /// What the leader saw when it reserved.
    ready_index: u64,
}

#[inline(always)]
fn me() -> u32 {
    1 << (thread::thread_idx() % WARP_SIZE)
}

impl Batch {
    /// Gathers the lanes that want `slots`, one or two, of the same queue.
    #[inline(always)]
    #[track_caller]
    pub(super) fn form(queue: Queue, how: u32, slots: u32) -> Self {
        let (me, urgent) = (me(), how & URGENT != 0);
        let alone = Self {
            lanes: me,
            applicants: me,
            slots,
            before: 0,
            urgent,
            mine: FAILED,
            ready_index: 0,
        };
        let active = if how & ALONE != 0 { me } else { warp::active_mask() };
        if active == me {
            return alone;
        }
        // Queues lie within 4 GiB, and are aligned to more than the flags.
        let applicants = warp::match_any(active, queue.address as u32 | how & IN_BLOCK);
        let (doubles, urgent) = (warp::ballot(active, slots > 1), warp::ballot(active, urgent));
        let slots_of = |lanes: u32| lanes.count_ones() + (lanes & doubles).count_ones();
        let before = slots_of(applicants & (me - 1));
        let lanes =
            applicants & warp::ballot(active, u64::from(before + slots) <= queue.depth() / 2);
        Self {
            lanes,
            applicants,
            slots: slots_of(lanes),
            before,
            urgent: urgent & lanes != 0,
            ..alone
        }
    }

    /// Returns whether this lane is in the batch. If not, it only calls [`part`](Self::part), and tries again.
    #[inline(always)]
    pub(super) fn admits_me(self) -> bool {
        self.lanes & me() != 0
    }

    /// Keeps the applicants together. Lanes that ran ahead would only crowd the line, and slow the
    /// leader down by spinning in its warp.
    #[inline(always)]
    #[track_caller]
    pub(super) fn part(self) {
        if !self.applicants.is_power_of_two() {
            warp::sync_warp(self.applicants);
        }
    }

    /// Takes the slots, and waits until they are free.
    #[inline(always)]
    #[track_caller]
    pub(super) fn reserve(mut self, queue: Queue, timeout_ns: u64) -> Self {
        // Whatever happened before any lane's call must be ahead of the whole reservation.
        self.sync();
        if self.before == 0 {
            // These travel together. Stores are never speculative, so the last needs no acquire, which
            // would empty L1.
            self.mine = queue.reserved().fetch_add(self.slots.into(), Ordering::Relaxed);
            self.ready_index = queue.ready_index().load(Ordering::Relaxed);
            let (end, completed) =
                (self.mine + u64::from(self.slots), queue.completed().load(Ordering::Relaxed));
            if end > completed + queue.depth() && !await_room(queue, timeout_ns, end) {
                self.mine = FAILED;
            }
        }
        if !self.lanes.is_power_of_two() {
            self.sync();
            let leader = self.lanes.trailing_zeros();
            let half = |shift: u32| {
                u64::from(warp::shuffle(self.lanes, (self.mine >> shift) as u32, leader))
            };
            self.mine = (half(0) | half(32) << 32).saturating_add(self.before.into());
        }
        self
    }

    #[inline(always)]
    #[track_caller]
    fn sync(self) {
        if !self.lanes.is_power_of_two() {
            warp::sync_warp(self.lanes);
        }
    }

    /// Waits for every lane's requests and for the ready index, rings the doorbell if that is due, and advances
    /// the ready index.
    #[inline(always)]
    #[track_caller]
    pub(super) fn submit(self, queue: Queue, how: u32, timeout_ns: u64) {
        self.sync();
        if self.before != 0 {
            return;
        }
        let (mut ready_index, end, mut last_in_line) =
            (ReadyIndex::unpack(self.ready_index), self.mine + u64::from(self.slots), true);
        if ready_index.ready != self.mine as u32 {
            ready_index =
                ReadyIndex::unpack(await_ready_index(queue, timeout_ns, self.mine as u32));
            if ready_index.ready != self.mine as u32 {
                return;
            }
            last_in_line = queue.reserved().load(Ordering::Relaxed) == end;
        }
        let mut next = ReadyIndex {
            ready: end as u32,
            unrung: ready_index.unrung + self.slots,
            owed: ready_index.owed || self.urgent,
        };
        if (next.owed && last_in_line) || u64::from(next.unrung) >= queue.depth() / 2 {
            ring(queue, end);
            (next.unrung, next.owed) = (0, false);
        }
        // This acquires the last holder's requests, and releases them with ours, and the doorbell, to the next.
        fence(Ordering::AcqRel, if how & IN_BLOCK != 0 { Scope::Block } else { Scope::Gpu });
        queue.ready_index().store(next.pack(), Ordering::Relaxed);
    }
}

#[inline(always)]
pub(super) fn write(queue: Queue, position: u64, request: Request) {
    let slot = queue.request(position) as *mut Vec16;
    let [a, b, c, d] = request.at(queue.pair() as u32, position);
    // SAFETY: the slot is this producer's, and lies in the ring.
    unsafe {
        mem::store(slot, Vec16(a));
        mem::store(slot.add(1), Vec16(b));
        mem::store(slot.add(2), Vec16(c));
        mem::store(slot.add(3), Vec16(d));
    }
}

/// Tells the NIC of every request before `submitted`.
///
/// The NIC reads the GPU's memory through its L2, so fences at GPU scope are enough. Those at system
/// scope would each wait for the last doorbell to cross PCIe.
#[inline(always)]
fn ring(queue: Queue, submitted: u64) {
    let (record, doorbell) = (mem::pin(queue.record()), mem::pin(queue.doorbell()));
    let value = mem::pin(mlx5::doorbell(queue.pair() as u32, submitted));
    // The first fence of each way acquires the earlier holders' requests and sources, and releases all.
    // SAFETY: the record and the doorbell outlive the launch.
    unsafe {
        if record == 0 {
            fence(Ordering::AcqRel, Scope::System);
            return Atomic::global(doorbell, Scope::System).store(submitted, Ordering::Relaxed);
        }
        fence(Ordering::AcqRel, Scope::Gpu);
        Atomic::global(record + mlx5::SEND_RECORD, Scope::System)
            .store(mlx5::record(submitted), Ordering::Relaxed);
        // The NIC may read the record as soon as it is rung.
        fence(Ordering::Release, Scope::Gpu);
        atomic::store_register(doorbell as *mut u64, value);
    }
}

/// Waits until the slots before `end` are free.
#[inline(never)]
#[track_caller]
fn await_room(queue: Queue, timeout_ns: u64, end: u64) -> bool {
    let needed = end - queue.depth();
    // Looking further ahead saves the next producers the trouble.
    if completion::reach(queue, needed + queue.depth() / 4) || completion::reach(queue, needed) {
        return true;
    }
    let gin = Gin::new(queue.caller.comm(), queue.context() as u32);
    let trace = TraceSpan::begin(gin, OpKind::Stall, 0).towards(queue.peer() as u32);
    let what = "waiting for room in the queue of context {} to rank {}";
    trace.end(Thread::new(), queue.wait(timeout_ns, what, || completion::reach(queue, needed)))
}

/// Returns the [`ReadyIndex`], which after a fault is somebody else's.
#[inline(never)]
#[track_caller]
fn await_ready_index(queue: Queue, timeout_ns: u64, first: u32) -> u64 {
    let mut ready_index = 0;
    queue.wait(
        timeout_ns,
        "waiting for earlier producers in the queue of context {} to rank {}",
        || {
            ready_index = queue.ready_index().load(Ordering::Relaxed);
            ReadyIndex::unpack(ready_index).ready == first
        },
    );
    ready_index
}

/// Posts an mlx5 DUMP request if `dump`, and otherwise a NOP, and returns the position after it.
#[inline(never)]
#[track_caller]
pub(super) fn bare(queue: Queue, timeout_ns: u64, dump: bool) -> u64 {
    let batch = Batch::form(queue, URGENT | ALONE, 1).reserve(queue, timeout_ns);
    if batch.mine == FAILED {
        return FAILED;
    }
    let byte = Keyed { address: 0, key: queue.staging_key() as u32 };
    write(queue, batch.mine, if dump { Request::dump(byte) } else { Request::nop() });
    if dump {
        // A flush that acquires this must also see the reservation.
        queue.dumped().fetch_max(batch.mine + 1, Ordering::Release);
    }
    batch.submit(queue, 0, timeout_ns);
    batch.mine + 1
}

/// Whether [`bare`] would find a free slot just now.
#[inline(always)]
pub(super) fn has_room(queue: Queue) -> bool {
    let end = queue.reserved().load(Ordering::Relaxed) + 1;
    completion::reach(queue, end.saturating_sub(queue.depth()))
}
