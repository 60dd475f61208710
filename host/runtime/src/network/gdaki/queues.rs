//! The queue pairs of one devcomm, and the memory through which kernels drive them.

use std::any::Any;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use parking_lot::Mutex;
use warpwire_abi::CommHeader;
use warpwire_abi::gdaki::{Chunk, Fixed, Queue, Staging};
use warpwire_abi::mlx5::{MAX_DEPTH, SLOT_BYTES, Tail};
use warpwire_bootstrap::{OrCannot, Result, ensure};
use warpwire_proxy::Owner;
use warpwire_rdma::devx::{Endpoint, QueuePair, Rings, Uar, Umem};
use warpwire_rdma::{Address, MemoryRegion, Ordering, Source};

use super::doorbell::{Assisted, Mapping};
use super::{DoorbellMode, Gdaki};
use crate::collective::CollectiveCall;
use crate::cuda::retire::Quiet;
use crate::memory::Memory;
use crate::network::keys;
use crate::network_config::NetworkConfig;
use crate::requirements::Requirements;
use crate::status::StatusPage;

/// By default a devcomm's queues have this many slots together, within these bounds for each.
const SLOTS: usize = 1 << 18;
const SLOTS_EACH: (usize, usize) = (64, 1024);
/// The most that a chunk of staging holds.
const CHUNK_BYTES: usize = 32 << 10;
/// nvidia-peermem pins GPU memory in pages of this size.
const GPU_PAGE: usize = 64 << 10;

/// Fields are dropped in this order, so that the NIC lets go of all memory before that is freed.
pub(crate) struct Queues {
    /// By context, and then by network peer. Each has that rank with it.
    pub(super) pairs: Mutex<Vec<(usize, QueuePair)>>,
    _staging: MemoryRegion,
    pub(super) assisted: Vec<Assisted>,
    pub(super) shape: Shape,
    pub(super) memory: Quiet<Arc<Parts>>,
    pub(super) status: Quiet<Arc<StatusPage>>,
    pub(super) owner: Arc<dyn Owner>,
}

impl Queues {
    /// Returns the word that receives the completion's error syndrome when `peer` stops answering.
    pub(super) fn unanswered(&self, peer: usize) -> &AtomicU32 {
        assert!(peer < self.shape.ranks);
        // SAFETY: the memory starts with a word for each rank, and all accesses to those are atomic.
        unsafe { AtomicU32::from_ptr((self.memory.host.address as *mut u32).add(peer)) }
    }
}

/// All that kernels touch.
pub(super) struct Parts {
    /// The [`Staging`] and [`Queue`]s, and then what only they point to.
    pub(super) control: Memory,
    /// What the NIC reaches, from its first whole GPU page on.
    pub(super) arena: Memory,
    /// Each rank's [`Queues::unanswered`] word, and then the doorbell records if the CPU rings.
    pub(super) host: Memory,
    _doorbells: Vec<Mapping>,
}

/// The sizes, from which all offsets follow.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) ranks: usize,
    /// Queues, including those of direct peers, which have a pair only for remote atomics.
    pub(super) queues: usize,
    pairs: usize,
    pub(super) depth: usize,
    chunks: usize,
    chunk_bytes: usize,
}

impl Shape {
    const RECORDS: usize = Rings::RECORDS_BYTES as usize;

    pub(super) fn queue(self, index: usize) -> usize {
        size_of::<Staging>() + index * size_of::<Queue>()
    }

    fn ticks(self, pair: usize) -> usize {
        self.queue(self.queues) + self.chunks * size_of::<Chunk>() + pair * self.depth * 8
    }

    /// In the arena: the rings of requests, the rings of completions, the records, and staging.
    fn ring(self, index: usize) -> usize {
        index * (self.depth * SLOT_BYTES).max(Umem::PAGE_BYTES)
    }

    fn records(self, pair: usize) -> usize {
        self.ring(2 * self.pairs) + pair * Self::RECORDS
    }

    fn staging(self) -> std::ops::Range<usize> {
        let start = self.records(self.pairs).next_multiple_of(GPU_PAGE);
        start..start + Staging::FIRST_CHUNK as usize + self.chunks * self.chunk_bytes
    }

    /// In host memory: a pair's doorbell records. After all of those come the words in which kernels ask the CPU to
    /// ring.
    fn host_records(self, pair: usize) -> usize {
        (4 * self.ranks).next_multiple_of(GPU_PAGE) + pair * Self::RECORDS
    }

