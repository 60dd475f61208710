//! DEVX queue pairs, whose requests are written here by hand.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use warpwire_rdma::Source;
use warpwire_rdma::devx::{QueuePair, Rings, Uar, Umem};

use super::{Node, Pages, eventually};

pub(crate) type Slot = [u8; 64];
pub(crate) const NOP: u8 = 0x00;
pub(crate) const WRITE: u8 = 0x08;
pub(crate) const READ: u8 = 0x10;
pub(crate) const ADD: u8 = 0x12;
pub(crate) const DUMP: u8 = 0x23;
pub(crate) const FENCE: u8 = 0x40;

/// A DEVX queue pair. Its pages hold the requests, the completions and the records.
pub(crate) struct Queue<'a> {
    pub(crate) pair: QueuePair,
    uar: Arc<Uar>,
    pub(crate) pages: Pages,
    node: &'a Node,
    pub(crate) written: usize,
}

impl<'a> Queue<'a> {
    pub(crate) const DEPTH: usize = 64;
    pub(crate) const BYTES: usize = 3 * 4096;

    pub(crate) fn new(node: &'a Node, pages: Pages) -> std::io::Result<Self> {
        pages.put(4096, &[0xff; 4096]);
        // SAFETY: the pages are dropped after the queue pair.
        let memory =
            unsafe { Umem::new(&node.nic, Source::Address(pages.address()), Self::BYTES) }?;
        let (uar, records, depth) = (Uar::new(&node.nic)?, memory.clone(), Self::DEPTH as u32);
        let rings = Rings {
            depth,
            memory,
            requests: 0,
            completions: 4096,
            records,
            record: 8192,
            uar: uar.clone(),
        };
        Ok(Self { pair: QueuePair::new(&node.nic, rings)?, uar, pages, node, written: 0 })
    }

    pub(crate) fn connected(a: &'a Node, b: &'a Node) -> (Self, Self) {
        Self::connected_in(a, b, Pages::new)
    }

    pub(crate) fn connected_in(
        a: &'a Node,
        b: &'a Node,
        pages: fn(usize) -> Pages,
    ) -> (Self, Self) {
        let [first, second] = [a, b].map(|node| Self::new(node, pages(Self::BYTES)).unwrap());
        first.pair.connect(&b.nic.address, second.pair.endpoint, Some(106)).unwrap();
        second.pair.connect(&a.nic.address, first.pair.endpoint, Some(106)).unwrap();
        (first, second)
    }

    /// The next slot's request, between the same offset of both windows. An add adds 1.
    pub(crate) fn request(&self, opcode: u8, peer: &Node, offset: u64, bytes: u32) -> Slot {
        let wide = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        let remote = [offset, wide(peer.region.remote_key(), 0)];
        let data = [wide(bytes, self.node.region.local_key()), offset];
        let segments: &[[u64; 2]] = match opcode {
            NOP => &[],
            DUMP => &[data],
            ADD => &[remote, [1, 0], data],
            _ => &[remote, data],
        };
        let index = (self.written as u32 & 0xffff) << 8 | u32::from(opcode);
        let control =
            [wide(index, self.pair.endpoint.number << 8 | (1 + segments.len() as u32)), 8 << 32];
        let mut words = control.iter().chain(segments.as_flattened());
        bytemuck::cast([0; 8].map(|_| words.next().map_or(0, |word| word.to_be())))
    }

    pub(crate) fn write(&mut self, slot: Slot) {
        self.pages.put(self.written % Self::DEPTH * 64, &slot);
        self.written += 1;
    }

    pub(crate) fn push(&mut self, opcode: u8, peer: &Node, offset: u64, bytes: u32) {
        self.write(self.request(opcode, peer, offset, bytes));
    }

    pub(crate) fn doorbell(&self, count: usize) -> [u8; 8] {
        let words = [(count as u32 & 0xffff) << 8, self.pair.endpoint.number << 8];
        bytemuck::cast(words.map(u32::to_be))
    }

    pub(crate) fn ring_with(&self, record: usize, doorbell: [u8; 8]) {
        self.pages.atomic(8192 + 4).store((record as u32 & 0xffff).to_be(), SeqCst);
        // SAFETY: the UAR is allocated.
        let register = unsafe { AtomicU64::from_ptr(self.uar.doorbell() as *mut u64) };
        register.store(u64::from_ne_bytes(doorbell), SeqCst);
    }

    pub(crate) fn ring(&self) {
        self.ring_with(self.written, self.doorbell(self.written));
    }

    /// The syndrome of a request that has completed, or 0.
    pub(crate) fn outcome(&self, position: usize) -> Option<u8> {
        let at = 4096 + position % Self::DEPTH * 64;
        let [high, low, _, op_own] = self.pages.atomic(at + 60).load(SeqCst).to_ne_bytes();
        if op_own >> 4 == 15 || usize::from(op_own & 1) != position / Self::DEPTH % 2 {
            return None;
        }
        let entry = self.pages.get(at, 60);
        assert_eq!(u16::from_be_bytes([high, low]), position as u16);
        assert_eq!(entry[57..], self.pair.endpoint.number.to_be_bytes()[1..]);
        assert!(matches!(op_own >> 4, 0 | 13));
        Some(if op_own >> 4 == 0 { 0 } else { entry[55] })
    }

    /// How the last `count` requests end.
    pub(crate) fn last(&self, count: usize) -> Vec<u8> {
        (self.written - count..self.written).map(|at| eventually(|| self.outcome(at))).collect()
    }
}
