//! Bad offsets, peers and ids are faults, and write nothing.

use warpwire::{ErrorKind, Requirements};
use warpwire_suite::faults::{self, Misuse};

use crate::common::{assert_error, job, patterned};

/// Would pass for zero if it were cut to 32 bits.
const WIDE: usize = 1 << 32;

const CASES: &[(Misuse, usize, &str)] = &[
    (Misuse::PutAt, 5, "range 5..9 is out of bounds: the length is 8"),
    (Misuse::PutAt, usize::MAX - 1, "range 18446744073709551614..2 is out of bounds"),
    (Misuse::PutAt, 1 << 62, "range 4611686018427387904..4611686018427387908 is out of bounds"),
    (Misuse::PutFrom, 8, "range 8..12 is out of bounds: the length is 8"),
    (Misuse::PutLength, 5, "a put's source has 5 elements and its target 4"),
    (Misuse::GetAt, 6, "range 6..10 is out of bounds: the length is 8"),
    (Misuse::GetLength, 8, "a get's source has 8 elements and its target 4"),
    (Misuse::ValueAt, 8, "index 8 is out of bounds: the length is 8"),
    (Misuse::ValueLength, 0, "put_value needs a target of one element, not 0"),
    (Misuse::Row, 2, "row 2 of width 4 is out of bounds: the length is 8"),
    (Misuse::Row, 1 << 62, "row 4611686018427387904 of width 4 is out of bounds"),
    (Misuse::Chunk, 7, "7 elements do not divide among a team of 2"),
    (Misuse::ChunkOfStranger, 0, "rank 0 is not in the team"),
    (Misuse::CopyLength, 7, "a copy's source has 7 elements and its target 8"),
    (Misuse::Store, usize::MAX, "index 18446744073709551615 is out of bounds"),
    (Misuse::Atomic, 8, "index 8 is out of bounds: the length is 8"),
    (Misuse::Peer, 2, "peer 2 is out of range: the team has 2"),
    (Misuse::Peer, WIDE, "peer 4294967296 is out of range"),
    (Misuse::Stride, 0, "2 members from 1 with stride 0 do not fit a team of 2"),
    (Misuse::Stride, usize::MAX, "with stride 18446744073709551615 do not fit a team of 2"),
    (Misuse::Context, 2, "context 2 is out of range: the devcomm has 2"),
    (Misuse::Signal, 3, "signal 3 is out of range: the devcomm has 3"),
    (Misuse::Signal, WIDE, "signal 4294967296 is out of range"),
    (Misuse::Counter, 4, "counter 4 is out of range: the devcomm has 4"),
    (Misuse::Barrier, 5, "barrier 5 is out of range: the devcomm has 5"),
    (Misuse::BarrierOfOthers, 0, "this rank is not in the team of barrier 0"),
    (Misuse::NamedBarrier, 16, "named barrier 16 is out of range: a block has 16"),
    (Misuse::Warps, 5, "warps 0..5 are out of range: the block has 4"),
];

#[test]
fn each_mistake_is_named_and_writes_nothing() {
    job(2, |rank| {
        let (memory, mut expected) = (rank.window("guarded", 64)?, patterned(rank.rank(), 0, 64));
        rank.stream.write(&memory.local(), &expected)?;
        let (to, from) = (memory.slice(16..24)?, memory.slice(40..48)?);
        let wanted = Requirements::new().contexts(2).signals(3).counters(4).barriers(5);
        for &(misuse, number, words) in CASES {
            let devcomm = rank.devcomm(wanted)?;
            if rank.rank() == 0 {
                let outcome =
                    rank.run(&devcomm, faults::misuse([misuse as usize, number], &to, &from));
                assert_error(
                    outcome,
                    ErrorKind::Kernel,
                    &["rank 0 faulted at ", "kernels/faults.rs:", words],
                );
            }
        }

        // The same kernel with the last offset that is right: its put is the only change.
        let devcomm = rank.devcomm(wanted)?;
        if rank.rank() == 0 {
            rank.launch(&devcomm, faults::misuse([Misuse::PutAt as usize, 4], &to, &from))?;
        } else {
            expected[20..24].copy_from_slice(&patterned(0, 0, 64)[40..44]);
        }
        assert_eq!(rank.settle(&devcomm, 1)?, [rank.rank() as u64]);
        assert_eq!(rank.read(&memory.local())?, expected);
        Ok(())
    });
}
