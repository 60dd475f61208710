//! Completion queues: rings of real CQEs for DEVX, and lists for `ibv_poll_cq`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use warpwire_rdma::sys::*;

use super::bus::Bus;
use super::memory::Place;
use super::nic::State;
use super::queue::{Qp, Stage};
use super::work::{Opcode, Syndrome, Work};

pub(super) const CQE_BYTES: usize = 64;
/// The last word of a CQE has the counter and the ownership.
const BODY_BYTES: usize = 60;
const REQUESTER_ERROR: u8 = 13;
const INVALID: [u8; 4] = [0xff, 0xff, 0xff, 0xf1];

pub(super) enum Cq {
    List(Arc<Mutex<List>>),
    Ring(Ring),
}

/// It has a lock of its own, so that polling never holds up the NIC.
#[derive(Default)]
pub(super) struct List {
    pub(super) capacity: usize,
    pub(super) overrun: bool,
    /// Each with the slots that its polling frees.
    entries: VecDeque<(ibv_wc, Arc<AtomicU64>, u64)>,
}

impl List {
    pub(super) fn pop(&mut self) -> Option<ibv_wc> {
        let (completion, polled, serial) = self.entries.pop_front()?;
        polled.store(serial + 1, Relaxed);
        Some(completion)
    }

    /// As libmlx5 does when a queue pair is reset or destroyed.
    pub(super) fn purge(&mut self, qpn: u32) {
        self.entries.retain(|(completion, ..)| completion.qp_num != qpn);
    }

    fn push(&mut self, qp: &Qp, done: &Done) {
        self.overrun |= self.entries.len() == self.capacity;
        if self.overrun {
            return;
        }
        let (wr_id, status) = (done.work.id, done.syndrome.status());
        let mut completion = ibv_wc { wr_id, status, qp_num: qp.number, ..Default::default() };
        // The other fields of an error mean nothing.
        (completion.opcode, completion.byte_len) = match done.work.opcode {
            _ if done.syndrome != Syndrome::NONE => (u32::MAX, u32::MAX),
            Opcode::Read => (IBV_WC_RDMA_READ, done.work.local.bytes),
            Opcode::CompareSwap => (IBV_WC_COMP_SWAP, 8),
            Opcode::Add => (IBV_WC_FETCH_ADD, 8),
            _ => (IBV_WC_RDMA_WRITE, 0),
        };
        self.entries.push_back((completion, qp.polled.clone(), done.serial));
    }
}

pub(super) struct Ring {
    pub(super) entries: Place,
    pub(super) record: Place,
    pub(super) umems: [u32; 2],
    produced: u64,
    /// The last word of each entry, as it stands in memory.
    last_words: Vec<[u8; 4]>,
}

impl Ring {
    pub(super) fn new(entries: Place, record: Place, umems: [u32; 2]) -> Self {
        let last_words = vec![INVALID; entries.bytes as usize / CQE_BYTES];
        Self { entries, record, umems, produced: 0, last_words }
    }

    fn push(&mut self, bus: &mut Bus, qp: &Qp, mut done: &[Done]) {
        let depth = self.last_words.len() as u64;
        while !done.is_empty() {
            let (start, owner) = (self.produced % depth, (self.produced / depth) as u8 & 1);
            let (run, rest) = done.split_at(done.len().min((depth - start) as usize));
            let cqes: Vec<_> = run.iter().map(|done| encode(qp, done, owner)).collect();
            self.publish(bus, start as usize, &cqes);
            (done, self.produced) = (rest, self.produced + run.len() as u64);
        }
    }

    /// No last word is visible before its body.
    fn publish(&mut self, bus: &mut Bus, start: usize, cqes: &[[u8; CQE_BYTES]]) {
        let place = self.entries.cut((start * CQE_BYTES) as u64, size_of_val(cqes) as u64);
        if place.gpu.is_none() {
            for (cqe, offset) in cqes.iter().zip((0..).step_by(CQE_BYTES)) {
                let (body, last_word) = cqe.split_at(BODY_BYTES);
                bus.write(place.cut(offset, BODY_BYTES as u64), body);
                bus.write(place.cut(offset + BODY_BYTES as u64, 4), last_word);
            }
            return;
        }
        // Two copies for any number of entries: first with their old last words, then with the new.
        let mut bodies = cqes.to_vec();
        for (body, last_word) in bodies.iter_mut().zip(&mut self.last_words[start..]) {
            body[BODY_BYTES..].swap_with_slice(last_word);
        }
        bus.write(place, bodies.as_flattened());
        bus.write(place, cqes.as_flattened());
    }
}

struct Done {
    work: Work,
    serial: u64,
    syndrome: Syndrome,
}

fn encode(qp: &Qp, Done { work, syndrome, .. }: &Done, owner: u8) -> [u8; CQE_BYTES] {
    let mut cqe = [0; CQE_BYTES];
    cqe[32..36].copy_from_slice(&qp.user_index.to_be_bytes());
    cqe[56..60].copy_from_slice(&((work.opcode as u32) << 24 | qp.number).to_be_bytes());
    cqe[60..62].copy_from_slice(&(work.id as u16).to_be_bytes());
    if *syndrome == Syndrome::NONE {
        if work.opcode.fetches() {
            cqe[44..48].copy_from_slice(&work.local.bytes.to_be_bytes());
        }
        // The timestamp lies where an error has its syndromes, so it must not be left at zero.
        cqe[48..56].fill(0x7e);
        cqe[63] = owner;
    } else {
        (cqe[54], cqe[55], cqe[63]) = (!syndrome.0, syndrome.0, REQUESTER_ERROR << 4 | owner);
    }
    cqe
}

impl Qp {
    /// Takes the oldest work request, if it has ended.
    fn retire(&mut self) -> Option<Done> {
        let outcome = self.works.front()?.outcome;
        let syndrome = if self.stage == Stage::Error { Syndrome::FLUSHED } else { outcome? };
        if syndrome != Syndrome::NONE {
            self.stage = Stage::Error;
        }
        (self.first, self.sent) = (self.first + 1, self.sent.saturating_sub(1));
        Some(Done { work: self.works.pop_front()?, serial: self.first - 1, syndrome })
    }
}

impl State {
    /// Returns whether anything has ended. All that was read for it has been written before.
    pub(super) fn complete(&mut self) -> Result<bool, String> {
        let mut any = false;
        for qp in self.qps.values_mut().filter(|qp| !qp.works.is_empty()) {
            let ended = std::iter::from_fn(|| qp.retire()).inspect(|_| any = true);
            let done: Vec<_> = ended
                .filter(|done| done.work.signalled || done.syndrome != Syndrome::NONE)
                .collect();
            match self.cqs.get_mut(&qp.send_cq).filter(|_| !done.is_empty()) {
                // In runs, so that no flush shows before its cause.
                Some(Cq::Ring(ring)) => done
                    .chunk_by(|a, b| a.syndrome == b.syndrome)
                    .for_each(|run| ring.push(&mut self.bus, qp, run)),
                Some(Cq::List(list)) => {
                    let mut list = list.lock();
                    done.iter().for_each(|done| list.push(qp, done));
                    if list.overrun {
                        self.log.error(format!("CQ {:#x} has overrun", qp.send_cq));
                    }
                }
                None => {}
            }
        }
        self.bus.run()?;
        self.bus.clear();
        Ok(any)
    }
}
