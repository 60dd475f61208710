//! The fuzzers' entry points, on seeded inputs: random bytes, valid inputs, and those with flaws.

use fastrand::Rng;
use warpwire_abi::{Descriptor, Local, OWN_DEVCOMM, Transfer};
use warpwire_proxy::fuzz;

use crate::support::{at, noise, strong, weak};
use crate::tcp::wire::{self, Header};

const OPERATIONS: usize = 8;

fn exercise(target: fn(&[u8]) -> usize, cases: u64, operation: fn(&mut Rng) -> Vec<u8>) {
    let mut rejected = 0;
    for seed in 0..cases {
        let random = &mut Rng::with_seed(seed);
        target(&noise(seed, random.u64(..300)));
        let mut input = vec![random.u8(..) & !1];
        (0..OPERATIONS).for_each(|_| input.extend(operation(random)));
        assert_eq!(target(&input), OPERATIONS, "seed {seed}");
        for _ in 0..4 {
            let index = random.usize(..input.len());
            match random.u8(..8) {
                0 => input.truncate(index + 1),
                1 => input[0] ^= 1,
                2 => input[index..].iter_mut().take(8).for_each(|byte| *byte = 0xFF),
                _ => input[index] ^= 1 << random.u8(..8),
            }
            rejected += u64::from(target(&input) < OPERATIONS);
        }
    }
    assert!(rejected > cases, "the flaws hardly ever mattered");
}

#[test]
fn descriptors() {
    exercise(fuzz::descriptors, 5000, |random| {
        let bytes = random.u64(..=2048);
        let mut place =
            || [at(2, 0), at(2, 4099 - bytes), at(3, random.u64(..1 << 41))][random.usize(..3)];
        let (local, remote, unit) = (Local::Window(place()), place(), random.u32(..));
        let add =
            [None, weak(at(OWN_DEVCOMM, 1016), 1), strong(at(2, 4088), 1 << 40)][random.usize(..3)];
        let (transfer, bytes, signal) = match random.u8(..7) {
            0 => (Transfer::None, 0, add),
            1 => (Transfer::Value(random.u64(..)), bytes.min(8), add),
            2 => (Transfer::Put(local), bytes, add),
            3 => (Transfer::Put(Local::Staging(unit)), bytes, add),
            4 => (Transfer::Get(local), bytes, None),
            5 => (Transfer::Get(Local::Staging(unit)), bytes, None),
            _ => (Transfer::Release(unit), bytes, None),
        };
        let counter = random.bool().then_some(3);
        let empty = Descriptor::empty(random.u32(..4));
        let (first, second) =
            Descriptor { transfer, remote, bytes, signal, counter, ..empty }.encode();
        [first]
            .into_iter()
            .chain(second)
            .flat_map(|slot| slot.0)
            .flat_map(u64::to_le_bytes)
            .collect()
    });
}

#[test]
fn frames() {
    exercise(fuzz::frames, 1000, |random| {
        let bytes = if random.u8(..30) == 0 { 6000 } else { random.u64(..40) };
        let to = at(1, [64, 8256 - bytes, random.u64(64..2000)][random.usize(..3)]);
        let add = [None, Some((at(1, 64), 1)), Some((at(1, 8248), u64::MAX))][random.usize(..3)];
        match random.u8(..6) {
            0 => {
                Header { add, value: random.u64(..), ..Header::new(wire::VALUE, to, bytes.min(8)) }
                    .encode()
            }
            1 => Header::new(wire::READ, to, bytes).encode(),
            3 => Header {
                value: random.u64(..),
                ..Header::new(wire::ATOMIC, at(1, 8 * random.u64(8..1032)), 8)
            }
            .encode(),
            2 => Header::new(wire::AFTER, at(0, 0), 0).encode(),
            _ => [
                Header { add, ..Header::new(wire::WRITE, to, bytes) }.encode(),
                noise(bytes, bytes),
            ]
            .concat(),
        }
    });
}
