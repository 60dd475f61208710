//! Send rings. Nothing is read from one before its doorbell, nor beyond what that announces.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use memmap2::{MmapOptions, MmapRaw};

use super::bus::Ticket;
use super::memory::{PAGE, Place};
use super::nic::State;
use super::queue::{Qp, Stage};
use super::refusal::{Result, require};
use super::work::{SLOT_BYTES, Syndrome, Work};

/// Where a ConnectX has the first doorbell of a page.
const REGISTER: usize = 0x800;

/// A page of ordinary memory. A second store overwrites the first, so it serves one queue pair.
pub(super) struct Uar(MmapRaw);

impl Uar {
    pub(super) fn new() -> Result<Self> {
        Ok(Self(MmapOptions::new().len(PAGE as usize).map_anon()?.into()))
    }

    pub(super) fn base(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    pub(super) fn register(&self) -> &AtomicU64 {
        // SAFETY: the word is aligned and in the page, and others only ever store to it whole.
        unsafe { AtomicU64::from_ptr(self.base().add(REGISTER).cast()) }
    }

    /// The last doorbell since the last call. It acquires the fence before the store.
    fn take(&self) -> Option<u64> {
        let register = self.register();
        (register.load(Relaxed) != 0).then(|| u64::from_be(register.swap(0, Acquire)))
    }
}

pub(super) struct SendRing {
    pub(super) slots: Place,
    pub(super) record: Place,
    pub(super) umems: [u32; 2],
    pub(super) uar: Arc<Uar>,
    /// The index of the first slot that no doorbell has announced.
    pub(super) next: u16,
}

impl SendRing {
    pub(super) fn reset(&mut self) {
        self.next = 0;
        self.uar.take();
    }

    pub(super) fn is_rung(&self) -> bool {
        self.uar.register().load(Relaxed) != 0
    }

    fn depth(&self) -> usize {
        self.slots.bytes as usize / SLOT_BYTES
    }
}

/// A doorbell, and the reads that it set off.
struct Rung {
    qpn: u32,
    doorbell: u64,
    count: u16,
    record: Ticket,
    slots: Vec<Ticket>,
}

/// A doorbell is the index of the next slot and the QPN, or the start of the last work request.
fn is_last_request(doorbell: u64) -> bool {
    doorbell & 0xff != 0
}

/// How many new slots a doorbell announces.
fn announced(qp: &Qp, ring: &SendRing, doorbell: u64) -> Result<u16> {
    let (index, qpn) = ((doorbell >> 40) as u16, doorbell as u32 >> 8);
    require!(qpn == qp.number, "its doorbell {doorbell:#018x} names another QP");
    let bare = doorbell & 0xff00_00ff_0000_0000 == 0;
    require!(is_last_request(doorbell) || bare, "its doorbell {doorbell:#018x} has stray bits");
    let end = index.wrapping_add(is_last_request(doorbell).into());
    let (count, free) = (end.wrapping_sub(ring.next), ring.depth().saturating_sub(qp.works.len()));
    require!(
        usize::from(count) <= free,
        "a doorbell moves the ring from {} to {end}, with {free} slots free",
        ring.next
    );
    Ok(count)
}

/// Whether the record, and the state, allow what the doorbell asked for.
fn check(qp: &Qp, ring: &SendRing, rung: &Rung, record: u32) -> Result {
    require!(matches!(qp.stage, Stage::Rts | Stage::Error), "a doorbell in {:?}", qp.stage);
    let end = ring.next.wrapping_add(rung.count);
    // The record is read later, so it may have gone on as far as the ring has room.
    let room = ring.depth().saturating_sub(qp.works.len() + usize::from(rung.count));
    require!(
        record <= 0xffff && usize::from((record as u16).wrapping_sub(end)) <= room,
        "the doorbell says {end}, and its record {record}"
    );
    Ok(())
}

impl State {
    /// Returns whether any had been rung.
    pub(super) fn answer_doorbells(&mut self) -> std::result::Result<bool, String> {
        let mut rungs = Vec::new();
        for qp in self.qps.values_mut() {
            let Some(ring) = &qp.ring else { continue };
            let Some(doorbell) = ring.uar.take() else { continue };
            match announced(qp, ring, doorbell) {
                Ok(count) => {
                    let record = self.bus.read(ring.record.cut(4, 4));
                    let start = usize::from(ring.next) % ring.depth();
                    let before_wrap = usize::from(count).min(ring.depth() - start);
                    let runs = [(start, before_wrap), (0, usize::from(count) - before_wrap)];
                    let slots = runs.into_iter().filter(|run| run.1 > 0).map(|(start, count)| {
                        let [offset, bytes] = [start, count].map(|n| (n * SLOT_BYTES) as u64);
                        self.bus.read(ring.slots.cut(offset, bytes))
                    });
                    let slots = slots.collect();
                    rungs.push(Rung { qpn: qp.number, doorbell, count, record, slots });
                }
                Err(refusal) => {
                    let index = qp.push_blank();
                    qp.fail(index, Syndrome::LOCAL_OPERATION, &mut self.log, &refusal.why);
                }
            }
        }
        self.bus.run()?;
        rungs.iter().for_each(|rung| self.enqueue(rung));
        self.bus.clear();
        Ok(!rungs.is_empty())
    }

    fn enqueue(&mut self, rung: &Rung) {
        let Some(qp) = self.qps.get_mut(&rung.qpn) else { return };
        let Some(ring) = &qp.ring else { return };
        let record =
            u32::from_be(bytemuck::pod_read_unaligned(self.bus.bytes(rung.record.clone())));
        let mut refusal = check(qp, ring, rung, record).err();

        let slots = rung.slots.iter().flat_map(|run| self.bus.bytes(run.clone()).as_chunks().0);
        for (position, slot) in (1..=rung.count).zip(slots) {
            let index = qp.push_blank();
            let decoded = Work::decode(slot, qp.number, qp.works[index].id as u16);
            let quoted = position == rung.count && is_last_request(rung.doorbell);
            let decoded = decoded.and_then(|work| {
                let same = slot[..8] == rung.doorbell.to_be_bytes();
                require!(!quoted || same, "the doorbell is not the start of the last request");
                Ok(work)
            });
            match refusal.take().map_or(decoded, Err) {
                Ok(work) => qp.works[index] = work,
                Err(cause) => qp.fail(index, Syndrome::LOCAL_OPERATION, &mut self.log, &cause.why),
            }
        }
        if let Some(cause) = refusal {
            let index = qp.push_blank();
            qp.fail(index, Syndrome::LOCAL_OPERATION, &mut self.log, &cause.why);
        }
    }
}

impl Qp {
    /// Takes the ring's next slot, and returns its place among the work requests.
    fn push_blank(&mut self) -> usize {
        let ring = self.ring.as_mut().expect("only a ring has a doorbell");
        self.works.push_back(Work { id: ring.next.into(), ..Work::default() });
        ring.next = ring.next.wrapping_add(1);
        self.works.len() - 1
    }
}