    fn asked(self, pair: usize) -> usize {
        self.host_records(self.pairs).next_multiple_of(GPU_PAGE) + pair * 8
    }
}

/// For each pair, the index of its queue, and that of its peer among `peers`.
fn places(shape: Shape, peers: &[(usize, Address)]) -> impl Iterator<Item = (usize, usize)> {
    let firsts = (0..shape.queues).step_by(shape.ranks);
    firsts.flat_map(move |first| {
        peers.iter().enumerate().map(move |(at, (peer, _))| (first + peer, at))
    })
}

impl Gdaki {
    /// Collective: makes and connects a devcomm's queues, and notes them in `header`. They may be used
    /// once another all-gather has followed. Also returns what its kernels need alive.
    pub(crate) fn open(
        &self,
        call: &mut CollectiveCall<'_>,
        (wanted, net_config): (Requirements, &NetworkConfig),
        header: &mut CommHeader,
        (status, owner): (&Arc<StatusPage>, Arc<dyn Owner>),
    ) -> Result<(Arc<Queues>, Arc<dyn Any + Send + Sync>)> {
        let peers = if wanted.remote_atomics { &self.everyone } else { &self.peers };
        let made = self
            .shape(wanted, peers.len(), net_config)
            .and_then(|shape| self.make(shape, peers, status, owner));
        let queues = Arc::new(call.all_ok(made)?);
        let mut offers: Vec<_> = peers.iter().map(|(peer, _)| (*peer, Vec::new())).collect();
        for ((_, at), (_, pair)) in places(queues.shape, peers).zip(queues.pairs.lock().iter()) {
            offers[at].1.extend_from_slice(bytemuck::bytes_of(&pair.endpoint));
        }
        // Ranks are each other's network peers, and have agreed on the number of contexts.
        let offers = call.deal(Ok(offers))?;

        let connected = places(queues.shape, peers).zip(queues.pairs.lock().iter()).try_for_each(
            |((index, at), (_, pair))| {
                let ((peer, address), context) = (&peers[at], index / queues.shape.ranks);
                let theirs = &offers[peer][context * size_of::<Endpoint>()..];
                let theirs = bytemuck::pod_read_unaligned(&theirs[..size_of::<Endpoint>()]);
                pair.connect(address, theirs, wanted.traffic_class)
                    .cannot(format_args!("connect port {} to rank {peer}", self.nic))
            },
        );
        call.all_ok(connected)?;
        header.queues = queues.memory.control.address + queues.shape.queue(0) as u64;
        self.devcomms.queues.lock().push(Arc::downgrade(&queues));
        self.watcher.wake();
        let memory = Arc::clone(&queues.memory);
        Ok((queues, memory))
    }

    fn shape(
        &self,
        wanted: Requirements,
        peers: usize,
        net_config: &NetworkConfig,
    ) -> Result<Shape> {
        let (floor, ranks, pairs) =
            (|count: usize| 1 << count.ilog2(), self.everyone.len(), wanted.contexts * peers);
        let depth = wanted.queue_depth.unwrap_or((SLOTS / pairs).clamp(SLOTS_EACH.0, SLOTS_EACH.1));
        let depth = floor(depth.min(MAX_DEPTH.min(self.nic.max_depth) as usize));
        ensure!(
            pairs <= 1 << 16,
            "a GDAKI devcomm has at most 65,536 queue pairs, one for each context and network peer, not {pairs}"
        );
        let chunk_bytes = floor(net_config.staging_bytes / 2).min(CHUNK_BYTES);
        let chunks = floor(net_config.staging_bytes / chunk_bytes);
        Ok(Shape { ranks, queues: wanted.contexts * ranks, pairs, depth, chunks, chunk_bytes })
    }

