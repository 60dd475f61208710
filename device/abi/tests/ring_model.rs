//! The ring's own producer and consumer code, model-checked with loom.
//!
//! Sources and staging are loom cells, so an access that the protocol fails to order is reported as
//! a race. Loom cannot explore unbounded spinning. Each thread therefore gives up after a few polls,
//! and what is left must then finish on one thread, which also shows that no state is a dead end.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};
use warpwire_abi::ring::{
    Consumer, ConsumerMemory, Geometry, Memory, Position, Producer, ProducerMemory, Reservation,
    STAGING_UNIT, Word, reached,
};
use warpwire_abi::{Descriptor, Local, Place, Slot, Transfer};

/// Two units are fewer than a real context has, so that staging is reused within a few operations.
const GEOMETRY: Geometry = Geometry { slots: 2, units: 2 };

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    NoReleaseFence,
    NoAcquireFence,
    /// Producers see credit for all that they have reserved.
    IgnoresCredit,
    /// The same, for staging alone.
    IgnoresStagingCredit,
}

#[derive(Clone, Copy, PartialEq)]
enum Op {
    Put,
    LongPut,
    StagedPut,
    /// A put, a wait for its ticket, and a store to its source.
    FlushedPut,
}

thread_local! {
/// Whether, in any execution, older credit replaced newer in the cache.
static CACHE_WENT_BACK: Cell<bool> = const { Cell::new(false) };
}

struct World {
    flaw: Flaw,
    /// Indexed by [`Word`].
    words: [AtomicU64; 4],
    /// The halves of a slot arrive apart. Each holds an index into `contents`, which loom does not
    /// see: four separate words would square the number of executions.
    halves: [[AtomicU64; 2]; 2],
    contents: RefCell<Vec<[u64; 4]>>,
    /// Of the credit that was cached last.
    cached_slot: Cell<u32>,
    sources: [UnsafeCell<u32>; 4],
    staging: [UnsafeCell<u32>; 2],
}

/// Loom runs all its threads on one of the system's.
#[derive(Clone)]
struct Shared(Rc<World>);

impl Shared {
    fn new(flaw: Flaw, start: Position) -> Self {
        let mut last_lap = [1, 2].map(|back| start.slot.wrapping_sub(back));
        last_lap.sort_by_key(|index| index % 2);
        let contents = last_lap.map(|index| Slot::default().tagged(index, GEOMETRY.slots));
        let (credit, completed) = (start.pack(), start.slot.into());
        Self(Rc::new(World {
            flaw,
            words: [credit, credit, credit, completed].map(AtomicU64::new),
            halves: [[0, 0], [1, 1]].map(|slot| slot.map(AtomicU64::new)),
            contents: RefCell::new(contents.to_vec()),
            cached_slot: Cell::new(start.slot),
            sources: [u32::MAX; 4].map(UnsafeCell::new),
            staging: [u32::MAX; 2].map(UnsafeCell::new),
        }))
    }

    fn cell(&self, transfer: Transfer) -> &UnsafeCell<u32> {
        match transfer {
            Transfer::Put(Local::Staging(unit)) => {
                &self.0.staging[(unit % GEOMETRY.units) as usize]
            }
            Transfer::Put(Local::Window(at)) => &self.0.sources[at.window as usize],
            other => panic!("nobody published {other:?}"),
        }
    }

    fn write(&self, transfer: Transfer, value: u32) {
        // SAFETY: loom panics before an access that would race.
        self.cell(transfer).with_mut(|cell| unsafe { *cell = value });
    }

    fn read(&self, transfer: Transfer) -> u32 {
        // SAFETY: as above.
        self.cell(transfer).with(|cell| unsafe { *cell })
    }
}

impl Memory for Shared {
    fn load(&self, word: Word, order: Ordering) -> u64 {
        let load = |word: Word| self.0.words[word as usize].load(order);
        match (word, self.0.flaw) {
            (Word::Credit | Word::CachedCredit, Flaw::IgnoresCredit) => load(Word::Reserved),
            (Word::Credit | Word::CachedCredit, Flaw::IgnoresStagingCredit) => {
                let unit = Position::unpack(load(Word::Reserved)).unit;
                Position { unit, ..Position::unpack(load(word)) }.pack()
            }
            _ => load(word),
        }
    }

    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.0.words[word as usize].store(value, order);
        let slot = Position::unpack(value).slot;
        if word == Word::CachedCredit && !reached(slot, self.0.cached_slot.replace(slot)) {
            CACHE_WENT_BACK.set(true);
        }
    }

    fn fence(&self, order: Ordering) {
        match (order, self.0.flaw) {
            (Ordering::Release, Flaw::NoReleaseFence) => {}
            (Ordering::AcqRel, Flaw::NoReleaseFence) => fence(Ordering::Acquire),
            (Ordering::Acquire, Flaw::NoAcquireFence) => {}
            _ => fence(order),
        }
    }
}

