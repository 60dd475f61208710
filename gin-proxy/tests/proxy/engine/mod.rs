//! The engine, between a ring that the test fills and a transport that it controls.

mod checks;
mod dormant;
mod lifetime;
mod progress;

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use warpwire_abi::ring::{Geometry, Position, reached};
use warpwire_abi::{
    Addition, CommHeader, Descriptor, Layout, Local, Proxy, SignalWords, Slot, Transfer,
};
use warpwire_proxy::transport::Event;
use warpwire_proxy::{ContextSpec, Engine, Owner, Windows};

use crate::support::{Memory, Recorder, at, until};

const RANKS: u32 = 3;
const COUNTERS: u32 = 2;
const DEVCOMM: u32 = 1;
const WINDOW: u32 = 2;
const WINDOW_BYTES: u64 = 1 << 20;

#[derive(Default)]
struct Devcomm {
    idle_rounds: AtomicUsize,
    /// Unless this is set, the engine keeps its thread, and so counts its rounds.
    content: AtomicBool,
    /// How often the monitor has looked in its place.
    looks: AtomicUsize,
    refusals: Mutex<Vec<String>>,
    failed_gets: Mutex<Vec<usize>>,
}

impl Owner for Devcomm {
    fn tend(&self) {
        self.idle_rounds.fetch_add(1, Ordering::SeqCst);
    }

    fn needs_tending(&self) -> bool {
        let by_monitor = std::thread::current().name() == Some("warpwire-idle");
        self.looks.fetch_add(by_monitor.into(), Ordering::SeqCst);
        !self.content.load(Ordering::SeqCst)
    }

    fn refused(&self, why: &str) {
        self.refusals.lock().push(why.to_owned());
    }

    fn get_failed(&self, peer: usize) {
        self.failed_gets.lock().push(peer);
    }
}

#[derive(Clone)]
struct Ring {
    memory: Arc<Memory>,
    geometry: Geometry,
}

impl Ring {
    fn store(&self, index: u32, slot: Slot) {
        let halves = Slot::halves(index, self.geometry.slots);
        for (word, value) in slot.tagged(index, self.geometry.slots).into_iter().enumerate() {
            let offset = Geometry::SLOTS + halves[word / 2] + word % 2 * 8;
            self.memory.word(offset as u64).store(value, Ordering::Release);
        }
    }

    fn credit(&self) -> Position {
        Position::unpack(self.memory.load(Geometry::CREDIT as u64))
    }

    fn completed(&self) -> u32 {
        self.memory.load(Geometry::COMPLETED as u64) as u32
    }
}

struct Rig {
    /// First, so that it ends before the memory is freed.
    engine: Engine,
    transport: Recorder,
    owner: Arc<Devcomm>,
    ring: Ring,
    /// The next slot to fill.
    next: u32,
    layout: Layout,
    resources: Arc<Memory>,
    window: Arc<Memory>,
    windows: Arc<Windows>,
}

impl Rig {
    fn new() -> Self {
        Self::with(16, 0, false)
    }

    /// Slots and staging both start at `first`.
    fn with(slots: u32, first: u32, staged: bool) -> Self {
        let (geometry, start) =
            (Geometry { slots, units: 64 }, Position { slot: first, unit: first });
        let ring = Ring { memory: Memory::new(geometry.bytes() as u64), geometry };
        (1..=slots).for_each(|back| ring.store(first.wrapping_sub(back), Slot::default()));
        ring.memory.word(Geometry::CREDIT as u64).store(start.pack(), Ordering::Release);
        ring.memory.word(Geometry::COMPLETED as u64).store(first.into(), Ordering::Release);

        let layout = Layout::new(RANKS, 1, 4, COUNTERS, 0).unwrap();
        let (resources, window) = (Memory::new(layout.bytes.into()), Memory::new(WINDOW_BYTES));
        let windows = Arc::new(Windows::default());
        windows.insert(DEVCOMM, resources.region(layout.signals.into()..layout.bytes.into()));
        windows.insert(WINDOW, window.region(0..WINDOW_BYTES));
        let (rings, stages_sources) = (ring.memory.address, staged.into());
        let header = CommHeader {
            resources: resources.address,
            proxy: Proxy { rings, stages_sources, geometry, ..Proxy::default() },
            size: RANKS,
            counters: COUNTERS,
            layout,
            // SAFETY: a header is all integers.
            ..unsafe { std::mem::zeroed() }
        };

        let (transport, owner) = (Recorder::default(), Arc::new(Devcomm::default()));
        let engine =
            Engine::spawn(transport.clone(), windows.clone(), Duration::ZERO, |_, _| {}).unwrap();
        // SAFETY: the rig frees the memory after the engine has ended.
        engine
            .handle()
            .open(unsafe { ContextSpec::new(&header, DEVCOMM, 0, start, owner.clone()) });
        Self { engine, transport, owner, ring, next: first, layout, resources, window, windows }
    }

    /// Waits for credit, and fills the slots last first, so that the engine finds them all at once.
    fn publish(&mut self, descriptors: &[Descriptor]) {
        let encoded = descriptors.iter().map(Descriptor::encode);
        let slots: Vec<_> =
            encoded.flat_map(|(first, second)| [Some(first), second]).flatten().collect();
        let end = self.next.wrapping_add(slots.len() as u32);
        until("there is credit", || {
            reached(self.ring.credit().slot.wrapping_add(self.ring.geometry.slots), end)
        });
        for (ahead, slot) in slots.into_iter().enumerate().rev() {
            self.ring.store(self.next.wrapping_add(ahead as u32), slot);
        }
        self.next = end;
    }

    /// Publishes, and lets the engine do all that it will.
    fn submit(&mut self, descriptors: &[Descriptor]) {
        self.publish(descriptors);
        self.settle();
    }

    /// Waits until a whole round that began after this call has found nothing to do.
    fn settle(&self) {
        let goal = self.owner.idle_rounds.load(Ordering::SeqCst) + 3;
        until("the engine is idle", || self.owner.idle_rounds.load(Ordering::SeqCst) >= goal);
    }

    fn complete(&self, batch: usize) {
        self.transport.report(Event::Done(self.transport.tokens()[batch]));
        self.settle();
    }

    fn counter(&self, id: u32) -> u64 {
        self.resources
            .load(u64::from(self.layout.counter(id)) + offset_of!(SignalWords, proxy) as u64)
    }

    fn staging(&self, unit: u32) -> u64 {
        self.ring.memory.address + self.ring.geometry.staging(unit) as u64
    }
}

fn transfer(transfer: Transfer, bytes: u64) -> Descriptor {
    Descriptor { transfer, remote: at(WINDOW, 512), bytes, ..Descriptor::empty(1) }
}

fn put(bytes: u64) -> Descriptor {
    transfer(Transfer::Put(Local::Window(at(WINDOW, 64))), bytes)
}

fn get(bytes: u64) -> Descriptor {
    transfer(Transfer::Get(Local::Window(at(WINDOW, 64))), bytes)
}

fn value(value: u64) -> Descriptor {
    transfer(Transfer::Value(value), 8)
}

fn signal(signal: Option<Addition>) -> Descriptor {
    Descriptor { signal, ..Descriptor::empty(1) }
}