    fn make(
        &self,
        shape: Shape,
        peers: &[(usize, Address)],
        status: &Arc<StatusPage>,
        owner: Arc<dyn Owner>,
    ) -> Result<Queues> {
        let (nic, device, by_cpu) =
            (&self.nic, self.device, self.doorbell_mode == DoorbellMode::Cpu);
        // These are declared first, so that after an error they are freed last.
        let control = Memory::private(device, shape.ticks(shape.pairs))?;
        let arena =
            Memory::private(device, shape.staging().end.next_multiple_of(GPU_PAGE) + GPU_PAGE)?;
        let host = Memory::pinned(
            device,
            GPU_PAGE + if by_cpu { shape.asked(shape.pairs) } else { 4 * shape.ranks },
        )?;
        let start = (arena.address as usize).wrapping_neg() % GPU_PAGE;
        let at = |offset: usize| arena.address + (start + offset) as u64;
        let (in_host, page) =
            (|offset: usize| host.address + offset as u64, rustix::param::page_size());

        arena.initialise_at(
            start + shape.ring(shape.pairs),
            &vec![Tail::FILL; shape.ring(shape.pairs)],
        )?;
        let (bytes, staged) =
            (shape.staging().start, start + shape.staging().start..start + shape.staging().end);
        // SAFETY: `Queues` frees the memory after these.
        let (rings, staging) = unsafe {
            let staged = |source: Source<'_>| {
                MemoryRegion::new(nic, source, 0..staged.len() as u64, Ordering::Strict)
            };
            (
                keys::find(&arena, start..start + bytes, |source| Umem::new(nic, source, bytes))?,
                keys::find(&arena, start + bytes..start + shape.staging().end, staged)?,
            )
        };
        // Pinned memory need not start on a page.
        let first_page = in_host(shape.host_records(0)) / page as u64 * page as u64;
        let records = match by_cpu {
            // SAFETY: `Queues` frees `host` after the queue pairs, which hold this registration.
            true => unsafe {
                Umem::new(
                    nic,
                    Source::Address(first_page),
                    (in_host(shape.asked(0)) - first_page) as usize,
                )
            }
            .cannot("register the doorbell records")?,
            false => rings.clone(),
        };

        let mut image = vec![0; shape.queue(shape.queues)];
        let (mut pairs, mut doorbells, mut assisted) = (Vec::new(), Vec::new(), Vec::new());
        for (number, (index, peer)) in places(shape, peers).enumerate() {
            let (peer, uar) = (peers[peer].0, Uar::new(nic).cannot("allocate a doorbell")?);
            let (requests, completions) = (shape.ring(number), shape.ring(shape.pairs + number));
            let record = if by_cpu {
                in_host(shape.host_records(number))
            } else {
                at(shape.records(number))
            };
            let place = Rings {
                depth: shape.depth as u32,
                memory: rings.clone(),
                requests: requests as u64,
                completions: completions as u64,
                records: records.clone(),
                record: record - if by_cpu { first_page } else { at(0) },
                uar: uar.clone(),
            };
            let pair = QueuePair::new(nic, place)
                .cannot(format_args!("make queue pair {number} on port {nic}"))?;
            let (record, doorbell) = if by_cpu {
                let asked = in_host(shape.asked(number));
                assisted.push(Assisted {
                    asked,
                    record,
                    uar,
                    pair: pair.endpoint.number,
                    rung: 0.into(),
                });
                (0, asked)
            } else {
                (record, doorbells.push_mut(Mapping::new(uar, device, self.soft)?).address)
            };
            let fixed = Fixed {
                requests: at(requests),
                completions: at(completions),
                ticks: control.address + shape.ticks(number) as u64,
                record,
                doorbell,
                silence: in_host(4 * peer),
                depth: shape.depth as u64,
                pair: pair.endpoint.number.into(),
                staging_key: staging.local_key().into(),
                peer: peer as u64,
                context: (index / shape.ranks) as u64,
                ranks: shape.ranks as u64,
            };
            let words = bytemuck::cast_slice(fixed.words());
            image[shape.queue(index) + offset_of!(Queue, fixed)..][..words.len()]
                .copy_from_slice(words);
            pairs.push((peer, pair));
        }
        for (field, value) in [
            (offset_of!(Staging, address), at(shape.staging().start)),
            (offset_of!(Staging, states), control.address + image.len() as u64),
            (offset_of!(Staging, chunks), shape.chunks as u64),
            (offset_of!(Staging, chunk_bytes), shape.chunk_bytes as u64),
        ] {
            image[field..][..8].copy_from_slice(&value.to_ne_bytes());
        }
        control.initialise(&image)?;
        let memory = Quiet::new(Arc::new(Parts { control, arena, host, _doorbells: doorbells }));
        let (pairs, status) = (Mutex::new(pairs), Quiet::new(status.clone()));
        Ok(Queues { pairs, _staging: staging, assisted, shape, memory, status, owner })
    }
}