impl ProducerMemory for Shared {
    fn reserve(&self, amount: u64) -> u64 {
        self.0.words[Word::Reserved as usize].fetch_add(amount, Relaxed)
    }

    fn store_slot(&self, index: u32, words: [u64; 4]) {
        let mut contents = self.0.contents.borrow_mut();
        let content = contents.len() as u64;
        contents.push(words);
        drop(contents);
        for half in &self.0.halves[index as usize % 2] {
            half.store(content, Relaxed);
        }
    }
}

impl ConsumerMemory for Shared {
    fn load_slot(&self, index: u32) -> [u64; 4] {
        let halves = self.0.halves[index as usize % 2].each_ref().map(|half| half.load(Relaxed));
        let contents = self.0.contents.borrow();
        std::array::from_fn(|word| contents[halves[word / 2] as usize][word])
    }
}

fn describe(op: Op, id: u32, unit: u32) -> Descriptor {
    let source = match op {
        Op::StagedPut => Local::Staging(unit),
        _ => Local::Window(Place { window: id, offset: 0 }),
    };
    let offset = u64::from(id + 1) << if op == Op::LongPut { 50 } else { 0 };
    Descriptor {
        transfer: Transfer::Put(source),
        remote: Place { window: id, offset },
        bytes: STAGING_UNIT.into(),
        counter: Some(id),
        ..Descriptor::empty(id)
    }
}

/// One kernel thread, which can be stopped at any wait and taken up again.
struct Kernel {
    ring: Producer<Shared>,
    /// With their ids, last first.
    todo: Vec<(Op, u32)>,
    reserved: Option<Reservation>,
    flushing: Option<(u32, Transfer)>,
    published: Vec<(u32, Descriptor)>,
}

impl Kernel {
    /// Runs until a poll fails. Says whether it has finished.
    fn run(&mut self, insist: bool) -> bool {
        loop {
            if let Some((ticket, source)) = self.flushing {
                if !self.ring.completed(ticket) {
                    return false;
                }
                self.ring.memory.write(source, u32::MAX);
                self.flushing = None;
            }
            let Some(&(op, id)) = self.todo.last() else { return true };
            let size = Position {
                slot: 1 + u32::from(op == Op::LongPut),
                unit: (op == Op::StagedPut).into(),
            };
            let mine = *self.reserved.get_or_insert_with(|| self.ring.reserve(size));
            if !self.ring.poll_credit(mine, insist) {
                return false;
            }
            let descriptor = describe(op, id, mine.start.unit);
            self.ring.memory.write(descriptor.transfer, id);
            if op == Op::StagedPut {
                self.ring.release();
            } else {
                self.ring.cached_credit_and_release();
            }
            let (first, second) = descriptor.encode();
            self.ring.publish(mine.start.slot, first);
            if let Some(second) = second {
                self.ring.publish(mine.start.slot.wrapping_add(1), second);
            }
            self.published.push((mine.start.slot, descriptor));
            self.flushing =
                (op == Op::FlushedPut).then(|| (self.ring.ticket(), descriptor.transfer));
            self.reserved = None;
            self.todo.pop();
        }
    }
}

struct Proxy {
    ring: Consumer<Shared>,
    memory: Shared,
    seen: Vec<(u32, Descriptor)>,
}

impl Proxy {
    /// Serves one descriptor, if it is whole. As in the engine, the slot is free before the source is read.
    fn serve(&mut self) -> Option<()> {
        let first = self.ring.peek(0)?;
        let second = if Descriptor::is_long(&first) { Some(self.ring.peek(1)?) } else { None };
        let descriptor = Descriptor::decode(&first, second.as_ref()).unwrap();
        self.seen.push((self.ring.next(), descriptor));
        self.ring.consume(1 + u32::from(second.is_some()));
        assert_eq!(self.memory.read(descriptor.transfer), descriptor.peer, "the wrong payload");
        let frees = match descriptor.transfer {
            Transfer::Put(Local::Staging(unit)) => Some(unit.wrapping_add(1)),
            _ => None,
        };
        self.ring.complete(self.ring.next(), frees);
        Some(())
    }
}

