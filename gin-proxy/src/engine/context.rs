//! One context: its ring, and its batches in flight.

use std::collections::VecDeque;
use std::mem::{offset_of, take};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use warpwire_abi::ring::{Consumer, reached};
use warpwire_abi::{Addition, Descriptor, Place, SignalWords, Slot, Transfer};

use super::ContextSpec;
use super::check::{Draft, Refusal};
use super::ring::HostRing;
use crate::transport::{Opcode, Token, Work};
use crate::{Transport, Windows};

/// A batch ends at this many slots or bytes. Its staging is freed, and its counters tick, together.
const BATCH_SLOTS: u32 = 512;
const BATCH_BYTES: u64 = 256 << 10;
/// With this many slots in flight the ring is left to fill, which bounds the transport's queues.
const SLOTS_IN_FLIGHT: u32 = 16_384;
/// The most regions that a context remembers.
const KNOWN_REGIONS: usize = 16;
/// How long a deferred doorbell waits for the operation that rings it.
const DEFERRAL: Duration = Duration::from_micros(20);

struct Batch {
    /// The slot after its last.
    end: u32,
    frees: Option<u32>,
    ticks: Vec<u32>,
    /// Guards, and regions that this and earlier batches may touch.
    keeps: Vec<Arc<dyn Send + Sync>>,
    done: bool,
}

pub(super) struct Context {
    pub(super) number: u64,
    spec: ContextSpec,
    ring: Consumer<HostRing>,
    draft: Draft,
    /// The slots before this are in batches; from here to the ring's next, in the draft.
    posted: u32,
    completed: u32,
    deferred_since: Option<Instant>,
    /// In order, the first being number `first_batch`.
    batches: VecDeque<Batch>,
    first_batch: u64,
    /// Each joins the last batch when the ring is found empty, or has been read up to its slot.
    guards: Vec<(u32, Arc<dyn Send + Sync>)>,
    /// It has failed: nothing more is read, and nothing more completes.
    broken: bool,
    closing: bool,
}

/// Copies the descriptor's inline payload, which starts `ahead` slots on, to its staging. Returns how far ahead the
/// next descriptor is, or `None` if some of the payload has yet to be published.
#[inline(always)]
fn stage_inline(
    ring: &Consumer<HostRing>,
    spec: &ContextSpec,
    descriptor: &Descriptor,
    ahead: u32,
) -> Option<u32> {
    let Transfer::Inline(unit) = descriptor.transfer else { return Some(ahead) };
    // The draft refuses a longer one.
    let bytes = descriptor.bytes.min(spec.geometry.inline_bytes() as u64) as usize;
    let slots = bytes.div_ceil(Slot::PAYLOAD_BYTES) as u32;
    let staging = (spec.address + spec.geometry.staging(unit) as u64) as *mut u8;
    for index in 0..slots {
        let words = ring.peek(ahead + index)?.payload().map(u64::to_le);
        // SAFETY: a piece fits the staging wherever it starts, and the spec's owner keeps that alive.
        unsafe {
            let to = staging.add(index as usize * Slot::PAYLOAD_BYTES);
            warpwire_simt::racy::copy(to, words.as_ptr().cast(), Slot::PAYLOAD_BYTES);
        }
    }
    Some(ahead + slots)
}

impl Context {
    pub(super) fn new(number: u64, spec: ContextSpec) -> Self {
        // SAFETY: the spec's owner keeps the memory alive, and we keep the spec.
        let memory = unsafe { HostRing::new(spec.address, spec.geometry.slots) };
        Self {
            number,
            ring: Consumer::new(memory, spec.geometry.slots, spec.start),
            draft: Draft::new(spec.start.unit),
            posted: spec.start.slot,
            completed: spec.start.slot,
            deferred_since: None,
            batches: VecDeque::new(),
            first_batch: 0,
            guards: Vec::new(),
            broken: false,
            closing: false,
            spec,
        }
    }

    pub(super) fn devcomm(&self) -> u32 {
        self.spec.devcomm
    }

    pub(super) fn close(&mut self) {
        self.closing = true;
    }

    pub(super) fn hold(&mut self, guard: Arc<dyn Send + Sync>) {
        self.guards.push((self.ring.next().wrapping_add(self.spec.geometry.slots), guard));
    }

    /// Reads what the ring holds, up to a batch, and posts it. Says whether there was anything.
    #[inline]
    pub(super) fn drain(&mut self, windows: &Windows, transport: &mut impl Transport) -> bool {
        if self.broken || self.posted.wrapping_sub(self.completed) >= SLOTS_IN_FLIGHT {
            return false;
        }
        let room = BATCH_SLOTS.saturating_sub(self.ring.next().wrapping_sub(self.posted));
        let room = room.min(self.spec.geometry.slots);
        // One look at each cache line first, so that the misses overlap.
        let lines =
            (0..room).step_by(4).take_while(|&ahead| self.ring.peek(ahead).is_some()).count()
                as u32;
        let (count, deferred) = match self.read(room.min(4 * lines), windows) {
            Ok(read) => read,
            Err(why) => {
                self.refuse(why);
                return true;
            }
        };
        if count > 0 {
            self.ring.consume(count);
        }
        if self.ring.next() == self.posted {
            return false;
        }
        let full = count >= room || self.draft.bytes >= BATCH_BYTES;
        if full
            || !deferred
            || self.deferred_since.get_or_insert_with(Instant::now).elapsed() >= DEFERRAL
        {
            self.post(transport);
        }
        true
    }

