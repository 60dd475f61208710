//! Holds the descriptor decoder and checker to their promises, whatever a ring contains.

use std::ops::Range;
use std::sync::Arc;

use warpwire_abi::ring::{Geometry, Position};
use warpwire_abi::{CommHeader, Descriptor, Place, Proxy, Slot};

use super::check::Draft;
use super::{ContextSpec, Owner};
use crate::transport::Opcode;
use crate::{Region, Windows};

const RANKS: u32 = 4;
const COUNTERS: u32 = 4;
const GEOMETRY: Geometry = Geometry { slots: 8, units: 64 };
const RINGS: u64 = 1 << 20;
/// Each region's id, address and open part. The first is the devcomm's.
const REGIONS: [(u32, u64, Range<u64>); 3] =
    [(1, 2 << 20, 256..1024), (2, 3 << 20, 0..4099), (3, 1 << 44, 0..1 << 42)];

struct Nobody;

impl Owner for Nobody {
    fn tend(&self) {}
    fn needs_tending(&self) -> bool {
        false
    }
    fn refused(&self, _: &str) {}
    fn get_failed(&self, _: usize) {}
}

fn inside(start: u64, bytes: u64, range: Range<u64>) -> bool {
    start >= range.start && u128::from(start) + u128::from(bytes) <= range.end.into()
}

fn is_open(at: Place, bytes: u64) -> bool {
    REGIONS.into_iter().any(|(id, _, open)| id == at.window && inside(at.offset, bytes, open))
}

fn in_a_window(address: u64, bytes: u64) -> bool {
    REGIONS
        .into_iter()
        .any(|(_, base, open)| inside(address, bytes, base + open.start..base + open.end))
}

fn in_staging(address: u64, bytes: u64) -> bool {
    inside(address, bytes, RINGS + GEOMETRY.staging(0) as u64..RINGS + GEOMETRY.bytes() as u64)
}

/// The first byte says whether the rank has a receive ring. The rest are slots, as little-endian words.
pub fn descriptors(input: &[u8]) -> usize {
    let Some((mode, slots)) = input.split_first() else { return 0 };
    let (staged, windows) = (mode & 1 != 0, Windows::default());
    for (id, address, open) in REGIONS {
        // SAFETY: a draft only computes addresses, and no transport sees it.
        windows.insert(id, unsafe { Region::new(address, open, Arc::new(())) });
    }
    let proxy = Proxy {
        rings: RINGS,
        stages_sources: staged.into(),
        geometry: GEOMETRY,
        ..Proxy::default()
    };
    // SAFETY: a header is all integers.
    let header =
        CommHeader { proxy, size: RANKS, counters: COUNTERS, ..unsafe { std::mem::zeroed() } };
    // SAFETY: nothing reads the rings.
    let spec = unsafe { ContextSpec::new(&header, 1, 0, Position::unpack(0), Arc::new(Nobody)) };

    let mut slots = slots.as_chunks::<32>().0.iter().map(|slot| {
        Slot(bytemuck::cast::<_, [u64; 4]>(*slot).map(|word| u64::from_le(word) & u64::MAX >> 1))
    });
    let (mut draft, mut accepted, mut added) = (Draft::default(), 0, 0_u64);
    while let Some(first) = slots.next() {
        let second = Descriptor::is_long(&first).then(|| slots.next().unwrap_or_default());
        let Ok(descriptor) = Descriptor::decode(&first, second.as_ref()) else { continue };
        let (first, second) = descriptor.encode();
        assert_eq!(Descriptor::decode(&first, second.as_ref()), Ok(descriptor));
        if draft.add(descriptor, &spec, &windows).is_ok() {
            accepted += 1;
            added = added.wrapping_add(descriptor.signal.map_or(0, |add| add.value));
        }
    }

    assert!(draft.ticks.iter().all(|counter| !staged && *counter < COUNTERS));
    for work in &draft.work {
        let sound = match work.opcode {
            Opcode::None => work.bytes == 0,
            Opcode::Value(_) => work.bytes <= 8,
            Opcode::Write(from) => {
                in_staging(from, work.bytes) || (!staged && in_a_window(from, work.bytes))
            }
            Opcode::ReadToStaging(to) => in_staging(to, work.bytes) && work.add.is_none(),
            Opcode::Atomic(to) => {
                in_staging(to, 24)
                    && work.bytes == 8
                    && work.remote.offset.is_multiple_of(8)
                    && work.add.is_none()
            }
            Opcode::ReadToWindow(to) => in_a_window(to, work.bytes) && work.add.is_none(),
        };
        assert!(sound && work.peer < RANKS, "{work:?}");
        assert!(work.opcode == Opcode::None || is_open(work.remote, work.bytes), "{work:?}");
        if let Some(add) = work.add {
            assert!(is_open(add.at, 8) && add.at.offset.is_multiple_of(8), "{work:?}");
            added = added.wrapping_sub(add.value);
        }
    }
    assert_eq!(added, 0, "merging changed the sum of the signals");
    accepted
}