/// Makes two attempts, and lets the other threads run in between. The argument marks the second.
fn attempt(mut finish: impl FnMut(bool) -> bool) {
    if !finish(false) {
        loom::thread::yield_now();
        finish(true);
    }
}

fn check(flaw: Flaw, start: Position, preemptions: usize, kernels: &'static [&'static [Op]]) {
    let total = kernels.iter().map(|ops| ops.len()).sum();
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let (memory, mut ids) = (Shared::new(flaw, start), 0..);
        let spawn = |ops: &&[Op]| {
            let mut kernel = Kernel {
                ring: Producer { memory: memory.clone(), geometry: GEOMETRY },
                todo: ops.iter().copied().rev().zip(&mut ids).collect(),
                reserved: None,
                flushing: None,
                published: Vec::new(),
            };
            loom::thread::spawn(move || {
                attempt(|insist| kernel.run(insist));
                kernel
            })
        };
        let threads: Vec<_> = kernels.iter().map(spawn).collect();
        let ring = Consumer::new(memory.clone(), GEOMETRY.slots, start);
        let mut proxy = Proxy { ring, memory, seen: Vec::new() };
        let mut drain = || {
            while proxy.seen.len() < total && proxy.serve().is_some() {}
            proxy.seen.len() == total
        };
        loom::thread::yield_now();
        attempt(|_| drain());

        let mut kernels: Vec<_> =
            threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        let finished = (0..=total).any(|_| {
            let unfinished = kernels.iter_mut().map(|kernel| kernel.run(true)).filter(|done| !done);
            (unfinished.count() == 0) & drain()
        });
        assert!(finished, "an operation never arrived");
        let mut published: Vec<_> =
            kernels.into_iter().flat_map(|kernel| kernel.published).collect();
        published.sort_by_key(|(slot, _)| slot.wrapping_sub(start.slot));
        assert_eq!(proxy.seen, published);
        assert_eq!(proxy.ring.peek(0), None);
    });
}

const ZERO: Position = Position { slot: 0, unit: 0 };
const BRINK: Position = Position { slot: u32::MAX, unit: u32::MAX };

#[test]
fn two_producers_cross_a_lap() {
    check(Flaw::None, ZERO, 3, &[&[Op::Put, Op::Put], &[Op::Put]]);
}

#[test]
fn a_long_descriptor_straddles_the_wrap_of_the_count() {
    check(Flaw::None, BRINK, 3, &[&[Op::LongPut], &[Op::Put]]);
}

/// The carry skips a unit, so the second piece lies where the first did.
#[test]
fn staging_is_reused_across_the_carry() {
    check(Flaw::None, BRINK, 3, &[&[Op::StagedPut], &[Op::StagedPut]]);
}

#[test]
fn a_free_slot_does_not_free_its_staging() {
    check(Flaw::None, ZERO, 3, &[&[Op::StagedPut; 3]]);
}

/// The last two both lack credit, and both can ask the host for it at once.
#[test]
fn racing_refreshers_lose_nothing() {
    check(Flaw::None, ZERO, 3, &[&[Op::Put, Op::Put], &[Op::Put, Op::Put]]);
    assert!(CACHE_WENT_BACK.get(), "the race was never reached");
}

#[test]
fn a_completed_ticket_frees_the_source() {
    check(Flaw::None, BRINK, 3, &[&[Op::FlushedPut], &[Op::Put]]);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_sees_a_missing_release_fence() {
    check(Flaw::NoReleaseFence, ZERO, 2, &[&[Op::Put]]);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_sees_a_missing_acquire_fence() {
    check(Flaw::NoAcquireFence, ZERO, 2, &[&[Op::Put]]);
}

#[test]
#[should_panic(expected = "never arrived")]
fn the_model_sees_a_slot_overwritten_without_credit() {
    check(Flaw::IgnoresCredit, ZERO, 2, &[&[Op::Put; 3]]);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_sees_staging_reused_without_credit() {
    check(Flaw::IgnoresStagingCredit, ZERO, 3, &[&[Op::StagedPut; 3]]);
}
