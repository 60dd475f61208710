//! Seeded properties of descriptors, deliveries, slots and staging.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use fastrand::Rng;
use warpwire_abi::ring::{
    Geometry, Memory, Position, Producer, ProducerMemory, Reservation, STAGING_UNIT, Word,
};
use warpwire_abi::{Addition, Delivery, Descriptor, Local, OWN_DEVCOMM, Place, Slot, Transfer};

const CASES: usize = 100_000;

/// A number of up to `width` bits, most often an extreme or next to a power of two.
fn bits(random: &mut Rng, width: u32) -> u64 {
    let (most, power) = (u64::MAX >> (64 - width), 1_u64 << random.u32(..width));
    [0, most, power, power - 1, random.u64(..power), random.u64(..=most)][random.usize(..6)]
}

fn place(random: &mut Rng) -> Place {
    Place { window: bits(random, 24) as u32, offset: bits(random, 64) }
}

fn descriptor(random: &mut Rng) -> Descriptor {
    let (window, unit) = (Local::Window(place(random)), bits(random, 32) as u32);
    let transfers = [
        Transfer::None,
        Transfer::Value(bits(random, 64)),
        Transfer::Put(window),
        Transfer::Put(Local::Staging(unit)),
        Transfer::Get(window),
        Transfer::Get(Local::Staging(unit)),
        Transfer::Release(unit),
        Transfer::Inline(unit),
    ];
    let signal = Addition { at: place(random), value: bits(random, 64), weak: random.bool() };
    Descriptor {
        peer: bits(random, 12) as u32,
        transfer: random.choice(transfers).unwrap(),
        remote: place(random),
        bytes: bits(random, 64),
        signal: random.bool().then_some(signal),
        counter: random.bool().then(|| bits(random, 20) as u32),
        deferred: random.bool(),
    }
}

fn through_a_ring(slot: Slot, random: &mut Rng) -> Slot {
    let (index, slots) = (bits(random, 32) as u32, 2 << random.u32(..20));
    Slot::untagged(slot.tagged(index, slots), index, slots).expect("a field reached a tag bit")
}

#[test]
fn descriptors_survive_the_ring() {
    let random = &mut Rng::with_seed(1);
    for _ in 0..CASES {
        let sent = descriptor(random);
        let (first, second) = sent.encode();
        let first = through_a_ring(first, random);
        let second = second.map(|slot| through_a_ring(slot, random));
        assert_eq!(Descriptor::is_long(&first), second.is_some());
        assert_eq!(Descriptor::decode(&first, second.as_ref()), Ok(sent));
    }
}

#[test]
fn exactly_the_documented_operations_fit_one_slot() {
    let (random, mut short) = (&mut Rng::with_seed(2), 0);
    for _ in 0..CASES {
        let sent = descriptor(random);
        let local = match sent.transfer {
            Transfer::Put(Local::Window(at)) | Transfer::Get(Local::Window(at)) => at.offset,
            _ => 0,
        };
        let signal_fits = sent.signal.is_none_or(|Addition { at, value, .. }| {
            at.window == OWN_DEVCOMM && at.offset % 8 == 0 && at.offset < 1 << 32 && value < 1 << 16
        });
        let fits = local.max(sent.remote.offset) < 1 << 40 && sent.bytes < 1 << 32 && signal_fits;
        assert_eq!(sent.encode().1.is_none(), fits, "{sent:?}");
        short += usize::from(fits && sent.signal.is_some());
    }
    assert!(short > 100, "only {short} short descriptors had a signal");
}

#[test]
fn deliveries_survive_the_ring() {
    let random = &mut Rng::with_seed(3);
    for _ in 0..CASES {
        let sent = Delivery {
            to: bits(random, 50),
            from: bits(random, 64),
            bytes: (bits(random, 21) as u32).min(Delivery::MAX_BYTES),
            immediate: random.bool(),
            inlined: random.bool(),
            add_at: bits(random, 50),
            add: bits(random, 64),
        };
        assert_eq!(Delivery::decode(&through_a_ring(sent.encode(), random)), sent);
        let payload = [sent.from, sent.add];
        assert_eq!(through_a_ring(Slot::carrying(payload), random).payload(), payload);
    }
}

#[test]
fn a_slot_with_any_word_of_the_last_lap_is_not_accepted() {
    let random = &mut Rng::with_seed(4);
    for _ in 0..CASES / 16 {
        let (index, slots) = (bits(random, 32) as u32, 2 << random.u32(..20));
        let old = descriptor(random).encode().0.tagged(index.wrapping_sub(slots), slots);
        let new = descriptor(random).encode().0.tagged(index, slots);
        for arrived in 0..16 {
            let words = std::array::from_fn(|word| [old, new][arrived >> word & 1][word]);
            assert_eq!(Slot::untagged(words, index, slots).is_some(), arrived == 15);
        }
    }
}

#[test]
fn zeroed_memory_is_an_empty_ring_whose_halves_tile_it() {
    for slots in [2, 8, 4096] {
        assert!((0..slots).all(|index| Slot::untagged([0; 4], index, slots).is_none()));
        let lap = (0..slots).map(|index| index.wrapping_sub(1));
        let mut halves: Vec<_> = lap.flat_map(|index| Slot::halves(index, slots)).collect();
        halves.sort_unstable();
        assert!(halves.into_iter().eq((0..32 * slots as usize).step_by(16)));
    }
}

/// For the producer's arithmetic, which touches no memory.
struct Untouched;

impl Memory for Untouched {
    fn load(&self, _: Word, _: Ordering) -> u64 {
        unreachable!()
    }
    fn store(&self, _: Word, _: u64, _: Ordering) {
        unreachable!()
    }
    fn fence(&self, _: Ordering) {
        unreachable!()
    }
}

impl ProducerMemory for Untouched {
    fn reserve(&self, _: u64) -> u64 {
        unreachable!()
    }
    fn store_slot(&self, _: u32, _: [u64; 4]) {
        unreachable!()
    }
}

#[test]
fn live_pieces_of_staging_never_overlap() {
    let random = &mut Rng::with_seed(5);
    for _ in 0..300 {
        let geometry = Geometry { slots: 2 << random.u32(..8), units: 4 << random.u32(..14) };
        let ring = Producer { memory: Untouched, geometry };
        let mut credit =
            Position { slot: !random.u32(..200), unit: !random.u32(..4 * geometry.units) };
        let (mut reserved, mut live) = (credit.pack(), VecDeque::<(usize, usize, u32)>::new());
        for _ in 0..300 {
            let most = geometry.piece_bytes();
            let bytes = [1, most, random.usize(1..=most)][random.usize(..3)];
            let size = Position { slot: 1, unit: (bytes as u32).div_ceil(STAGING_UNIT) };
            let mine = Reservation { start: Position::unpack(reserved), size };
            (reserved, credit.slot) = (reserved.wrapping_add(size.pack()), mine.start.slot);
            // As late as can be, which leaves the most pieces live.
            while !ring.covers(credit, mine) {
                credit.unit = live.pop_front().expect("empty staging has no room").2;
            }
            let start = geometry.staging(mine.start.unit);
            let end = start + bytes;
            assert!(start >= Geometry::SLOTS + 32 * geometry.slots as usize);
            assert!(end <= geometry.bytes());
            assert!(live.iter().all(|other| end <= other.0 || other.1 <= start), "{geometry:?}");
            live.push_back((start, end, mine.start.unit.wrapping_add(size.unit)));
        }
    }
}
