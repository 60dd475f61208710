//! Exact bytes, in the promised order.

use std::io::Read;

use warpwire_abi::ReceiveRingLayout;
use warpwire_proxy::transport::tcp::MAX_PAYLOAD;
use warpwire_proxy::transport::{Opcode, Work};
use warpwire_task::Backlog;

use super::wire::{self, Header};
use super::{
    DATA, IN_PLACE, MODES, Mode, Rank, SIGNAL, STAGED, WINDOW, WINDOW_END, connect, drive, send,
};
use crate::support::{at, noise, strong, weak};

const FRAME: u64 = MAX_PAYLOAD as u64;

/// Sizes and misalignments: all small ones, and those around each size at which the path changes.
fn shapes() -> impl Iterator<Item = (u64, u64)> {
    let edges = [1, 2, 4, 16, 32, 128, 256, 512].map(|kib| kib << 10).into_iter();
    let large = edges
        .chain([(16 << 10) - 48])
        .flat_map(|edge| [edge - 1, edge, edge + 1])
        .chain([(3 << 20) + 5]);
    let small = (0..=65).flat_map(|bytes| (0..=17).map(move |skew| (bytes, skew)));
    small.chain(large.flat_map(|bytes| [(bytes, 0), (bytes, 15)]))
}

/// For each shape its source, target and size; and what the targets should hold, gaps included.
fn plan(source: &[u8]) -> (Vec<(u64, u64, u64)>, Vec<u8>) {
    let (mut copies, mut image) = (Vec::new(), Vec::new());
    for (index, (bytes, skew)) in shapes().enumerate() {
        image.resize((image.len() + 1).next_multiple_of(16) + skew as usize, 0);
        copies.push((DATA + index as u64, DATA + image.len() as u64, bytes));
        image.extend(&source[index..][..bytes as usize]);
    }
    image.extend([0; 64]);
    (copies, image)
}

/// A connection's turn can end at any step of a frame, and no event comes for what has been read.
#[test]
fn the_last_frame_of_a_burst_arrives_though_nothing_follows_it() {
    let (mut ranks, mut sent) = (Rank::pair(IN_PLACE), 0);
    for (bytes, frames) in [0, 9, 60].into_iter().flat_map(|it| (1..=210).map(move |n| (it, n))) {
        let write = |_| ranks[0].write(1, DATA, DATA, bytes, weak(at(WINDOW, SIGNAL), 1));
        let burst: Vec<_> = (0..frames).map(write).collect();
        ranks[0].post(&burst);
        sent += frames;
        drive(&mut ranks, "the burst arrives", |ranks| ranks[1].signal() == sent);
    }
}

#[test]
fn writes_of_every_shape_are_exact() {
    let source = noise(1, 4 << 20);
    let (copies, image) = plan(&source);
    for mode in MODES {
        let mut ranks = Rank::pair(mode);
        ranks[0].memory.write(DATA, &source);
        for copies in copies.chunks(7) {
            let write = |&(from, to, bytes)| {
                ranks[0].write(1, from, to, bytes, weak(at(WINDOW, SIGNAL), 1))
            };
            let batch: Vec<_> = copies.iter().map(write).collect();
            ranks[0].post(&batch);
        }
        drive(&mut ranks, "all have landed", |[a, b]| {
            a.has_finished() && b.signal() == copies.len() as u64
        });
        assert!(ranks[1].memory.read(DATA, image.len() as u64) == image, "{mode:?}");
        ranks[0].assert_outcomes(&[]);
    }
}

#[test]
fn reads_of_every_shape_are_exact() {
    let source = noise(2, 4 << 20);
    let (copies, image) = plan(&source);
    for (mode, to_staging) in MODES.into_iter().flat_map(|mode| [(mode, false), (mode, true)]) {
        let mut ranks = Rank::pair(mode);
        ranks[1].memory.write(DATA, &source);
        for &(from, to, bytes) in &copies {
            let mut read = ranks[0].read(1, from, to, bytes);
            if to_staging {
                read.opcode = Opcode::ReadToStaging(ranks[0].memory.address + to);
            }
            ranks[0].post(&[read]);
        }
        drive(&mut ranks, "all are answered", |[a, _]| a.has_finished());
        assert!(ranks[0].memory.read(DATA, image.len() as u64) == image, "{mode:?}");
        ranks[0].assert_outcomes(&[]);
    }
}