    /// Adds up to `ready` slots to the draft. Says how many, and whether all were deferred.
    #[inline]
    fn read(&mut self, ready: u32, windows: &Windows) -> Result<(u32, bool), Refusal> {
        let Self { ring, draft, spec, .. } = self;
        let (mut count, mut deferred) = (0, true);
        while count < ready && draft.bytes < BATCH_BYTES {
            let Some(first) = ring.peek(count) else { break };
            let second = match Descriptor::is_long(&first).then(|| ring.peek(count + 1)) {
                Some(None) => break,
                second => second.flatten(),
            };
            let descriptor = Descriptor::decode(&first, second.as_ref()).map_err(Refusal::Form)?;
            let payload = count + 1 + u32::from(second.is_some());
            let Some(end) = stage_inline(ring, spec, &descriptor, payload) else { break };
            draft.add(descriptor, spec, windows)?;
            deferred &= descriptor.deferred;
            count = end;
        }
        Ok((count, deferred))
    }

    #[cold]
    fn refuse(&mut self, why: Refusal) {
        self.broken = true;
        self.spec.owner.refused(&format!("the proxy refused a descriptor: {why}"));
    }

    fn post(&mut self, transport: &mut impl Transport) {
        let token =
            Token { context: self.number, batch: self.first_batch + self.batches.len() as u64 };
        // SAFETY: this context keeps the regions and the staging until the event.
        unsafe { transport.post(token, &self.draft.work) };
        let frees = self.draft.take_frees(self.ring.next() < self.posted);
        (self.posted, self.deferred_since, self.draft.bytes) = (self.ring.next(), None, 0);
        self.draft.work.clear();
        let mut batch = Batch {
            end: self.posted,
            frees,
            ticks: take(&mut self.draft.ticks),
            keeps: Vec::new(),
            done: false,
        };
        if !self.guards.is_empty() || self.draft.regions.len() > KNOWN_REGIONS {
            let due = self.guards.extract_if(.., |(until, _)| reached(self.posted, *until));
            batch.keeps.extend(due.map(|(_, guard)| guard).chain(self.draft.forget_regions()));
        }
        self.batches.push_back(batch);
        self.tell_depth();
    }

    fn tell_depth(&self) {
        self.spec
            .gauge
            .iter()
            .for_each(|gauge| gauge.set(self.posted.wrapping_sub(self.completed)));
    }

    /// A batch has ended. The kernels learn of it once all before it have too.
    pub(super) fn finish(
        &mut self,
        number: u64,
        failed: Option<u32>,
        transport: &mut impl Transport,
    ) {
        if let Some(peer) = failed {
            self.broken = true;
            self.spec.owner.get_failed(peer as usize);
        }
        let Some(batch) = self.batches.get_mut(number.wrapping_sub(self.first_batch) as usize)
        else {
            return;
        };
        let ContextSpec { rank, devcomm, resources, layout, .. } = self.spec;
        let words = take(&mut batch.ticks).into_iter();
        let words =
            words.map(|id| u64::from(layout.counter(id)) + offset_of!(SignalWords, proxy) as u64);
        if words.len() > 0 && transport.ticks() {
            let tick = |offset| {
                let add =
                    Some(Addition { at: Place { window: devcomm, offset }, value: 1, weak: true });
                Work {
                    peer: rank,
                    window: Work::STAGING,
                    opcode: Opcode::None,
                    remote: Place::default(),
                    bytes: 0,
                    add,
                }
            };
            let token = Token { context: self.number, batch: number };
            // SAFETY: the work has no addresses. The batch ends at its second event.
            return unsafe { transport.post(token, &words.map(tick).collect::<Vec<_>>()) };
        }
        batch.done = true;
        for offset in words {
            // SAFETY: the draft checked that the counter exists and is in the CPU's memory.
            let word = unsafe { AtomicU64::from_ptr((resources + offset) as *mut u64) };
            // Released to the kernel's wait on the counter.
            word.fetch_add(1, Ordering::Release);
        }
        while let Some(batch) = self.batches.pop_front_if(|batch| batch.done) {
            (self.first_batch, self.completed) = (self.first_batch + 1, batch.end);
            if !self.broken {
                self.ring.complete(batch.end, batch.frees);
            }
        }
        self.tell_depth();
    }

    /// Whether a kernel has left anything for it: a descriptor, or a fault.
    pub(super) fn has_work(&self) -> bool {
        (!self.broken && self.ring.peek(0).is_some()) || self.spec.owner.needs_tending()
    }

    /// Housekeeping. Says whether the context is still needed.
    pub(super) fn tend(&mut self) -> bool {
        self.spec.owner.tend();
        if self.guards.is_empty() && !self.closing {
            return true;
        }
        // A running kernel will fill its slot, and others' may wait behind it. After a close, none runs.
        let mut ahead = 0..if self.closing { 1 } else { self.spec.geometry.slots };
        let read = self.broken
            || (self.ring.next() == self.posted
                && ahead.all(|ahead| self.ring.peek(ahead).is_none()));
        if read {
            let due = self.guards.drain(..).map(|(_, guard)| guard);
            let due = due.chain(self.draft.forget_regions());
            if let Some(last) = self.batches.back_mut() {
                last.keeps.extend(due);
            }
        }
        !(self.closing && read && self.batches.is_empty())
    }
}
