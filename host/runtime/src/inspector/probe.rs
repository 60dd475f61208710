//! A devcomm's inspection block, as the host reads it.

use std::sync::atomic::{AtomicU64, Ordering};

use warpwire_abi::{CommHeader, Event, Inspection, OpCounters, OpKind};
use warpwire_bootstrap::{Result, ensure};

use super::snapshot::{Cell, CountersByOp};
use crate::cuda::cu;
use crate::device::Device;
use crate::memory::Memory;

const MOST_OP_COUNTERS_BYTES: usize = 64 << 20;
const EVENT_WORDS: usize = size_of::<Event>() / 8;

pub(crate) struct Probe {
    memory: Memory,
    pub(super) devcomm: u64,
    ranks: u32,
    contexts: u32,
    capacity: u64,
}

impl Probe {
    pub(super) fn new(
        device: Device,
        devcomm: u64,
        header: &CommHeader,
        events: usize,
    ) -> Result<Self> {
        let (ranks, contexts) = (header.size, header.contexts);
        let ring = Inspection::ring(contexts, ranks);
        ensure!(
            ring <= MOST_OP_COUNTERS_BYTES,
            "the inspector cannot follow {contexts} contexts of {ranks} ranks: that takes over 64 MiB"
        );
        let capacity = if events == 0 { 0 } else { events.next_power_of_two() };
        let memory = Memory::private(device, ring + capacity * size_of::<Event>())?;
        memory
            .initialise_at(std::mem::offset_of!(Inspection, capacity), &capacity.to_ne_bytes())?;
        Ok(Self { memory, devcomm, ranks, contexts, capacity: capacity as u64 })
    }

    pub(super) fn address(&self) -> u64 {
        self.memory.address
    }

    /// The counters that are not zero.
    pub(super) fn all_op_counters(&self) -> Result<CountersByOp> {
        let start = Inspection::op_counters(0, 0, 0, self.ranks);
        let words = self.read(start, (Inspection::ring(self.contexts, self.ranks) - start) / 8)?;
        let peers = || (0..self.ranks).map(Some).chain([None]);
        let cells = (0..self.contexts).flat_map(|context| {
            peers().flat_map(move |peer| {
                OpKind::ALL.map(|kind_of_op| Cell { kind_of_op, context, peer })
            })
        });
        let all_op_counters = words.as_chunks().0.iter();
        let all_op_counters = all_op_counters.map(|&[count, amount, failures]| OpCounters {
            count,
            amount,
            failures,
        });
        Ok(cells
            .zip(all_op_counters)
            .filter(|(_, op_counters)| *op_counters != OpCounters::default())
            .collect())
    }

    /// Returns the completely written events from position `next` on, and advances `next` past them and past those
    /// that the ring has overwritten.
    pub(super) fn events(&self, next: &mut u64) -> Result<Vec<Event>> {
        let cursor = || Ok::<_, warpwire_bootstrap::Error>(self.read(0, 1)?[0]);
        let end = cursor()?;
        if end == *next {
            return Ok(Vec::new());
        }
        let start = Inspection::ring(self.contexts, self.ranks);
        let ring = self.read(start, end.min(self.capacity) as usize * EVENT_WORDS)?;
        // Older ones may have been overwritten while they were read.
        *next = cursor()?.saturating_sub(self.capacity).max(*next);
        let whole = (*next..end).map_while(|position| {
            let words: [u64; EVENT_WORDS] = ring.as_chunks().0[(position % self.capacity) as usize];
            // SAFETY: an event is all integers.
            let event = unsafe { std::mem::transmute::<[u64; EVENT_WORDS], Event>(words) };
            (event.tag == position + 1).then_some(event)
        });
        let events: Vec<_> = whole.collect();
        *next += events.len() as u64;
        Ok(events)
    }

    /// Reads `count` words at `offset`, which must lie in the block. Kernels may be writing them meanwhile.
    fn read(&self, offset: usize, count: usize) -> Result<Vec<u64>> {
        let from = self.address() + offset as u64;
        let Device::Cuda(gpu) = self.memory.device else {
            // SAFETY: the word is in the block, and kernels touch it atomically.
            let word = |index| unsafe { AtomicU64::from_ptr((from as *mut u64).add(index)) };
            // These acquire the store of each event's tag.
            return Ok((0..count).map(|index| word(index).load(Ordering::Acquire)).collect());
        };
        let mut words = vec![0_u64; count];
        let to = words.as_mut_ptr() as u64;
        // SAFETY: both ranges are valid, and `serve` waits for the copy.
        gpu.serve(|stream| unsafe { cu!(cuMemcpyAsync(to, from, 8 * count, stream)) })?;
        Ok(words)
    }
}