#[test]
fn values_store_only_their_bytes_up_to_the_end_of_the_window() {
    for mode in MODES {
        let mut ranks = Rank::pair(mode);
        let (mut image, value, add) =
            (Vec::new(), 0x0807_0605_0403_0201, strong(at(WINDOW, SIGNAL), 1));
        let shapes = (0..=8).flat_map(|bytes| (0..8).map(move |skew| (bytes, skew)));
        let start = WINDOW_END - 72 * 16 + 1;
        for (bytes, skew) in shapes {
            image.resize(image.len().next_multiple_of(16) + skew, 0);
            let remote = at(WINDOW, start + image.len() as u64);
            ranks[0].post(&[Work {
                peer: 1,
                window: Work::STAGING,
                opcode: Opcode::Value(value),
                remote,
                bytes,
                add,
            }]);
            image.extend(1..=bytes as u8);
            image.push(0);
        }
        let empty = ranks[0].write(1, DATA, WINDOW_END, 0, add);
        ranks[0].post(&[empty]);
        drive(&mut ranks, "all have landed", |[_, b]| b.signal() == 73);
        assert_eq!(ranks[1].memory.read(start, image.len() as u64), image, "{mode:?}");
    }
}

#[test]
fn a_signal_never_overtakes_the_writes_before_it() {
    const BYTES: u64 = 3 * FRAME + 1;
    let source = noise(3, 24 * BYTES);
    for mode in [IN_PLACE, STAGED] {
        let mut ranks = Rank::pair(mode);
        ranks[0].memory.write(DATA, &source);
        let word = at(WINDOW, SIGNAL);
        for round in 0..24 {
            let (a, place) = (&ranks[0], DATA + round * BYTES);
            let batch = match round % 3 {
                0 => vec![a.write(1, place, place, BYTES, weak(word, 1))],
                1 => vec![
                    a.write(1, place, place, BYTES, None),
                    a.write(1, 0, DATA, 0, strong(word, 1)),
                ],
                _ => vec![
                    a.write(1, place + 9, place + 9, BYTES - 9, None),
                    a.write(1, place, place, 9, strong(word, 1)),
                ],
            };
            for work in batch {
                ranks[0].post(&[work]);
            }
            drive(&mut ranks, "the signal comes", |[_, b]| b.signal() > round);
            let expected = &source[(round * BYTES) as usize..][..BYTES as usize];
            assert!(ranks[1].memory.read(place, BYTES) == expected, "round {round} of {mode:?}");
        }
    }
}

#[test]
fn the_sender_counts_its_bulk_writes_before_a_signal() {
    let (mut rank, peer) = Rank::facing_sockets(Mode { substreams: 2, ..IN_PLACE });
    let word = at(WINDOW, SIGNAL);
    let signal = |add| rank.write(1, DATA, DATA, 0, add);
    let batch = [
        rank.write(1, DATA, DATA, FRAME + 1, None),
        signal(weak(word, 1)),
        signal(strong(word, 2)),
    ];
    rank.post(&batch);
    let expected = [Header::addition(word, 1), Header::after(1, 2), Header::addition(word, 2)];
    let mut heard = [0; 3 * 48];
    (&peer[0]).read_exact(&mut heard).unwrap();
    assert_eq!(heard[..], expected.map(Header::encode).concat());
}

#[test]
fn medium_writes_are_striped_only_in_company_and_their_weak_signals_wait_for_them() {
    const BYTES: u64 = 32 << 10;
    let word = at(WINDOW, SIGNAL);
    let first_heard = |writes: usize| {
        let (mut rank, peer) = Rank::facing_sockets(Mode { substreams: 2, ..IN_PLACE });
        let write = |_| rank.write(1, DATA, DATA, BYTES, weak(word, 1));
        rank.post(&Vec::from_iter((0..writes).map(write)));
        let mut heard = [0; 48];
        (&peer[0]).read_exact(&mut heard).unwrap();
        heard
    };
    assert_ne!(first_heard(1)[..], Header::after(1, 1).encode()[..]);
    assert_eq!(first_heard(32)[..], Header::after(1, 1).encode()[..]);
}

#[test]
fn the_receiver_holds_a_signal_until_the_counted_writes_are_in() {
    for mode in [IN_PLACE, STAGED] {
        let (mut rank, peer) = Rank::facing_sockets(mode);
        let word = at(WINDOW, SIGNAL);
        let frames = [Header::addition(word, 1), Header::after(2, 1), Header::addition(word, 1)];
        send(&peer[0], frames[0], &[frames[1].encode(), frames[2].encode()].concat());
        send(&peer[2], Header::new(wire::WRITE, at(WINDOW, DATA), 4), &[1, 2, 3]);
        rank.poll_until("the first signal comes", |rank| rank.signal() > 0);
        (0..100).for_each(|_| rank.poll());
        assert_eq!(rank.signal(), 1);
        std::io::Write::write_all(&mut &peer[2], &[4]).unwrap();
        rank.poll_until("the second signal comes", |rank| rank.signal() == 2);
        assert_eq!(rank.memory.read(DATA, 4), [1, 2, 3, 4]);
    }
}

#[test]
fn many_reads_both_ways_at_once_share_too_little_staging() {
    const HALF: u64 = 24 << 20;
    let sources = [noise(4, HALF - DATA), noise(5, HALF - DATA)];
    // Each substream gets more reads than may be outstanding, and far more bytes than it has staging.
    let sizes = [[60_000; 100], [70_000; 100], [70_000; 100]].concat();
    let total = sizes.iter().sum::<u64>();
    for mode in MODES {
        let mut ranks = Rank::pair(mode);
        ranks.iter().zip(&sources).for_each(|(rank, source)| rank.memory.write(DATA, source));
        for (me, rank) in ranks.iter_mut().enumerate() {
            let mut done = 0;
            for &bytes in &sizes {
                rank.post(&[rank.read(1 - me as u32, DATA + done, HALF + done, bytes)]);
                done += bytes;
            }
        }
        drive(&mut ranks, "all are answered", |ranks| ranks.iter().all(Rank::has_finished));
        for (rank, source) in ranks.iter().zip(sources.iter().rev()) {
            assert!(rank.memory.read(HALF, total) == source[..total as usize], "{mode:?}");
            rank.assert_outcomes(&[]);
        }
    }
}

#[test]
fn a_full_receive_ring_holds_frames_back_and_loses_none() {
    let mut ranks = Rank::pair(STAGED);
    ranks[1].gpu.as_ref().unwrap().pause(true);
    let count = 2 * u64::from(ReceiveRingLayout::SLOTS) + 5;
    let value = |index| Work {
        peer: 1,
        window: Work::STAGING,
        opcode: Opcode::Value(index),
        remote: at(WINDOW, DATA + 8 * index),
        bytes: 8,
        add: strong(at(WINDOW, SIGNAL), 1),
    };
    ranks[0].post(&(0..count).map(value).collect::<Vec<_>>());
    let pushed = |rank: &Rank| rank.gpu.as_ref().unwrap().receive_ring.pushed();
    drive(&mut ranks, "the inbox is full", |[_, b]| pushed(b) >= ReceiveRingLayout::SLOTS);
    (0..100).for_each(|_| ranks[1].poll());
    assert_eq!((pushed(&ranks[1]), ranks[1].signal()), (ReceiveRingLayout::SLOTS, 0));
    ranks[1].gpu.as_ref().unwrap().pause(false);
    drive(&mut ranks, "all have landed", |[_, b]| b.signal() == count);
    assert!((0..count).all(|index| ranks[1].memory.load(DATA + 8 * index) == index));
}

#[test]
fn a_rank_reaches_itself_and_closes() {
    const BYTES: u64 = 1 << 20;
    let source = noise(6, BYTES);
    for mode in MODES {
        let mut rank = Rank::new(mode, connect(mode).map(|end| (0, end)).into());
        rank.memory.write(DATA, &source);
        let write = rank.write(0, DATA, 2 * BYTES, BYTES, strong(at(WINDOW, SIGNAL), 1));
        rank.post(&[write, rank.read(0, DATA, 4 * BYTES, BYTES)]);
        rank.poll_until("both have landed", |rank| rank.has_finished() && rank.signal() == 1);
        assert!([2, 4].iter().all(|at| rank.memory.read(at * BYTES, BYTES) == source), "{mode:?}");
        rank.poll_until("it has closed", |rank| warpwire_proxy::Transport::close(&mut rank.tcp));
        rank.assert_outcomes(&[]);
        assert!(rank.losses().is_empty());
    }
}

#[test]
fn a_window_that_is_gone_swallows_writes_and_fails_reads() {
    for mode in MODES {
        let mut ranks = Rank::pair(mode);
        ranks[0].memory.write(DATA, &[1; 64]);
        let gone = |work| Work { remote: at(9, DATA), ..work };
        let write = gone(ranks[0].write(1, DATA, 0, FRAME + 1, strong(at(9, 0), 1)));
        ranks[0].post(&[write]);
        let read = ranks[0].post(&[gone(ranks[0].read(1, 0, 1 << 20, FRAME + 1))]);
        ranks[0].post(&[ranks[0].write(1, DATA, DATA, 1, strong(at(WINDOW, SIGNAL), 1))]);
        drive(&mut ranks, "all have ended", |[a, b]| a.has_finished() && b.signal() == 1);
        ranks[0].assert_outcomes(&[read]);
        assert_eq!(ranks[1].memory.read(DATA, 2), [1, 0]);
    }
}
